"""Cases in any number of dimensions, on the window [-1, 1]^dim."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import fft, linalg, special, stats

import hjbkit as hk
from hjbkit.gallery.case import Case, on_states
from hjbkit.problem.arguments import as_count, as_positive
from hjbkit.runtime.arrays import total


def _steered(dim: int, **rest: Any) -> hk.Problem:
    states = [hk.Axis(f"x{k + 1}", -1, 1) for k in range(dim)]
    return hk.Problem(states=states, controls=hk.Box(np.full(dim, -np.inf), np.inf), **rest)


def lqg(dim: int = 2, horizon: float | None = None) -> Case:
    """With a `horizon`, nothing is discounted and the final cost is |x|^2."""
    eye = np.eye(as_count("`dim`", dim))
    shift = np.eye(dim, k=1)
    rate = 0.5
    motion = 0.1 * eye + 0.5 * shift - 0.3 * shift.T
    noise = 0.3 * eye + 0.2 * shift.T
    ending: Any = {"discount_rate": rate} if horizon is None else {"horizon": horizon, "final": lambda x: x @ x}
    problem = _steered(
        dim,
        drift=lambda x, u: motion @ x + u,
        diffusion=noise,
        objective=hk.Minimize(running=lambda x, u: total(x**2 + u**2), **ending),
    )

    def riccati(left: float) -> tuple[np.ndarray, float]:
        """The quadratic and the constant part of the cost, with this much time left."""
        if horizon is None:
            quadratic = linalg.solve_continuous_are(motion - rate / 2 * eye, eye, eye, eye)
            return quadratic, np.trace(noise.T @ quadratic @ noise) / rate
        nodes, weights = np.polynomial.legendre.leggauss(24)
        flows = linalg.expm(
            np.append(left * (nodes + 1) / 2, left)[:, None, None] * np.block([[-motion, eye], [eye, motion.T]])
        )
        states, costates = np.split(flows @ np.vstack([eye, eye]), 2, axis=1)
        *earlier, quadratic = costates @ np.linalg.inv(states)
        return quadratic, left / 2 * weights @ np.trace(noise.T @ earlier @ noise, axis1=1, axis2=2)

    def cost(x: Any, t: float = 0.0, regime: int = 0) -> np.ndarray:
        quadratic, constant = riccati((horizon or 0) - t)
        return on_states(lambda *x: np.einsum("i...,ij,j...", x, quadratic, x) + constant, dim)(x)

    return Case(problem, cost)


def log_cosh(dim: int = 2) -> Case:
    rotation = fft.dct(np.eye(as_count("`dim`", dim)), type=4, norm="ortho")
    weights = np.linspace(0.25, 0.75, dim)

    def terms(y: Any, xp: Any) -> Any:
        return weights * (xp.logaddexp(y, -y) - np.log(2))

    def running(x: Any, u: Any) -> Any:
        y = 2 * rotation @ x
        slope = jnp.tanh(y) ** 2
        return total(u**2 / 2 + terms(y, jnp) + 2 * weights**2 * slope - 0.5 * weights * (1 - slope))

    problem = _steered(
        dim, drift=lambda x, u: u, diffusion=np.full(dim, 0.5), objective=hk.Minimize(running=running, discount_rate=1)
    )
    return Case(problem, on_states(lambda *x: terms(2 * np.stack(x, axis=-1) @ rotation.T, np).sum(axis=-1), dim))


def cube_exit(dim: int = 2) -> Case:
    problem = hk.Problem(
        states=[hk.Axis(f"x{k + 1}", -1, 1, ends="exit") for k in range(as_count("`dim`", dim))],
        controls=hk.Ball(1, dim),
        drift=lambda x, u: u,
        objective=hk.Maximize(exit=1.0, discount_rate=1),
    )
    return Case(problem, on_states(lambda *x: np.exp(np.abs(x).max(axis=0) - 1), dim))


def han_jentzen_e(dim: int = 100, strength: float = 1.0) -> Case:
    """`strength` is the λ of the literature."""
    gain = 2 * np.sqrt(as_positive("`strength`", strength))
    problem = _steered(
        as_count("`dim`", dim),
        drift=lambda x, u: gain * u,
        diffusion=np.full(dim, np.sqrt(2)),
        objective=hk.Minimize(
            running=lambda x, u: total(u**2), final=lambda x: jnp.log((1 + total(x**2)) / 2), horizon=1
        ),
    )

    def cost(x: Any, t: float = 0.0, regime: int = 0) -> np.ndarray:
        """By the Cole-Hopf transform, over the noncentral chi-square law of the free motion's final |x|^2."""
        square = on_states(lambda *x: np.sum(np.square(x), axis=0), dim)(x)
        variance = 2 * (1 - t)
        if not variance:
            return np.log((1 + square) / 2)
        centre = square[..., None] / variance
        ends = np.geomspace(1e-12, (np.sqrt(centre[..., 0] + dim) + 9) ** 2, 3000, axis=-1)
        weights = stats.ncx2.logpdf(ends, dim, centre + 1e-9) + np.log(ends)
        tilted = special.logsumexp(weights - strength * np.log((1 + variance * ends) / 2), axis=-1)
        return (special.logsumexp(weights, axis=-1) - tilted) / strength

    return Case(problem, cost)
