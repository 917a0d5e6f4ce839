"""The mean of a random payoff, from its quantile function."""

import functools
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.runtime.arrays import Array, first_largest, select

JUMPS = 6
"""How many of the largest steps are searched for a jump."""


def mean_of_quantiles(quantile: Callable[[Array], Array], nodes: int) -> Array:
    """A midpoint rule that is fine in the tails, with the jumps of a discrete lottery located by bisection."""
    levels, weights = _rule(nodes)
    values = jax.vmap(quantile)(levels)
    steps = jax.lax.stop_gradient(jnp.diff(values, axis=0))
    lanes = np.arange(values.shape[-1])

    def pick(sizes: Array, _: None) -> tuple[Array, Array]:
        largest = first_largest(sizes)
        return jnp.where(np.arange(nodes - 1)[:, None] == largest, -1, sizes), largest

    def halve(_: Array, bracket: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, below, above = bracket
        value = jax.lax.stop_gradient(jax.vmap(quantile)(middle := (low + high) / 2))
        return select(
            abs(value - below) > abs(above - value), (low, middle, below, value), (middle, high, value, above)
        )

    at = jax.lax.scan(pick, jnp.abs(steps) * np.diff(levels)[:, None], length=JUMPS)[1]
    ends = jnp.asarray(levels)[at], jnp.asarray(levels)[at + 1], values[at, lanes], values[at + 1, lanes]
    low, _, below, above = jax.lax.fori_loop(0, 20, halve, jax.lax.stop_gradient(ends))
    jumps = jnp.where(abs(above - below) > 0.1 * abs(steps[at, lanes]), above - below, 0)
    return weights @ values + jnp.nan_to_num(jumps * (jnp.asarray(weights.cumsum())[at] - low), posinf=0, neginf=0).sum(
        axis=0
    )


@functools.cache
def _rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    normal = NormalDist()
    scores = np.array([normal.inv_cdf((k + 0.5) / count) for k in range(count)])
    weights = np.exp(-(scores**2))
    return np.array([normal.cdf(3**0.5 * score) for score in scores]), weights / weights.sum()
