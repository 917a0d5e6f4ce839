"""Motion without chance: the return is the value, plus whatever luck the exit payoff brings."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hjbkit.arrays import chunks, on_all_cores
from hjbkit.checks.earnings import Trial, time_scale_of
from hjbkit.grid.lattice import Lattice
from hjbkit.problem.model import Model
from hjbkit.problem.space import Space, State
from hjbkit.process.step import has_ended
from hjbkit.returns.cells import layout
from hjbkit.returns.lottery import exit_laws
from hjbkit.returns.table import Local, Table
from hjbkit.solution.representation import Variables

CELLS = (2048, 128, 24, 10)
"""By dimension, without a horizon."""
TIMES = 17


@dataclass(frozen=True)
class PointMass:
    kind = "point"
    bounds = np.array([-np.inf, np.inf])
    resolution = 0.0

    def at(self, state: State) -> Local:
        return Local(0 * state.t[:, None] + np.zeros(4), 0 * state.t, 0 * state.t)

    def variables(self) -> Variables:
        return {}

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], space: Space) -> "PointMass":
        return cls()


def lotteries(model: Model, found: Any, count: int) -> Table:
    """Each node's path is followed to its end, so that no destination is blended with another."""
    space, horizon = jax.device_get(model.space), float(model.horizon)
    times = np.linspace(0, horizon, TIMES) if horizon < np.inf else np.zeros(1)
    cells = np.full((space.dim, 1), round(CELLS[space.dim - 1] / len(times) ** (0.5 / space.dim)))
    lattice = Lattice(space, cells, np.zeros((2, space.dim, 1), int))
    starts = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *map(lattice.states, times))
    value, trial = found.value(starts), Trial(model, found, time_scale_of(model, found), haste=0.5)
    live = np.flatnonzero(value > -np.inf)

    def follow(chunk: tuple[np.ndarray, int]) -> Any:
        outcome = trial.follow_to_end(starts.take(live[chunk[0]]))
        return jax.tree.map(lambda field: field[..., : chunk[1]], (outcome.state, outcome.event))

    ends, events = jax.tree.map(
        lambda *parts: np.concatenate(parts, axis=-1), *on_all_cores(follow, chunks(len(live), 256))
    )
    means, variance = np.nan_to_num(value, neginf=0)[:, None] + np.zeros(count), np.zeros(len(value))
    bounds = np.array([value[live].min(), value[live].max()])
    if (exited := has_ended(events)).any():
        nodes, (payoffs, risks, extremes) = live[exited], exit_laws(model, ends.take(exited), count)
        discount = np.exp(-float(model.discount_rate) * (ends.t[exited] - starts.t[nodes]))
        centre = payoffs @ layout(count).masses
        means[nodes] += discount[:, None] * (payoffs - centre[:, None])
        variance[nodes], extremes = discount**2 * risks, value[nodes] + discount * (extremes - centre)
        bounds = np.array([min(bounds[0], extremes.min()), max(bounds[1], extremes.max())])
    table = Table.of(lattice, times, means, variance, bounds, value == -np.inf)
    # The discount is as sure as the time of the exit, which is found to about a step.
    slip = float(model.discount_rate) * trial.tempo.share * trial.tempo.time_scale / 4
    table.rows[:, -1] = slip * np.abs(table.rows[:, :-2] - table.rows[:, [count // 2]]) @ layout(count).masses
    return table
