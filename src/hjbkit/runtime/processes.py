"""Forked processes. They have lost JAX's threads and would hang, so a fresh process works for them."""

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

lazy import loky
lazy import psutil

from hjbkit.errors import Error

_OWNER = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _OWNER


def require_own_threads() -> None:
    if is_forked():
        raise Error(
            "This process was forked from one that had used JAX, which cannot run here. Use hk.sweep, or start "
            "processes with multiprocessing.get_context('spawn')."
        )


def in_fresh_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """Always in the same one, which lives as long as this one does."""
    try:
        return _helper().submit(function, *arguments).result()
    except BrokenExecutor:
        _helper.cache_clear()
        raise Error("Its process died, perhaps for lack of memory.") from None


@functools.cache
def _helper() -> Any:
    """Loky, unlike `multiprocessing`, does not run the user's script again."""
    multiprocessing.current_process().daemon = False  # a daemon may have no child, lest it be orphaned
    return loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=[os.getpid()])


def _end_with(parent: int) -> None:
    def watch() -> None:
        psutil.Process(parent).wait()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
