"""Checks of the arguments that users pass."""

import dataclasses
import operator
from typing import Any, Self

import numpy as np

from hjbkit.errors import ProblemError, unknown_word


def as_array(what: str, value: Any) -> np.ndarray:
    """A float64 copy of `value`."""
    try:
        if np.asarray(value).dtype.kind not in "biuf":
            raise TypeError
        return np.array(value, dtype=float)
    except TypeError, ValueError:
        raise ProblemError(f"{what} must be a real number or a regular array of them, not {value!r:.80}.") from None


def as_finite(what: str, value: Any) -> float:
    array = as_array(what, value)
    if array.size != 1 or not np.isfinite(array).all():
        raise ProblemError(f"{what} must be one finite number, not {value!r:.80}.")
    return array.item()


def as_positive(what: str, value: Any) -> float:
    number = as_finite(what, value)
    if number <= 0:
        raise ProblemError(f"{what} must be positive, not {number:g}.")
    return number


def as_count(what: str, value: Any, least: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise ProblemError(f"{what} must be an integer, not {value!r:.80}.") from None
    if count < least:
        raise ProblemError(f"{what} must be at least {least}, not {count}.")
    return count


class KnownKeywords:
    """Gives a dataclass a helpful error for a misspelt keyword."""

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls) if field.init]  # type: ignore[arg-type]
        for keyword in keywords.keys() - known:
            raise unknown_word(f"A keyword of `{cls.__name__}`", keyword, known)
        return super().__new__(cls)
