"""Cases in which the whole law of the return is known."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from scipy import special, stats

import hjbkit as hk
from hjbkit.gallery.case import Case
from hjbkit.problem.arguments import as_finite


def _case(problem: hk.Problem, law: Any) -> Case:
    """`law(x, regime)` gives a frozen SciPy distribution, or something like one."""

    def at(x: Any, regime: Any = 0) -> Any:
        x = np.asarray(x, float)
        return law(x[..., 0] if x.shape[-1:] == (1,) else x, regime)

    return Case(problem, lambda x, t=0.0, regime=0: np.asarray(at(x, regime).mean()), at)


def two_lotteries() -> Case:
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, ends="exit")],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: u,
        objective=hk.Maximize(
            exit=lambda x, quantile: jnp.where(x[0] < 0.5, 1 + ndtri(quantile), 2 + np.sqrt(2) * ndtri(quantile)),
            gamma=0.3,
        ),
    )

    def law(x: np.ndarray, regime: Any) -> Any:
        left = 0.3**x
        right = 2 * 0.3 ** (1 - x)
        return stats.norm(np.maximum(left, right), np.where(left > right, left, right / np.sqrt(2)))

    return _case(problem, law)


def brownian_income() -> Case:
    problem = hk.Problem(
        states=[hk.Axis("income", -2, 2)],
        drift=0.1,
        diffusion=0.5,
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=1),
    )
    return _case(problem, lambda x, regime: stats.norm(x + 0.1, np.sqrt(0.125)))


def dufresne() -> Case:
    problem = hk.Problem(
        states=[hk.Axis("dividend", 0.2, 5, scale="log")],
        diffusion=lambda x: 0.8 * x,
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=1),
    )
    return _case(problem, lambda x, regime: stats.invgamma(4.125, scale=3.125 * x))


def first_passage(drift: float = -0.5) -> Case:
    """With a positive `drift` the state may never exit, and the return has an atom at zero."""
    drift = as_finite("`drift`", drift)
    problem = hk.Problem(
        states=[hk.Axis("distance", 0, 3, ends=("exit", "open"))],
        drift=drift,
        diffusion=1.0,
        objective=hk.Maximize(exit=1.0, discount_rate=0.5),
    )
    return _case(problem, lambda x, regime: _DiscountAtExit(x, drift))


class _DiscountAtExit:
    def __init__(self, x: np.ndarray, drift: float) -> None:
        self.x = x
        self.drift = drift

    def mean(self, rate: float = 0.5) -> np.ndarray:
        return np.exp(-self.x * (self.drift + np.sqrt(self.drift**2 + 2 * rate)))

    def std(self) -> np.ndarray:
        return np.sqrt(self.mean(rate=1) - self.mean() ** 2)

    def cdf(self, z: Any) -> np.ndarray:
        x = self.x
        t = -2 * np.log(np.clip(z, 1e-300, 1 - 1e-16))
        ahead, mirrored = (special.ndtr((self.drift * t + side * x) / np.sqrt(t)) for side in (1, -1))
        return np.where(np.less(z, 0), 0, np.where(np.less(z, 1), ahead - np.exp(-2 * self.drift * x) * mirrored, 1))

    def ppf(self, level: Any) -> np.ndarray:
        z = np.zeros(np.broadcast_shapes(self.x.shape, np.shape(level)))
        for step in 0.5 ** np.arange(1, 45):
            z += step * (self.cdf(z + step) < level)
        return z


def on_off() -> Case:
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1)],
        regimes=[[-0.7, 0.7], [1.5, -1.5]],
        objective=hk.Maximize(running=lambda x, regime: 1.0 * regime, discount_rate=1),
    )
    return _case(problem, lambda x, regime: stats.beta(0.7 + regime + 0 * x, 2.5 - regime))
