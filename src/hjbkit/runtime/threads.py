"""Work in other threads: to use all cores, and to keep the main thread free for Ctrl-C."""

import atexit
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from hjbkit.runtime.settings import with_callers_settings

CORES = os.process_cpu_count() or 1

_cancelled: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("cancelled", default=())
"""A flag for each call that this thread works for."""
_unfinished: set[Future[Any]] = set()


def raise_if_cancelled() -> None:
    """Iterations call this, so that work ends once nobody waits for it."""
    if any(flag.is_set() for flag in _cancelled.get()):
        raise KeyboardInterrupt


def on_all_cores[T](function: Callable[[Any], T], jobs: Iterable[Any], threads: int = CORES) -> list[T]:
    raise_if_cancelled()
    jobs = list(jobs)
    if len(jobs) == 1:
        return [function(jobs[0])]
    pool = ThreadPoolExecutor(threads)
    flag = threading.Event()
    try:
        return list(pool.map(_for_another_thread(function, flag), jobs))
    finally:
        flag.set()
        pool.shutdown(wait=False, cancel_futures=True)  # an error or Ctrl-C waits for no job


def in_background(function: Callable[..., Any], *arguments: Any) -> None:
    """For work that only fills caches, so that its result and its errors can be dropped."""
    _start(functools.partial(_for_another_thread(function), *arguments))


def long_call[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` under hjbkit's own settings, and lets Ctrl-C end the call at once.

    Python handles a signal only between its own instructions, and compiling or factorising is one of them
    for many seconds. So the main thread just waits, and the work ends at its next `raise_if_cancelled`.
    """

    @functools.wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        flag = threading.Event()
        work = functools.partial(_for_another_thread(function, flag), *args, **kwargs)
        if threading.current_thread() is not threading.main_thread() or sys.gettrace() or sys.getprofile():
            return work()  # debuggers and profilers follow one thread
        thread, outcome = _start(work)
        try:
            while not outcome.done():
                thread.join(0.1)  # Windows delivers no signal during an endless wait
        finally:
            flag.set()
        return outcome.result()

    return waiting


def _for_another_thread[**P, T](function: Callable[P, T], *flags: threading.Event) -> Callable[P, T]:
    """With this thread's settings and context, to be cancelled with it or by one of the `flags`."""
    scoped = with_callers_settings(function)
    context = contextvars.copy_context()
    context.run(_cancelled.set, _cancelled.get() + flags)
    return lambda *args, **kwargs: context.copy().run(scoped, *args, **kwargs)


def _start[T](work: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    _unfinished.add(outcome)
    outcome.add_done_callback(_unfinished.discard)
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, outcome


@atexit.register
def _finish() -> None:
    """Python would abort if it were torn down under a thread that is compiling."""
    wait(list(_unfinished), timeout=60)
