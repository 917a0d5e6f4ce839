"""The sets that a control is chosen from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.problem.numbers import as_array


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

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `u` in model functions."""
        return self.values.shape[1:]
