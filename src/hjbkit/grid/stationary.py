"""The long-run law of a closed loop: the chain's balance equations, which are its generator transposed."""

import functools
from dataclasses import dataclass

import numpy as np

from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.grid.adapt.truncation import Padding
from hjbkit.grid.markov.system import Inverse
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.model.model import Model
from hjbkit.model.scales import Scales, scales

CELLS = ((128, 4096), (24, 160), (10, 40), (6, 16))
"""By dimension: of the survey that finds the padding, and of the finest grid."""
NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Masses:
    mesh: TensorMesh
    masses: np.ndarray

    @property
    def at_edge(self) -> np.ndarray:
        """The mass in the outer tenth of each open face's padding, (2, d, 1)."""
        return self.mesh.outer_sums(self.masses)

    def distance_from(self, coarser: Masses) -> float:
        moved = self.densities - coarser.mesh.resample(coarser.densities, self.mesh)
        return float(np.abs(moved * self.masses / self.densities.clip(1e-300)).sum())

    @functools.cached_property
    def densities(self) -> np.ndarray:
        """Per unit volume in the solvers' coordinates."""
        volumes = np.ones(())
        for along, periodic, spacing in zip(
            self.mesh.axes(), self.mesh.periodic, self.mesh.spacing, strict=True
        ):
            gaps = np.pad(np.diff(along), 1, constant_values=spacing[0] * periodic[0])
            volumes = np.multiply.outer(volumes, (gaps[:-1] + gaps[1:]) / 2)
        return (self.mesh.layers(self.masses) / volumes).reshape(-1)


def long_run_masses(model: Model) -> list[Masses]:
    """On three grids, each twice as fine as the last, for paths that start all over the window."""
    space, sizes = model.space, scales(model)
    survey, finest = (np.full((space.dim, 1), count) for count in CELLS[space.dim - 1])
    padding, balance = Padding.survey(space, least=2), functools.partial(_balance, model, sizes)
    while True:
        padding, found = padding.attempt(model, survey, balance)
        wider = padding.grown(found.at_edge > NEGLIGIBLE)
        if np.array_equal(wider.share, padding.share) or wider.mesh(survey).size > 300_000:
            break
        padding = wider
    padding, grids = padding.trimmed(found.mesh, found.masses, NEGLIGIBLE), []
    for coarseness in (4, 2, 1):
        padding, found = padding.attempt(model, finest // coarseness, balance)
        grids.append(found)
    at_edge = found.at_edge
    padding.require_room(at_edge > 1e-3)
    for side, axis, _ in np.argwhere(at_edge > 1e-3)[:1]:
        raise ProblemError(
            f"The state has no long-run law: it drifts off for good through {space.face_name(side, axis)}. "
            "Close that face with `ends`, or add a force that pulls the state back."
        )
    return grids


def _balance(model: Model, sizes: Scales, mesh: TensorMesh) -> Masses:
    """With a vanishing discount, the time spent at each node tends to the law."""
    upwind = UpwindOperator(model, mesh, sizes.crossing_time, forbidden=np.False_)
    process, zero = upwind.stillest(), np.zeros(upwind.size)
    decay = (1e-9 if mesh.space.dim < 3 else 1e-5) / sizes.longest_crossing
    upwind.stopping_value = np.where(
        process.running == -np.inf, 0, -np.inf
    )  # only where the closed loop cannot go on
    system = upwind.system(process, np.zeros(process.drift.shape, bool), zero, decay)
    start, ended = zero.copy(), system.duration == 0
    mesh.in_window(start)[...] = 1
    start[ended] = 0
    inverse = Inverse()
    inverse.update(system.matrix, mesh.space.dim, lambda: system.matrix)
    # Up to two dimensions the factors are exact, and iterating on them would only chase rounding.
    occupation = np.abs(
        inverse.factors.solve(start, "T") if mesh.space.dim < 3 else inverse.solve(start, 1e-3, True)
    )
    if not inverse.converged:
        raise ConvergenceError(
            "The balance equations of the long-run law did not settle: it mixes too slowly."
        )
    masses = occupation * system.duration
    # All mass is discounted away in the end, but for what leaves.
    discounted = occupation @ np.maximum(decay * system.duration, 1e-13 * ~ended)
    if not discounted > 0.98 * start.sum():
        raise ProblemError(
            "The state has no long-run law, because the process ends: at an exit, in the target, by stopping "
            "or at a constraint. Make such faces 'reflect', or simulate instead."
        )
    return Masses(mesh, masses / masses.sum())
