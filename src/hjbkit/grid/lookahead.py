"""The policy of a deterministic grid solution.

It reads a table, except near cliffs and ridges of the value, where a switch that is half a cell
late is costly. There it tries the two rival controls on the model itself: one short step with
either, then the best hold of either.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import window_spread
from hjbkit.grid.policy_table import PolicyTable, commitment
from hjbkit.problem.model import Model
from hjbkit.process.holds import Schedule, hold, worth
from hjbkit.process.scales import scales

GROUP = 8
"""Delicate states are gathered and looked at this many at a time."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookahead:
    model: Model
    lattice: Lattice
    table: PolicyTable
    cautious: Array  # the values, less what interpolation may add to them
    ruin: Array  # stands for -inf, so that the less risky of two bad moves wins
    first_step: Schedule
    schedule: Schedule

    @classmethod
    def of(cls, model: Model, lattice: Lattice, table: PolicyTable, values: np.ndarray) -> "Lookahead":
        sizes, finite = scales(model), values > -np.inf
        cautious = values - np.abs(lattice.bends(values)).sum(axis=0) / 4
        ruin = cautious.min(where=finite, initial=0) - 100 * window_spread(lattice, values)[1]
        cells = int(lattice.cells.max())
        schedule = Schedule.of(cells, sizes)
        first_step = schedule._replace(
            strides=np.array([max(1.0, 4 * commitment(cells) * cells)]),
            steps=np.array([1]),
            first_dt=np.float64(commitment(cells) * sizes.crossing_time),
        )
        # Every step of a hold is a place to stop, so that no peak of the value is stepped over.
        strides = np.repeat(schedule.strides, schedule.steps)
        schedule = schedule._replace(strides=np.resize(strides, 48), steps=1 * (np.arange(48) < len(strides)))
        # Tables of a rounded length let solutions of like size share compiled code.
        tables = jax.tree.map(
            lambda a: np.resize(a, 4 ** ((len(a).bit_length() + 1) // 2)), (table, cautious.clip(ruin))
        )
        return jax.device_put(cls(model, lattice, *tables, np.float64(ruin), first_step, schedule))

    def __call__(self, y: Array) -> Array:
        lanes, node = y.shape[1], self.lattice.nearest(y)
        best, rival = self.table.best[node], self.table.rival[node]

        def decide_some(state: tuple[Array, Array]) -> tuple[Array, Array]:
            waiting, chosen = state
            group = jnp.nonzero(waiting, size=min(GROUP, lanes), fill_value=jnp.argmax(waiting))[0]
            pair = jnp.stack([best[group], rival[group]])
            first, second = self._outcomes(y[:, group], self.model.choices[:, pair])
            return waiting.at[group].set(False), chosen.at[group].set(
                jnp.where(second > first, pair[1], pair[0])
            )

        waiting = (best != rival) & jnp.isfinite(y[0])
        _, chosen = jax.lax.while_loop(lambda state: state[0].any(), decide_some, (waiting, best))
        return self.model.choices[:, chosen]

    def _outcomes(self, y: Array, pair: Array) -> Array:
        """What starting with each control of `pair` (m, 2, lanes) can earn, (2, lanes)."""
        lanes = y.shape[1]
        u = pair.reshape(len(pair), -1)
        reward, discount, foot = self._hold(jnp.tile(y, 2), u, self.first_step, jnp.ones(2 * lanes, bool))
        starts, going = jnp.tile(foot[0], 2), jnp.tile(discount[0] > 0, 2)
        then = jnp.concatenate([u, pair[:, ::-1].reshape(u.shape)], axis=1)
        later, later_discount, feet = self._hold(starts, then, self.schedule, going)
        onward = jax.vmap(lambda foot: self.lattice.interpolate(self.cautious, foot))(feet)
        best_later = (later + later_discount * onward).reshape(-1, 2 * lanes).max(axis=0)
        return (reward[0] + discount[0] * jnp.maximum(best_later, self.ruin)).reshape(2, lanes)

    def _hold(self, y: Array, u: Array, schedule: Schedule, going: Array) -> tuple[Array, Array, Array]:
        holds = hold(self.model, y, u, self.lattice.cell, schedule, going)
        return *worth(self.model, holds, y, self.lattice.cell(y)), holds.foot
