"""The long-run law of a closed loop: the chain's balance equations, which are its generator transposed."""

from dataclasses import dataclass

import numpy as np

from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Undefined
from hjbkit.grid.linear import Inverse
from hjbkit.grid.padding import Padding
from hjbkit.grid.upwind import Upwind
from hjbkit.problem.model import Model
from hjbkit.process.scales import scales

CELLS = ((128, 2048, 4096), (24, 80, 160), (10, 20, 40), (6, 8, 16))
"""By dimension: of the survey that finds the padding, and of the two grids that are extrapolated."""
NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Masses:
    lattice: Lattice
    masses: np.ndarray

    @property
    def densities(self) -> np.ndarray:
        """Per unit volume in the solvers' coordinates."""
        volumes = np.ones(())
        for along, periodic, spacing in zip(
            self.lattice.axes(), self.lattice.periodic, self.lattice.spacing, strict=True
        ):
            gaps = np.pad(np.diff(along), 1, constant_values=spacing[0] * periodic[0])
            volumes = np.multiply.outer(volumes, (gaps[:-1] + gaps[1:]) / 2)
        return (self.lattice.layers(self.masses) / volumes).reshape(-1)


def long_run_masses(model: Model) -> tuple[Masses, Masses]:
    """On a grid and on one twice as fine, for paths that start evenly spread over the window."""
    space = model.space
    survey, *cells = (np.full((space.dim, 1), count) for count in CELLS[space.dim - 1])
    padding = Padding.survey(space, least=2)
    while True:
        padding, found, at_edge = _balance(model, padding, survey)
        wider = padding.grown(at_edge > NEGLIGIBLE)
        if np.array_equal(wider.share, padding.share) or wider.lattice(survey).size > 300_000:
            break
        padding = wider
    padding = padding.trimmed(found.lattice, found.masses, NEGLIGIBLE)
    padding, coarse, _ = _balance(model, padding, cells[0])
    padding, fine, at_edge = _balance(model, padding, cells[1])
    padding.require_room(at_edge > 1e-3)
    for side, axis, _ in np.argwhere(at_edge > 1e-3)[:1]:
        raise ProblemError(
            f"The state has no long-run law: it drifts off for good through {space.face_name(side, axis)}. "
            "Close that face with `ends`, or add a force that pulls the state back."
        )
    return coarse, fine


def _balance(model: Model, padding: Padding, cells: np.ndarray) -> tuple[Padding, Masses, np.ndarray]:
    """Also gives the mass in the outer tenth of each face's padding, if paths press on its edge."""
    sizes = scales(model)
    while True:
        lattice = padding.lattice(cells)
        try:
            upwind = Upwind(model, lattice, sizes.crossing_time, forbidden=np.False_)
            process = upwind.stillest()
            break
        except Undefined as undefined:
            padding = padding.short_of(model, lattice, undefined.states)

    # With a vanishing discount, the time spent at each node tends to the law. Any chance to quit is taken.
    zero, decay = np.zeros(upwind.size), 1e-9 / sizes.longest_crossing
    upwind.quit = np.where(
        upwind.must_quit | (process.running == -np.inf) | _leaves(upwind, process.drift), 0, -np.inf
    )
    process = process._replace(running=np.where(upwind.quit == 0, -np.inf, 0))
    system = upwind.system(process, np.zeros(process.drift.shape, bool), zero, decay)
    start = zero.copy()
    lattice.in_window(start)[...] = 1
    start *= system.duration > 0
    inverse = Inverse()
    inverse.update(system.matrix, lattice.space.dim, lambda: system.matrix)
    masses = np.abs(inverse.solve(start, 1e-3, transposed=True)) * system.duration * decay
    if not inverse.converged:
        raise ConvergenceError(
            "The balance equations of the long-run law did not settle. The process mixes too slowly."
        )
    if not masses.sum() > 0.5 * start.sum() * min(
        1, decay * system.duration[start > 0].min(initial=np.inf) * 1e13
    ):
        raise ProblemError(
            "The state has no long-run law, because the process ends: at an exit, in the target, by stopping "
            "or at a constraint. Make such faces 'reflect', or simulate instead."
        )
    masses /= masses.sum()
    outer = np.zeros(padding.share.shape)
    for side, axis, _ in np.argwhere(lattice.space.faces("open")):
        layers = np.moveaxis(lattice.layers(masses), axis + 1, 0)[:: 1 - 2 * side]
        outer[side, axis] = layers[: 1 + lattice.padding[side, axis, 0] // 10].sum()
    return padding, Masses(lattice, masses), outer


def _leaves(upwind: Upwind, drift: np.ndarray) -> np.ndarray:
    return (upwind.on_face & upwind.lattice.space.faces("exit") & (np.stack([-drift, drift]) > 0)).any(
        axis=(0, 1)
    )
