"""How much the padding's edge matters under the upwind scheme."""

from typing import NamedTuple

import numpy as np

from hjbkit.grid.markov.occupation import occupation, start_weights
from hjbkit.grid.markov.system import PolicySystem
from hjbkit.grid.mesh.measures import value_scales
from hjbkit.grid.schemes.closure import Closure, Edge, weigh_edge
from hjbkit.grid.schemes.upwind.generator import Coefficients
from hjbkit.grid.schemes.upwind.operator import UpwindOperator

SUBSTEPS = 4
"""Implicit steps in an episode. They spread its length by a half, which an estimate of the edge's weight can bear."""


class Episode(NamedTuple):
    """A stretch of time, for which the process is taken to be as it is at its start."""

    process: Coefficients
    length: float
    system: PolicySystem | None = None  # of one that lasts for ever


def upwind_edge(upwind: UpwindOperator, episodes: list[Episode], values: np.ndarray, closure: Closure) -> Edge:
    """What the policy would lose if each path that meets the edge ended there, and lost the value's scale."""
    mesh = upwind.mesh
    known = np.where(upwind.infeasible, 0, values)
    value_scale = value_scales(mesh, values)
    numbers = np.arange(2 * mesh.space.dim).reshape(2, -1, 1)
    doubted = mesh.space.faces("open") & closure.doubted(numbers)
    at_edge = upwind.on_face & doubted
    # A control that shuns the edge turns paths back a node short of it, and they count as having met it.
    beside_edge = (upwind.depth == 1) & doubted & (mesh.padding > 2) & upwind.model.traits.steered
    stages = []
    face = np.full(upwind.size, -1)
    for process, length, system in episodes:
        # An edge node is harmless if it has no noise across and its drift points inwards of its own accord.
        outward = np.stack([-process.drift, process.drift])
        margin = 1e-6 * np.abs(process.drift).max(axis=1, keepdims=True) * upwind.model.traits.steered
        leaves = at_edge & ((outward > -margin) | (np.diagonal(process.covariance).T > 0))
        leaves |= beside_edge & (outward > -margin)
        faces = np.where(leaves, numbers, -1).max(axis=(0, 1))
        frequency = SUBSTEPS / length
        if system is None:
            system = upwind.system(process, None, known, frequency, frequency * known)
        returns = np.maximum(system.solve(1.0 * (faces >= 0), 1e-3).values, 1)  # to the edge, per path that meets it
        stage = system, frequency * system.duration, np.where(faces >= 0, 1 / returns, 0)
        stages += [stage] * (SUBSTEPS if frequency else 1)
        face = np.maximum(face, faces)

    error, visits, touches = np.zeros((3, upwind.size))
    for system, carried, first_visit in reversed(stages):
        error = system.solve(carried * error, 1e-6).values
        error = np.abs(error + system.solve(first_visit * np.maximum(value_scale - error, 0), 1e-6).values)
    start = mass = start_weights(mesh) * ~upwind.infeasible
    for system, carried, first_visit in stages:
        counts = occupation(system, mass, 1e-6)
        visits += counts * (np.median(first_visit[first_visit > 0]) if first_visit.any() else 1)
        touches += counts * first_visit
        mass = np.maximum(counts * carried, start / 10)  # paths may also start later
    return weigh_edge(mesh, values, error, visits, touches, face)
