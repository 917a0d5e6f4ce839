"""Motion without chance: the return is the value, plus whatever luck the exit payoff brings."""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from hjbkit.dynamics.simulation import simulate
from hjbkit.grid.adapt.refinement import SAFETY, CellCounts, Sequel, refine_by_ratio
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.space import Space, State
from hjbkit.returns.cells import layout
from hjbkit.returns.comparing import compare
from hjbkit.returns.lottery import exit_laws
from hjbkit.returns.table import LocalLaws, Table
from hjbkit.solution.representation import Variables
from hjbkit.solution.solution import Solution

FIRST_CELLS, FIRST_TIMED_CELLS = (1024, 24, 6, 3), (32, 8, 4, 3)
"""By dimension."""
ORDER = np.log2(3)
"""Between the second order of smooth laws and the first of their jumps."""
NODES = 30_000
"""The most that a level may have by default."""


@dataclass(frozen=True)
class PointMass:
    kind = "point"
    bounds = np.array([-np.inf, np.inf])
    resolution = 0.0

    def at(self, state: State) -> LocalLaws:
        return LocalLaws(0 * state.t[:, None] + np.zeros(4), 0 * state.t, 0 * state.t)

    def variables(self) -> Variables:
        return {}

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], space: Space) -> PointMass:
        return cls()


def lotteries(solution: Solution, aim: float, effort: float) -> Table:
    """Each node's path is followed to its end, so that no destination is blended with another."""
    dim = solution.outline.space.dim
    timed = solution.outline.horizon < np.inf
    first = np.full((dim, 1), (FIRST_TIMED_CELLS if timed else FIRST_CELLS)[dim - 1])

    def solve(cells: CellCounts, coarser: Table | None) -> Table:
        return _table(solution, int(cells.max()), min(coarser.count + 48, 144) if coarser else 48)

    def is_enough(_: CellCounts, run: Sequel[Table]) -> bool:
        return SAFETY * run.error <= aim or len(run.finest.rows) * 2 ** (dim + timed) > effort * NODES

    run = refine_by_ratio(solve, compare, first, 2, [ORDER], is_enough)
    run.finest.rows[:, -1] = SAFETY * run.ahead * run.finest.rows[:, -1] + _blur(run.finest)
    return run.finest


def _blur(table: Table) -> np.ndarray:
    """Of a jump between two atoms, which falls somewhere within a cell."""
    gaps = np.diff(table.rows[:, :-2])
    masses = layout(table.count).masses
    sudden = gaps[:, 2:-2] - 2 * np.maximum(gaps[:, :-4], gaps[:, 4:])
    return sudden.clip(0) @ masses[2:-3] / 6


def _table(solution: Solution, cells: int, count: int) -> Table:
    problem = solution.require_problem("return_distribution")
    space = problem.space
    horizon = solution.outline.horizon
    rate = float(problem.model.discount_rate)
    mesh = TensorMesh(space, np.full((space.dim, 1), cells), np.zeros((2, space.dim, 1), int))
    times = np.linspace(0, horizon, cells + 1) if horizon < np.inf else np.zeros(1)
    unpaid = problem.replace(exit=0.0)

    def follow(t: float) -> tuple[np.ndarray, State, np.ndarray, np.ndarray, np.ndarray]:
        x = space.to_user(mesh.nodes()).T
        varying = problem.model.traits.varying_discount
        duration = 12 / rate if rate and not varying else None
        run = functools.partial(simulate, policy=solution.policy, x0=x, t=t, duration=duration, record=False)
        paths = run(unpaid)
        last = State.of(space.confine(space.from_user(paths.end_state[:, 0].T)), paths.end_time[:, 0])
        discount = np.exp(-rate * (last.t - t))
        if varying:  # it is what an exit payoff of one is worth
            discount = run(unpaid.replace(running=None, stop=None, final=None, exit=1.0)).returns[:, 0]
        exited = np.isin(paths.ended_by[:, 0], ["exit", "target"])
        value = solution.representation.value(mesh.states(t))
        return value, last, discount, solution.outline.sign * paths.returns[:, 0], exited

    value, last, discounts, earned, exited = jax.tree.map(
        lambda *parts: np.concatenate(parts, axis=-1), *map(follow, times)
    )
    infeasible = value == -np.inf
    exited &= ~infeasible
    earned = np.where(exited, earned, np.where(infeasible, value.max(), value))
    means = earned[:, None] + np.zeros(count)
    variance = 0 * earned
    extremes = np.array([earned, earned])
    if exited.any():
        payoffs, risks, ends = exit_laws(problem.model, last.take(exited), count)
        discount = discounts[exited]
        means[exited] += discount[:, None] * payoffs
        extremes[:, exited] += discount * ends
        variance[exited] = discount**2 * risks
    return Table.of(mesh, times, means, variance, np.array([extremes.min(), extremes.max()]), infeasible)
