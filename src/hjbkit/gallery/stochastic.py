"""Cases with noise or regimes, in one and two dimensions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hjbkit as hk
from hjbkit.gallery.case import Case, on_states


def noisy_pendulum() -> Case:
    noise = 0.5
    rate = 0.5

    def value(angle: Any, speed: Any, xp: Any = np) -> Any:
        return xp.cos(angle) * xp.exp(-(speed**2) / 4) + 0.3 * xp.sin(angle + speed) * xp.exp(-(speed**2) / 2)

    def drift(x: Any, u: Any) -> Any:
        return x[1], -jnp.sin(x[0]) - 0.5 * x[1] + u

    def running(x: Any, u: Any) -> Any:
        """Whatever makes `value` solve the HJB equation."""
        slope = jax.grad(value, (0, 1))(x[0], x[1], jnp)
        bend = jax.grad(jax.grad(value, 1), 1)(x[0], x[1], jnp)
        free = drift(x, 0.0)
        earned = free[0] * slope[0] + free[1] * slope[1] + slope[1] ** 2 / 2 + noise**2 / 2 * bend
        return rate * value(x[0], x[1], jnp) - earned - u**2 / 2

    problem = hk.Problem(
        states=[hk.Axis("angle", -np.pi, np.pi, ends="periodic"), hk.Axis("speed", -3, 3)],
        controls=hk.Box(-np.inf, np.inf),
        drift=drift,
        diffusion=(0.0, noise),
        objective=hk.Maximize(running=running, discount_rate=rate),
    )
    return Case(problem, on_states(value, 2))


def merton() -> Case:
    interest = 0.02
    premium = 0.06
    volatility = 0.2
    rate = 0.05
    propensity = (rate + interest + premium**2 / (4 * volatility**2)) / 2

    def drift(x: Any, u: Any) -> Any:
        consumption, risky_share = u
        return x * (interest + premium * risky_share) - consumption

    problem = hk.Problem(
        states=[hk.Axis("wealth", 0.05, 20, scale="log")],
        controls=hk.Box([0, -np.inf], [np.inf, np.inf]),
        drift=drift,
        diffusion=lambda x, u: volatility * u[1] * x,
        objective=hk.Maximize(running=lambda x, u: -1 / u[0], discount_rate=rate),
    )
    return Case(problem, on_states(lambda wealth: -1 / (propensity**2 * wealth), 1))


def dividends() -> Case:
    rate = 0.1
    root = np.sqrt(1 + 2 * rate)
    up = root - 1
    down = -root - 1
    paying = 1 - root
    # At the barrier the two branches meet with slope one.
    level = 2 / rate + 1 / paying
    barrier = np.log((1 - level * down) / (1 - level * up)) / (up - down)

    def value(x: Any) -> Any:
        below = (np.exp(up * x) - np.exp(down * x)) / (up * np.exp(up * barrier) - down * np.exp(down * barrier))
        return np.where(x < barrier, below, 2 / rate + np.exp(paying * (x - barrier)) / paying)

    problem = hk.Problem(
        states=[hk.Axis("surplus", 0, 10, ends=("exit", "open"))],
        controls=hk.Box(0, 2),
        drift=lambda x, u: 1 - u,
        diffusion=1.0,
        objective=hk.Maximize(running=lambda x, u: u, discount_rate=rate),
    )
    return Case(problem, on_states(value, 1))


def _put_payoff(x: Any) -> Any:
    return jnp.maximum(40 - x[0], 0)


def _put(**ending: Any) -> hk.Problem:
    return hk.Problem(
        states=[hk.Axis("price", 10, 100, scale="log")],
        drift=lambda x: 0.06 * x,
        diffusion=lambda x: 0.2 * x,
        objective=hk.Maximize(stop=_put_payoff, discount_rate=0.06, **ending),
    )


def perpetual_put() -> Case:
    return Case(_put(), on_states(lambda price: np.where(price <= 30, 40 - price, 10 * (price / 30) ** -3.0), 1))


def american_put() -> Case:
    return Case(_put(horizon=1, final=_put_payoff))


def huggett() -> Case:
    def drift(x: Any, u: Any, regime: Any, params: Any) -> Any:
        return params["income"][regime] + params["interest"] * x - u

    problem = hk.Problem(
        states=[hk.Axis("assets", -0.02, 2, ends="constrain")],
        controls=hk.Box(0, np.inf),
        drift=drift,
        regimes=[[-0.02, 0.02], [0.03, -0.03]],
        objective=hk.Maximize(running=lambda x, u: -1 / u, discount_rate=0.05),
        params={"income": np.array([0.1, 0.2]), "interest": 0.03},
    )
    return Case(problem)


def vasicek_bond() -> Case:
    pull = 0.2
    level = 0.03
    volatility = 0.02
    horizon = 5.0

    def value(x: Any, t: Any = 0.0, regime: int = 0) -> np.ndarray:
        left = horizon - np.asarray(t)
        duration = -np.expm1(-pull * left) / pull
        long_yield = level - volatility**2 / (2 * pull**2)
        intercept = long_yield * (duration - left) - volatility**2 * duration**2 / (4 * pull)
        return on_states(lambda rate: np.exp(intercept - duration * rate), 1)(x)

    problem = hk.Problem(
        states=[hk.Axis("rate", -0.05, 0.15)],
        drift=lambda x: pull * (level - x),
        diffusion=volatility,
        objective=hk.Maximize(final=1.0, horizon=horizon, discount_rate=lambda x: x[0]),
    )
    return Case(problem, value)
