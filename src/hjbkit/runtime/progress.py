"""Showing the solvers' log messages on a terminal."""

import contextlib
import logging
from collections.abc import Iterator

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("hjbkit")


class _Display(logging.Handler):
    def __init__(self, title: str) -> None:
        super().__init__()
        console = Console(stderr=True)
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        hidden = not (console.is_terminal or console.is_jupyter)
        # What the user prints meanwhile goes where it would, and is not read as markup.
        self.bar = Progress(
            *columns, console=console, transient=True, disable=hidden, redirect_stdout=False, redirect_stderr=False
        )
        self.title, self.task = title, self.bar.add_task(title, total=None)

    def emit(self, record: logging.LogRecord) -> None:
        self.bar.update(self.task, description=f"{self.title}: {record.getMessage()}")


@contextlib.contextmanager
def showing_progress(title: str) -> Iterator[None]:
    """Shows the time so far and the latest message, unless an outer call does so already."""
    if any(isinstance(handler, _Display) for handler in log.handlers):
        yield
        return
    display = _Display(title)
    level = log.level
    if not display.bar.disable:
        log.setLevel(logging.INFO)
    log.addHandler(display)
    try:
        with display.bar:
            yield
    finally:
        log.removeHandler(display)
        log.setLevel(level)
