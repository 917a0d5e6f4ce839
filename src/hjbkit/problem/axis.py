"""One coordinate of the state."""

from dataclasses import dataclass

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.problem.arguments import KnownKeywords, as_finite

ENDS = ("open", "exit", "reflect", "constrain", "periodic")
SCALES = ("linear", "log")


@dataclass(frozen=True)
class Axis(KnownKeywords):
    """A state coordinate, the window `[low, high]` of interest, and what happens at its faces.

    `ends` is one of these words, or a (low, high) pair of them:

    - `"open"`: the state goes on, and the answer is that of the unbounded problem.
    - `"exit"`: the process ends when it crosses, and pays `exit`.
    - `"reflect"`: a wall; outward motion is dropped.
    - `"constrain"`: controls that would cross are not allowed.
    - `"periodic"`: an angle.

    `scale="log"` spaces the grid, the figures and the error measure logarithmically.
    """

    name: str
    low: float
    high: float
    ends: str | tuple[str, str] = "open"
    scale: str = "linear"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ProblemError(f"An axis starts with its name, as in Axis('x', 0, 1), not {self.name!r}.")
        axis = f"axis {self.name!r}"
        for bound in ("low", "high"):
            object.__setattr__(self, bound, as_finite(f"`{bound}` of {axis}", getattr(self, bound)))
        if self.low >= self.high:
            raise ProblemError(
                f"The bounds of {axis} are reversed or equal: low={self.low:g} must be below high={self.high:g}."
            )
        if not isinstance(self.ends, str):
            if not isinstance(self.ends, tuple | list) or len(self.ends) != 2:
                raise ProblemError(f"`ends` of {axis} is one word or a (low, high) pair, not {self.ends!r}.")
            object.__setattr__(self, "ends", tuple(self.ends))
        for end in self.faces:
            if end not in ENDS:
                raise unknown_word(f"`ends` of {axis}", end, ENDS)
        if self.faces.count("periodic") == 1:
            raise ProblemError(f"Only one end of {axis} is periodic. Write ends='periodic' for both.")
        if self.scale not in SCALES:
            raise unknown_word(f"`scale` of {axis}", self.scale, SCALES)
        if self.scale == "log" and self.low <= 0:
            raise ProblemError(f"The log {axis} needs a positive `low`, not {self.low:g}.")
        if self.scale == "log" and "periodic" in self.faces:
            raise ProblemError(f"The periodic {axis} cannot have a log scale.")

    @property
    def faces(self) -> tuple[str, str]:
        """The kind of the low face and of the high face."""
        return (self.ends, self.ends) if isinstance(self.ends, str) else self.ends
