"""Laws on ever finer lattices, until two agree."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hjbkit.grid.lattice import BEND, Lattice
from hjbkit.grid.padding import Padding, start_weights
from hjbkit.problem.model import Model
from hjbkit.problem.probing import probe, scattered
from hjbkit.process.branching import Stepping
from hjbkit.process.scales import scales
from hjbkit.progress import log
from hjbkit.returns.cells import Cells, layout, recounted, with_mean
from hjbkit.returns.chain import Chain, Laws, Sums
from hjbkit.returns.settling import settle
from hjbkit.returns.table import Table
from hjbkit.solution.report import Report

FIRST_CELLS, GROWTH = (16, 12, 6), (2, 1.6, 1.5)
"""By dimension."""
AIM = 3e-3
EFFORT = 10_000_000
"""The branches of 48 cells that a level may mix by default, each in under a microsecond."""
PRECISION = 5
NOTHING = 1e-4


class Level(NamedTuple):
    table: Table  # with the padding
    first: Chain  # at time zero
    risk: np.ndarray
    unsettled: float
    work: int


@dataclass(frozen=True)
class Ladder:
    model: Model
    aim: float

    def climb(self, effort: float) -> tuple[Table, Report]:
        space, growth = self.model.space, GROWTH[self.model.space.dim - 1]
        cells = np.full((space.dim, 1), FIRST_CELLS[space.dim - 1])
        padding, level, truncation, endless_variance = self._survey(cells)
        gaps: list[float] = []
        while True:
            coarser, cells = level, np.round(growth * cells).astype(int)
            log.info("the return on %d cells", cells.max())
            padding, level = padding.attempt(
                self.model, cells, functools.partial(self._level, guess=coarser.table)
            )
            table, gap = _compared(level.table.window(), coarser.table)
            gaps.append(gap)
            order = np.log(gaps[-2] / gap) / np.log(growth) if len(gaps) > 1 and gap * gaps[-2] > 0 else 1.4
            ahead = 1.2 / (growth ** np.clip(order, 1, 1.8) - 1)
            next_work = level.work * table.count / 48 * growth ** (space.dim + 1 + (len(table.times) > 1) / 2)
            aim = self.aim / 2 if _has_atoms(table) else self.aim  # the distance is slow to show their masses
            if ahead * gap <= max(aim, level.unsettled) or next_work > effort:
                break
        spread = mean_spread(table)
        table.rows[:, -1] = ahead * table.rows[:, -1] + (level.unsettled + truncation) * spread
        table.rows[:, -2] = 1e300 if endless_variance else table.rows[:, -2]
        error = ahead * gap + level.unsettled + truncation
        return table, Report(
            "quantile grid", level.first.size, 0, error, table.lattice.shape, truncation=truncation
        )

    def _survey(self, cells: np.ndarray) -> tuple[Padding, Level, float, bool]:
        """The padding, the level, the doubt about its edge, and whether the variance is infinite."""
        # On a log axis the return may be a power law, which a cubic only follows across narrow cells.
        padding = Padding.survey(self.model.space, 2, np.where(self.model.space.logs, 3.0, BEND)[:, None])
        shares, endless = [], False
        while True:
            padding, level = padding.attempt(self.model, cells, functools.partial(self._level, guess=None))
            if not self.model.space.faces("open").any():
                return padding, level, 0.0, False
            lattice, (stakes, risks) = level.first.lattice, self._importance(level)
            at_edge, risk_at_edge = lattice.outer_sums(stakes), lattice.outer_sums(risks)
            # A variance is infinite if the edge's share of it grows with every widening.
            shares.append(risk_at_edge.max())
            endless |= len(shares) > 2 and 0.01 < shares[-3] < shares[-2] < shares[-1]
            wider = padding.grown((at_edge > 10 * NOTHING) | ((risk_at_edge > 0.01) & (not endless)))
            if np.array_equal(wider.share, padding.share) or wider.lattice(cells).size > 20_000:
                padding.require_room(at_edge > 0.1)
                endless |= bool(shares[-1] > 0.1)
                matters = stakes if endless else stakes + 0.1 * risks
                return padding.trimmed(lattice, matters, NOTHING), level, float(at_edge.sum()), endless
            padding = wider

    def _importance(self, level: Level) -> tuple[np.ndarray, np.ndarray]:
        """What is at stake at each node, in standard deviations, and its share of the variance."""
        chain, horizon = level.first, float(self.model.horizon)
        lattice, size = chain.lattice, chain.size

        def visits(power: int) -> np.ndarray:
            moves = chain.transitions(power)
            if horizon < np.inf:  # a discount stands in for it
                moves = (moves[:, :size] + moves[:, size : 2 * size]) * np.exp(-4 * chain.duration / horizon)[
                    :, None
                ]
            return np.abs(Sums(moves.tocsr(), lattice.space.dim).of(start_weights(lattice), True, 1e-7))

        means, masses, window = (
            level.table.rows[:size, :-2],
            layout(level.table.count).masses,
            level.table.window(),
        )
        value = means @ masses
        time, risks, spread = visits(1) * chain.duration, visits(2) * level.risk, mean_spread(window)
        steepness = np.sum(np.abs(lattice.slopes(value)) * lattice.space.width, axis=0)
        stakes = (np.abs(means - value[:, None]) @ masses + np.nan_to_num(steepness, posinf=0)) / spread
        return time / (time.sum() + 1e-300) * stakes, risks / (risks.sum() + 1e-6 * spread**2)

    def _level(self, lattice: Lattice, guess: Table | None) -> Level:
        model, horizon, cells = self.model, float(self.model.horizon), int(lattice.cells.max())
        steps = round(cells * np.clip(horizon * self._least_pace / 3, 1, 4))
        # Slices crowd before the horizon. Their uneven steps also keep the branches from lying on a comb.
        times = horizon * (1 - np.linspace(1, 0, steps + 1) ** 1.5) if horizon < np.inf else np.zeros(1)
        count = 8 * max(3, round(np.sqrt(cells)))
        focus = np.zeros(lattice.size * lattice.space.regimes)
        lattice.in_window(focus)[...] = 1
        later, until = Laws(np.zeros((0, count)), np.zeros(0), np.array([np.inf, -np.inf])), horizon
        slices, work, unsettled = [], 0, 0.0
        for t in times[::-1]:
            stepping = Stepping(*np.array([4 / cells, self._least_pace, until]))
            chain = Chain.of(model, self._noises, stepping, lattice, t, later)
            start = later.means if len(later.means) else None
            if guess is not None and horizon == np.inf:
                start = recounted(guess.at(lattice.states()).means, count)
            later, risk, left, done = settle(
                chain, start, focus / focus.sum(), self.aim / PRECISION / len(times)
            )
            until, work, unsettled = t, work + done + 5 * chain.chance.size, unsettled + left
            slices.append((*later, chain.dead))
        means, variance, bounds, dead = (np.concatenate(part[::-1]) for part in zip(*slices, strict=True))
        table = Table.of(lattice, times, means, variance, np.array([bounds.min(), bounds.max()]), dead)
        return Level(table, chain, risk, unsettled, work)

    @functools.cached_property
    def _least_pace(self) -> float:
        return max(float(self.model.discount_rate), 1 / scales(self.model).crossing_time)

    @functools.cached_property
    def _noises(self) -> tuple[int, ...]:
        """The Brownian motions that move anything."""
        model, space = self.model, self.model.space
        if not model.has("diffusion") or model.noises > space.dim:
            return tuple(range(space.dim * model.has("diffusion")))
        inside = space.sample(200)
        around = np.asarray(space.confine(3 * inside[:, :56] - np.asarray(space.window).sum(axis=0)))
        sizes = np.abs(
            np.nan_to_num(probe(model, scattered(model, np.hstack([inside, around])))["diffusion"])
        )
        return tuple(np.flatnonzero(sizes.max(axis=(1, 2)).reshape(-1, model.noises).any(axis=0)).tolist())


def mean_spread(table: Table) -> float:
    """The mean standard deviation at time zero, as the cells have it, or a trifle if there is none."""
    means = table.rows[: len(table.rows) // len(table.times), :-2]
    means = means[:: len(means) // 500 * 2 + 1]
    return float(
        np.sqrt(Cells.of(means, table.bounds).variance).mean() + 1e-6 * np.abs(means).mean() + 1e-300
    )


def _has_atoms(table: Table) -> bool:
    """Whether many laws have a sizeable atom beside other returns."""
    means, cells = table.rows[: len(table.rows) // len(table.times), :-2], layout(table.count)
    spread = np.abs(means - (means @ cells.masses)[:, None]) @ cells.masses
    flat = np.diff(means) < 0.01 * spread[:, None] * cells.gaps
    return bool(np.mean((flat @ cells.masses[1:] > 0.1) & (spread > 0.1 * spread.mean())) > 0.1)


def _compared(table: Table, coarser: Table) -> tuple[Table, float]:
    """With each node's distance from the coarser law as its error. Also gives their mean, in standard deviations."""
    size, masses = len(table.rows) // len(table.times), layout(table.count).masses
    for k, t in enumerate(table.times):
        rows = table.rows[k * size : (k + 1) * size]
        other = with_mean(
            Cells.of(coarser.at(table.lattice.states(t)).means, table.bounds).cell_means(table.count),
            rows[:, :-2] @ masses,
            table.bounds,
        )
        rows[:, -1] = np.abs(rows[:, :-2] - other) @ masses
    return table, float(table.rows[:size, -1].mean() / mean_spread(table))
