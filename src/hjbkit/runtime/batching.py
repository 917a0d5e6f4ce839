"""Batches are cut into chunks of a fixed length, so that a new batch length compiles nothing."""

from collections.abc import Callable

import jax
import numpy as np

from hjbkit.runtime.arrays import FEW_ROWS, Array, is_traced
from hjbkit.runtime.threads import on_all_cores

FEW_LANES = 4
"""One vector of float64 in 256 bits."""
MANY_LANES = 2048
"""Enough to hide the cost of a call, and few enough for a step's arrays to stay in the cache."""


def chunks(count: int, lanes: int | None = None) -> list[tuple[np.ndarray, int]]:
    """Split range(count) into equal runs of indices, each with the number of them that are not filler."""
    lanes = lanes or (FEW_LANES if count <= 8 * FEW_LANES else MANY_LANES)
    return [
        (np.minimum(np.arange(start, start + lanes), count - 1), min(lanes, count - start))
        for start in range(0, count, lanes)
    ]


def lanes_for(y: Array) -> int | None:
    """Shorter chunks for many states, where a chunk of Hessians would be large."""
    return 256 if len(y) > 2 * FEW_ROWS and y.shape[-1] > 8 * FEW_LANES else None


def map_lanes[T](function: Callable[..., T], *batches: Array, lanes: int | None = None) -> T:
    """Apply a compiled function to batches whose last axis has any length."""
    leaves = jax.tree.leaves(batches)
    if is_traced(*leaves):
        return function(*batches)

    def apply(chunk: tuple[np.ndarray, int]) -> T:
        indices, used = chunk
        result = function(*jax.tree.map(lambda batch: batch.take(indices, axis=-1), batches))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., :used], result)

    jobs = chunks(leaves[0].shape[-1], lanes)
    if len(jobs) == 1:
        return jax.tree.map(np.array, apply(jobs[0]))
    parts = on_all_cores(apply, jobs) if len(jobs) > 3 else map(apply, jobs)  # threads take a while to start
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *parts)
