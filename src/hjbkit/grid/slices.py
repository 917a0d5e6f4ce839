"""From a solved equation of the upwind scheme to its values, controls and stops."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.level import window_spread
from hjbkit.grid.policy_iteration import Solved
from hjbkit.grid.upwind import Upwind

BERTH = 0.015
"""In window widths."""


@dataclass(frozen=True)
class Slice:
    """What is kept of the solution at one time."""

    values: np.ndarray
    controls: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, upwind: Upwind, solved: Solved) -> Slice:
        going, controls = solved.system.duration > 0, solved.process.control.copy()
        stops = ~going & (upwind.stop >= upwind.quit) & (upwind.stop > -np.inf)
        _keep_off_exits(upwind, solved, controls)
        # A node that quits lends its cells a neighbour's control, which is one that leads to it.
        known = going.copy()
        for axis in range(len(upwind.lattice.shape) if controls.size and not going.all() else 0):
            for neighbour in upwind.lattice.neighbours(np.where(known, np.arange(upwind.size), np.nan), axis):
                fill = ~known & ~np.isnan(neighbour)
                controls[:, fill], known[fill] = controls[:, neighbour[fill].astype(int)], True
        return cls(np.where(upwind.dead, -np.inf, solved.values), controls, stops)


def _keep_off_exits(upwind: Upwind, solved: Solved, controls: np.ndarray) -> None:
    """A path that is to wait on an exit face would step over it, so it waits a little short of it."""
    lattice, process = upwind.lattice, solved.process
    numbers, scale = lattice.layers(np.arange(upwind.size)), window_spread(lattice, solved.values)[1]
    for side, axis, _ in np.argwhere(lattice.space.faces("exit")):
        inwards = np.moveaxis(numbers, axis + 1, 0)[:: 1 - 2 * side]
        face, near = inwards[0], inwards[1 : 1 + round(BERTH * lattice.cells[axis, 0])]
        waits = (solved.system.duration[face] > 0) & (solved.values[face] > upwind.quit[face] + 0.05 * scale)
        waits &= upwind.quit[face] > -np.inf
        rushing = waits & ((2 * side - 1) * process.drift[axis, near] > 0)
        controls[:, near[rushing]] = controls[:, np.broadcast_to(face, near.shape)[rushing]]
