"""Where a policy's paths spend their time."""

import numpy as np

from hjbkit.grid.markov.system import PolicySystem
from hjbkit.grid.mesh.tensor import TensorMesh


def occupation(system: PolicySystem, starts: np.ndarray, tolerance: float) -> np.ndarray:
    """The discounted number of visits to each node. By duality, occupation @ rhs = starts @ V."""
    return np.abs(system.solve_transposed(starts, tolerance).values)


def start_weights(mesh: TensorMesh) -> np.ndarray:
    """A law on the window's nodes that stresses faces and corners, from which paths leave furthest."""
    weights = np.ones(())
    for count, part, cells in zip(mesh.shape, mesh.window, mesh.cells[:, 0], strict=True):
        along = np.zeros(count)
        along[part] = 1
        along[[part.start, part.stop - 1]] += cells / 6
        weights = np.multiply.outer(weights, along / along.sum())
    return np.tile(weights.reshape(-1), mesh.space.regimes) / mesh.space.regimes
