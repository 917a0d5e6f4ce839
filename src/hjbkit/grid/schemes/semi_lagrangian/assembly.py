"""The chain of a deterministic problem: hold each control for 1, 2, 4, ... cells, and interpolate."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import Event, event_at, margin
from hjbkit.dynamics.integrators.holds import HoldSchedule, hold, worth
from hjbkit.grid.mesh.interpolation import ON_NODE
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.semi_lagrangian.chain import Chain
from hjbkit.grid.schemes.semi_lagrangian.kernels import bypass, fill_from_feet
from hjbkit.model.model import Model
from hjbkit.model.probing import Undefined, faulty_states
from hjbkit.model.scales import Scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, States, first_largest
from hjbkit.runtime.batching import MANY_LANES
from hjbkit.runtime.compilation import hot_loop
from hjbkit.runtime.threads import on_all_cores


class Lanes(NamedTuple):
    """What is kept of each pair of a node and a control, besides its rows of the chain."""

    region: Array  # the event that the node itself lies in
    payoff: Array  # of the target at the node, else -inf
    reaches_target: Array
    last_foot: Array  # the node nearest to where the longest hold ends
    edge_face: Array  # side * d + axis of the face where the path meets the padding's edge, else -1
    edge_from: Array  # the first hold that does
    edge_reward: Array
    edge_discount: Array


@dataclass(frozen=True)
class HeldChain:
    """A chain whose candidates are (control, hold) pairs, and in which the padding's edge reflects."""

    chain: Chain
    lanes: Lanes  # each field is (nodes, controls)
    lengths: np.ndarray  # of the holds, in cells

    def destinations(self, choices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The face of the edge that each node's choice meets, else -1, and where its control ends up."""
        control, held = np.divmod(choices.clip(0), len(self.lengths))
        nodes = np.arange(len(choices))
        meets = (choices >= 0) & (held >= self.lanes.edge_from[nodes, control])
        foot = np.where(choices >= 0, self.lanes.last_foot[nodes, control], nodes)
        return np.where(meets, self.lanes.edge_face[nodes, control], -1), foot

    def charge(self, bias: np.ndarray) -> None:
        """Take `bias` off each node's value, as it is seen from the other nodes."""
        self.chain.reward[:] -= bias[:, None]
        self.chain.stopping_value[:] -= bias

    def end_at_edge(self, faces: np.ndarray, payoffs: np.ndarray) -> None:
        """From now on, meeting one of these faces of the edge ends the process, for that node's payoff."""
        chain = self.chain
        lanes = self.lanes
        closed = np.append(faces, False)[lanes.edge_face]
        meets = closed[..., None] & (np.arange(len(self.lengths), dtype=np.int8) >= lanes.edge_from[..., None])
        chain.reward[meets.reshape(chain.reward.shape)] = -np.inf
        meets = closed & (lanes.edge_discount > 0)
        leaving = lanes.edge_reward + lanes.edge_discount * np.where(meets, payoffs[lanes.last_foot], 0)
        np.maximum(chain.stopping_value, np.where(meets, leaving, -np.inf).max(axis=1), out=chain.stopping_value)


def kept_holds(model: Model, schedule: HoldSchedule) -> slice:
    """With nothing to choose, short holds only add interpolation error."""
    count = np.count_nonzero(schedule.steps)
    return slice(max(count - 2, 0) if model.choices.shape[1] == 1 else 0, count)


def build_chain(model: Model, mesh: TensorMesh, schedule: HoldSchedule, scales: Scales) -> HeldChain:
    kept = kept_holds(model, schedule)
    lengths = np.cumsum(schedule.strides * schedule.steps)[kept]
    controls = model.choices.shape[1]
    total = mesh.size * model.choices.shape[1]
    longest_way = max(4, mesh.cells.max() / lengths[-1]) * scales.longest_crossing / scales.crossing_time
    chain = Chain.empty(mesh, controls * len(lengths), mesh.space.dim + 1, bool(model.discount_rate), longest_way)
    arrays = [a.reshape(total, -1, *a.shape[2:]) for a in (chain.reward, chain.successor, chain.weight)]
    # The choices are padded and counted, so that a finer mesh of them compiles nothing.
    padded = np.pad(model.choices, [(0, 0), (0, -controls % 256)])
    arguments = jax.device_put((model.within(mesh.walls).with_choices(padded), mesh, schedule, controls))
    layout = controls, np.array(mesh.shape), mesh.periodic[:, 0].copy()

    def fill(first: int) -> tuple[Lanes, np.ndarray]:
        rows, lanes, suspect, feet = jax.tree.map(np.asarray, _trace(*arguments, first))
        part = slice(first, first + MANY_LANES)
        fill_from_feet(*(a[part] for a in arrays), first, *layout, *(row[kept] for row in rows))
        return Lanes(*(field[: total - first] for field in lanes)), feet[:, suspect]

    parts, suspects = zip(*on_all_cores(fill, range(0, total, MANY_LANES)), strict=True)
    if (undefined := faulty_states(model, State.of(np.hstack(suspects)))).y.size:
        raise Undefined(undefined)
    lanes = Lanes(*(np.concatenate(field).reshape(-1, controls) for field in zip(*parts, strict=True)))
    if any(map(np.size, suspects)):
        np.fmax(chain.reward, -np.inf, out=chain.reward)
    chain.stopping_value[:] = lanes.payoff[:, 0]
    return HeldChain(chain, lanes._replace(edge_from=lanes.edge_from - kept.start), lengths)


def bypass_infeasible_nodes(chain: Chain, feasible: np.ndarray) -> np.ndarray:
    """With nothing to choose, a foot counts as feasible unless nearly all of its weight is on -inf.

    Else interpolation would leak every orbit that never ends into a constraint. Gives the feasible nodes.
    """
    if feasible.all() and chain.reward.min() > -np.inf:
        return feasible
    feasible = np.append(feasible, True)
    bypass(chain.reward, chain.successor, chain.weight, chain.stopping_value, feasible)
    return feasible[:-1]


def _off_obstacle(model: Model, y: States, cell: States) -> States:
    """A node on the obstacle's very edge has the value of the states beside it, however the level is rounded."""
    if not model.traits.obstacle:
        return y
    units = np.eye(len(y))[..., None]
    beside = y + ON_NODE / 2 * cell * np.concatenate([units, -units])
    levels = jax.vmap(model.obstacle_level)(beside)
    freest = jnp.take_along_axis(beside, first_largest(levels)[None, None], axis=0)[0]
    return jnp.where((levels.min(axis=0) <= 0) & (levels.max(axis=0) > 0), freest, y)


@hot_loop
def _trace(
    model: Model, mesh: TensorMesh, schedule: HoldSchedule, controls: Array, first: Array
) -> tuple[tuple[Array, ...], Lanes, Array, Array]:
    """The holds of one chunk of lanes, and which of their last feet may lie where the model is undefined."""
    lane = jnp.minimum(first + jnp.arange(MANY_LANES), jnp.prod(mesh.counts) * controls - 1)
    y = mesh.nodes(lane // controls)
    u = model.choices[:, lane % controls]
    y = _off_obstacle(model, y, mesh.cell(y))
    region = event_at(model, y)
    holds = hold(model, y, u, mesh.cell, schedule, going=region == 0)
    moves = holds.transition
    reward, discount = worth(moves, y, mesh.cell(y))
    payoff = jnp.where(region == Event.TARGET.value, model.exit_payoff(y), -jnp.inf)
    stuck = (moves.duration[-1] == 0) & (moves.event[-1] == 0) & (region == 0)
    suspect = stuck | ~(jnp.maximum(reward[-1], payoff) < jnp.inf) | jnp.isnan(margin(model, y))
    lanes = Lanes(
        region=region.astype(jnp.int8),
        payoff=payoff,
        reaches_target=(moves.event[-1] == Event.TARGET.value) | (payoff > -jnp.inf),
        last_foot=mesh.nearest(moves.state.y[-1]).astype(jnp.int32),
        edge_face=holds.edge_face[-1].astype(jnp.int8),
        edge_from=sum((face < 0).astype(jnp.int8) for face in holds.edge_face),
        edge_reward=reward[-1],
        edge_discount=discount[-1],
    )
    feet = jax.vmap(mesh.position)(moves.state.y)
    return (feet, holds.velocity >= 0, reward, discount), lanes, suspect, moves.state.y[-1]
