"""Laws on ever finer meshes, until two agree."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hjbkit.dynamics.integrators.cubature import Stepping
from hjbkit.grid.adapt.truncation import Padding
from hjbkit.grid.mesh.tensor import BEND, TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.scales import scales
from hjbkit.returns.cells import recounted
from hjbkit.returns.chain import BranchChain, LawSlice
from hjbkit.returns.comparing import compare, has_atoms, mean_spread
from hjbkit.returns.importance import Flow, Importance
from hjbkit.returns.settling import settle
from hjbkit.returns.table import INFINITE, Table
from hjbkit.runtime.progress import log
from hjbkit.solution.report import Report

FIRST_CELLS, GROWTH = (16, 12, 6), (2, 1.6, 1.5)
"""By dimension."""
AIM = 3e-3
EFFORT = 10_000_000
"""The branches of 48 cells that a level may mix by default, each in under a microsecond."""
MOST_CELLS = 1024
PRECISION = 5
NOTHING = 1e-4


class LawLevel(NamedTuple):
    table: Table  # with the padding
    flows: list[Flow]  # of the survey alone
    unsettled: float
    work: int


@dataclass(frozen=True)
class LawRefinement:
    model: Model
    noises: tuple[int, ...]
    aim: float

    def climb(self, effort: float) -> tuple[Table, Report]:
        """`effort` is a multiple of the default."""
        space, growth = self.model.space, GROWTH[self.model.space.dim - 1]
        cells = np.full((space.dim, 1), FIRST_CELLS[space.dim - 1])
        padding, level, truncation, endless_variance = self._survey(cells)
        gaps: list[float] = []
        best = np.inf, level.table, 0
        while True:
            coarser, cells = level, np.round(growth * cells).astype(int)
            log.info("the return on %d cells", cells.max())
            padding, level = padding.attempt(
                self.model, cells, functools.partial(self._level, guess=coarser.table)
            )
            table, doubt = level.table.window(), level.unsettled + truncation
            gaps.append(gap := compare(table, coarser.table))
            order = np.log(gaps[-2] / gap) / np.log(growth) if len(gaps) > 1 and gap * gaps[-2] > 0 else 1.4
            ahead = 1.2 / (growth ** np.clip(order, 1, 1.8) - 1)
            table.rows[:, -1] = ahead * table.rows[:, -1] + doubt * mean_spread(table)
            # Beside sharp atoms, iteration on a fine level may settle so poorly that a coarser one is better.
            if level.unsettled < best[0] or len(gaps) == 1:
                best = ahead * gap + doubt, table, len(level.table.first_means)
            next_work = level.work * table.count / 48 * growth ** (space.dim + 1 + (len(table.times) > 1) / 2)
            aim = self.aim / 2 if has_atoms(table) else self.aim  # the distance is slow to show their masses
            spent = next_work > effort * EFFORT or cells.max() >= MOST_CELLS * np.sqrt(effort)
            if ahead * gap <= max(aim, level.unsettled) or spent:
                break
        error, table, size = best
        if endless_variance:
            table.rows[table.rows[:, -2] > 1e-12 * mean_spread(table) ** 2, -2] = INFINITE
        return table, Report("quantile grid", size, 0, error, table.mesh.shape, truncation=truncation)

    def _survey(self, cells: np.ndarray) -> tuple[Padding, LawLevel, float, bool]:
        """The padding, the level, the doubt about its edge, and whether the variance is infinite."""
        # On a log axis the return may be a power law, which a cubic only follows across narrow cells.
        padding = Padding.survey(self.model.space, 2, np.where(self.model.space.logs, 3.0, BEND)[:, None])
        shares, endless = [], False
        while True:
            padding, level = padding.attempt(self.model, cells, functools.partial(self._level, guess=None))
            if not self.model.space.faces("open").any():
                return padding, level, 0.0, False
            mesh, (time, stakes, risks) = level.table.mesh, Importance.of(level.table, level.flows)
            at_edge, risk_at_edge = mesh.outer_sums(stakes), mesh.outer_sums(risks)
            # A variance is infinite if the edge's share of it grows with every widening.
            shares.append(risk_at_edge.max())
            endless |= len(shares) > 2 and 0.01 < shares[-3] < shares[-2] < shares[-1]
            wider = padding.grown((at_edge > 10 * NOTHING) | ((risk_at_edge > 0.01) & (not endless)))
            if np.array_equal(wider.share, padding.share) or wider.mesh(cells).size > 20_000:
                padding.require_room(at_edge > 0.1)
                endless |= bool(shares[-1] > 0.1)
                matters = stakes + 0.1 * time + 0.1 * risks * (not endless)
                return padding.trimmed(mesh, matters, NOTHING), level, float(at_edge.sum()), endless
            padding = wider

    def _level(self, mesh: TensorMesh, guess: Table | None) -> LawLevel:
        model, horizon, cells = self.model, float(self.model.horizon), int(mesh.cells.max())
        steps = round(cells * np.clip(horizon * self._least_pace / 3, 1, 4))
        # Slices crowd before the horizon. Their uneven steps also keep the branches from lying on a comb.
        times = horizon * (1 - np.linspace(1, 0, steps + 1) ** 1.5) if horizon < np.inf else np.zeros(1)
        count = 8 * max(3, round(np.sqrt(cells)))
        focus = np.zeros(mesh.size * mesh.space.regimes)
        mesh.in_window(focus)[...] = 1
        later, until = LawSlice(np.zeros((0, count)), np.zeros(0), np.array([np.inf, -np.inf])), horizon
        slices, flows, work, unsettled = [], [], 0, 0.0
        for t in times[::-1]:
            stepping = Stepping(*np.array([4 / cells, self._least_pace, until]))
            chain = BranchChain.of(model, self.noises, stepping, mesh, t, later)
            start = later.means if len(later.means) else None
            if guess is not None and horizon == np.inf:
                start = recounted(guess.at(mesh.states()).means, count)
            later, risk, left, done = settle(
                chain, start, focus / focus.sum(), self.aim / PRECISION / len(times)
            )
            until, work, unsettled = t, work + done + 5 * chain.chance.size, unsettled + left
            slices.append((*later, chain.infeasible))
            if guess is None:
                flows.append(Flow(chain.transitions(1), chain.transitions(2), chain.duration, risk))
        means, variance, bounds, infeasible = (
            np.concatenate(part[::-1]) for part in zip(*slices, strict=True)
        )
        table = Table.of(mesh, times, means, variance, np.array([bounds.min(), bounds.max()]), infeasible)
        return LawLevel(table, flows[::-1], unsettled, work)

    @functools.cached_property
    def _least_pace(self) -> float:
        return max(float(self.model.discount_rate), 1 / scales(self.model).crossing_time)


def active_noises(model: Model) -> tuple[int, ...]:
    """The Brownian motions that move anything. If there are more than states, one for each state stands in."""
    if not model.has("diffusion"):
        return ()
    space, inside = model.space, model.space.sample(200)
    around = space.magnified(inside[:, :56], 3)
    sizes = np.nan_to_num(probe(model, scattered(model, np.hstack([inside, around])))["diffusion"])
    if model.noises > space.dim or space.dim > len(FIRST_CELLS):
        return tuple(range(space.dim * bool(sizes.any())))
    return tuple(np.flatnonzero(sizes.any(axis=(1, 2)).reshape(-1, model.noises).any(axis=0)).tolist())
