"""`load`, which picks a solution's representation by the file's tag."""

import os

from hjbkit.errors import ProblemError
from hjbkit.grid.tables import Tables
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.solution import files
from hjbkit.solution.solution import Solution

_RESTORERS = {Tables.kind: Tables.restore}


def load(path: str | os.PathLike[str], problem: Problem | None = None) -> Solution:
    """Open a file from `Solution.save`. It holds no code, and none is run.

    Values, gradients, errors, the report, plots and the tabulated policy work as they are. With
    the `problem` that was solved, so do `residual`, trajectories and the policy's look-ahead.
    """
    stored = files.read(path)
    if stored.kind not in _RESTORERS:
        raise ProblemError(f"{path} holds a {stored.kind!r} solution, which needs a newer hjbkit.")
    outline = stored.outline
    if problem is not None and (part := outline.difference(require_problem(problem))):
        raise ProblemError(
            f"This problem differs in its `{part}` from the one that was solved for {path}. Pass that "
            "problem, or load the file without one."
        )
    representation = _RESTORERS[stored.kind](
        stored.arrays, outline.space, outline.sign, problem.model if problem else None
    )
    return Solution(problem, representation, stored.report, outline, stored.evaluated)
