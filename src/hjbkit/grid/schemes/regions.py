"""Where a target or an obstacle begins between two nodes, even if it is thinner than a cell."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import Arc, Event, first_event, margins
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Reals, States
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled


class Entries(NamedTuple):
    """The edges of the mesh that lead from a node outside a region into it."""

    side: np.ndarray
    axis: np.ndarray
    node: np.ndarray
    neighbour: np.ndarray
    share: np.ndarray  # of the edge, at which the region begins
    payoff: np.ndarray  # that is paid there


def entries(model: Model, mesh: TensorMesh, states: State, level: np.ndarray, region: Event) -> Entries:
    """`level` is the region's function at the `states`, which are all nodes."""
    numbers = np.arange(len(level), dtype=float)
    neighbours = np.stack([mesh.neighbours(numbers, axis) for axis in range(mesh.space.dim)], axis=1)
    # A level that does not double within two cells is too far from zero to reach it within one.
    near = (level > 0) & ((2 * level <= mesh.largest_near(level, 2)) | mesh.largest_near(level <= 0))
    side, axis, node = np.nonzero(near & ~np.isnan(neighbours))
    share = payoff = np.zeros(0)
    if node.size:
        way = np.eye(mesh.space.dim)[:, axis] * (2 * side - 1)
        ends = mesh.coordinates(mesh.unravel(node) + way)
        share, payoff = map_lanes(functools.partial(_entry, model, region), states.take(node), ends, lanes=512)
    found = Entries(side, axis, node, neighbours[side, axis, node].astype(int), share, payoff)
    return Entries(*(field[share <= 1] for field in found))


@functools.partial(compiled, static_argnums=1)
def _entry(model: Model, region: Event, start: State, end: States) -> tuple[Reals, Reals]:
    """The share of the way, infinite if the region is missed, and the exit payoff."""
    model = model.at(start)
    way = Arc.at(end)._replace(duration=jnp.ones_like(start.t))  # the clock stands, so this measures the share
    arc, event = first_event(start.y, way, lambda arc: {region: margins(model, arc.end)[region]}, precision=1e-4)
    payoff = model.exit_payoff(arc.end) if region == Event.TARGET else 0 * start.t
    return jnp.where(event > 0, arc.duration, jnp.inf), payoff


def beside_thin_walls(model: Model, mesh: TensorMesh) -> np.ndarray:
    """The nodes on either side of an obstacle that passes between them. Values must not leak through it."""
    beside = np.zeros(mesh.size * mesh.space.regimes, bool)
    if model.traits.obstacle:
        states = mesh.states()
        level = tabulate(model, ["obstacle"], states)["obstacle"]
        cut = entries(model, mesh, states, level, Event.OBSTACLE)
        thin = level[cut.neighbour] > 0
        beside[cut.node[thin]] = beside[cut.neighbour[thin]] = True
    return beside
