"""From a solved equation of the upwind scheme to its values, controls and stops."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.grid.schemes.upwind.policy_iteration import Solved

BERTH = 0.015
"""In window widths."""


@dataclass(frozen=True)
class TimeSlice:
    """What is kept of the solution at one time."""

    values: np.ndarray
    controls: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, upwind: UpwindOperator, solved: Solved) -> TimeSlice:
        going = ~solved.system.terminal
        controls = solved.process.control.copy()
        stops = ~going & (upwind.stop >= upwind.stopping_value) & (upwind.stop > -np.inf)
        _keep_off_exits(upwind, solved, controls)
        # A node that ends lends its cells a neighbour's control, which is one that leads to it.
        known = going.copy()
        for axis in range(len(upwind.mesh.shape) if controls.size and not going.all() else 0):
            for neighbour in upwind.mesh.neighbours(np.where(known, np.arange(upwind.size), np.nan), axis):
                fill = ~known & ~np.isnan(neighbour)
                controls[:, fill] = controls[:, neighbour[fill].astype(int)]
                known[fill] = True
        return cls(np.where(upwind.infeasible, -np.inf, solved.values), controls, stops)


def _keep_off_exits(upwind: UpwindOperator, solved: Solved, controls: np.ndarray) -> None:
    """A path that is to wait on an exit face would step over it, so it waits a little short of it."""
    mesh = upwind.mesh
    process = solved.process
    numbers = mesh.layers(np.arange(upwind.size))
    scale = window_spread(mesh, solved.values)[1]
    for side, axis, _ in np.argwhere(mesh.space.faces("exit")):
        inwards = np.moveaxis(numbers, axis + 1, 0)[:: 1 - 2 * side]
        face = inwards[0]
        near = inwards[1 : 1 + round(BERTH * mesh.cells[axis, 0])]
        waits = ~solved.system.terminal[face] & (solved.values[face] > upwind.stopping_value[face] + 0.05 * scale)
        waits &= upwind.stopping_value[face] > -np.inf
        rushing = waits & ((2 * side - 1) * process.drift[axis, near] > 0)
        controls[:, near[rushing]] = controls[:, np.broadcast_to(face, near.shape)[rushing]]
