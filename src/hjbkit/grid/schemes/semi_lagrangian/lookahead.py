"""The policy of a deterministic grid solution.

It reads a table, except near cliffs and ridges of the value, where a switch that is half a cell
late is costly. There it tries the two rival controls on the model itself: one short step with
either, then the best hold of either.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.integrators.holds import HoldSchedule, hold, worth
from hjbkit.grid.feedback import rounded_up
from hjbkit.grid.mesh.differences import second_differences
from hjbkit.grid.mesh.interpolation import interpolate
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.level import PolicyTable
from hjbkit.grid.schemes.semi_lagrangian.policy_table import commitment
from hjbkit.model.model import Model
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, States, first_largest

GROUP = 8
"""Delicate states are gathered and looked at this many at a time."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookahead:
    model: Model
    mesh: TensorMesh
    pairs: Array  # (2, nodes): the numbers of each node's choice and of its rival
    cautious: Array  # the values, less what interpolation may add to them
    ruin: Array  # stands for -inf, so that the less risky of two bad moves wins
    first_step: HoldSchedule
    schedule: HoldSchedule

    @classmethod
    def of(
        cls, model: Model, mesh: TensorMesh, table: PolicyTable, values: np.ndarray, in_obstacle: Array
    ) -> Lookahead:
        both = np.array([table.controls, table.rivals])
        choices = (
            np.asarray(model.choices) if not model.traits.continuous_controls else np.unique(np.hstack([*both]), axis=1)
        )
        model = model.with_choices(choices)
        pairs = np.zeros((2, mesh.size), np.int32)
        for k, choice in enumerate(choices.T):
            pairs[(both == choice[:, None]).all(axis=1)] = k
        sizes = scales(model)
        finite = values > -np.inf
        cautious = values - np.abs(second_differences(mesh, values)).sum(axis=0) / 4
        ruin = cautious.min(where=finite, initial=0) - 100 * window_spread(mesh, values)[1]
        # The holds meet the obstacle itself, so its nodes need not scare off a path that skims it.
        beside = -mesh.largest_near(np.where(in_obstacle, -np.inf, -cautious))
        cautious = np.where(in_obstacle & (beside < np.inf), beside, cautious)
        cells = int(mesh.cells.max())
        schedule = HoldSchedule.of(cells, sizes)
        first_step = schedule._replace(
            strides=np.array([max(1.0, 4 * commitment(cells) * cells)]),
            steps=np.array([1]),
            first_dt=np.float64(commitment(cells) * sizes.crossing_time),
        )
        # Every step of a hold is a place to stop, so that no peak of the value is stepped over.
        strides = np.repeat(schedule.strides, schedule.steps)
        schedule = schedule._replace(strides=np.resize(strides, 48), steps=1 * (np.arange(48) < len(strides)))
        pairs = rounded_up(pairs)
        cautious = rounded_up(cautious.clip(ruin))
        return jax.device_put(cls(model, mesh, pairs, cautious, np.float64(ruin), first_step, schedule))

    def __call__(self, state: State) -> Array:
        y = state.y
        lanes = y.shape[1]
        node = self.mesh.nearest(y)
        best, rival = self.pairs[:, node]

        def decide_some(state: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, chosen = state
            rank = jnp.cumsum(waiting.astype(jnp.int32))
            wanted = jnp.minimum(np.arange(1, min(GROUP, lanes) + 1, dtype=np.int32), rank[-1])
            group = jnp.sum(rank[:, None] < wanted, axis=0, dtype=jnp.int32)
            decided = self._decide(y[:, group], best[group], rival[group])
            return waiting.at[group].set(False), chosen.at[group].set(decided)

        waiting = (best != rival) & jnp.isfinite(y[0])
        _, chosen = jax.lax.while_loop(lambda state: state[0].any(), decide_some, (waiting, best))
        return self.model.choices[:, chosen]

    def where_plain(self, state: State) -> Array:
        """The table's control, or NaN where it must be weighed against its rival."""
        best, rival = self.pairs[:, self.mesh.nearest(state.y)]
        return jnp.where(best == rival, self.model.choices[:, best], jnp.nan)

    def _decide(self, y: States, best: Array, rival: Array) -> Array:
        choices = self.model.choices
        lanes = y.shape[1]
        count = choices.shape[1]
        lane = jnp.arange(lanes)
        reward, discount, foot = self._hold(
            jnp.tile(y, count), jnp.repeat(choices, lanes, axis=1), self.first_step, jnp.ones(count * lanes, bool)
        )
        # If the table's control breaks a constraint at once, its rival is the one that looks safest.
        at_once = self._total(reward, discount, foot).reshape(count, lanes)
        rival = jnp.where(at_once[best, lane] > -jnp.inf, rival, first_largest(at_once))

        first = jnp.concatenate([best, rival]) * lanes + jnp.tile(lane, 2)
        reward = reward[0, first]
        discount = discount[0, first]
        foot = foot[0][:, first]
        then = choices[:, jnp.concatenate([best, rival, rival, best])]
        later = self._total(*self._hold(jnp.tile(foot, 2), then, self.schedule, jnp.tile(discount > 0, 2)))
        outcome = reward + discount * jnp.maximum(later.reshape(-1, 2 * lanes).max(axis=0), self.ruin)
        return jnp.where(outcome[lanes:] > outcome[:lanes], rival, best)

    def _total(self, reward: Array, discount: Array, feet: Array) -> Array:
        return reward + discount * jax.vmap(lambda foot: interpolate(self.mesh, self.cautious, foot))(feet)

    def _hold(self, y: States, u: Controls, schedule: HoldSchedule, going: Array) -> tuple[Array, Array, Array]:
        moves = hold(self.model, y, u, self.mesh.cell, schedule, going).transition
        return *worth(moves, y, self.mesh.cell(y)), moves.state.y
