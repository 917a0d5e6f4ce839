"""`load`, which picks a solution's representation by the file's tag."""

import os
import pkgutil
from typing import Any

from hjbkit.errors import ProblemError
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.settings import float64
from hjbkit.solution import files
from hjbkit.solution.solution import restored
lazy from hjbkit.returns.verb import restore

KINDS = {"grid": "hjbkit.grid.tables:Tables", "network": "hjbkit.neural.trained:Trained"}


@float64
def load(path: str | os.PathLike[str], problem: Problem | None = None, *, network: Any = None) -> Any:
    """Open the `Solution` or `ReturnDistribution` that `save` wrote. The file holds no code, and none is run.

    Values, gradients, errors, the report, plots and a grid's tabulated policy work as they are. With the
    `problem` that was solved, so does the rest. A network of your own needs a `network` built like it.
    """
    stored = files.read(path)
    if problem is not None and (part := stored.outline.difference(require_problem(problem))):
        raise ProblemError(
            f"This problem differs in its `{part}` from the one that was solved for {path}. Pass that "
            "problem, or load the file without one."
        )
    own = {name: array for name, array in stored.arrays.items() if not name.startswith("returns_")}
    if stored.kind not in KINDS:
        raise ProblemError(f"{path} holds a {stored.kind!r} solution, which needs a newer hjbkit.")
    kind = pkgutil.resolve_name(KINDS[stored.kind])
    solution = restored(problem, kind, own, network, stored.report, stored.outline, stored.evaluated)
    if stored.returns is None:
        return solution
    return restore(solution, stored.arrays, stored.returns)
