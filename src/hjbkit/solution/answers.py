"""What a solution answers. Figures, datasets and files are made from this alone."""

from typing import Any

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.arrays import Array
from hjbkit.solution.outline import Outline
from hjbkit.solution.queries import Policy, ask
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Representation
from hjbkit.solution.residual import residual


class Answers:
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

    def value(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The value; infinitely bad where no path is feasible or every path costs without end."""
        return ask(self.outline, lambda state: self.outline.sign * self.representation.value(state) + 0.0, x, t, regime)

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
            return self.outline.sign * residual(model, self.representation, state, crossing_time, self.evaluated)

        return ask(self.outline, query, x, t, regime)

    def should_stop(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """Whether to take the `stop` payoff now. Like the policy, it answers past open faces too."""
        return ask(self.outline, self.representation.stops, x, t, regime, past_open=True) > 0

    def require_problem(self, need: str) -> Problem:
        if self.problem is None:
            raise ProblemError(f"`{need}` needs the model's code. Pass the problem: hk.load(path, problem).")
        return self.problem
