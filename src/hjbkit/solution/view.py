"""The line or plane of the window that a figure shows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.problem.axis import Axis
from hjbkit.problem.numbers import as_finite


@dataclass(frozen=True)
class View:
    states: tuple[Axis, ...]
    shown: list[int]
    anchor: np.ndarray  # a state on the slice

    @classmethod
    def of(cls, states: tuple[Axis, ...], at: Mapping[str, float]) -> "View":
        """Shows the first two axes that `at` leaves free, and holds the others at their middle."""
        names = [axis.name for axis in states]
        for name in at.keys() - names:
            raise unknown_word("An axis in `at`", name, names)
        shown = [k for k, name in enumerate(names) if name not in at][:2]
        if not shown:
            raise ProblemError("`at` fixes every axis. Leave one or two free to draw along.")
        anchor = [as_finite(f"`at[{a.name!r}]`", at.get(a.name, along(a, 3)[1])) for a in states]
        return cls(states, shown, np.array(anchor))

    @property
    def axes(self) -> list[Axis]:
        return [self.states[k] for k in self.shown]

    @property
    def caption(self) -> str:
        fixed = [f"{a.name} = {self.anchor[k]:.3g}" for k, a in enumerate(self.states) if k not in self.shown]
        return " at " + ", ".join(fixed) if fixed else ""

    def mesh(self, count: int, inset: bool = False) -> np.ndarray:
        """States (count, d) or (count, count, d), with the first shown axis last, as images have it."""
        lines = [along(axis, 2 * count + 1)[1::2] if inset else along(axis, count) for axis in self.axes]
        x = np.tile(self.anchor, (*[count] * len(lines), 1))
        x[..., self.shown] = np.stack(np.meshgrid(*lines), axis=-1)
        return x


def along(axis: Axis, count: int) -> np.ndarray:
    return (np.geomspace if axis.scale == "log" else np.linspace)(axis.low, axis.high, count)
