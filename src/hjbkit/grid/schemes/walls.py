"""Obstacles that are thinner than a cell."""

import numpy as np

from hjbkit.dynamics.events import kink_share
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate


def beside_thin_walls(model: Model, mesh: TensorMesh) -> np.ndarray:
    """The nodes on either side of an obstacle that passes between them. Values must not leak through it."""
    states = mesh.states()
    beside = np.zeros(len(states.t), bool)
    if not model.has("obstacle"):
        return beside
    level = tabulate(model, ["obstacle"], states)["obstacle"].clip(-1e150, 1e150)
    near = (level > 0) & (2 * level <= mesh.largest_near(level, 2))
    for axis, unit in enumerate(np.eye(len(mesh.shape))):
        following = mesh.neighbours(np.arange(len(level), dtype=float), axis)[1]
        first = np.flatnonzero(near & ~np.isnan(following))
        first = first[level[following[first].astype(int)] > 0]
        second = following[first].astype(int)

        def level_at(
            share: np.ndarray | float, first: np.ndarray = first, unit: np.ndarray = unit
        ) -> np.ndarray:
            y = mesh.coordinates(mesh.unravel(first) + unit[:, None] * share)
            return tabulate(model, ["obstacle"], states.take(first)._replace(y=y))["obstacle"]

        if first.size:
            middle = level_at(0.5)
            cut = np.minimum(middle, level_at(kink_share(level[first], middle, level[second]))) <= 0
            beside[first[cut]] = beside[second[cut]] = True
    return beside
