"""Laws on ever finer meshes, until two agree."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hjbkit.dynamics.integrators.cubature import Stepping
from hjbkit.grid.adapt.refinement import SAFETY, CellCounts, Sequel, refine_by_ratio
from hjbkit.grid.adapt.truncation import Padding, bend_for_tails
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.scales import scales
from hjbkit.returns.cells import recounted
from hjbkit.returns.chain import BranchChain, LawSlice
from hjbkit.returns.comparing import compare, has_atoms, mean_spread
from hjbkit.returns.importance import Flow, Importance
from hjbkit.returns.settling import settle
from hjbkit.returns.table import Table
from hjbkit.runtime.progress import log
from hjbkit.solution.report import Report

FIRST_CELLS, GROWTH = (16, 12, 6), (2, 1.6, 1.5)
"""By dimension."""
ORDERS = np.linspace(1, 1.8, 17).tolist()
"""From that of an atom to nearly that of the step."""
AIM = 3e-3
EFFORT = 10_000_000
"""The branches of 48 cells that a level may mix by default, each in under a microsecond."""
MOST_CELLS = 1024
PRECISION = 5
NOTHING = 1e-4


class LawLevel(NamedTuple):
    table: Table  # with the padding
    window: Table
    flows: list[Flow]  # of the survey alone
    unsettled: float
    work: int


@dataclass(frozen=True)
class LawRefinement:
    model: Model
    noises: tuple[int, ...]
    aim: float

    def refined(self, effort: float) -> tuple[Table, Report]:
        """`effort` is a multiple of the default."""
        dim = self.model.space.dim
        growth = GROWTH[dim - 1]
        first = np.full((dim, 1), FIRST_CELLS[dim - 1])
        padding, surveyed, truncation, endless_variance = self._survey(first)
        kept: list[tuple[float, Table, int]] = []

        def solve(cells: CellCounts, coarser: LawLevel | None) -> LawLevel:
            if coarser is None:
                return surveyed
            log.info("the return on %d cells", cells.max())
            return padding.attempt(self.model, cells, functools.partial(self._level, guess=coarser.table))[1]

        def is_enough(cells: CellCounts, run: Sequel[LawLevel]) -> bool:
            level = run.finest
            table = level.window
            other_errors = level.unsettled + truncation
            table.rows[:, -1] = SAFETY * run.ahead * table.rows[:, -1] + other_errors * mean_spread(table)
            # Beside sharp atoms, iteration on a fine level may settle so poorly that a coarser one is better.
            if not kept or level.unsettled < kept[0][0]:
                kept[:] = [(SAFETY * run.error + other_errors, table, len(level.table.first_means))]
            next_work = level.work * table.count / 48 * growth ** (dim + 1 + (len(table.times) > 1) / 2)
            aim = self.aim / 2 if has_atoms(table) else self.aim  # the distance is slow to show their masses
            spent = next_work > effort * EFFORT or cells.max() >= MOST_CELLS * np.sqrt(effort)
            return SAFETY * run.error <= max(aim, level.unsettled) or spent

        def distance(level: LawLevel, coarser: LawLevel) -> float:
            return compare(level.window, coarser.table)

        refine_by_ratio(solve, distance, first, growth, ORDERS, is_enough)
        ((error, table, size),) = kept
        if endless_variance:
            table.rows[table.rows[:, -2] > 1e-12 * mean_spread(table) ** 2, -2] = np.inf
        return table, Report("quantile grid", size, 0, error, table.mesh.shape, truncation=truncation)

    def _survey(self, cells: np.ndarray) -> tuple[Padding, LawLevel, float, bool]:
        """The padding, the level, the error from its edge, and whether the variance is infinite."""
        padding = Padding.survey(self.model.space, 2, bend_for_tails(self.model.space))
        if not self.model.space.faces("open").any():
            return *padding.attempt(self.model, cells, functools.partial(self._level, guess=None)), 0.0, False
        shares: list[float] = []

        def is_endless() -> bool:
            """A variance is infinite if the edge's share of it grows with every widening."""
            return any(0.01 < shares[k] < shares[k + 1] < shares[k + 2] for k in range(len(shares) - 2))

        def weighed(mesh: TensorMesh) -> tuple[LawLevel, Importance]:
            level = self._level(mesh, None)
            return level, Importance.of(level.table, level.flows)

        def at_fault(result: tuple[LawLevel, Importance]) -> np.ndarray:
            at_edge, risk = map(result[0].table.mesh.outer_sums, (result[1].stake, result[1].variance))
            shares.append(risk.max())
            return (at_edge > 10 * NOTHING) | ((risk > 0.01) & (not is_endless()))

        padding, (level, (time, stakes, risks)) = padding.widened(self.model, cells, weighed, at_fault, 20_000)
        mesh = level.table.mesh
        at_edge = mesh.outer_sums(stakes)
        padding.require_room(at_edge > 0.1)
        endless = is_endless() or bool(shares[-1] > 0.1)
        matters = stakes + 0.1 * time + 0.1 * risks * (not endless)
        return padding.trimmed(mesh, matters, NOTHING), level, float(at_edge.sum()), endless

    def _level(self, mesh: TensorMesh, guess: Table | None) -> LawLevel:
        model = self.model
        horizon = float(self.model.horizon)
        cells = int(mesh.cells.max())
        steps = round(cells * np.clip(horizon * self._least_pace / 3, 1, 4))
        # Slices crowd before the horizon. Their uneven steps also keep the branches from lying on a comb.
        times = horizon * (1 - np.linspace(1, 0, steps + 1) ** 1.5) if horizon < np.inf else np.zeros(1)
        count = 8 * max(3, round(np.sqrt(cells)))
        focus = np.zeros(mesh.size * mesh.space.regimes)
        mesh.in_window(focus)[...] = 1
        later = LawSlice(np.zeros((0, count)), np.zeros(0), np.array([np.inf, -np.inf]))
        until = horizon
        slices = []
        flows = []
        work = 0
        unsettled = 0.0
        for t in times[::-1]:
            stepping = Stepping(*np.array([4 / cells, self._least_pace, until]))
            chain = BranchChain.of(model, self.noises, stepping, mesh, t, later)
            start = later.means if len(later.means) else None
            if guess is not None and horizon == np.inf:
                start = recounted(guess.at(mesh.states()).means, count)
            later, risk, left, done = settle(chain, start, focus / focus.sum(), self.aim / PRECISION / len(times))
            until = t
            work = work + done + 5 * chain.chance.size
            unsettled = unsettled + left
            slices.append((*later, chain.infeasible))
            if guess is None:
                flows.append(Flow(chain.transitions(1), chain.transitions(2), chain.duration, risk))
        means, variance, bounds, infeasible = (np.concatenate(part[::-1]) for part in zip(*slices, strict=True))
        table = Table.of(mesh, times, means, variance, np.array([bounds.min(), bounds.max()]), infeasible)
        return LawLevel(table, table.window(), flows[::-1], unsettled, work)

    @functools.cached_property
    def _least_pace(self) -> float:
        return max(float(self.model.discount_rate), 1 / scales(self.model).crossing_time)


def active_noises(model: Model) -> tuple[int, ...]:
    """The Brownian motions that move anything. If there are more than states, one for each state stands in."""
    if not model.traits.noisy:
        return ()
    space = model.space
    inside = model.space.sample(200)
    around = space.magnified(inside[:, :56], 3)
    sizes = np.nan_to_num(probe(model, scattered(model, np.hstack([inside, around])))["diffusion"])
    if model.noises > space.dim or space.dim > len(FIRST_CELLS):
        return tuple(range(space.dim * bool(sizes.any())))
    return tuple(np.flatnonzero(sizes.any(axis=(1, 2)).reshape(-1, model.noises).any(axis=0)).tolist())
