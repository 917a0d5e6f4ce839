"""Finite differences on a mesh: their weights, where they may be of high order, and the derivatives."""

from typing import NamedTuple

import numpy as np

from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.runtime.compilation import inline, kernel

# What lies on one side of a node.
NODE, WALL, EDGE, BLOCKED, TARGET = range(5)
BEFORE, AFTER, CURVATURE, CENTRAL = range(4)
_POINTS = np.array([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]], bool)


class Stencils(NamedTuple):
    """Tables by axis and by index along it, for the five nodes from two before to two after."""

    counts: np.ndarray  # (d,)
    strides: np.ndarray
    cells: np.ndarray
    periodic: np.ndarray
    offsets: np.ndarray  # (d, index, 5): of node numbers; zero for a node past the end
    distances: np.ndarray  # (d, index, 5): signed; zero likewise
    gaps: np.ndarray  # (d, index, 4): between those nodes, over the mean of the middle two, as the grading has it
    weights: np.ndarray  # (d, index, 4, 5): two third-order slopes, the second derivative, a central slope

    @classmethod
    def of(cls, mesh: TensorMesh) -> Stencils:
        counts = mesh.counts[..., None]
        periodic = mesh.periodic[..., None]
        index = np.minimum(np.arange(counts.max())[:, None], counts - 1)
        around = index + np.arange(-2, 3)
        around = np.where(periodic | ((around >= 0) & (around < counts)), around, index)
        y = mesh.coordinates(around.reshape(len(counts), -1)).reshape(around.shape)
        distances = y - y[..., 2:3]
        gaps = mesh.gaps((index + np.arange(-2, 2)).reshape(len(counts), -1)).reshape(len(counts), -1, 4)
        gaps = gaps / gaps[..., 1:3].mean(axis=2, keepdims=True)
        strides = np.cumprod([1, *mesh.shape[:0:-1]])[::-1].copy()
        offsets = (around % counts - index) * strides[:, None, None]
        shape, cells, wraps = (array.ravel().copy() for array in (counts, mesh.cells, periodic))
        return cls(shape, strides, cells, wraps, offsets, distances, gaps, _weights(distances, _POINTS))


class Sides(NamedTuple):
    """What each node has on its low and its high side along each axis, (2, d, nodes)."""

    kind: np.ndarray
    share: np.ndarray  # of the cell at which a TARGET begins; empty without a target
    payoff: np.ndarray  # that is paid there


@kernel
def _weights(distances: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Derivatives at zero of the Lagrange polynomials on those of the `points` that exist."""
    weights = np.zeros((distances.shape[0], distances.shape[1], 4, 5))
    for axis in range(distances.shape[0]):
        for index in range(distances.shape[1]):
            x = distances[axis, index]
            for kind in range(4):
                for j in range(5):
                    if points[kind, j] and (j == 2 or x[j] != 0):
                        constant = 1.0
                        linear = 0.0
                        square = 0.0
                        for k in range(5):
                            if k != j and points[kind, k] and (k == 2 or x[k] != 0):
                                a = -x[k] / (x[j] - x[k])
                                b = 1 / (x[j] - x[k])
                                constant, linear, square = (
                                    constant * a,
                                    linear * a + constant * b,
                                    square * a + linear * b,
                                )
                        weights[axis, index, kind, j] = 2 * square if kind == CURVATURE else linear
    return weights


@inline
def advance(index: np.ndarray, counts: np.ndarray) -> None:
    """Step a multi-index to the next node, and round to the first after the last."""
    for axis in range(len(counts) - 1, -1, -1):
        index[axis] += 1
        if index[axis] < counts[axis]:
            return
        index[axis] = 0


@kernel
def smoothness(stencils: Stencils, values: np.ndarray, scale: float) -> np.ndarray:
    """Where the value is smooth along each axis, (d, nodes).

    A second difference counts as a kink if it exceeds the first by a factor that vanishes like the
    root of the spacing. So high order never differs from the monotone scheme by more than that,
    and the limit is still the viscosity solution.
    """
    dim = len(stencils.counts)
    smooth = np.zeros((dim, len(values)), np.bool_)
    index = np.zeros(dim, np.int64)
    for node in range(len(values)):
        for axis in range(dim):
            at = stencils.offsets[axis, index[axis]]
            if at[1] != 0 and at[3] != 0:
                gaps = stencils.gaps[axis, index[axis]]
                before = (values[node] - values[node + at[1]]) / gaps[1]
                after = (values[node + at[3]] - values[node]) / gaps[2]
                middle = first = last = after - before
                if at[0] != 0:
                    first = (before - (values[node + at[1]] - values[node + at[0]]) / gaps[0]) * 2 / (gaps[0] + gaps[1])
                if at[4] != 0:
                    last = ((values[node + at[4]] - values[node + at[3]]) / gaps[3] - after) * 2 / (gaps[2] + gaps[3])
                bend = max(abs(first), abs(middle), abs(last))
                abrupt = max(abs(first - middle), abs(last - middle)) > bend / 2
                cells = stencils.cells[axis]
                allowed = (min(abs(before), abs(after)) + scale / cells) / np.sqrt(cells)
                smooth[axis, node] = np.isfinite(first + last) and bend <= (3 if abrupt else 12) * allowed
        advance(index, stencils.counts)
    return smooth


@inline
def arms(stencils: Stencils, sides: Sides, node: int, axis: int, index: int) -> tuple[float, float]:
    """The distances to the next node or to the target on either side; zero where there is neither."""
    low = sides.kind[0, axis, node]
    high = sides.kind[1, axis, node]
    before = 1.0 if low == NODE else sides.share[0, axis, node] if low == TARGET else 0.0
    after = 1.0 if high == NODE else sides.share[1, axis, node] if high == TARGET else 0.0
    return -before * stencils.distances[axis, index, 1], after * stencils.distances[axis, index, 3]


@kernel
def finite_differences(
    stencils: Stencils, sides: Sides, smooth: np.ndarray, values: np.ndarray, cliff: np.ndarray, mixed: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One-sided slopes (2, d, nodes), second derivatives (d, d, nodes), and the arms of first-order slopes.

    The value seems to fall by `cliff` past the padding's edge, so no control is chosen to gain from it.
    """
    dim, size = smooth.shape
    slopes = np.zeros((2, dim, size))
    curvature = np.zeros((dim, dim, size))
    index = np.zeros(dim, np.int64)
    lengths = np.zeros((2, dim, size))
    for node in range(size):
        for axis in range(dim):
            at = stencils.offsets[axis, index[axis]]
            weights = stencils.weights[axis, index[axis]]
            if smooth[axis, node]:
                for k in range(5):
                    rise = values[node + at[k]] - values[node]
                    slopes[0, axis, node] += weights[BEFORE, k] * rise
                    slopes[1, axis, node] += weights[AFTER, k] * rise
                    curvature[axis, axis, node] += weights[CURVATURE, k] * rise
            else:
                before, after = arms(stencils, sides, node, axis, index[axis])
                for side in range(2):
                    kind = sides.kind[side, axis, node]
                    arm = after if side else -before
                    if kind in (NODE, TARGET):
                        there = values[node + at[1 + 2 * side]] if kind == NODE else sides.payoff[side, axis, node]
                        slopes[side, axis, node] = (there - values[node]) / arm
                    elif kind == EDGE and before + after > 0:
                        slopes[side, axis, node] = (1 - 2 * side) * cliff[node] / (before + after)
                if before > 0 and after > 0:
                    lengths[0, axis, node] = before
                    lengths[1, axis, node] = after
                if before + after > 0:
                    curvature[axis, axis, node] = 2 * (slopes[1, axis, node] - slopes[0, axis, node]) / (before + after)
            for other in range(axis if mixed else 0):
                across = stencils.offsets[other, index[other]]
                also = stencils.weights[other, index[other]]
                total = 0.0
                for j in range(1, 4):
                    for k in range(1, 4):
                        total += (
                            weights[CENTRAL, j] * also[CENTRAL, k] * (values[node + at[j] + across[k]] - values[node])
                        )
                curvature[axis, other, node] = curvature[other, axis, node] = total
        advance(index, stencils.counts)
    return slopes, curvature, lengths
