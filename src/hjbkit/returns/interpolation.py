"""Interpolation on a mesh as a sparse matrix."""

import numpy as np
from scipy import sparse

from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.space import State


def interpolation(
    mesh: TensorMesh, feet: State, rough: np.ndarray, infeasible: np.ndarray
) -> sparse.csr_array:
    """(feet, nodes in all regimes): cubic, but linear beside `rough` nodes. `infeasible` nodes count for nothing."""
    nodes, (cubic, linear) = feet.regime[None], np.ones((2, 1, len(feet.t)))

    def spread(old: np.ndarray, new: np.ndarray, combine: np.ufunc) -> np.ndarray:
        return combine(old[:, None], new).reshape(-1, len(feet.t))

    for axis, (along, y) in enumerate(zip(mesh.axes(), feet.y, strict=True)):
        count, numbers = len(along), np.arange(len(along))
        if mesh.periodic[axis, 0]:
            numbers = np.arange(-1, count + 3)
            along = along[0] + numbers * mesh.spacing[axis, 0]
        y = y.clip(along[0], along[-1])
        below = (np.searchsorted(along, y, side="right") - 1).clip(0, len(along) - 2)
        stencil = (below - 1).clip(0, len(along) - 4) + np.arange(4)[:, None]
        points, share = along[stencil], (y - along[below]) / (along[below + 1] - along[below])
        lagrange = [
            np.prod([(y - points[j]) / (points[k] - points[j]) for j in range(4) if j != k], axis=0)
            for k in range(4)
        ]
        nodes = spread(nodes * count, numbers[stencil] % count, np.add)
        cubic = spread(cubic, np.array(lagrange), np.multiply)
        linear = spread(
            linear,
            (stencil == below) * (1 - share + 1e-12) + (stencil == below + 1) * (share + 1e-12),
            np.multiply,
        )
    weights = cubic
    if (rough | infeasible).any():
        linear *= ~infeasible[nodes]
        weights = np.where(
            (rough | infeasible)[nodes].any(axis=0), linear / (linear.sum(axis=0) + 1e-300), cubic
        )
    starts = np.arange(0, nodes.size + 1, len(nodes), dtype=np.int32)
    matrix = sparse.csr_array(
        (weights.T.ravel(), nodes.T.ravel().astype(np.int32), starts), (len(feet.t), len(infeasible))
    )
    matrix.eliminate_zeros()
    return matrix
