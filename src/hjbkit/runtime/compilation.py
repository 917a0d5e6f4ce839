"""How code is compiled, by JAX and by Numba, and how much of it is kept."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy import numba

from hjbkit.runtime.arrays import Array, is_traced
from hjbkit.runtime.devices import devices
from hjbkit.runtime.processes import require_own_threads
from hjbkit.runtime.settings import float64
from hjbkit.runtime.threads import raise_if_cancelled

MOST_PROGRAMS = 128
"""A compiled program takes up to some 300 of the 65,530 memory maps that Linux allows a process."""

_programs = itertools.count(1)
_jitted: weakref.WeakSet[Any] = weakref.WeakSet()


def compiler_options(platform: str, quick: bool) -> dict[str, Any]:
    """Only the CPU's compiler knows these."""
    if platform != "cpu":
        return {}
    # Without its barriers, XLA computes a whole Runge-Kutta step again for each of its results.
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cse_barrier_expander"}
    return options | ({"xla_backend_optimization_level": 1} if quick else {})


def compiled[T](function: Callable[..., T], quick: bool = True, **settings: Any) -> Callable[..., T]:
    """`jax.jit`. A `quick` compilation takes about half the time, for code that runs up to a third slower."""
    nested = jax.jit(function, **settings)  # only the outermost call may have options
    _jitted.add(nested)
    outermost = functools.cache(lambda platform: _outermost(function, platform, quick, **settings))

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if is_traced(*jax.tree.leaves(arguments)):
            return nested(*arguments)
        raise_if_cancelled()
        require_own_threads()
        with jax.core.eval_context():
            return outermost(devices()[0].platform)(*arguments)

    return call


def hot_loop[T](function: Callable[..., T], **settings: Any) -> Callable[..., T]:
    """For calls that run for longer than they take to compile."""
    return compiled(function, quick=False, **settings)


def quick_call(function: Callable[[Any, Array], Array], constants: Any) -> Callable[[np.ndarray], np.ndarray]:
    """`function(constants, vector)` in float64, for calls so small that passing the arguments is most of the work."""
    require_own_threads()
    with jax.enable_x64(True), jax.core.eval_context():
        leaves, tree = jax.tree.flatten(jax.device_put(constants))
    flat = _flat(function, tree, devices()[0].platform)

    def call(vector: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), jax.core.eval_context():
            return np.asarray(flat(vector, *leaves))

    return call


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _flat(function: Callable[[Any, Array], Array], tree: Any, platform: str) -> Callable[..., Array]:
    return _outermost(float64(lambda vector, *leaves: function(tree.unflatten(leaves), vector)), platform, True)


def _outermost[T](function: Callable[..., T], platform: str, quick: bool, **settings: Any) -> Callable[..., T]:
    @functools.wraps(function)
    def counted(*arguments: Any) -> T:
        """This runs once for each program, when it is traced."""
        if next(_programs) % MOST_PROGRAMS == 0:
            for other in list(_jitted):
                other.clear_cache()
        return function(*arguments)

    jitted = jax.jit(counted, compiler_options=compiler_options(platform, quick), **settings)
    _jitted.add(jitted)
    return jitted


def kernel(function: Callable[..., Any]) -> Any:
    """A sequential loop, compiled by Numba. It is kept on disk if there is a folder to write to."""
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


def inline(function: Callable[..., Any]) -> Any:
    """A part of a `kernel`."""
    return numba.njit(function, inline="always", error_model="numpy")
