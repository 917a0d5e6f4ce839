"""Array conventions, and how code is compiled.

Inside the library a batch of states has the shape (d, lanes), which XLA vectorises two to three
times better than (lanes, d). Batches are cut into chunks of a fixed length, so that a new batch
length compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from hjbkit.runtime.threads import on_all_cores

type Array = Any
"""A NumPy or a JAX array, traced or not."""

P = ParamSpec("P")
T = TypeVar("T")

FEW_LANES, MANY_LANES = 4, 2048
FEW_ROWS = 8
"""XLA fuses arithmetic on this many rows best when it is written out; on more, it compiles too slowly."""
# Without its barriers, XLA computes a whole Runge-Kutta step again for each of its results.
_FAST_TO_RUN = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cse_barrier_expander"}
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 1}


def float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in double precision, leaving the user's JAX settings alone."""

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return scoped


def hot_loop[T](function: Callable[..., T], **settings: Any) -> Callable[..., T]:
    """`jax.jit` for outermost calls that run for longer than they take to compile."""
    return jax.jit(function, compiler_options=_FAST_TO_RUN, **settings)


def compiled[T](function: Callable[..., T], **settings: Any) -> Callable[..., T]:
    """`jax.jit` that compiles in about half the time, for code that runs up to a third slower."""
    nested = jax.jit(function, **settings)  # only the outermost call may have options
    outermost = jax.jit(function, compiler_options=_FAST_TO_RUN | _QUICK_TO_COMPILE, **settings)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if is_traced(*jax.tree.leaves(arguments)):
            return nested(*arguments)
        with jax.core.eval_context():
            return outermost(*arguments)

    return call


def quick_call(function: Callable[[Any, Array], Array], constants: Any) -> Callable[[np.ndarray], np.ndarray]:
    """`function(constants, vector)` in float64, for calls so small that passing the arguments is most of the work."""
    with jax.enable_x64(True), jax.core.eval_context():
        leaves, tree = jax.tree.flatten(jax.device_put(constants))
    flat = _flat(function, tree)

    def call(vector: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), jax.core.eval_context():
            return np.asarray(flat(vector, *leaves))

    return call


@functools.lru_cache(maxsize=64)
def _flat(function: Callable[[Any, Array], Array], tree: Any) -> Callable[..., Array]:
    options = _FAST_TO_RUN | _QUICK_TO_COMPILE
    return jax.jit(lambda vector, *leaves: function(tree.unflatten(leaves), vector), compiler_options=options)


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
