"""The one result type of every solver."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
lazy import xarray
lazy from matplotlib.figure import Figure

from hjbkit.model.scales import scales
from hjbkit.problem.normal_form import require_timeless
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.settings import float64
from hjbkit.solution.answers import Answers
from hjbkit.solution.candidate import Candidate
from hjbkit.solution.outline import Outline
from hjbkit.solution.report import Report
lazy from hjbkit.solution.export import to_dataset
lazy from hjbkit.solution.figures import draw
lazy from hjbkit.solution.files import write


class Solution(Answers):
    """A value function, the policy that earns it, and how far they can be trusted.

    Queries take states of shape (..., d), where the last axis is optional if d = 1, and return NumPy
    arrays. A state outside the window is an error, or NaN if it is traced by JAX.
    """

    @classmethod
    @float64
    def from_function(cls, problem: Problem, value: Callable[..., Any]) -> Solution:
        """Wrap a candidate `value(x)`, written like a model function. Its policy is the greedy one."""
        function = require_problem(problem).binder.bind("value", value)
        model = problem.model
        require_timeless(model, {"value": function})
        candidate = Candidate(model, function, model.space, model.horizon, scales(model).crossing_time)
        return cls(problem, candidate, Report(method="given function", size=0, seconds=0.0, error=np.inf))

    def plot(
        self, *panels: str, at: Mapping[str, float] | None = None, t: float = 0.0, regime: int | None = None
    ) -> Figure:
        """Draw panels among "value", "policy", "trajectories", "residual" and "error".

        Above two dimensions, `at` gives the values of the axes to hold fixed, by name. A map shows
        the time `t` and one `regime`; curves show all regimes unless one is named.
        """
        return draw(self, panels, at, t, regime)

    def to_xarray(self) -> xarray.Dataset:
        """The value, its error and the policy on the window's nodes, with the axes as coordinates."""
        return to_dataset(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NetCDF file for `hk.load`. An earlier file stays whole if this fails."""
        write(self, path)

    def with_problem(self, problem: Problem | None) -> Solution:
        """As if saved, and loaded with the problem that was solved or without it."""
        return restored(problem, *self._parts())

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.problem, *self._parts())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: Any) -> Self:
        return self.__copy__()  # no part of it ever changes

    def _parts(self) -> tuple[Any, ...]:
        found: Any = self.representation
        arrays = {name: array for name, (_, array) in found.variables(self.outline.sign).items()}
        return type(found), arrays, found.network, self.report, self.outline, self.evaluated

    def __repr__(self) -> str:
        names = ", ".join(self.outline.space.names)
        report = self.report
        return f"<hjbkit.Solution over {names}: {report.method}, error {report.error:.1e}>"


@float64
def restored(
    problem: Problem | None,
    kind: Any,
    arrays: dict[str, np.ndarray],
    network: Any,
    report: Report,
    outline: Outline,
    evaluated: bool,
) -> Solution:
    """From the arrays of a representation of this `kind`."""
    # They cannot hold a given policy, and a network's greedy one is not it.
    model = None if problem is None or (evaluated and kind.kind == "network") else problem.model
    return Solution(problem, kind.restore(arrays, outline, model, network), report, outline, evaluated)
