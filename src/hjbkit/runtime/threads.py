"""Work in other threads: to use all cores, and to keep the main thread free for Ctrl-C."""

import atexit
import contextlib
import contextvars
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SETTINGS = jax.default_device, jax.default_matmul_precision, jax.debug_nans, jax.log_compiles
OWNER = os.getpid()
"""The process that has JAX's threads. A forked copy has lost them, and would hang."""


def on_all_cores[T](function: Callable[[Any], T], jobs: Iterable[Any], threads: int = CORES) -> list[T]:
    jobs = list(jobs)
    if len(jobs) == 1:
        return [function(jobs[0])]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(_as_here(function), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # an error or Ctrl-C waits for no job


def in_background(function: Callable[..., Any], *arguments: Any) -> None:
    """For work that only fills caches, so that its result and its errors can be dropped."""
    _start(functools.partial(_as_here(function), *arguments))


def long_call[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` in double precision, and lets Ctrl-C end the call at once.

    Python handles a signal only between its own instructions, and compiling or factorising is one of them
    for many seconds. So the main thread just waits, and the work is dropped at its next instruction.
    """

    @functools.wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(_as_here(function), *args, **kwargs)
        if threading.current_thread() is not threading.main_thread() or sys.gettrace() or sys.getprofile():
            return work()  # debuggers and profilers follow one thread
        thread, outcome = _start(work)
        try:
            while not outcome.done():
                thread.join(0.1)
        except BaseException:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
            )
            raise
        return outcome.result()

    return waiting


def _as_here[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """In float64, and with the calling thread's other settings: JAX keeps them by thread."""
    settings = [(setting, setting.value) for setting in SETTINGS]

    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True), contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return scoped


_unfinished: set[Future[Any]] = set()


def _start[T](work: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    _unfinished.add(outcome)
    outcome.add_done_callback(_unfinished.discard)
    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    thread.start()
    return thread, outcome


@atexit.register
def _finish() -> None:
    """Python would abort if it were torn down under a thread that is compiling."""
    wait(list(_unfinished), timeout=60)
