"""One level of the upwind scheme, which takes every problem: steady, or marched back from a horizon."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.closure import Closure, Episode, upwind_edge
from hjbkit.grid.schemes.level import Level
from hjbkit.grid.schemes.policy_table import PolicyTable
from hjbkit.grid.schemes.resting import rest_points
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import endless_gain
from hjbkit.grid.schemes.upwind.marching import MOST_SLICES, march
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.grid.schemes.upwind.policy_iteration import PolicyIteration, Solved, Terms
from hjbkit.grid.schemes.upwind.slices import TimeSlice
from hjbkit.grid.schemes.upwind.timeline import Timeline
from hjbkit.model.model import Model
from hjbkit.model.scales import HARDLY_DISCOUNTED, Scales

USUAL_ROUNDS = 5


@dataclass(frozen=True)
class UpwindScheme:
    model: Model
    scales: Scales
    high_order: bool = True

    name = "upwind with high-order correction"
    least_padding = 2
    first_cells = (32, 12, 6, 4)

    @property
    def highest_order(self) -> float:
        return 2.0 if any(map(self.model.has, ("final", "stop", "target", "obstacle"))) else 4.0

    @property
    def least_levels(self) -> int:
        """Free boundaries and kinks converge unevenly, and their errors are local."""
        return 4 if self.highest_order == 2 and self.model.space.dim == 1 else 3

    @property
    def thorough_cells(self) -> tuple[int, ...]:
        """At a binding constraint a control varies like a square root, which the value's error hardly shows."""
        model = self.model
        binding = model.continuous and model.space.faces("constrain").any() and not model.has("final")
        return 4096 if binding else 512, 64, 20, 10

    @property
    def for_comparing_widths(self) -> UpwindScheme:
        """Without the switching between orders, nothing but the width changes the values."""
        return replace(self, high_order=False)

    def bytes_for(self, mesh: TensorMesh) -> float:
        dim, nodes = mesh.space.dim, float(mesh.size) * mesh.space.regimes
        factors = 130 * math.log2(nodes) * mesh.space.regimes**0.5 if dim == 2 else 0
        slices = min(self._steps(mesh) + 1, MOST_SLICES)
        return nodes * (
            500 + 300 * dim + 30 * dim**2 + factors + slices * (60 + 8 * dim + 16 * len(self.model.choices))
        )

    def effort(self, mesh: TensorMesh) -> float:
        """In units of a few seconds."""
        nodes = float(mesh.size) * mesh.space.regimes
        steps = self._timeline.count(self._steps(mesh)) if self.model.has("final") else 0
        return (nodes + 1000) * (1 + steps / (8 if mesh.space.dim == 1 else 3)) / 3e5

    @functools.cached_property
    def _timeline(self) -> Timeline:
        return Timeline.of(self.model)

    def _steps(self, mesh: TensorMesh) -> int:
        if not self.model.has("final"):
            return 0
        crossings = float(self.model.horizon) / self.scales.crossing_time
        return math.ceil(mesh.cells.max() * np.clip(crossings / 2, 0.25 if mesh.space.dim == 1 else 0.5, 1))

    def solve(self, mesh: TensorMesh, coarser: Level | None, tolerance: float, closure: Closure) -> Level:
        model = self.model
        upwind = UpwindOperator(model, mesh, self.scales.crossing_time, closure.forbidden)
        if coarser and coarser.values.min() == -np.inf:  # spares finding them again layer by layer
            near_finite = coarser.mesh.largest_near(1.0 * (coarser.at_start.values > -np.inf), 2)
            upwind.mark_infeasible(
                (coarser.mesh.resample(near_finite, mesh) == 0) & (upwind.stopping_value == -np.inf)
            )
        pace = max(float(model.discount_rate), 1 / float(model.horizon)) or 1 / self.scales.crossing_time
        undamped = (
            not model.has("final")
            and float(model.discount_rate) * self.scales.crossing_time < HARDLY_DISCOUNTED
        )
        iteration = PolicyIteration(upwind, pace, self.high_order, undamped and model.choices.shape[1] > 1)
        if model.has("final"):
            times, slices, episodes = march(iteration, self._timeline.times(self._steps(mesh)), tolerance)
        else:
            solved = self._steady(iteration, coarser, tolerance)
            times, slices, episodes = (
                np.zeros(1),
                [TimeSlice.of(upwind, solved)],
                [Episode(solved.process, np.inf)],
            )
        values = np.concatenate([piece.values for piece in slices])
        edge = None
        if mesh.space.faces("open").any() and self.high_order:
            edge = upwind_edge(iteration, episodes, slices[0].values, closure)
        relative_work = 1.0 if model.has("final") else max(1, iteration.rounds / USUAL_ROUNDS)
        policy = functools.partial(self._policy, slices)
        return Level(mesh, values, edge, upwind.saw_target, policy, times, True, relative_work)

    def _policy(self, slices: list[TimeSlice]) -> PolicyTable:
        controls = np.hstack([piece.controls for piece in slices])
        stops = np.concatenate([piece.stops for piece in slices]) if self.model.has("stop") else None
        return PolicyTable(controls, None, stops, self.model.continuous)

    def _steady(self, iteration: PolicyIteration, coarser: Level | None, tolerance: float) -> Solved:
        upwind, rate = iteration.upwind, float(self.model.discount_rate)
        if not rate:
            resting = rest_points(
                self.model, upwind.mesh, ~upwind.must_end & ~upwind.infeasible, upwind.stillest
            )
            upwind.stopping_value[resting] = np.maximum(upwind.stopping_value[resting], 0)
            upwind.keep_monotone_near(resting)
        # Without a discount, a vanishing one keeps the value of a plan that never ends finite, if huge.
        terms = Terms(rate or 1e-9 / self.scales.longest_crossing)
        values = coarser.guess_for(upwind.mesh) if coarser else iteration.first_values(terms)
        high_order = coarser is not None
        while True:
            solved = iteration.solve(
                values, terms, tolerance / 10, terms if high_order else None, least_rounds=2
            )
            values, endless = solved.values, self._endless(upwind, solved, terms)
            if high_order and not endless.any():
                return solved
            upwind.mark_infeasible(endless)
            values, high_order = np.where(upwind.infeasible, 0, values), True

    def _endless(self, upwind: UpwindOperator, solved: Solved, terms: Terms) -> np.ndarray:
        """Where only the vanishing discount keeps the cost finite."""
        if float(self.model.discount_rate) or not (going := solved.system.duration > 0).any():
            return np.zeros(upwind.size, bool)
        running = np.abs(np.where(going, solved.process.running, 0))
        quits = np.abs(upwind.stopping_value[upwind.stopping_value > -np.inf]).max(initial=0)
        huge = 1e-3 * np.maximum(running, running.mean()) / terms.decay + 10 * quits
        if (gaining := np.flatnonzero(solved.values > huge)).size:
            raise endless_gain(upwind.mesh, gaining)
        return (solved.values < -huge) & ~upwind.infeasible
