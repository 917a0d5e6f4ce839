"""Random problems of one state with exact answers, stated in random units, offsets, mirrors and signs.

A family draws a `Plain` problem: a cost to minimise, in units near one. `disguised` restates it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import integrate, special

import hjbkit as hk


@dataclass
class Plain:
    """Functions take the state y, the control u if they can, and `p`, which holds the numbers."""

    window: tuple[float, float]
    exact: Callable
    rate: float
    p: dict = field(default_factory=dict)
    ends: Any = ("open", "open")
    log: bool = False
    choices: Any = None
    box: Any = None
    drift: Callable = lambda y, u, p: u
    noise: Callable | None = None
    running: Callable = lambda y, u, p: 0.0
    exit: Callable | None = None
    stop: Callable | None = None
    final: Callable | None = None
    target: Callable | None = None
    horizon: float | None = None
    regimes: Any = None


def spread(random, low, high):
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def around_zero(random):
    return -random.uniform(0.3, 2), random.uniform(0.3, 2)


def unit_speed(random):
    """Three spellings of one set, since choices may be mixed."""
    return [{"choices": [-1, 1]}, {"choices": [-1, 0, 1]}, {"box": (-1, 1)}][random.integers(3)]


def annuity(rate, time):
    return time * special.exprel(-rate * time)


def on_the_way(cost, distance, time, rate):
    """The discounted integral of cost(distance - t) up to `time`, by Gauss's rule."""
    points, weights = np.polynomial.legendre.leggauss(40)
    t = time * (points[:, None] + 1) / 2
    return time / 2 * (weights @ (cost(distance - t) * np.exp(-rate * t)))


def homing(random):
    """Run to a point between the nodes, and rest there."""
    rate, power = spread(random, 1e-3, 3) * (random.random() < 0.9), int(random.choice([1, 1, 2]))
    window = np.add(around_zero(random), 2.1 * (random.random() < 0.15))  # at times it lies outside
    return Plain(
        window,
        lambda y: on_the_way(lambda d: d**power, abs(y), abs(y), rate),
        rate,
        running=lambda y, u, p: jnp.abs(y) ** power,
        **unit_speed(random),
    )


def homing_by_a_deadline(random):
    rate, horizon = spread(random, 0.01, 1) * random.integers(2), spread(random, 0.3, 5)
    return Plain(
        around_zero(random),
        lambda y: on_the_way(lambda d: d, abs(y), np.minimum(abs(y), horizon), rate),
        rate,
        running=lambda y, u, p: jnp.abs(y),
        horizon=horizon,
        **unit_speed(random),
    )


def homing_with_effort(random):
    """Manufactured so that the cost is |y|^1.5, which takes a kink in the running cost."""
    rate = spread(random, 1e-3, 3) * (random.random() < 0.8)
    return Plain(
        around_zero(random),
        lambda y: abs(y) ** 1.5,
        rate,
        {"rate": rate},
        box=(-np.inf, np.inf) if random.integers(2) else (-4, 4),
        running=lambda y, u, p: p["rate"] * jnp.abs(y) ** 1.5 + 9 / 8 * jnp.abs(y) + u**2 / 2,
    )


def noisy_homing(random):
    rate, noise = spread(random, 0.01, 3), spread(random, 0.003, 1.5)
    root = (1 - np.sqrt(1 + 2 * rate * noise**2)) / noise**2
    return Plain(
        around_zero(random),
        lambda y: abs(y) / rate - 1 / rate**2 - np.exp(root * abs(y)) / (rate * root),
        rate,
        {"noise": noise},
        noise=lambda y, u, p: p["noise"],
        running=lambda y, u, p: jnp.abs(y),
        **unit_speed(random),
    )


def _linear_quadratic(random, noisy):
    p = {"growth": random.uniform(-1, 1), "effort": spread(random, 0.1, 10)}
    p["noise"] = spread(random, 0.1, 1) * noisy
    return p, {
        "box": (-np.inf, np.inf),
        "drift": lambda y, u, p: p["growth"] * y + u,
        "noise": (lambda y, u, p: p["noise"]) if noisy else None,
        "running": lambda y, u, p: y**2 + p["effort"] * u**2,
    }


def regulator(random):
    noisy = random.random() < 0.5
    rate = spread(random, 2e-3, 3) * (noisy or random.random() < 0.7)
    p, model = _linear_quadratic(random, noisy)
    half = p["effort"] * (p["growth"] - rate / 2)
    gain = half + np.sqrt(half**2 + p["effort"])
    return Plain(around_zero(random), lambda y: gain * (y**2 + p["noise"] ** 2 / (rate or 1)), rate, p, **model)


def regulator_with_a_horizon(random):
    p, model = _linear_quadratic(random, random.random() < 0.5)
    rate, horizon, p["end"] = (random.uniform(0, 1) * random.integers(2), spread(random, 0.2, 5), random.random())

    def riccati(_, z):
        return [1 + (2 * p["growth"] - rate) * z[0] - z[0] ** 2 / p["effort"], p["noise"] ** 2 * z[0] - rate * z[1]]

    gain, constant = integrate.solve_ivp(riccati, (0, horizon), [p["end"], 0], rtol=1e-12, atol=1e-14).y[:, -1]
    return Plain(
        around_zero(random),
        lambda y: gain * y**2 + constant,
        rate,
        p,
        final=lambda y, p: p["end"] * y**2,
        horizon=horizon,
        **model,
    )


def two_doors(random):
    """Time costs one, and each door has its toll."""
    rate, toll = spread(random, 1e-3, 0.8) * (random.random() < 0.7), random.uniform(0, 0.8)
    return Plain(
        (0, 1),
        lambda y: np.minimum(annuity(rate, y), annuity(rate, 1 - y) + np.exp(-rate * (1 - y)) * toll),
        rate,
        {"toll": toll},
        ends=("exit", "exit"),
        running=lambda y, u, p: 1.0,
        exit=lambda y, p: p["toll"] * y,
        **unit_speed(random),
    )


def time_to_a_target(random):
    rate, radius = spread(random, 1e-3, 2) * (random.random() < 0.7), spread(random, 1e-3, 0.25)
    return Plain(
        around_zero(random),
        lambda y: annuity(rate, np.maximum(abs(y) - radius, 0)),
        rate,
        {"radius": radius},
        running=lambda y, u, p: 1.0,
        exit=lambda y, p: 0.0,
        target=lambda y, p: jnp.abs(y) - p["radius"],
        **unit_speed(random),
    )


def up_to_a_limit(random):
    """The cost falls towards a face that must not be crossed, or towards a wall."""
    rate = spread(random, 1e-3, 3)
    return Plain(
        (0, random.uniform(0.5, 2)),
        lambda y: on_the_way(lambda d: d, y, y, rate),
        rate,
        ends=(str(random.choice(["constrain", "reflect"])), "open"),
        running=lambda y, u, p: y,
        **unit_speed(random),
    )


def gamblers_ruin(random):
    p = {"drift": random.uniform(-1, 1), "noise": spread(random, 0.2, 2), "wage": random.uniform(-1, 1)}
    rate = spread(random, 1e-3, 3)
    up, down = (-p["drift"] + np.array([1, -1]) * np.sqrt(p["drift"] ** 2 + 2 * rate * p["noise"] ** 2)) / p[
        "noise"
    ] ** 2

    def modes(y):
        return np.array([np.exp(up * (y - 1)), np.exp(down * y)])

    faces = np.array([0.0, 1.0])
    weights = np.linalg.solve(modes(faces).T, faces - p["wage"] / rate)
    return Plain(
        (0, 1),
        lambda y: p["wage"] / rate + weights @ modes(y),
        rate,
        p,
        ends=("exit", "exit"),
        drift=lambda y, u, p: p["drift"],
        noise=lambda y, u, p: p["noise"],
        running=lambda y, u, p: p["wage"],
        exit=lambda y, p: y,
    )


def mean_reversion(random):
    rate, p = spread(random, 2e-3, 3), {"pull": spread(random, 0.1, 3), "noise": spread(random, 0.1, 1)}
    noisy = random.random() < 0.7
    return Plain(
        around_zero(random),
        lambda y: (y**2 + noisy * p["noise"] ** 2 / rate) / (rate + 2 * p["pull"]),
        rate,
        p,
        drift=lambda y, u, p: -p["pull"] * y,
        noise=(lambda y, u, p: p["noise"]) if noisy else None,
        running=lambda y, u, p: y**2,
    )


def waves(random):
    """Manufactured so that the cost is cos y, on a circle or between two walls, with a control that saturates."""
    rate, limit = spread(random, 0.01, 3), random.uniform(0.3, 1.5)
    window, end = [((0, 2 * np.pi), "periodic"), ((0, np.pi), "reflect")][random.integers(2)]

    def running(y, u, p):
        best = jnp.clip(jnp.sin(y), -p["limit"], p["limit"])
        return (p["rate"] + p["noise"] ** 2 / 2) * jnp.cos(y) + best * jnp.sin(y) + (u**2 - best**2) / 2

    return Plain(
        window,
        np.cos,
        rate,
        {"rate": rate, "limit": limit, "noise": spread(random, 0.2, 1.5)},
        ends=(end, end),
        box=(-limit, limit),
        noise=lambda y, u, p: p["noise"],
        running=running,
    )


def seasons(random):
    """The drift switches between two regimes."""
    rate, leave = spread(random, 0.02, 3), [spread(random, 0.1, 10) for _ in range(2)]
    generator, drifts = np.array([[-leave[0], leave[0]], [leave[1], -leave[1]]]), random.uniform(-0.5, 0.5, 2)
    constant = np.linalg.solve(rate * np.eye(2) - generator, drifts / (rate + 1))
    return Plain(
        around_zero(random),
        lambda y: y / (rate + 1) + constant[:, None],
        rate,
        {"drifts": drifts},
        drift=lambda y, u, p: p["drifts"][p["regime"]] - y,
        running=lambda y, u, p: y,
        regimes=generator,
    )


def cake(random):
    rate, interest = spread(random, 0.02, 0.5), random.uniform(0, 0.05)
    return Plain(
        (spread(random, 0.05, 0.5), spread(random, 2, 20)),
        lambda y: -(np.log(rate * y) + interest / rate - 1) / rate,
        rate,
        {"interest": interest},
        log=True,
        box=(0, np.inf),
        drift=lambda y, u, p: p["interest"] * y - u,
        running=lambda y, u, p: -jnp.log(u),
    )


def merton(random):
    rate, aversion = random.uniform(0.03, 0.15), random.uniform(1.5, 4)
    p = {"premium": random.uniform(0.02, 0.08), "noise": random.uniform(0.15, 0.4), "power": 1 - aversion}
    sharpe = p["premium"] / p["noise"]
    propensity = (rate - p["power"] * (0.02 + sharpe**2 / (2 * aversion))) / aversion
    return Plain(
        (spread(random, 0.2, 0.7), spread(random, 2, 10)),
        lambda y: -(propensity**-aversion) * y ** p["power"] / p["power"],
        rate,
        p,
        log=True,
        box=([0, -np.inf], [np.inf, np.inf]),
        drift=lambda y, u, p: y * (0.02 + p["premium"] * u[1]) - u[0],
        noise=lambda y, u, p: p["noise"] * u[1] * y,
        running=lambda y, u, p: -(u[0] ** p["power"]) / p["power"],
    )


def _share(random):
    p = {"interest": random.uniform(0.01, 0.1), "noise": random.uniform(0.1, 0.5)}
    return p, {
        "window": (random.uniform(0.2, 0.6), random.uniform(1.5, 4)),
        "rate": p["interest"],
        "p": p,
        "log": True,
        "drift": lambda y, u, p: p["interest"] * y,
        "noise": lambda y, u, p: p["noise"] * y,
    }


def perpetual_put(random):
    p, model = _share(random)
    power = 2 * p["interest"] / p["noise"] ** 2
    barrier = power / (1 + power)
    return Plain(
        exact=lambda y: np.where(y <= barrier, y - 1, (barrier - 1) * (y / barrier) ** -power),
        stop=lambda y, p: jnp.minimum(y - 1, 0),
        **model,
    )


def european_put(random):
    (p, model), horizon = _share(random), spread(random, 0.1, 5)
    deviation, strike = p["noise"] * np.sqrt(horizon), np.exp(-p["interest"] * horizon)

    def exact(y):
        score = np.log(strike / y) / deviation
        return y * special.ndtr(score - deviation / 2) - strike * special.ndtr(score + deviation / 2)

    return Plain(exact=exact, final=lambda y, p: jnp.minimum(y - 1, 0), horizon=horizon, **model)


def dividends(random):
    rate, most = random.uniform(0.03, 0.3), random.uniform(1.5, 4)
    up, down = np.array([1, -1]) * np.sqrt(1 + 2 * rate) - 1
    paying = most - 1 - np.sqrt((most - 1) ** 2 + 2 * rate)
    level = most / rate + 1 / paying
    barrier = np.log((1 - level * down) / (1 - level * up)) / (up - down)

    def exact(y):
        below = (np.exp(up * y) - np.exp(down * y)) / (up * np.exp(up * barrier) - down * np.exp(down * barrier))
        return -np.where(y < barrier, below, most / rate + np.exp(paying * (y - barrier)) / paying)

    return Plain(
        (0, random.uniform(4, 12)),
        exact,
        rate,
        ends=("exit", "open"),
        drift=lambda y, u, p: 1 - u,
        noise=lambda y, u, p: 1.0,
        running=lambda y, u, p: -u,
        exit=lambda y, p: 0.0,
        **({"box": (0, most)} if random.integers(2) else {"choices": [0, most]}),
    )


FAMILIES = [
    homing,
    homing_by_a_deadline,
    homing_with_effort,
    noisy_homing,
    regulator,
    regulator_with_a_horizon,
    two_doors,
    time_to_a_target,
    up_to_a_limit,
    gamblers_ruin,
    mean_reversion,
    waves,
    seasons,
    cake,
    merton,
    perpetual_put,
    european_put,
    dividends,
]


class Case(NamedTuple):
    family: str
    problem: hk.Problem
    x: np.ndarray  # states spread over the window
    values: np.ndarray  # (regimes, states)


def disguised(plain, random):
    """x = length * y + place, the control is lever * u, the clock is time * t, and V = money * cost + offset."""

    def unit(decades):
        return 10 ** random.uniform(-decades, decades) if random.random() < 0.7 else 1.0

    def signed(size):
        return size * random.choice([-1, 1])

    length, time, lever, money = unit(4), unit(3), signed(unit(6)), signed(unit(5))
    length, place = (length, 0.0) if plain.log else (signed(length), signed(length * unit(2)) * random.integers(2))
    # With no discount and no end, a constant is not a matter of spelling.
    is_free = plain.rate or plain.exit or plain.horizon
    offset = signed(money * 10 ** random.uniform(-1, 5)) if is_free and random.random() < 0.6 else 0.0
    units = {"length": length, "place": place, "time": time, "lever": lever, "money": money, "offset": offset}

    def restated(function, factor, constant=lambda p: 0.0):
        def of_state_and_control(x, u, regime, params):
            p = params | {"regime": regime}
            y = (x[0] - p["place"]) / p["length"]
            return factor(p) * function(y, None if u is None else u / p["lever"], p) + constant(p)

        return function and of_state_and_control

    def lump(function, factor=lambda p: p["money"], constant=lambda p: p["offset"]):
        inner = restated(function and (lambda y, u, p: function(y, p)), factor, constant)
        return function and (lambda x, regime, params: inner(x, None, regime, params))

    controls = None
    if plain.choices:
        controls = hk.Choices(lever * np.array(plain.choices))
    elif plain.box:
        controls = hk.Box(*np.sort(lever * np.array(plain.box), axis=0))
    mirror = slice(None, None, int(np.sign(length)))
    problem = hk.Problem(
        states=[
            hk.Axis(
                "x",
                *(length * np.array(plain.window) + place)[mirror],
                plain.ends[mirror],
                "log" if plain.log else "linear",
            )
        ],
        controls=controls,
        drift=restated(plain.drift, lambda p: p["length"] / p["time"]),
        diffusion=restated(plain.noise, lambda p: p["length"] / jnp.sqrt(p["time"])),
        regimes=None if plain.regimes is None else plain.regimes / time,
        target=lump(plain.target, lambda p: jnp.abs(p["length"]), lambda p: 0.0),
        objective=(hk.Minimize if money > 0 else hk.Maximize)(
            running=restated(plain.running, lambda p: p["money"] / p["time"], lambda p: p["upkeep"]),
            exit=lump(plain.exit),
            stop=lump(plain.stop),
            final=lump(plain.final or (plain.horizon and (lambda y, p: 0.0))),
            horizon=plain.horizon and plain.horizon * time,
            discount_rate=plain.rate / time,
        ),
        params=plain.p | units | {"upkeep": offset * plain.rate / time},
    )
    shares = (np.arange(1, 1001) * 0.6180339887498949) % 1
    low, high = plain.window
    y = low * (high / low) ** shares if plain.log else low + (high - low) * shares
    return problem, length * y + place, np.atleast_2d(money * plain.exact(y) + offset)


def draw(seed):
    random, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    return Case(family.__name__, *disguised(family(random), random))


def true_error(case, solution):
    """What `report.error` estimates, less what rounding the exact answer to float64 can explain."""
    found = np.array([solution.value(case.x, regime=regime) for regime in range(len(case.values))])
    rounding = 1e-14 * np.abs(case.values).max()
    return max(np.abs(found - case.values).mean() - rounding, 0) / np.ptp(case.values)
