"""The meshes that users ask for, by `points` and `nodes`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.grid.adapt.refinement import CellCounts
from hjbkit.problem.arguments import as_array
from hjbkit.problem.axis import Axis
from hjbkit.problem.problem import Problem
from hjbkit.problem.reading import ROUNDING


def read_nodes(nodes: Any) -> dict[str, tuple[float, ...]]:
    if not isinstance(nodes, Mapping) or not nodes:
        raise ProblemError(f"`nodes` maps axis names to their nodes, as in {{'x': [0, 0.1, 1]}}, not {nodes!r:.80}.")
    found = {}
    for name, given in nodes.items():
        along = as_array(f"`nodes[{name!r}]`", given)
        if along.ndim != 1 or len(along) < 3 or not np.isfinite(along).all():
            raise ProblemError(f"`nodes[{name!r}]` must be three or more finite numbers, not {given!r:.80}.")
        for k in np.flatnonzero(np.diff(along) <= 0)[:1]:
            raise ProblemError(f"`nodes[{name!r}]` must rise, but {along[k]:g} is followed by {along[k + 1]:g}.")
        found[name] = tuple(along.tolist())
    return found


def given_shares(problem: Problem, nodes: Mapping[str, Sequence[float]]) -> list[np.ndarray | None]:
    """By axis, the nodes as shares of the window in the axis's own scale, or None."""
    for name in nodes.keys() - problem.space.names:
        raise unknown_word("An axis in `nodes`", name, problem.space.names)
    return [_shares(axis, np.array(nodes[axis.name])) if axis.name in nodes else None for axis in problem.states]


def _shares(axis: Axis, along: np.ndarray) -> np.ndarray:
    bounds = np.array([axis.low, axis.high])
    with np.errstate(divide="ignore", invalid="ignore"):
        y, (low, high) = (np.log(along), np.log(bounds)) if axis.scale == "log" else (along, bounds)
    shares = (y - low) / (high - low)
    if not (np.abs(shares[[0, -1]] - [0, 1]) <= ROUNDING).all() or not 0 < shares[1] <= shares[-2] < 1:
        raise ProblemError(
            f"`nodes[{axis.name!r}]` must run from the axis's low={axis.low:g} to its high={axis.high:g}, not from "
            f"{along[0]:g} to {along[-1]:g}."
        )
    shares[[0, -1]] = 0, 1
    return shares


def fixed_cells(
    problem: Problem, points: int | Sequence[int] | None, given: Sequence[np.ndarray | None]
) -> CellCounts | None:
    """Those of the finest level, or None if they are left to refinement."""
    space = problem.space
    free = [name for name, along in zip(space.names, given, strict=True) if along is None]
    if points is None and len(free) == space.dim:
        return None
    if points is None and free:
        raise ProblemError(f"`nodes` leaves out the axis {free[0]!r}. Give its nodes too, or their number as `points`.")
    counts = np.array(points or 0, ndmin=1)
    if len(counts) not in (1, space.dim) or counts.max() >= 2**31:
        raise ProblemError(
            f"`points` is one number, or one for each of the {space.dim} axes, and must fit in memory; got {points}."
        )
    cells = counts[:, None] - ~space.faces("periodic")[0]
    for axis, along in enumerate(given):
        if along is not None:
            cells[axis] = len(along) - 1
    return cells
