"""The sizes of tables of values, in which -inf marks an infeasible node."""

import numpy as np

from hjbkit.grid.mesh.tensor import TensorMesh


def distance(one: np.ndarray, other: np.ndarray, mismatch: float) -> np.ndarray:
    """|one - other|, which is zero where both are -inf and `mismatch` where only one is."""
    finite = one > -np.inf
    other_finite = other > -np.inf
    gap = np.abs(np.where(finite, one, 0) - np.where(other_finite, other, 0))
    return np.where(finite == other_finite, gap, mismatch)


def window_spread(mesh: TensorMesh, values: np.ndarray) -> tuple[float, float]:
    """The middle and the range of the finite values in the window."""
    window = mesh.in_window(values)
    high = window.max()
    if high == -np.inf:
        return 0.0, 1.0
    low = window.min(where=window > -np.inf, initial=high)
    return float(low + high) / 2, float(max(high - low, 1e-6 * abs(high), 1e-100))


def value_scales(mesh: TensorMesh, values: np.ndarray) -> np.ndarray:
    """For each node, a loss that would leave it well below both its value and every value of the window."""
    centre, scale = window_spread(mesh, values)
    return np.abs(np.where(values > -np.inf, values, centre) - centre) + scale
