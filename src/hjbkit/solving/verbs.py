"""`solve` and `evaluate`."""

from typing import Any

from hjbkit.arrays import float64
from hjbkit.errors import ProblemError
from hjbkit.grid.solver import Grid
from hjbkit.problem.probing import landmarks, require_defined
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.solution.solution import Solution


@float64
def solve(problem: Problem, solver: Grid | None = None) -> Solution:
    """The optimal value function and policy."""
    return _solver(solver).run(problem, require_problem(problem).model)


@float64
def evaluate(problem: Problem, policy: Any, solver: Grid | None = None, *, stop: Any = None) -> Solution:
    """The value of a given policy: `solution.policy`, a model function of the state, or a constant.

    `stop(x)` is true where to stop. Without it, a solution's policy stops by its own rule, and any other never.
    """
    model = require_problem(problem).closed_loop(policy, stop)
    require_defined(model, landmarks(model))
    return _solver(solver).run(problem, model)


def _solver(solver: Any) -> Grid:
    if not isinstance(solver, Grid | None):
        raise ProblemError(f"`solver` must be a solver such as hk.Grid(), not {solver!r:.80}.")
    return solver or Grid()
