"""Central differences of a table. They follow the grading, and take the padding as a smooth change of variable."""

import math

import numpy as np
lazy from jaxtyping import Float

from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.runtime.arrays import Array

type ByAxis = Float[np.ndarray, "d nodes"]


def slopes(mesh: TensorMesh, table: np.ndarray) -> ByAxis:
    """Derivatives: one-sided next to an end or to -inf, and -inf if unknown."""
    y = mesh.nodes()
    even_cells = np.broadcast_to(mesh.cell(y) / mesh.unevenness(y), y.shape)
    found = []
    for axis, cell in enumerate(even_cells):
        back, forth, before, after = _chords(mesh, table, axis)
        bend_before, bend_after = np.nan_to_num(mesh.neighbours(2 * (forth - back) / (before + after), axis))
        one_sided = np.where(np.isnan(back), forth - after * bend_after / 2, back + before * bend_before / 2)
        central = (after * back + before * forth) / (before + after)
        found.append((np.where(np.isnan(central), one_sided, central).reshape(-1, mesh.size) / cell).reshape(-1))
    return np.nan_to_num(found, nan=-np.inf)


def second_differences(mesh: TensorMesh, table: np.ndarray, local: bool = True) -> ByAxis:
    """Over the node's own cells or, unless `local`, over even ones. Zero next to an end or an infinite entry."""
    found = []
    for axis in range(mesh.space.dim):
        back, forth, before, after = _chords(mesh, table, axis)
        found.append((forth - back) * (2 / (before + after) * (before * after if local else 1)))
    return np.nan_to_num(found)


def _chords(mesh: TensorMesh, table: np.ndarray, axis: int) -> tuple[Array, Array, Array, Array]:
    """The rise per even cell before and after each node, NaN if unknown, and the lengths that it was taken over."""
    known = np.where(table > -np.inf, table, np.nan)
    previous, following = mesh.neighbours(known, axis)
    if mesh.grading is None:
        return known - previous, following - known, 1.0, 1.0
    gaps = mesh.gaps(np.arange(-1, mesh.shape[axis]) + 0 * mesh.cells)[axis]
    index = np.arange(len(table)) // math.prod(mesh.shape[axis + 1 :]) % mesh.shape[axis]
    before = gaps[index]
    after = gaps[index + 1]
    return (known - previous) / before, (following - known) / after, before, after
