"""One level of the upwind scheme, which takes every problem: steady, or marched back from a horizon."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from hjbkit.grid.closure import Closure, Episode, upwind_edge
from hjbkit.grid.fixed_point import endless_gain
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Level
from hjbkit.grid.padding import Undefined
from hjbkit.grid.policy_iteration import PolicyIteration, Solved, Terms
from hjbkit.grid.policy_table import PolicyTable
from hjbkit.grid.resting import rest_points
from hjbkit.grid.upwind import Upwind
from hjbkit.problem.model import Model
from hjbkit.problem.probing import faulty_states, tabulate
from hjbkit.process.scales import HARDLY_DISCOUNTED, Scales

MOST_SLICES = 129
EPISODES = 5


@dataclass(frozen=True)
class UpwindScheme:
    model: Model
    scales: Scales

    name = "upwind with high-order correction"
    least_padding = 2
    first_cells = (32, 12, 6, 4)
    thorough_cells = (512, 64, 20, 10)

    @property
    def highest_order(self) -> float:
        return 2.0 if any(map(self.model.has, ("final", "stop", "target", "obstacle"))) else 4.0

    @property
    def least_levels(self) -> int:
        """Free boundaries and kinks converge unevenly, and their errors are local."""
        return 4 if self.highest_order == 2 and self.model.space.dim == 1 else 3

    def bytes_for(self, lattice: Lattice) -> float:
        dim, nodes = lattice.space.dim, float(lattice.size) * lattice.space.regimes
        factors = 130 * math.log2(nodes) * lattice.space.regimes**0.5 if dim == 2 else 0
        slices = min(self._steps(lattice) + 1, MOST_SLICES)
        return nodes * (
            500 + 300 * dim + 30 * dim**2 + factors + slices * (60 + 8 * dim + 16 * len(self.model.choices))
        )

    def effort(self, lattice: Lattice) -> float:
        """In units of a few seconds."""
        nodes = float(lattice.size) * lattice.space.regimes
        return (nodes + 1000) * (1 + self._steps(lattice) / 8) / 3e5

    def _steps(self, lattice: Lattice) -> int:
        if not self.model.has("final"):
            return 0
        crossings = float(self.model.horizon) / self.scales.crossing_time
        return math.ceil(
            lattice.cells.max() * np.clip(crossings / 2, 0.25 if lattice.space.dim == 1 else 0.5, 1)
        )

    def solve(self, lattice: Lattice, coarser: Level | None, tolerance: float, closure: Closure) -> Level:
        model = self.model
        upwind = Upwind(model, lattice, self.scales.crossing_time, closure.forbidden)
        if coarser and coarser.values.min() == -np.inf:  # spares finding them again layer by layer
            near_finite = coarser.lattice.largest_near(1.0 * (coarser.at_start.values > -np.inf), 2)
            upwind.bury((coarser.lattice.resample(near_finite, lattice) == 0) & (upwind.quit == -np.inf))
        pace = max(float(model.discount_rate), 1 / float(model.horizon)) or 1 / self.scales.crossing_time
        undamped = (
            not model.has("final") and model.discount_rate * self.scales.crossing_time < HARDLY_DISCOUNTED
        )
        iteration = PolicyIteration(upwind, pace, undamped and model.choices.shape[1] > 1)
        if model.has("final"):
            times, slices, episodes = self._march(iteration, tolerance)
        else:
            solved = self._steady(iteration, coarser, tolerance)
            times, slices, episodes = (
                np.zeros(1),
                [_Slice.of(upwind, solved)],
                [Episode(solved.process, np.inf)],
            )
        values = np.concatenate([piece.values for piece in slices])
        edge = None
        if lattice.space.faces("open").any():
            edge = upwind_edge(iteration, episodes, slices[0].values, closure)
        policy = functools.partial(self._policy, slices)
        return Level(lattice, values, edge, upwind.saw_target, policy, times, high_order=True)

    def _policy(self, slices: list["_Slice"]) -> PolicyTable:
        controls = np.hstack([piece.controls for piece in slices])
        stops = np.concatenate([piece.stops for piece in slices]) if self.model.has("stop") else None
        return PolicyTable(controls, None, stops, self.model.continuous)

    def _steady(self, iteration: PolicyIteration, coarser: Level | None, tolerance: float) -> Solved:
        upwind, rate = iteration.upwind, float(self.model.discount_rate)
        if not rate:
            resting = rest_points(
                self.model, upwind.lattice, ~upwind.must_quit & ~upwind.dead, upwind.stillest
            )
            upwind.quit[resting] = np.maximum(upwind.quit[resting], 0)
            upwind.keep_monotone_near(resting)
        # Without a discount, a vanishing one keeps the value of a plan that never ends finite, if huge.
        terms = Terms(rate or 1e-9 / self.scales.longest_crossing)
        values = coarser.guess_for(upwind.lattice) if coarser else iteration.first_values(terms)
        high_order = coarser is not None
        while True:
            solved = iteration.solve(
                values, terms, tolerance / 10, terms if high_order else None, least_rounds=2
            )
            values, endless = solved.values, self._endless(upwind, solved, terms)
            if high_order and not endless.any():
                return solved
            upwind.bury(endless)
            values, high_order = np.where(upwind.dead, 0, values), True

    def _endless(self, upwind: Upwind, solved: Solved, terms: Terms) -> np.ndarray:
        """Where only the vanishing discount keeps the cost finite."""
        if self.model.discount_rate > 0 or not (going := solved.system.duration > 0).any():
            return np.zeros(upwind.size, bool)
        running = np.abs(np.where(going, solved.process.running, 0))
        quits = np.abs(upwind.quit[upwind.quit > -np.inf]).max(initial=0)
        huge = 1e-3 * np.maximum(running, running.mean()) / terms.decay + 10 * quits
        if (gaining := np.flatnonzero(solved.values > huge)).size:
            raise endless_gain(upwind.lattice, gaining)
        return (solved.values < -huge) & ~upwind.dead

    def _march(
        self, iteration: PolicyIteration, tolerance: float
    ) -> tuple[np.ndarray, list["_Slice"], list[Episode]]:
        """Second-order backward differences in time, on steps that start short, as `final` may have kinks."""
        model, upwind = self.model, iteration.upwind
        steps, rate = self._steps(upwind.lattice), float(model.discount_rate)
        share = np.linspace(0, 1, steps + 1)
        times = float(model.horizon) * (1 - 1.25 * share**2 / (share + 0.25)).clip(0)
        final = np.where(upwind.dead, 0, tabulate(model, ["final"], upwind.states)["final"])
        if not np.isfinite(final[~upwind.arrived]).all():
            raise Undefined(faulty_states(model, upwind.states))
        values = last = np.where(upwind.must_quit, upwind.quit, np.maximum(final, upwind.stop))
        stops_at_horizon = (upwind.stop >= values) & ~upwind.arrived
        episodes: list[Episode] = []
        at_horizon, kept, since = values, {}, times[0]
        for k in range(1, steps + 1):
            upwind.set_time(times[k])
            dt = times[k - 1] - times[k]
            euler = second = Terms(rate + 1 / dt, values / dt)
            guess = values
            if k > 2:  # the first steps grow too fast for the two-step formula to be stable
                growth = dt / (times[k - 2] - times[k - 1])
                weight = growth / (1 + growth)
                second = Terms(
                    rate + (1 + weight) / dt, ((1 + weight) * values + weight * growth * (values - last)) / dt
                )
                guess = values + growth * (values - last)
            solved = iteration.solve(guess, euler, tolerance, second)
            last, values = values, solved.values
            if k == 1 or (steps - k) % math.ceil(steps / (MOST_SLICES - 2)) == 0:
                kept[times[k]] = _Slice.of(upwind, solved)
            if k * EPISODES // steps > len(episodes):
                episodes.append(Episode(solved.process, since - times[k]))
                since = times[k]
        first = kept[times[1]]
        kept[times[0]] = _Slice(
            np.where(first.values > -np.inf, at_horizon, -np.inf), first.controls, stops_at_horizon
        )
        return np.array(sorted(kept)), [kept[t] for t in sorted(kept)], episodes[::-1]


@dataclass(frozen=True)
class _Slice:
    values: np.ndarray
    controls: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, upwind: Upwind, solved: Solved) -> "_Slice":
        going, controls = solved.system.duration > 0, solved.process.control.copy()
        stops = ~going & (upwind.stop >= upwind.quit) & (upwind.stop > -np.inf)
        # A node that quits lends its cells a neighbour's control, which is one that leads to it.
        known = going.copy()
        for axis in range(len(upwind.lattice.shape) if controls.size and not going.all() else 0):
            for neighbour in upwind.lattice.neighbours(np.where(known, np.arange(upwind.size), np.nan), axis):
                fill = ~known & ~np.isnan(neighbour)
                controls[:, fill], known[fill] = controls[:, neighbour[fill].astype(int)], True
        return cls(np.where(upwind.dead, -np.inf, solved.values), controls, stops)
