"""The grid solver as users see it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hjbkit.errors import AccuracyError, ProblemError, unknown_word
from hjbkit.grid.adapt.effort import refine_to, refine_until_accurate
from hjbkit.grid.adapt.error import node_errors
from hjbkit.grid.adapt.sequence import MeshSequence
from hjbkit.grid.given_nodes import fixed_cells, given_shares, read_nodes
from hjbkit.grid.mesh.grading import Placement
from hjbkit.grid.schemes.selection import SCHEMES, scheme_for
from hjbkit.grid.tables import Tables
from hjbkit.model.model import Model
from hjbkit.model.probing import in_region
from hjbkit.problem.arguments import KnownKeywords, as_count, as_positive
from hjbkit.problem.problem import Problem
from hjbkit.runtime.memory import default_memory
from hjbkit.solution.report import Report
from hjbkit.solution.solution import Solution

MOST_STATES = 4
DEFAULT_TOLERANCE = 1e-3
ROUGH = 2e-2
"""An error above this gets advice."""
UNPROVEN = (
    "where both the value and `error` are infinite, no feasible path was found, but there may be one: "
    "widen a small target, or narrow the window"
)


@dataclass(frozen=True)
class Grid(KnownKeywords):
    """A monotone scheme on a grid of one to four dimensions, refined coarse to fine.

    - `tol`: refine until `report.error` is this small, or raise `AccuracyError`.
    - `points`: use this many nodes on each axis of the window; one number, or one per axis.
    - `nodes`: use these very nodes on the axes that it names, and `points` on the others.
    - none of them: aim for 1e-3 within a few seconds' worth of nodes, and report what was reached.

    `memory` is the most gigabytes that a solve may take, by default half of the machine's or the container's.
    `scheme` overrides the choice between "semi-lagrangian" and "upwind".
    """

    tol: float | None = None
    points: int | Sequence[int] | None = None
    memory: float | None = None
    nodes: Mapping[str, Any] | None = field(default=None, hash=False)
    scheme: str | None = None

    def __post_init__(self) -> None:
        for name in ("tol", "memory"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_positive(f"`{name}`", getattr(self, name)))
        if self.points is not None:
            counts = tuple(as_count("`points`", count, least=3) for count in np.ravel(self.points).tolist())
            object.__setattr__(self, "points", counts if np.ndim(self.points) else counts[0])
        if self.nodes is not None:
            object.__setattr__(self, "nodes", read_nodes(self.nodes))
        if self.scheme not in (None, *SCHEMES):
            raise unknown_word("`scheme`", self.scheme, SCHEMES)

    def run(self, problem: Problem, model: Model) -> Solution:
        """Solve `model`, which is the problem's own or its closed loop under a policy."""
        start = time.perf_counter()
        space = problem.space
        require_few_states(problem)
        memory = self.memory * 1e9 if self.memory else default_memory()
        given = given_shares(problem, self.nodes or {})
        cells = fixed_cells(problem, self.points, given)
        scheme = scheme_for(model, self.scheme)
        pins = (scheme.turnpikes.y - space.window[0]) / space.width
        sequence = MeshSequence(scheme, self.tol or DEFAULT_TOLERANCE, memory, Placement(given, pins))
        if cells is None:
            refine_until_accurate(sequence, insist=self.tol is not None)
        else:
            refine_to(sequence, cells)
        _require_an_answer(model, sequence)

        level = sequence.levels[-1]
        found = sequence.found
        tables = Tables.of(sequence.model, level, node_errors(sequence.levels, found))
        sample = space.in_all_regimes(space.sample(1024))
        infinite = tables.value(sample) == -np.inf
        unproven = float(np.mean(infinite & (tables.error(sample) == np.inf)))
        # The error of the few finite values says nothing of a window that is mostly unknown.
        error = np.inf if unproven > np.mean(~infinite) else found.error
        report = Report(
            method=f"grid, {scheme.name}",
            size=level.mesh.size * space.regimes,
            points=tuple(int(part.stop - part.start) for part in level.mesh.window),
            seconds=time.perf_counter() - start,
            error=error,
            order=found.order,
            truncation=found.truncation,
            infinite_share=float(infinite.mean()),
            undecided_share=max(found.undecided, unproven),
            advice=UNPROVEN if unproven > ROUGH else _advice(tables) if error > ROUGH else "",
            traits=str(model.traits),
        )
        solution = Solution(problem, tables, report, evaluated=model.traits.closed_loop)
        if self.tol is not None and not error <= self.tol:
            means = "these `points`" if cells is not None else f"{memory / 1e9:.1f} GB and a few minutes"
            raise AccuracyError(
                f"The estimated error is {error:.2g} on {report.size:,} nodes, and at the measured order of "
                f"{found.order:.2g} tol={self.tol:g} is out of reach of {means}. Ask for a larger `tol`, or use "
                "this error's `.solution`.",
                solution,
            )
        if found.truncation > 0.05:
            raise AccuracyError(
                f"Paths go so far past the open faces that the values are in doubt by {found.truncation:.0%} of "
                "their range. Use scale='log' for a state that grows, close the faces with `ends`, or raise "
                "`discount_rate`. This error's `.solution` holds what was found.",
                solution,
            )
        return solution


def require_few_states(problem: Problem) -> None:
    if len(problem.states) > MOST_STATES:
        raise ProblemError(
            f"Grid takes up to {MOST_STATES} states, and this problem has {len(problem.states)}. Neural takes more."
        )


def _advice(tables: Tables) -> str:
    """A value that is steep near zero, as where a few cases start an epidemic, needs a log axis."""
    space = tables.mesh.space
    mesh = tables.mesh
    values = mesh.in_window(np.where(tables.surface.values > -np.inf, tables.surface.values, np.nan))[0]
    for axis, (log, ends) in enumerate(zip(space.logs, space.ends, strict=True)):
        rises = np.abs(np.diff(np.moveaxis(values, axis, 0), axis=0))
        steep = np.nansum(rises[: max(1, len(rises) // 10)]) > 0.2 * np.nansum(rises)
        if steep and not log and space.window[0, axis] >= 0 and ends[0] not in ("exit", "periodic"):
            face = space.face_name(0, axis)
            return f"the value is steep near {face}: give it scale='log' and a small `low`"
    return "this is rough: ask for a `tol`, narrow the window, or compare with Neural()"


def _require_an_answer(model: Model, sequence: MeshSequence) -> None:
    level = sequence.levels[-1]
    found = sequence.found
    sequence.require_finite_tail()
    if level.edge and found.truncation > max(sequence.tolerance, found.discretisation):
        sequence.padding.require_room(level.edge.faces)
    if sequence.misses_target:
        raise ProblemError(
            "No path on the grid reaches the target. Check that `target(x) <= 0` holds on a region that is "
            "wider than a cell and not far from the window."
        )
    constrained = model.traits.constrained
    finite = level.at_start.values > -np.inf
    outside = ~in_region(model, level.mesh.states(), "target") if not finite.all() else finite
    # Neither a lone point of rest nor the target itself makes a problem feasible.
    if (model.traits.closed_loop and constrained) or level.mesh.in_window(finite & outside).sum() > 1:
        return
    constraints = [model.space.face_name(*at[:2]) for at in np.argwhere(model.space.faces("constrain"))]
    constraints += ["the obstacle"] * model.traits.obstacle
    causes = [f"breaks a constraint ({' or '.join(constraints)})"] * constrained
    causes.append("runs up an endless cost" if model.discount_rate else "runs up a cost for ever, undiscounted")
    raise ProblemError(
        f"The grid finds no finite value: from every state, every path that it can follow {' or '.join(causes)}. "
        + "It may miss a target that is smaller than a cell. " * model.traits.target
        + "Relax the constraint, or add controls that can keep it; noise across it never can. " * constrained
        + "Against endless cost, raise `discount_rate`, or add a target or an 'exit' face that can be "
        "reached. If the payoff is infinite on a face at zero, leave that face out with scale='log'."
    )
