"""One level of the upwind scheme, which takes every problem: steady, or marched back from a horizon."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from hjbkit.dynamics.turnpikes import Turnpikes
from hjbkit.errors import ProblemError
from hjbkit.grid.mesh.interpolation import resample
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.closure import Closure
from hjbkit.grid.schemes.level import Level, PolicyTable
from hjbkit.grid.schemes.resting import rest_points
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import endless_gain
from hjbkit.grid.schemes.upwind.edge import Episode, upwind_edge
from hjbkit.grid.schemes.upwind.marching import MOST_SLICES, march
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.grid.schemes.upwind.policy_iteration import PolicyIteration, Solved, Terms
from hjbkit.grid.schemes.upwind.slices import TimeSlice
from hjbkit.grid.schemes.upwind.timeline import Timeline
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.model.scales import HARDLY_DISCOUNTED, Scales

USUAL_ROUNDS = 5
"""Of policy iteration from a coarser level's values, which `effort` assumes."""


@dataclass(frozen=True)
class UpwindScheme:
    model: Model
    scales: Scales
    turnpikes: Turnpikes
    high_order: bool = True

    name = "upwind with high-order correction"
    least_padding = 2
    first_cells = (32, 12, 6, 4)

    @property
    def highest_order(self) -> float:
        traits = self.model.traits
        if traits.noisy and self.turnpikes.running.size and self.model.space.dim == 1:
            return 0.5  # faint noise leaves a layer that is thinner than the cells, and until then no order holds
        return 2.0 if traits.timed or traits.stopping or traits.target or traits.obstacle else 4.0

    @property
    def least_levels(self) -> int:
        """Free boundaries and kinks converge unevenly, and their errors are local."""
        return 4 if self.highest_order == 2 and self.model.space.dim == 1 else 3

    @property
    def thorough_cells(self) -> tuple[int, ...]:
        """At a binding constraint a control varies like a square root, which the value's error hardly shows."""
        model = self.model
        binding = model.traits.continuous_controls and model.space.faces("constrain").any() and not model.traits.timed
        return 4096 if binding else 512, 64, 20, 10

    @property
    def for_comparing_widths(self) -> UpwindScheme:
        """Without the switching between orders, nothing but the width changes the values."""
        return replace(self, high_order=False)

    def bytes_for(self, mesh: TensorMesh) -> float:
        dim = mesh.space.dim
        nodes = float(mesh.size) * mesh.space.regimes
        factors = 130 * math.log2(nodes) * mesh.space.regimes**0.5 if dim == 2 else 0
        slices = min(self._steps(mesh) + 1, MOST_SLICES)
        return nodes * (
            500 + 300 * dim + 30 * dim**2 + factors + slices * (60 + 8 * dim + 16 * self.model.controls.size)
        )

    def effort(self, mesh: TensorMesh) -> float:
        """In units of a few seconds."""
        nodes = float(mesh.size) * mesh.space.regimes
        steps = self._timeline.count(self._steps(mesh)) if self.model.traits.timed else 0
        return (nodes + 1000) * (1 + steps / (8 if mesh.space.dim == 1 else 3)) / 3e5

    @functools.cached_property
    def _timeline(self) -> Timeline:
        return Timeline.of(self.model)

    def _steps(self, mesh: TensorMesh) -> int:
        if not self.model.traits.timed:
            return 0
        crossings = float(self.model.horizon) / self.scales.crossing_time
        return math.ceil(mesh.cells.max() * np.clip(crossings / 2, 0.25 if mesh.space.dim == 1 else 0.5, 1))

    def solve(self, mesh: TensorMesh, coarser: Level | None, tolerance: float, closure: Closure) -> Level:
        model = self.model
        upwind = UpwindOperator(model, mesh, self.scales, closure.forbidden)
        if coarser and coarser.values.min() == -np.inf:  # spares finding them again layer by layer
            near_finite = coarser.mesh.largest_near(1.0 * (coarser.at_start.values > -np.inf), 2)
            upwind.mark_infeasible(
                (resample(coarser.mesh, near_finite, mesh) == 0) & (upwind.stopping_value == -np.inf)
            )
        pace = max(float(model.discount_rate), 1 / float(model.horizon)) or 1 / self.scales.crossing_time
        undamped = not model.traits.timed and self.scales.least_discount * self.scales.crossing_time < HARDLY_DISCOUNTED
        iteration = PolicyIteration(upwind, pace, self.high_order, undamped and model.traits.steered)
        if model.traits.timed:
            times, slices, episodes = march(iteration, self._timeline.times(self._steps(mesh)), tolerance)
        else:
            solved = self._steady(iteration, coarser, tolerance)
            times = np.zeros(1)
            slices = [TimeSlice.of(upwind, solved)]
            episodes = [Episode(solved.process, np.inf, solved.system)]
        values = np.concatenate([piece.values for piece in slices])
        edge = None
        if mesh.space.faces("open").any() and self.high_order:
            edge = upwind_edge(upwind, episodes, slices[0].values, closure)
        relative_work = 1.0 if model.traits.timed else max(1, iteration.rounds / USUAL_ROUNDS)
        policy = functools.partial(self._policy, slices)
        # A cost that only seems endless may end past an open face, or after a long wait.
        may_end_later = not self.scales.discounted and (
            mesh.space.faces("open").any() or model.traits.random or model.traits.varying_discount
        )
        is_sure = upwind.follows_paths and not closure.forbidden.any() and not may_end_later
        hopeless = functools.partial(np.full, len(values), is_sure)
        # Policy iteration is Newton's method, so it leaves about the square of the change at which it stops.
        left = (tolerance / 10) ** 2 * model.traits.steered
        if not (model.traits.timed or self.scales.discounted):
            left += self._lost_to_vanishing_discount(upwind, solved)
        return Level(mesh, values, edge, upwind.saw_target, policy, hopeless, times, True, relative_work, left)

    def _policy(self, slices: list[TimeSlice]) -> PolicyTable:
        controls = np.hstack([piece.controls for piece in slices])
        stops = np.concatenate([piece.stops for piece in slices]) if self.model.traits.stopping else None
        return PolicyTable(controls, None, stops, self.model.traits.continuous_controls)

    def _steady(self, iteration: PolicyIteration, coarser: Level | None, tolerance: float) -> Solved:
        upwind = iteration.upwind
        if not self.scales.discounted:
            resting = rest_points(
                self.model, upwind.mesh, ~upwind.must_end & ~upwind.infeasible, lambda: upwind.stillest().control
            )
            upwind.stopping_value[resting] = np.maximum(upwind.stopping_value[resting], -float(self.model.origin))
            upwind.keep_monotone_near(resting)
        terms = Terms(self._vanishing_discount)
        values = coarser.guess_for(upwind.mesh) if coarser else iteration.first_values()
        high_order = coarser is not None
        while True:
            solved = iteration.solve(values, terms, tolerance / 10, terms if high_order else None, least_rounds=2)
            self._require_fading(upwind, solved)
            values = solved.values
            endless = self._endless(upwind, solved, terms)
            if high_order and not endless.any():
                return solved
            upwind.mark_infeasible(endless)
            values = np.where(upwind.infeasible, 0, values)
            high_order = True

    def _endless(self, upwind: UpwindOperator, solved: Solved, terms: Terms) -> np.ndarray:
        """Where only the vanishing discount keeps the cost finite."""
        if not terms.decay or not (going := ~solved.system.terminal).any():
            return np.zeros(upwind.size, bool)
        running = np.abs(np.where(going, solved.process.running, 0))
        lumps = np.abs(upwind.stopping_value[upwind.stopping_value > -np.inf]).max(initial=0)
        huge = 1e-3 * np.maximum(running, running.mean()) / terms.decay + 10 * lumps
        if self.model.traits.varying_discount:  # far out, a negative rate makes finite values as large
            huge[np.setdiff1d(np.arange(upwind.size), upwind.in_window(going))] = np.inf
        if (gaining := np.flatnonzero(solved.values > huge)).size and (solved.process.running[going] > 0).any():
            raise endless_gain(upwind.mesh, gaining)
        return (np.abs(solved.values) > huge) & ~upwind.infeasible

    def _require_fading(self, upwind: UpwindOperator, solved: Solved) -> None:
        """A negative rate can outweigh the positive ones. Then the equation's solution is not the value."""
        if solved.process.discount_rate.min() >= 0:
            return
        lifetime = solved.system.solve(solved.system.duration, 1e-6).values
        if (growing := upwind.in_window((lifetime <= 0) & ~solved.system.terminal)).size:
            raise ProblemError(
                f"The problem has no finite value: from {describe(self.model, upwind.states, growing[0])}, "
                "`discount_rate` is negative for so much of the time that later payoffs count ever more. Raise it, or "
                "give a `horizon`."
            )

    def _lost_to_vanishing_discount(self, upwind: UpwindOperator, solved: Solved) -> float:
        """Noise that never rests ends every path, but perhaps so late that even this discount takes the payoff."""
        process = solved.process
        going = ~solved.system.terminal
        outward = np.stack([-process.drift, process.drift])
        escapes = upwind.on_face & upwind.mesh.space.faces("open") & (outward >= 0)
        if not self.model.traits.can_exit or escapes.any() or not (np.diagonal(process.covariance)[going] > 0).all():
            return 0.0
        lost = solved.system.solve(self._vanishing_discount * solved.system.duration, 1e-3).values
        lump = np.abs(upwind.stopping_value[upwind.stopping_value > -np.inf]).max(initial=0)
        scale = window_spread(upwind.mesh, np.where(upwind.infeasible, -np.inf, solved.values))[1]
        return float(np.abs(upwind.mesh.in_window(lost)).mean() * lump / scale)

    @property
    def _vanishing_discount(self) -> float:
        """Without a discount, it keeps the value of a policy that never ends finite, if huge."""
        return 0.0 if self.scales.discounted else 1e-9 / self.scales.longest_crossing
