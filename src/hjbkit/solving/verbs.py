"""`solve` and `evaluate`."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from hjbkit.errors import ProblemError
from hjbkit.grid.solver import MOST_STATES, Grid
from hjbkit.model.model import Model
from hjbkit.model.probing import landmarks, require_defined
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.threads import long_call
from hjbkit.solution.solution import Solution
lazy from hjbkit.neural.solver import Neural


@runtime_checkable
class Solver(Protocol):
    def run(self, problem: Problem, model: Model) -> Solution: ...


@long_call
def solve(problem: Problem, solver: Solver | None = None) -> Solution:
    """The optimal value function and policy: by default from `Grid` up to four states, and `Neural` above."""
    return _solver(require_problem(problem), solver).run(problem, problem.model)


@long_call
def evaluate(problem: Problem, policy: Any, solver: Solver | None = None, *, stop: Any = None) -> Solution:
    """The value of a given policy: `solution.policy`, a model function of the state, or a constant.

    `stop(x)` is true where to stop. Without it, a solution's policy stops by its own rule, and any other never.
    """
    model = require_problem(problem).closed_loop(policy, stop)
    require_defined(model, landmarks(model))
    return _solver(problem, solver).run(problem, model)


def default_solver(problem: Problem) -> Callable[..., Solver]:
    return Grid if len(problem.states) <= MOST_STATES else Neural


def require_solver(solver: Any) -> None:
    if solver is not None and (isinstance(solver, type) or not isinstance(solver, Solver)):
        raise ProblemError(f"`solver` must be a solver such as hk.Grid() or hk.Neural(), not {solver!r:.80}.")


def _solver(problem: Problem, solver: Any) -> Solver:
    require_solver(solver)
    return solver or default_solver(problem)()
