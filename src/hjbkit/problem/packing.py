"""Pickling the user's functions. They travel as bytecode, which would crash any other version of Python."""

import importlib.util
import pickletools
from typing import Any

import cloudpickle

from hjbkit.errors import ProblemError

BYTECODE = importlib.util.MAGIC_NUMBER


def pack(arguments: dict[str, Any]) -> bytes | str:
    """The pickle, or why there is none."""
    try:
        return cloudpickle.dumps(arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def unpack(packed: bytes, bytecode: bytes | None) -> dict[str, Any]:
    holds_code = b"CodeType" in packed
    if holds_code and not (_looks_native(packed) if bytecode is None else bytecode == BYTECODE):
        raise ProblemError(
            "This problem was pickled by another version of Python, whose functions cannot run in this one. Build it "
            "again here. To move a solution, use `save` there and `hk.load` here."
        )
    return cloudpickle.loads(packed)


def _looks_native(packed: bytes) -> bool:
    """Every function opens with an instruction whose bytes no earlier Python has."""
    opening = (lambda: None).__code__.co_code[:4]
    return any(isinstance(item, bytes) and opening in item[:16] for _, item, _ in pickletools.genops(packed))
