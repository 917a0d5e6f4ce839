"""The sets that a control is chosen from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.problem.arguments import as_array, as_count, as_positive


@dataclass(frozen=True, eq=False)
class Choices:
    """A finite set of scalar or vector controls. They may be switched arbitrarily fast."""

    values: Any

    def __post_init__(self) -> None:
        values = as_array("`Choices`", self.values)
        if values.ndim not in (1, 2) or values.size == 0:
            raise ProblemError(
                "`Choices` takes a non-empty list of numbers, or of vectors of one length, as in "
                f"Choices([-1, 1]); it got the shape {values.shape}."
            )
        if not np.isfinite(values).all():
            raise ProblemError(f"Every control in `Choices` must be finite: {values.tolist()!r:.80}.")
        values.flags.writeable = False
        object.__setattr__(self, "values", values)


@dataclass(frozen=True, eq=False)
class Box:
    """Continuous controls between two bounds: numbers, vectors, or model functions of the state.

    A bound may be infinite.
    """

    low: Any
    high: Any

    def __post_init__(self) -> None:
        for side in ("low", "high"):
            if callable(bound := getattr(self, side)):
                continue
            if isinstance(bound, list | tuple) and any(map(callable, bound)):
                raise ProblemError(f"`{side}` of `Box` holds functions. Give one function that returns all bounds.")
            bound = as_array(f"`{side}` of `Box`", bound)
            if bound.ndim > 1 or bound.size == 0 or np.isnan(bound).any():
                raise ProblemError(f"`{side}` of `Box` must be a number or a vector without NaN, not {bound.tolist()}.")
            bound.flags.writeable = False
            object.__setattr__(self, side, bound)


@dataclass(frozen=True)
class Ball:
    """Continuous controls of `dim` components whose length is at most `radius`."""

    radius: float
    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", as_positive("`radius` of `Ball`", self.radius))
        object.__setattr__(self, "dim", as_count("`dim` of `Ball`", self.dim))
