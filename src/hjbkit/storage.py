"""`load`, which picks a solution's representation by the file's tag."""

import os
from typing import Any

from hjbkit.arrays import float64
from hjbkit.errors import ProblemError
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.solution import files
from hjbkit.solution.representation import Representation
from hjbkit.solution.solution import Solution


@float64
def load(path: str | os.PathLike[str], problem: Problem | None = None, *, network: Any = None) -> Any:
    """Open the `Solution` or `ReturnDistribution` that `save` wrote. The file holds no code, and none is run.

    Values, gradients, errors, the report, plots and a grid's tabulated policy work as they are. With the
    `problem` that was solved, so does the rest. A network of your own needs a `network` built like it.
    """
    stored = files.read(path)
    outline, model = stored.outline, None if problem is None else require_problem(problem).model
    if problem is not None and (part := outline.difference(problem)):
        raise ProblemError(
            f"This problem differs in its `{part}` from the one that was solved for {path}. Pass that "
            "problem, or load the file without one."
        )
    own = {name: array for name, array in stored.arrays.items() if not name.startswith("returns_")}
    found: Representation
    if stored.kind == "grid":
        from hjbkit.grid.tables import Tables

        found = Tables.restore(own, outline.space, outline.sign, model)
    elif stored.kind == "network":
        from hjbkit.neural.trained import Trained

        # A file cannot hold a given policy, and the greedy one is not it.
        found = Trained.restore(own, outline, None if stored.evaluated else model, network)
    else:
        raise ProblemError(f"{path} holds a {stored.kind!r} solution, which needs a newer hjbkit.")
    solution = Solution(problem, found, stored.report, outline, stored.evaluated)
    if stored.returns is None:
        return solution
    from hjbkit.returns.verb import restore

    return restore(solution, stored.arrays, stored.returns)
