"""Howard's iteration for one implicit equation of the upwind scheme: a steady state, or a time step."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hjbkit.errors import ConvergenceError
from hjbkit.grid.markov.preconditioners import KeptFactors
from hjbkit.grid.markov.system import PolicySystem
from hjbkit.grid.mesh.measures import value_scales
from hjbkit.grid.mesh.stencils import EDGE, smoothness
from hjbkit.grid.schemes.upwind.generator import Coefficients
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.model.probing import describe
from hjbkit.runtime.arrays import Array

PATIENCE = 6
"""Rounds without progress after which the nodes that still move fall back to the monotone scheme."""


class Terms(NamedTuple):
    """The equation is H(V) + source = (discount rate + decay) V."""

    decay: Array
    source: Array = 0.0


class Solved(NamedTuple):
    values: np.ndarray  # zero at infeasible nodes
    process: Coefficients
    system: PolicySystem
    converged: bool


@dataclass
class PolicyIteration:
    upwind: UpwindOperator
    pace: float
    """A rate that is typical of the problem: of discounting, if there is any."""
    high_order: bool
    undamped: bool = False
    """Whether there is too little discount to keep a wrong plan's values near the right ones."""
    factors: KeptFactors = field(default_factory=KeptFactors)
    rounds: int = 0

    def first_values(self) -> np.ndarray:
        """Those of the stillest policy, discounted at least at the problem's own pace."""
        process = self.upwind.stillest()
        terms = Terms(np.maximum(self.pace - process.discount_rate, 0))
        return self._evaluate(process, self._nowhere(), np.zeros(self.upwind.size), terms, 1.0).values

    def solve(
        self, values: np.ndarray, terms: Terms, precision: float, smooth_terms: Terms | None, least_rounds: int = 1
    ) -> Solved:
        """Iterate from `values`. With `smooth_terms`, use high order where smooth, and those terms away from kinks."""
        upwind = self.upwind
        mesh = self.upwind.mesh
        allowed = self._nowhere() | (self.high_order and smooth_terms is not None)
        best = np.inf
        stalled = 0
        running_away = np.inf
        stalls = 0
        rate = float(upwind.model.discount_rate)
        earlier: Coefficients | None = None
        for round_ in range(300 + 4 * int(mesh.cells.max() ** 0.5)):
            value_scale = value_scales(mesh, np.where(upwind.infeasible, -np.inf, values))
            scale = value_scale.min()
            self.rounds = self.rounds + 1
            smooth = allowed & upwind.clear & smoothness(upwind.stencils, values, scale)
            process, runaway = upwind.best(values, smooth, value_scale, max(self.pace, rate + terms.decay))
            if earlier is not None and stalls > 1:
                process = self._pinned_at_edge(process, earlier, runaway)
            earlier = process
            # High order alone can make a control run away, so only the monotone scheme may say that it does.
            unconfirmed = (smooth & runaway).any()
            smooth &= upwind.clear & ~runaway
            if round_ > 1:  # from now on nodes only ever fall back, so the iteration cannot cycle
                smooth &= ~mesh.largest_near((allowed & ~smooth).any(axis=0) & (round_ > 2))
                allowed = smooth
            now = terms
            if smooth_terms is not None and smooth_terms is not terms:
                gentle = (smooth | upwind.on_face.any(axis=0) | (np.diagonal(process.covariance).T > 0)).all(axis=0)
                now = Terms(*(np.where(gentle, *pair) for pair in zip(smooth_terms, terms, strict=True)))
            if self.undamped:
                now = self._braked(
                    process, smooth, values, now, 4 * value_scale / mesh.cells.max() * 1.5 ** min(round_, 80)
                )
            solved = self._evaluate(process, smooth, values, now, value_scale)
            moves = (
                np.where(upwind.infeasible, 0, np.abs(solved.values - values) - 1e-12 * np.abs(values)) / value_scale
            )
            if not upwind.scales.discounted and self.undamped:  # an endless cost need only be seen to be huge
                moves *= value_scale / np.maximum(value_scale, np.abs(values))
            moves *= self._relevance
            values = solved.values
            change = moves.max()
            if not np.isfinite(change):
                break
            # Controls may run away for a few rounds, until news of a constraint has reached them.
            calming = 0 < runaway.sum() < running_away or unconfirmed
            running_away = runaway.sum()
            if change <= precision and round_ + 1 >= least_rounds and solved.converged and not calming:
                upwind.require_bounded(runaway & ~solved.system.terminal)
                return solved
            best, stalled = (change, 0) if change < best / 2 else (best, stalled + 1)
            if stalled >= PATIENCE:
                allowed = allowed & ~mesh.largest_near(moves > change / 4, 2)
                best = np.inf
                stalled = 0
                stalls = stalls + 1
        upwind.require_bounded(runaway)
        raise ConvergenceError(
            f"Policy iteration on {upwind.size:,} nodes did not settle; it moves most at "
            f"{describe(upwind.model, upwind.states, int(np.argmax(moves)))}. Check that the problem has a "
            "finite value there, or bound the controls."
        )

    def _pinned_at_edge(self, process: Coefficients, earlier: Coefficients, runaway: np.ndarray) -> Coefficients:
        """Controls at the padding's edge are chosen against a cliff that the equation lacks, so they can cycle."""
        pinned = (self.upwind.sides.kind == EDGE).any(axis=(0, 1)) & ~runaway & (process.running > -np.inf)
        return Coefficients(*(np.where(pinned, old, new) for old, new in zip(earlier, process, strict=True)))

    def _braked(
        self, process: Coefficients, smooth: np.ndarray, values: np.ndarray, terms: Terms, drop: np.ndarray
    ) -> Terms:
        """With inertia such that a loop in the plan lowers its values by about `drop`. It fades with the residual."""
        system = self.upwind.system(process, smooth, values, *terms)
        excess = np.maximum(system.matrix @ values - system.rhs, 0)
        inertia = excess / np.where(system.terminal, np.inf, system.duration * drop)
        return Terms(terms.decay + inertia, terms.source + inertia * values)

    @functools.cached_property
    def _relevance(self) -> np.ndarray:
        """What still moves in the padding matters only as far as it moves the window."""
        relevance = np.full(self.upwind.size, 0.01)
        self.upwind.mesh.in_window(relevance)[...] = 1
        return relevance

    def _nowhere(self) -> np.ndarray:
        return np.zeros(self.upwind.states.y.shape, bool)

    def _evaluate(
        self, process: Coefficients, smooth: np.ndarray, values: np.ndarray, terms: Terms, value_scale: Array
    ) -> Solved:
        upwind = self.upwind
        following = upwind.system(process, smooth, values, *terms)
        for _ in range(30):  # where to stop is settled without choosing the controls again
            system = replace(following, kept=self.factors)
            if upwind.mixed and len(smooth) == 2:  # long jumps would fill the factors more than high order does
                system = replace(system, low_order=None)
            values, converged = system.evaluate(values, 1e-4, value_scale)
            if not upwind.model.traits.stopping:
                break
            following = upwind.system(process, smooth, values, *terms)
            if np.array_equal(system.terminal, following.terminal):
                break
        return Solved(values, process, system, converged)
