"""How the padding's edge is closed, and how much that matters to the window."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.markov.occupation import start_weights
from hjbkit.grid.mesh.measures import distance, value_scales, window_spread
from hjbkit.grid.mesh.tensor import TensorMesh


@dataclass(frozen=True)
class Edge:
    """How much the padding and its edge matter to the window."""

    truncation_error: np.ndarray  # per node, how far two closures of the edge are apart
    occupation: np.ndarray  # per node, from `start_weights`, weighed by the value's scale there
    touches: np.ndarray  # (2, d, 1), the same for each face of the edge
    gap: float  # the truncation error over `start_weights`, relative to the value's range
    value: float  # the mean value at which paths meet the edge

    @property
    def faces(self) -> np.ndarray:
        """The faces to blame for the gap."""
        return self.touches > 0.05 * self.touches.max()


@dataclass(frozen=True)
class Closure:
    """The verdicts on faces that still matter at the widest padding, each (2, d, 1). Others are in doubt."""

    forbidden: np.ndarray  # the cost out there outgrows the discount
    trusted: np.ndarray  # the payoff out there is bounded, so reflecting there is harmless

    def doubted(self, face: np.ndarray) -> np.ndarray:
        """For faces numbered side * d + axis, or -1 for none."""
        return np.append(~(self.forbidden | self.trusted), False)[face]


def weigh_edge(
    mesh: TensorMesh,
    free: np.ndarray,
    truncation_error: np.ndarray,
    visits: np.ndarray,
    touches: np.ndarray,
    face: np.ndarray,
) -> Edge:
    """`free` are the values with a reflecting edge. `touches` counts by node the paths that meet it on `face`."""
    centre, scale = window_spread(mesh, free)
    weight = value_scales(mesh, free) / scale
    by_face = np.bincount(face + 1, touches * weight, 2 * mesh.space.dim + 1)[1:].reshape(2, -1, 1)
    at_edge = touches @ np.where(free > -np.inf, free, centre) / max(touches.sum(), 1e-300)
    return Edge(
        truncation_error,
        visits * weight,
        by_face,
        float(start_weights(mesh) @ truncation_error) / scale,
        float(at_edge),
    )


def gap_between(mesh: TensorMesh, free: np.ndarray, penalised: np.ndarray) -> np.ndarray:
    return distance(free, penalised, mismatch=window_spread(mesh, free)[1])
