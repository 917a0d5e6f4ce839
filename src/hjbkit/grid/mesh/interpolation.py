"""Values between the nodes. Every order starts from the cell that the mesh locates.

| Weights | Order | Never negative | For |
|---|---|---|---|
| `corners` | 2 | yes | tables and queries |
| `simplex` | 2 | yes | the semi-Lagrangian chain, with d + 1 nodes in place of 2^d |
| `Surface` | 3 | no | queries of a smooth value |
| `cubic_matrix` | 4 | no | quantile functions |
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hjbkit.grid.mesh.differences import second_differences
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.stencils import Stencils, smoothness
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.space import State
from hjbkit.runtime.arrays import TINY, Array, Reals, States, namespace
from hjbkit.runtime.compilation import inline

ON_NODE = 1e-9
"""A state within this share of a cell of a node is on it, up to rounding."""


def corners(mesh: TensorMesh, y: States, layer: Array) -> Iterator[tuple[Array, Reals]]:
    """The nodes around each state, with their multilinear weights."""
    below, above, share = mesh.locate(y)
    for sides in itertools.product((False, True), repeat=mesh.space.dim):
        node = layer
        weight = 1.0
        for axis, side in enumerate(sides):
            node = node * mesh.counts[axis] + (above if side else below)[axis]
            weight = weight * (share[axis] if side else 1 - share[axis])
        yield node, weight


def interpolate(mesh: TensorMesh, table: Array, y: States, layer: Array = 0) -> Array:
    """A finite table, or a stack of them, at the states `y`."""
    xp = namespace(y, layer)
    table = xp.asarray(table)
    return sum(weight * xp.take(table, node, axis=-1) for node, weight in corners(mesh, y, layer))


def interpolate_finite(mesh: TensorMesh, table: Array, y: States, layer: Array = 0) -> Array:
    """Among the finite corners alone; -inf where there is none."""
    xp = namespace(y, layer)
    table = xp.asarray(table)
    weighted = share = 0.0
    for node, weight in corners(mesh, y, layer):
        corner = xp.take(table, node, axis=-1)
        finite = corner > -np.inf
        weighted = weighted + weight * xp.where(finite, corner, 0)
        share = share + weight * finite
    return _among_finite(weighted, share)


def _among_finite(weighted: Array, share: Array) -> Array:
    xp = namespace(weighted)
    return xp.where(share > ON_NODE, weighted / xp.maximum(share, ON_NODE), -np.inf)


def resample(mesh: TensorMesh, table: np.ndarray, onto: TensorMesh) -> np.ndarray:
    """`interpolate_finite` at all nodes of another mesh, one axis at a time."""
    finite = table > -np.inf
    if not finite.all():
        return _among_finite(resample(mesh, np.where(finite, table, 0), onto), resample(mesh, 1.0 * finite, onto))
    table = mesh.layers(table)
    located = mesh.locate(onto.coordinates(np.minimum(np.arange(max(onto.shape)), onto.counts - 1)))
    for axis, count in enumerate(onto.shape):
        below, above, share = (rows[axis, :count] for rows in located)
        share = share.reshape(-1, *[1] * (table.ndim - axis - 2))
        table = (1 - share) * table.take(below, axis + 1) + share * table.take(above, axis + 1)
    return table.reshape(-1)


def spread_onto(mesh: TensorMesh, y: States, layer: Array, masses: Reals) -> np.ndarray:
    """The transpose of `interpolate`: masses at the states `y`, shared among the nodes of every regime."""
    size = mesh.size * mesh.space.regimes
    return np.sum([np.bincount(node, weight * masses, size) for node, weight in corners(mesh, y, layer)], axis=0)


@dataclass(frozen=True)
class Surface:
    """Multilinear, and with `high_order` bent by second differences where the values are smooth."""

    mesh: TensorMesh
    values: np.ndarray
    high_order: bool

    def __call__(self, y: States, layer: Array) -> Reals:
        mesh = self.mesh
        value = (interpolate if self._all_finite else interpolate_finite)(mesh, self.values, y, layer)
        if not self.high_order:
            return value
        position = mesh.position(y)
        share = position - namespace(position).floor(position)
        sag = share * (share - 1) / 2 * mesh.unevenness(y) ** 2
        return value + sum(sag * interpolate(mesh, self._bends, y, layer))

    @functools.cached_property
    def _all_finite(self) -> bool:
        return bool(self.values.min() > -np.inf)

    @functools.cached_property
    def _bends(self) -> np.ndarray:
        mesh = self.mesh
        smooth = smoothness(Stencils.of(mesh), self.values, window_spread(mesh, self.values)[1])
        bends = second_differences(mesh, self.values, local=False) * smooth
        for axis in np.flatnonzero(~mesh.periodic[:, 0]):
            along = np.moveaxis(mesh.layers(bends[axis]), axis + 1, 0)
            along[[0, -1]] = along[[1, -2]]
        return bends


def cubic_matrix(mesh: TensorMesh, feet: State, rough: np.ndarray, infeasible: np.ndarray) -> sparse.csr_array:
    """(feet, nodes in all regimes). It is linear beside `rough` nodes, and `infeasible` ones count for nothing."""
    nodes = feet.regime[None]
    cubic, linear = np.ones((2, 1, len(feet.t)))

    def spread(old: np.ndarray, new: np.ndarray, combine: np.ufunc) -> np.ndarray:
        return combine(old[:, None], new).reshape(-1, len(feet.t))

    numbers = np.arange(-1, max(mesh.shape) + 2) + 0 * mesh.cells
    rows = zip(mesh.coordinates(numbers), mesh.locate(feet.y)[0], feet.y, mesh.shape, mesh.periodic[:, 0], strict=True)
    for along, below, y, count, periodic in rows:
        stencil = (below - 1 if periodic else (below - 1).clip(0, count - 4)) + np.arange(4)[:, None]
        points = along[stencil + 1]
        y = y.clip(along[below + 1], along[below + 2])
        share = (y - along[below + 1]) / (along[below + 2] - along[below + 1])
        lagrange = [
            np.prod([(y - points[j]) / (points[k] - points[j]) for j in range(4) if j != k], axis=0) for k in range(4)
        ]
        # Both ends keep a trace of weight, in case the other is infeasible.
        ends = (stencil == below) * (1 - share + 1e-12) + (stencil == below + 1) * (share + 1e-12)
        nodes = spread(nodes * count, stencil % count, np.add)
        cubic = spread(cubic, np.array(lagrange), np.multiply)
        linear = spread(linear, ends, np.multiply)
    weights = cubic
    if (rough | infeasible).any():
        linear *= ~infeasible[nodes]
        weights = np.where((rough | infeasible)[nodes].any(axis=0), linear / (linear.sum(axis=0) + TINY), cubic)
    starts = np.arange(0, nodes.size + 1, len(nodes), dtype=np.int32)
    matrix = sparse.csr_array(
        (weights.T.ravel(), nodes.T.ravel().astype(np.int32), starts), (len(feet.t), len(infeasible))
    )
    matrix.eliminate_zeros()
    return matrix


@inline
def simplex(
    counts: np.ndarray,
    periodic: np.ndarray,
    positions: np.ndarray,
    rising: np.ndarray,
    hold: int,
    lane: int,
    share: np.ndarray,
    jump: np.ndarray,
) -> int:
    """The first of the d + 1 corners around one position, among positions (holds, d, lanes).

    Corner k + 1 is corner k plus `jump[k]`, and has the weight `share[k] - share[k + 1]`. The cell is cut along
    the diagonal that follows the motion, which smears least across the paths. Numba caches only by the caller's
    file, so touch that after a change here.
    """
    dim = len(counts)
    corner = 0
    stride = 1
    for axis in range(dim - 1, -1, -1):
        count = counts[axis]
        last = count if periodic[axis] else count - 1
        where = min(max(positions[hold, axis, lane], 0.0), last)
        start = min(int(where), last - 1)
        end = start + 1 if start + 1 < count else 0
        part = where - start
        part = 0.0 if part < ON_NODE else 1.0 if part > 1 - ON_NODE else part
        if not rising[hold, axis, lane]:
            start, end, part = end, start, 1 - part
        corner += start * stride
        k = dim - 1 - axis  # insertion sort, largest share first
        while k > 0 and share[k - 1] < part:
            share[k] = share[k - 1]
            jump[k] = jump[k - 1]
            k -= 1
        share[k] = part
        jump[k] = (end - start) * stride
        stride *= count
    share[dim] = 0.0
    jump[dim] = 0
    return corner


def time_slices(times: Array, t: Array) -> tuple[Array, Array]:
    """The slice at or before each time, and the share of the way to the next."""
    xp = namespace(t, times)
    # JAX's own search fails on float64 inside a user's float32 `jit`.
    passed = np.searchsorted(times, t, side="right") if xp is np else xp.sum(times[:, None] <= t, axis=0)
    before = xp.clip(passed - 1, 0, len(times) - 2)
    times = xp.asarray(times)
    return before, xp.clip((t - times[before]) / (times[before + 1] - times[before]), 0, 1)
