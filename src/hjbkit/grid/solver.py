"""The grid solver as users see it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from hjbkit.errors import AccuracyError, ProblemError
from hjbkit.grid.deterministic import SemiLagrangian
from hjbkit.grid.estimate import node_errors
from hjbkit.grid.padding import Padding
from hjbkit.grid.refinement import DEFAULT_TOLERANCE, Refinement
from hjbkit.grid.tables import Tables
from hjbkit.problem.model import Model
from hjbkit.problem.numbers import as_count, as_positive
from hjbkit.problem.problem import Problem
from hjbkit.process.scales import scales
from hjbkit.solution.report import Report
from hjbkit.solution.solution import Solution

MOST_STATES = 4


@dataclass(frozen=True)
class Grid:
    """A monotone scheme on a grid of one to four dimensions, refined coarse to fine.

    - `tol`: refine until `report.error` is this small, or raise `AccuracyError`.
    - `points`: use this many nodes on each axis of the window; one number, or one per axis.
    - neither: aim for 1e-3 within a few seconds' worth of nodes, and report what was reached.

    `memory` is the most gigabytes that a solve may take, by default half of the machine's.
    """

    tol: float | None = None
    points: int | Sequence[int] | None = None
    memory: float | None = None

    def __post_init__(self) -> None:
        for name in ("tol", "memory"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_positive(f"`{name}`", getattr(self, name)))
        if self.points is not None:
            counts = tuple(as_count("`points`", count, least=3) for count in np.ravel(self.points).tolist())
            object.__setattr__(self, "points", counts if np.ndim(self.points) else counts[0])

    def run(self, problem: Problem, model: Model) -> Solution:
        """Solve `model`, which is the problem's own or its closed loop under a policy."""
        start, space = time.perf_counter(), problem.space
        if space.dim > MOST_STATES:
            raise ProblemError(f"Grid takes up to {MOST_STATES} states, and this problem has {space.dim}.")
        memory = self.memory * 1e9 if self.memory else psutil.virtual_memory().total / 2
        scheme = SemiLagrangian(model, scales(model))
        refinement = Refinement(scheme, self.tol or DEFAULT_TOLERANCE, memory, Padding.survey(space))
        if self.points is None:
            refinement.until_accurate(insist=self.tol is not None)
        else:
            refinement.up_to(self._cells(problem))
        _require_an_answer(model, refinement)

        level, found = refinement.levels[-1], refinement.found
        assert level.make_policy is not None
        tables = Tables.of(
            model, level.lattice, level.values, node_errors(refinement.levels, found), level.make_policy()
        )
        report = Report(
            method=f"grid, {scheme.name}",
            size=level.lattice.size,
            points=tuple(int(part.stop - part.start) for part in level.lattice.window),
            seconds=time.perf_counter() - start,
            error=found.error,
            order=found.order,
            truncation=found.truncation,
            infinite_share=float(np.mean(tables.value(space.sample(4096)) == -np.inf)),
        )
        solution = Solution(problem, tables, report, evaluated=model.has("policy"))
        if self.tol is not None and not found.error <= self.tol:
            raise AccuracyError(
                f"The estimated error is {found.error:.2g} on {report.size:,} nodes, and at the measured order "
                f"of {found.order:.2g} tol={self.tol:g} is out of reach of "
                f"{'these `points`' if self.points else f'{memory / 1e9:.1f} GB'}. Ask for a larger `tol`, or "
                "use this error's `.solution`.",
                solution,
            )
        return solution

    def _cells(self, problem: Problem) -> np.ndarray:
        space, points = problem.space, np.array(self.points, ndmin=1)
        if len(points) not in (1, space.dim) or points.max() >= 2**31:
            raise ProblemError(
                f"`points` is one number, or one for each of the {space.dim} axes, and must fit in memory; "
                f"got {self.points}."
            )
        return points[:, None] - ~space.faces("periodic")[0]


def _require_an_answer(model: Model, refinement: Refinement) -> None:
    level, found = refinement.levels[-1], refinement.found
    if level.edge and found.truncation > max(refinement.tolerance, found.discretisation):
        refinement.padding.require_room(level.edge.faces)
    if model.has("target") and not any(level.saw_target for level in refinement.levels):
        raise ProblemError(
            "No path on the grid reaches the target. Check that `target(x) <= 0` holds on a region that is "
            "wider than a cell and not far from the window."
        )
    if model.has("policy") or np.any(
        level.values.reshape(level.lattice.shape)[level.lattice.window] > -np.inf
    ):
        return
    constrained = model.has("obstacle") or model.space.faces("constrain").any()
    causes = ["breaks a constraint (an obstacle or a 'constrain' face)"] * bool(constrained)
    causes.append(
        "runs up an endless cost" if model.discount_rate else "runs up a cost for ever, undiscounted"
    )
    raise ProblemError(
        f"The problem has no finite value: from every state, every path {' or '.join(causes)}. "
        + "Relax the constraint, or add controls that can keep it. " * bool(constrained)
        + "Against endless cost, raise `discount_rate`, or add a target or an 'exit' face that can be reached."
    )
