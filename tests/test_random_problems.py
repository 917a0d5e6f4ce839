"""Any problem gives a finite answer that `verify` accepts, or the refusal that is expected of it."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import window_points

import hjbkit as hk

ENDS = ["open", "exit", "reflect", "constrain"]


def random_axis(random, name):
    kind = random.choice(["plain", "periodic", "log"], p=[0.7, 0.15, 0.15])
    if kind == "periodic":
        return hk.Axis(name, -np.pi, np.pi, "periodic")
    ends = tuple(random.choice(ENDS, 2, p=[0.35, 0.3, 0.25, 0.1]).tolist())
    return hk.Axis(name, 0.2, 5, ends, "log") if kind == "log" else hk.Axis(name, -1.5, random.uniform(1, 2), ends)


def random_problem(seed):
    """Its shape is drawn too: the axes, the kind of control, noise, regimes, regions, stopping and the horizon."""
    random = np.random.default_rng(seed)
    dim = random.choice([1, 2], p=[0.6, 0.4])
    states = [random_axis(random, f"x{k}") for k in range(dim)]
    logs, wraps = np.array([(axis.scale == "log", axis.ends == "periodic") for axis in states]).T
    mixing, lever, phase = (random.normal(size=(dim, dim)), random.uniform(0.5, 1.5, dim), random.normal(size=4))
    noise, effort = random.uniform(0.2, 0.6, dim) * (random.random() < 0.55), random.uniform(0, 0.5)
    controls = [None, hk.Choices([-1, 1]), hk.Choices([-1, 0, 0.5]), hk.Box(-1, 1), hk.Box(-np.inf, np.inf)]
    controls = controls[random.integers(5)]

    def plain(x):
        y = jnp.where(logs, jnp.log(jnp.abs(x) + ~logs), x)
        return jnp.where(wraps, jnp.sin(y), y)

    def drift(x, u, regime):
        push = 0.3 * regime + (0 if u is None else u)
        return jnp.where(logs, x, 1) * (0.5 * jnp.sin(mixing @ plain(x)) - 0.3 * plain(x) + lever * push)

    def wave(k):
        return lambda x: jnp.sin(2 * plain(x) + phase[k]).mean()

    timed, stops, switches, aims = random.random(4) < [0.2, 0.2, 0.15, 0.2]
    objective = [hk.Maximize, hk.Minimize][random.integers(2)]
    return hk.Problem(
        states=states,
        controls=controls,
        drift=drift,
        diffusion=(lambda x: noise * jnp.where(logs, x, 1)) if noise.any() else None,
        regimes=[[-0.5, 0.5], [1, -1]] if switches else None,
        target=(lambda x: jnp.linalg.norm(plain(x) - 0.4) - 0.3) if aims else None,
        objective=objective(
            running=lambda x, u: wave(0)(x) - objective.sign * effort * (0 if u is None else u) ** 2,
            exit=wave(1) if aims or any("exit" in axis.faces for axis in states) else None,
            stop=wave(2) if stops else None,
            final=wave(3) if timed else None,
            horizon=1.0 if timed else None,
            discount_rate=random.choice([0, 0.2, 1, 3], p=[0.1, 0.3, 0.4, 0.2]),
        ),
    )


TOO_NEAR = pytest.mark.xfail(strict=True, reason="the policy waits nearer a costly target than a step of `verify`")
REFUSED = {
    1: "every path .* breaks a constraint",
    9: "cannot tell how far",
    20: "can gain for ever",
    33: "every path .* breaks a constraint",
    35: "cannot tell how far",
}
"""Three have no finite value. Two have a deep infeasible region, which the upwind scheme does not take."""
MORE = [pytest.param(seed, marks=[pytest.mark.slow, *[TOO_NEAR] * (seed == 32)]) for seed in range(4, 40)]


@pytest.mark.parametrize("seed", [*range(4), *MORE])
def test_a_verified_answer_or_a_clear_error(seed):
    problem = random_problem(seed)
    if seed in REFUSED:
        with pytest.raises(hk.ProblemError, match=REFUSED[seed]):
            hk.solve(problem)
        return
    solution = hk.solve(problem)
    x = window_points(problem, 256)
    value = solution.value(x)
    constrained = any("constrain" in axis.faces for axis in problem.states)
    assert np.isfinite(value).all() or constrained or not problem.objective.rate
    assert not np.isnan([value, solution.error(x)]).any()
    assert np.isfinite(solution.policy(x)).all()
    verdict = hk.verify(solution)
    assert verdict.ok, verdict
