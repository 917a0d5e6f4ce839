"""Motion without chance: the return is the value, plus whatever luck the exit payoff brings."""

from dataclasses import dataclass

import jax
import numpy as np

from hjbkit.grid.lattice import Lattice
from hjbkit.problem.space import Space, State
from hjbkit.process.simulation import simulate
from hjbkit.returns.cells import layout
from hjbkit.returns.lottery import exit_laws
from hjbkit.returns.table import Local, Table
from hjbkit.solution.representation import Variables
from hjbkit.solution.solution import Solution

CELLS = (2048, 96, 20, 9)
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


def lotteries(solution: Solution) -> Table:
    """Each node's path is followed to its end, so that no destination is blended with another."""
    problem, count = solution.require_problem("return_distribution"), 96
    model, space = problem.model, problem.space
    horizon, rate = float(model.horizon), float(model.discount_rate)
    times = np.linspace(0, horizon, TIMES) if horizon < np.inf else np.zeros(1)
    cells = np.full((space.dim, 1), round(CELLS[space.dim - 1] / len(times) ** (0.5 / space.dim)))
    lattice = Lattice(space, cells, np.zeros((2, space.dim, 1), int))
    slices = [lattice.states(t) for t in times]
    values, ends = [solution.representation.value(state) for state in slices], []
    for state, t, value in zip(slices, times, values, strict=True):
        x = space.to_user(state.y[:, value > -np.inf]).T
        paths = simulate(problem, solution.policy, x, t=t, duration=8 / rate if rate else None, record=False)
        last = State.of(space.confine(space.from_user(paths.end_state[:, 0].T)), paths.end_time[:, 0])
        ends.append((last, last.t - t, np.isin(paths.ended_by[:, 0], ["exit", "target"])))
    last, durations, exited = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *ends)
    value = np.concatenate(values)
    live = np.flatnonzero(value > -np.inf)
    means, variance = np.nan_to_num(value, neginf=0)[:, None] + np.zeros(count), np.zeros(len(value))
    bounds = np.array([value[live].min(), value[live].max()])
    if exited.any():
        nodes, (payoffs, risks, extremes) = live[exited], exit_laws(model, last.take(exited), count)
        discount = np.exp(-rate * durations[exited])
        centre = payoffs @ layout(count).masses
        means[nodes] += discount[:, None] * (payoffs - centre[:, None])
        variance[nodes], extremes = discount**2 * risks, value[nodes] + discount * (extremes - centre)
        bounds = np.array([min(bounds[0], extremes.min()), max(bounds[1], extremes.max())])
    table = Table.of(lattice, times, means, variance, bounds, value == -np.inf)
    table.rows[:, -1] = 1e-3 * np.ptp(
        table.rows[:, [count // 4, 3 * count // 4]], axis=1
    )  # what the cells miss
    return table
