"""The result of `return_distribution`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hjbkit.returns.answers import LawAnswers
lazy from hjbkit.returns.figures import draw
lazy from hjbkit.returns.own_residual import own_residual
lazy from hjbkit.solution.files import write


class ReturnDistribution(LawAnswers):
    """The law of the discounted return that a solution's policy earns, in the user's sign.

    States are passed as to a `Solution`. A `level` or a return `z` broadcasts against their batch. Where the
    value is infinite, so is the return.
    """

    def residual(self, x: Any, z: Any = None, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The statistical HJB residual at the return `z`, or its root mean square over the law's deciles."""
        return own_residual(self, x, z, t, regime)

    def plot(
        self,
        *panels: str,
        at: Mapping[str, float] | None = None,
        level: float = 0.05,
        t: float = 0.0,
        regime: int | None = None,
    ) -> Figure:
        """Draw panels among "fan", "density", "cdf", "std" and "cvar", with the risk at this `level`.

        "density" and "cdf" show the state `at`, whose missing axes are at their middle. The others cross the window.
        """
        return draw(self, panels, at or {}, level, t, regime)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NetCDF file for `hk.load`, which holds the solution too."""
        form = {"name": type(self.representation).__name__, **dataclasses.asdict(self.representation)}
        described = {"kind": self.law.kind, "representation": form, "report": dataclasses.asdict(self.report)}
        write(self.solution, path, self.law.variables(), described)

    def __repr__(self) -> str:
        names = ", ".join(self.solution.outline.space.names)
        return f"<hjbkit.ReturnDistribution over {names}: {self.report.method}, error {self.report.error:.1e}>"
