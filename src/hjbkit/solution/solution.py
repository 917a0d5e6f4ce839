"""The one result type of every solver."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.problem.normal_form import require_timeless
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.arrays import Array, float64
from hjbkit.solution.candidate import Candidate
from hjbkit.solution.outline import Outline
from hjbkit.solution.queries import Policy, ask
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Representation
from hjbkit.solution.residual import residual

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
    def from_function(cls, problem: Problem, value: Callable[..., Any]) -> Solution:
        """Wrap a candidate `value(x)`, written like a model function. Its policy is the greedy one."""
        functions = {"value": require_problem(problem).binder.bind("value", value)}
        require_timeless(problem.model, functions)
        model = problem.model.with_functions(functions)
        candidate = Candidate(model, model.space, model.horizon, scales(problem.model).crossing_time)
        return cls(problem, candidate, Report(method="given function", size=0, seconds=0.0, error=np.inf))

    def value(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The value; infinitely bad where no path is feasible or every path costs without end."""
        return ask(
            self.outline,
            lambda state: self.outline.sign * self.representation.value(state) + 0.0,
            x,
            t,
            regime,
        )

    def gradient(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The value's gradient, (..., d); zero where the value is infinite."""
        outline = self.outline

        def query(state: State) -> Array:
            return outline.sign * self.representation.gradient(state) / outline.space.stretch(state.y)

        return ask(outline, query, x, t, regime, (outline.space.dim,))

    def error(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The estimated absolute error of `value`."""
        return ask(self.outline, self.representation.error, x, t, regime)

    def residual(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """What is left of the HJB equation; zero in the target and where the value is infinite."""
        model = self.require_problem("residual").model
        with jax.ensure_compile_time_eval():
            crossing_time = scales(model).crossing_time

        def query(state: State) -> Array:
            return self.outline.sign * residual(
                model, self.representation, state, crossing_time, self.evaluated
            )

        return ask(self.outline, query, x, t, regime)

    def should_stop(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """Whether to take the `stop` payoff now. Like the policy, it answers past open faces too."""
        return ask(self.outline, self.representation.stops, x, t, regime, past_open=True) > 0

    def plot(
        self, *panels: str, at: Mapping[str, float] | None = None, t: float = 0.0, regime: int | None = None
    ) -> Figure:
        """Draw panels among "value", "policy", "trajectories", "residual" and "error".

        Above two dimensions, `at` gives the values of the axes to hold fixed, by name. A map shows
        the time `t` and one `regime`; curves show all regimes unless one is named.
        """
        from hjbkit.solution.figures import draw

        return draw(self, panels, at, t, regime)

    def to_xarray(self) -> xarray.Dataset:
        """The value, its error and the policy on the window's nodes, with the axes as coordinates."""
        from hjbkit.solution.export import to_dataset

        return to_dataset(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NetCDF file for `hk.load`. An earlier file stays whole if this fails."""
        from hjbkit.solution.files import write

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
        names, report = ", ".join(self.outline.space.names), self.report
        return f"<hjbkit.Solution over {names}: {report.method}, error {report.error:.1e}>"

    def require_problem(self, need: str) -> Problem:
        if self.problem is None:
            raise ProblemError(f"`{need}` needs the model's code. Pass the problem: hk.load(path, problem).")
        return self.problem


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
