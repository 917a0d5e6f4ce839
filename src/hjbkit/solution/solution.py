"""The one result type of every solver."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hjbkit.arrays import Array, float64, map_lanes, namespace
from hjbkit.errors import ProblemError
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.process.hamiltonian import residual
from hjbkit.solution.candidate import Candidate
from hjbkit.solution.outline import Outline
from hjbkit.solution.queries import Policy, ask
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Representation

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


class Solution:
    """A value function, the policy that earns it, and how far they can be trusted.

    Queries take states of shape (..., d), where the last axis is optional if d = 1, and return NumPy
    arrays. A state outside the window is an error, or NaN if it is traced by JAX.
    """

    def __init__(
        self,
        problem: Problem | None,
        representation: Representation,
        report: Report,
        outline: Outline | None = None,
        evaluated: bool = False,
    ) -> None:
        self.problem = problem
        """None if the solution was loaded without one."""
        self.representation = representation
        self.report = report
        self.outline = outline or Outline.of(require_problem(problem))
        self.evaluated = evaluated
        """Whether this is the value of a given policy, not the optimal one."""
        self.policy = Policy(self.outline, representation)

    @classmethod
    @float64
    def from_function(cls, problem: Problem, value: Callable[..., Any]) -> "Solution":
        """Wrap a candidate `value(x)`, written like a model function. Its policy is the greedy one."""
        candidate = Candidate(require_problem(problem).model, problem.bind("value", value))
        return cls(problem, candidate, Report(method="given function", size=0, seconds=0.0, error=np.inf))

    def value(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The value; infinitely bad where no path is feasible or every path costs without end."""
        return ask(self.outline.space, lambda y: self.outline.sign * self.representation.value(y) + 0.0, x)

    def gradient(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The value's gradient, (..., d); zero where the value is infinite."""
        space = self.outline.space

        def query(y: Array) -> Array:
            return self.outline.sign * self.representation.gradient(y) / space.stretch(y)

        return ask(space, query, x, (space.dim,))

    def error(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The estimated absolute error of `value`."""
        return ask(self.outline.space, self.representation.error, x)

    def residual(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """What is left of the HJB equation; zero in the target and where the value is infinite."""
        model, found = self._model("residual"), self.representation

        def query(y: Array) -> Array:
            value = found.value(y)
            u = found.tabulated_control(y) if self.evaluated else None
            left = map_lanes(functools.partial(residual, model), y, value, found.gradient(y), u)
            return namespace(y).where(value > -np.inf, self.outline.sign * left, 0)

        return ask(self.outline.space, query, x)

    def should_stop(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """Whether to stop at will, which a problem without a `stop` payoff never does."""
        return ask(self.outline.space, lambda y: 0 * y[0], x) > 0

    def plot(self, *panels: str, at: Mapping[str, float] | None = None) -> "Figure":
        """Draw panels among "value", "policy", "trajectories", "residual" and "error".

        Above two dimensions, `at` gives the values of the axes to hold fixed, by name.
        """
        from hjbkit.solution.figures import draw

        return draw(self, panels, at)

    def to_xarray(self) -> "xarray.Dataset":
        """The value, its error and the policy on the window's nodes, with the axes as coordinates."""
        from hjbkit.solution.export import to_dataset

        return to_dataset(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NetCDF file for `hk.load`. An earlier file stays whole if this fails."""
        from hjbkit.solution.files import write

        write(self, path)

    def __repr__(self) -> str:
        names, report = ", ".join(self.outline.space.names), self.report
        return f"<hjbkit.Solution over {names}: {report.method}, error {report.error:.1e}>"

    def _model(self, need: str) -> Any:
        if self.problem is None:
            raise ProblemError(f"`{need}` needs the model's code. Pass the problem: hk.load(path, problem).")
        return self.problem.model
