"""The line or plane of the window that a figure shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.problem.arguments import as_finite
from hjbkit.problem.axis import Axis
from hjbkit.solution.outline import Outline


@dataclass(frozen=True)
class View:
    outline: Outline
    shown: list[int]
    anchor: np.ndarray  # a state on the slice
    t: float
    regimes: list[int]  # one for a map, any number for curves
    fineness: float = 1.0

    @classmethod
    def of(cls, outline: Outline, at: Mapping[str, float], t: float, regime: int | None, through: bool = False) -> View:
        """Shows the first two axes that `at` leaves free, and holds the others at their middle.

        If `at` is a whole state, a view `through` it shows the first two axes.
        """
        names = [axis.name for axis in outline.states]
        for name in at.keys() - names:
            raise unknown_word("An axis in `at`", name, names)
        shown = [k for k, name in enumerate(names) if name not in at][:2] or list(range(len(names) * through))[:2]
        if not shown:
            raise ProblemError("`at` fixes every axis. Leave one or two free to draw along.")
        anchor = [as_finite(f"`at[{a.name!r}]`", at.get(a.name, along(a, 3)[1])) for a in outline.states]
        regimes = list(range(outline.regimes)) if regime is None and len(shown) == 1 else [regime or 0]
        return cls(outline, shown, np.array(anchor), as_finite("`t`", t), regimes)

    @property
    def axes(self) -> list[Axis]:
        return [self.outline.states[k] for k in self.shown]

    @property
    def is_map(self) -> bool:
        return len(self.shown) == 2

    @property
    def caption(self) -> str:
        fixed = [f"{a.name} = {self.anchor[k]:.3g}" for k, a in enumerate(self.outline.states) if k not in self.shown]
        if len(fixed) > 3:
            moved = [k for k, a in enumerate(self.outline.states) if self.anchor[k] != along(a, 3)[1]]
            fixed = [f"{self.outline.states[k].name} = {self.anchor[k]:.3g}" for k in moved[:2]]
            fixed.append("..." if len(moved) > 2 else "the middle of the other axes")
        fixed += [f"t = {self.t:g}"] * (self.outline.horizon < np.inf)
        fixed += [f"regime {self.regimes[0]}"] * (len(self.regimes) < self.outline.regimes)
        return " at " + ", ".join(fixed) if fixed else ""

    def mesh(self, count: int | None = None) -> np.ndarray:
        """States to draw on, or `count` a side to start from. The first shown axis is last, as in images."""
        fine = 801 if not self.is_map else 321 if len(self.anchor) <= 4 else 65
        lines = [
            along(a, 2 * count + 1)[1::2] if count else along(a, round(fine * (self.fineness if self.is_map else 1)))
            for a in self.axes
        ]
        x = np.tile(self.anchor, (*map(len, lines), 1))
        x[..., self.shown] = np.stack(np.meshgrid(*lines), axis=-1)
        return x

    @property
    def coordinates(self) -> np.ndarray:
        return np.moveaxis(self.mesh()[..., self.shown], -1, 0)

    def sample(self, query: Callable[..., Any]) -> np.ma.MaskedArray:
        """The query on the mesh in each regime, masked where it is infinite."""
        result = np.array([query(self.mesh(), self.t, regime) for regime in self.regimes], dtype=float)
        return np.ma.array(np.nan_to_num(result, posinf=0, neginf=0), mask=~np.isfinite(result))


def along(axis: Axis, count: int) -> np.ndarray:
    return (np.geomspace if axis.scale == "log" else np.linspace)(axis.low, axis.high, count)
