"""How the padding's edge is closed, and how much that matters to the window."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hjbkit.grid.adapt.truncation import start_weights
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.level import Edge, distance, value_scales, window_spread
from hjbkit.grid.schemes.upwind.generator import Coefficients

if TYPE_CHECKING:
    from hjbkit.grid.schemes.upwind.policy_iteration import PolicyIteration

SUBSTEPS = 4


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
    occupation: np.ndarray,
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
        occupation * weight,
        by_face,
        float(start_weights(mesh) @ truncation_error) / scale,
        float(at_edge),
    )


def gap_between(mesh: TensorMesh, free: np.ndarray, penalised: np.ndarray) -> np.ndarray:
    return distance(free, penalised, mismatch=window_spread(mesh, free)[1])


class Episode(NamedTuple):
    """A stretch of time, for which the process is taken to be as it is at its start."""

    process: Coefficients
    length: float


def upwind_edge(
    iteration: PolicyIteration, episodes: list[Episode], values: np.ndarray, closure: Closure
) -> Edge:
    """What the plan would lose if each path that meets the edge ended there and lost its stake."""
    upwind, mesh = iteration.upwind, iteration.upwind.mesh
    known, value_scale = np.where(upwind.infeasible, 0, values), value_scales(mesh, values)
    numbers = np.arange(2 * mesh.space.dim).reshape(2, -1, 1)
    at_edge = upwind.on_face & mesh.space.faces("open") & closure.doubted(numbers)
    stages, face = [], np.full(upwind.size, -1)
    for process, length in episodes:
        # An edge node is harmless if it has no noise across and its drift points inwards of its own accord.
        outward = np.stack([-process.drift, process.drift])
        margin = 1e-6 * np.abs(process.drift).max(axis=1, keepdims=True) * (upwind.model.choices.shape[1] > 1)
        faces = np.where(
            at_edge & ((outward > -margin) | (np.diagonal(process.covariance).T > 0)), numbers, -1
        ).max(axis=(0, 1))
        inverse, duration, frequency = iteration.inverse, np.zeros(upwind.size), SUBSTEPS / length
        if frequency:
            decay, monotone = (
                float(upwind.model.discount_rate) + frequency,
                np.zeros(process.drift.shape, bool),
            )
            system = upwind.system(process, monotone, known, decay, frequency * known)
            inverse, duration = inverse.like(system.matrix), system.duration
        returns = np.maximum(
            inverse.solve(1.0 * (faces >= 0), 1e-3), 1
        )  # visits to the edge, per path that meets it
        stages += [(inverse, frequency * duration, np.where(faces >= 0, 1 / returns, 0))] * (
            SUBSTEPS if frequency else 1
        )
        face = np.maximum(face, faces)

    truncation_error, occupation, touches = np.zeros((3, upwind.size))
    for inverse, carried, first_visit in reversed(stages):
        truncation_error = (
            inverse.solve(carried * truncation_error, 1e-6) if carried.any() else truncation_error
        )
        truncation_error = np.abs(
            truncation_error
            + inverse.solve(first_visit * np.maximum(value_scale - truncation_error, 0), 1e-6)
        )
    start = mass = start_weights(mesh) * ~upwind.infeasible
    for inverse, carried, first_visit in stages:
        counts = np.abs(inverse.solve(mass, 1e-6, transposed=True))
        occupation += counts * (np.median(first_visit[first_visit > 0]) if first_visit.any() else 1)
        touches += counts * first_visit
        mass = np.maximum(counts * carried, start / 10)  # paths may also start later
    return weigh_edge(mesh, values, truncation_error, occupation, touches, face)
