"""Array conventions.

Inside the library a batch of states has the shape (d, lanes), which XLA vectorises two to three
times better than (lanes, d).
"""

import functools
from dataclasses import field
from typing import Any

import jax
import numpy as np
lazy from jaxtyping import Bool, Float

type Array = Any
"""A NumPy or a JAX array, traced or not."""
type States = Float[Array, "d lanes"]
type Controls = Float[Array, "m lanes"]
type Reals = Float[Array, " lanes"]
type Flags = Bool[Array, " lanes"]


TINY = float(np.finfo(float).tiny)
"""The least positive number, which keeps 0 / 0 at zero."""
FEW_ROWS = 8
"""XLA fuses arithmetic on this many rows best when it is written out; on more, it compiles too slowly."""


def is_traced(*arrays: Array) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` under a trace, else NumPy, which needs no compilation."""
    return jax.numpy if is_traced(*arrays) else np


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where` by lane, on pytrees."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), if_true, if_false)


def total(rows: Array) -> Array:
    """The sum over the first axis."""
    return sum(rows) if len(rows) <= FEW_ROWS else rows.sum(axis=0)


def least(rows: Array) -> Array:
    return functools.reduce(jax.numpy.minimum, rows) if len(rows) <= FEW_ROWS else rows.min(axis=0)


def first_largest(scores: Array) -> Array:
    """`argmax` over the first axis. JAX's own fails on float64 inside a user's float32 `jit`.

    Looking for the scores that equal their maximum would not do: XLA may compute them twice, with other rounding.
    """

    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1])) | (other[0] != other[0])
        return select(wins, one, other)

    scores = jax.lax.stop_gradient(scores + 0.0)
    pairs = scores, jax.lax.broadcasted_iota(np.int32, scores.shape, 0)
    if len(scores) <= FEW_ROWS:
        return functools.reduce(better, zip(*pairs, strict=True))[1]
    return jax.lax.reduce(pairs, (np.array(-np.inf, scores.dtype), np.int32(len(scores) - 1)), better, [0])[1]


@functools.lru_cache(maxsize=32)
def spread_points(dim: int, count: int) -> np.ndarray:
    """Low-discrepancy points of the unit cube, (dim, count).

    An additive recurrence on powers of the generalised golden ratio. Unlike unscrambled Sobol
    points, these never sit on grid nodes, where interpolation errors vanish.
    """
    if dim > FEW_ROWS:  # the powers crowd together, and chance spreads a few thousand points better
        return np.random.RandomState(0).random_sample((count, dim)).T
    ratio = 2.0
    for _ in range(64):
        ratio = (1 + ratio) ** (1 / (dim + 1))
    return (0.5 + np.outer(ratio ** -np.arange(1.0, dim + 1), np.arange(1, count + 1))) % 1


def static() -> Any:
    """Marks a field of a pytree whose change means a new compilation."""
    return field(metadata={"static": True})
