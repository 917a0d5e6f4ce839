"""Everything that hjbkit raises."""

import difflib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """Base of all hjbkit errors."""


class ProblemError(Error, ValueError):
    """A model, an argument or a file cannot be used as it is."""


class ConvergenceError(Error):
    """An iteration did not settle."""


class AccuracyError(Error):
    """The accuracy asked for was not reached. `solution` is the best that was found."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


def unknown_word(what: str, word: object, known: Iterable[str]) -> ProblemError:
    known = list(known)
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return ProblemError(f"{what} is {word!r}, which is not one of {', '.join(map(repr, known))}.{guess}")
