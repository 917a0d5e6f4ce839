"""How much memory one solve may take."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

sharers = contextvars.ContextVar("sharers", default=1)
"""How many solves run side by side on this machine."""


def default_memory() -> float:
    """In bytes: this solve's share of half of what the machine or the container has."""
    return min([psutil.virtual_memory().total, *container_limits()]) / 2 / sharers.get()


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of the process's control groups and of their parents, in both of Linux's layouts."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            innermost = PurePosixPath(group.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
