"""The JAX settings that hjbkit works under. The user's own are left alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Double precision, and NumPy's rules for mixing types and ranks."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` under `own_settings`."""
    return own_settings()(function)


def with_callers_settings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For another thread, as JAX keeps its settings by thread."""
    passed_on = jax.default_device, jax.default_matmul_precision, jax.debug_nans, jax.log_compiles
    settings = [functools.partial(setting, setting.value) for setting in passed_on]

    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with own_settings(), contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return function(*args, **kwargs)

    return scoped
