"""The long-run law of a closed loop: the chain's balance equations, which are its generator transposed.

They are solved with a vanishing discount rather than class by class, since upwinding's own smearing joins classes
that no path connects.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.grid.adapt.refinement import CellCounts, Sequel, refine_by_ratio
from hjbkit.grid.adapt.truncation import Padding
from hjbkit.grid.markov.system import Method, PolicySystem
from hjbkit.grid.mesh.interpolation import spread_onto
from hjbkit.grid.mesh.tensor import BEND, TensorMesh
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.scales import Scales, scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import TINY, Array, spread_points

CELLS = ((128, 4096), (24, 160), (12, 40), (6, 16))
"""By dimension: of the survey that finds the padding, and of the finest mesh."""
MOST_SURVEYED = 300_000
"""Nodes: about what one factorisation of a few seconds takes."""
NEGLIGIBLE = 1e-7
"""The mass that may lie outside the padding: below the error of the finest mesh, 1 / 4096²."""
RESOLUTION = 32
"""Laws are compared on at most this many cells an axis, so that a point mass converges too."""


@dataclass(frozen=True)
class Masses:
    mesh: TensorMesh
    masses: np.ndarray
    depends_on_start: bool

    @property
    def at_edge(self) -> np.ndarray:
        """The mass in the outer tenth of each open face's padding, (2, d, 1)."""
        return self.mesh.outer_sums(self.masses)

    @functools.cached_property
    def densities(self) -> np.ndarray:
        """Per unit volume in the solvers' coordinates."""
        return (self.masses.reshape(-1, self.mesh.size) / self.mesh.volumes).reshape(-1)

    def on(self, mesh: TensorMesh) -> np.ndarray:
        states = self.mesh.states()
        return spread_onto(mesh, states.y, states.regime, self.masses)


@dataclass(frozen=True)
class LongRun:
    model: Model
    start: State | None  # without one, paths start all over the window

    def survey(self, weigh: Callable[[Masses], np.ndarray], bend: Array = BEND) -> tuple[Padding, Masses]:
        """On a coarse mesh, widened at the faces that `weigh` finds at fault."""
        space = self.model.space
        cells = np.full((space.dim, 1), CELLS[space.dim - 1][0])
        return Padding.survey(space, 2, bend).widened(self.model, cells, self._balance, weigh, MOST_SURVEYED)

    def refined(self, padding: Padding) -> Sequel[Masses]:
        """On three meshes, each twice as fine as the last."""
        coarse, finest = CELLS[self.model.space.dim - 1]
        cells = np.full((self.model.space.dim, 1), finest // 4)
        common = padding.mesh(np.minimum(cells, min(coarse, RESOLUTION)))

        def solve(cells: CellCounts, _: Masses | None) -> Masses:
            return padding.attempt(self.model, cells, self._balance)[1]

        def distance(finer: Masses, coarser: Masses) -> float:
            return float(np.abs(finer.on(common) - coarser.on(common)).sum())

        return refine_by_ratio(solve, distance, cells, 2, self._orders, lambda cells, _: cells.max() >= finest)

    def law(self) -> Sequel[Masses]:
        padding, found = self.survey(lambda found: found.at_edge > NEGLIGIBLE)
        run = self.refined(padding.trimmed(found.mesh, found.masses, NEGLIGIBLE))
        escaping = run.finest.at_edge > 1e-3
        padding.require_room(escaping)
        for side, axis, _ in np.argwhere(escaping)[:1]:
            raise ProblemError(
                f"The state has no long-run law: it drifts off for good through "
                f"{self.model.space.face_name(side, axis)}. Close that face with `ends`, or add a force that pulls "
                "the state back."
            )
        if run.finest.depends_on_start:
            raise ProblemError(
                "The long-run law depends on where the state starts, as with several steady states. Give a state as "
                "`start`: hk.stationary_distribution(solution, start=...)."
            )
        return run

    @functools.cached_property
    def _scales(self) -> Scales:
        return scales(self.model)

    @property
    def _orders(self) -> tuple[int, ...]:
        """Upwinding's smearing is taken off the noise, so only noise along every axis can give second order."""
        space = self.model.space
        noise = probe(self.model, scattered(self.model, space.sample(256))).get("diffusion", np.zeros(space.dim))
        return (1, 2) if noise.reshape(space.dim, -1).any(axis=1).all() else (1,)

    def _balance(self, mesh: TensorMesh) -> Masses:
        """With a vanishing discount, the time spent at each node tends to the law."""
        upwind = UpwindOperator(self.model, mesh, self._scales, forbidden=np.False_)
        zero = np.zeros(upwind.size)
        process = upwind.stillest()._replace(discount_rate=zero)
        # It must be slower than true mixing, and faster than what only smearing mixes or iteration cannot resolve.
        exact = mesh.space.dim == 1 or (mesh.space.dim == 2 and self.model.traits.noisy)
        decay = (1e-9 if exact else 1e-5) / self._scales.longest_crossing
        upwind.stopping_value = np.where(process.running == -np.inf, 0, -np.inf)  # only where it cannot go on
        system = upwind.system(process, None, zero, decay)
        if mesh.space.dim <= 2:  # iterating on exact factors would only chase rounding
            system = replace(system, method=Method.MONOTONE_LU)
        start = zero.copy()
        mesh.in_window(start)[...] = 1
        start[system.terminal] = 0
        if self.start is not None:
            start = spread_onto(mesh, self.start.y, self.start.regime, np.ones(1))
        visits, converged = system.solve_transposed(start, 1e-3)
        if not converged:
            raise ConvergenceError("The balance equations of the long-run law did not settle: it mixes too slowly.")
        visits = np.abs(visits)
        fading = np.maximum(decay * system.duration, 1e-13 * ~system.terminal)
        if not visits @ fading > 0.98 * start.sum():  # all mass is discounted away in the end, but for what leaves
            raise ProblemError(
                "The state has no long-run law, because the process ends: at an exit, in the target, by stopping "
                "or at a constraint. Make such faces 'reflect', or simulate instead."
            )
        masses = visits * system.duration
        is_finest = mesh.cells.max() >= CELLS[mesh.space.dim - 1][1]
        several = self.start is None and is_finest and _depends_on_start(upwind, system, fading, start > 0)
        return Masses(mesh, masses / masses.sum(), several)


def _depends_on_start(upwind: UpwindOperator, system: PolicySystem, fading: np.ndarray, starts: np.ndarray) -> bool:
    """Whether the long-run means of a few waves do. A face or a lone unstable state is too little to count."""
    space = upwind.mesh.space
    turns = 2 * np.pi * (upwind.states.y - space.window[0]) / space.width
    starts = starts & ~upwind.on_face.any(axis=(0, 1))
    survival = system.solve(fading, 1e-3).values[starts]
    for phases in 2 * np.pi * spread_points(space.dim + 1, 3).T:
        wave = np.cos(np.where(space.faces("periodic")[0], 1, 0.4) * turns + phases[1:, None]).sum(axis=0)
        means = system.solve(fading * (wave + np.cos(upwind.states.regime + phases[0])), 1e-3).values[starts]
        if np.ptp(np.quantile(means / survival.clip(TINY), [0.01, 0.99])) > 0.02:
            return True
    return False
