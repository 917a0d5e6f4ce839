"""How many cells each level of the value has, and when to stop."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from hjbkit.grid.adapt.error import ErrorEstimate
from hjbkit.grid.adapt.refinement import CellCounts, refine
from hjbkit.grid.adapt.sequence import MeshSequence
from hjbkit.grid.mesh.tensor import TensorMesh

FIRST_RATIO = (2.0, 2.0, 1.5, 1.4)
"""Between the first levels, by dimension."""
MOST_EFFORT = 30
"""How many times the default effort `tol` may ask for."""
PLAIN = sorted({mantissa << shift for mantissa in range(1, 16) for shift in range(26)})
"""Cell counts with four binary digits, which put nodes on the window's centre and simple fractions."""


def refine_to(sequence: MeshSequence, cells: np.ndarray) -> None:
    """Solve on the given cells, by way of coarser levels that find the padding and the order."""
    sequence.require_memory(TensorMesh(sequence.padding.space, cells, np.zeros((2, *cells.shape), int)))
    k = sequence.space.dim - 1
    coarsenings = [cells]
    while coarsenings[-1].max() > 2 and (
        len(coarsenings) < 3 or coarsenings[-1].max() > 1.5 * sequence.scheme.first_cells[k]
    ):
        coarser = np.round(coarsenings[-1] / FIRST_RATIO[k]).astype(int)
        coarsenings.append(np.maximum(coarser - _stagger(sequence, coarser, coarsenings[-1]), 2))

    def solve(level_cells: CellCounts, _: object) -> ErrorEstimate:
        return sequence.add(level_cells, cells.max(), lambda mesh: sequence.scheme.bytes_for(mesh) / sequence.memory)

    refine(solve, coarsenings.pop(), lambda *_: coarsenings.pop() if coarsenings else None)


def refine_until_accurate(sequence: MeshSequence, insist: bool) -> None:
    """Go on until the tolerance is met, or a few seconds' effort is used up, or if `insist` far more."""
    scheme = sequence.scheme
    dim = sequence.space.dim

    def budget(effort: float) -> Callable[[TensorMesh], float]:
        def used(mesh: TensorMesh) -> float:
            relative_work = sequence.levels[-1].relative_work if sequence.levels and effort == 1 else 1
            return max(relative_work * scheme.effort(mesh) / effort, scheme.bytes_for(mesh) / sequence.memory)

        return used

    usual = budget(1)
    granted = budget(MOST_EFFORT if insist else 1)
    thorough = scheme.thorough_cells[dim - 1]

    def solve(cells: CellCounts, _: object) -> ErrorEstimate:
        return sequence.add(cells, _most_cells(sequence, usual) if sequence.levels else cells.max(), granted)

    def finer(last: CellCounts, found: ErrorEstimate) -> CellCounts | None:
        cells = int(last.max())
        ratio = FIRST_RATIO[dim - 1]
        most = math.inf
        if len(sequence.levels) >= scheme.least_levels:
            wanted = _wanted_cells(sequence, cells, thorough)
            # Without `tol`, refinement goes on a little anyway, lest a small feature be missed.
            wanted = max(wanted, 0 if insist or cells >= thorough else thorough)
            if not wanted:
                return None
            most = _most_cells(sequence, granted)
            if wanted > 10 * most or found.error <= sequence.tolerance:
                most = _most_cells(sequence, usual)  # no more than usual on what is hopeless or not owed
            if most < 1.15 * cells:
                return None
            # Equal ratios, large enough for the change between levels to stand out from noise.
            ratio = min(max(wanted, 1.4 * cells), most) / cells
            ratio **= 1 / math.ceil(math.log(ratio, 4.1 if dim == 1 else 2.3))
        plain = np.full((dim, 1), int(min(PLAIN[bisect.bisect_left(PLAIN, cells * ratio * 0.97)], most)))
        return plain + _stagger(sequence, plain, last)

    refine(solve, np.full((dim, 1), scheme.first_cells[dim - 1]), finer)


def _wanted_cells(sequence: MeshSequence, cells: int, thorough: int) -> float:
    """How many would meet the tolerance; zero if it is met, or if finer cells would not help."""
    found = sequence.found
    if sequence.misses_target:
        return math.inf
    if cells >= thorough and all(level.values.max() == -np.inf for level in sequence.levels[-3:]):
        return 0
    if cells >= thorough and sequence.tail and sequence.tail > max(sequence.tolerance, 3 * found.discretisation):
        return 0
    shortfall = max(found.error, found.undecided / 5) / sequence.tolerance
    return cells * (1.2 * shortfall) ** (1 / max(found.order, 0.75)) if shortfall > 1 else 0


def _stagger(sequence: MeshSequence, cells: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Grids that share nodes can all misplace a region's edge alike, so there odd and even take turns."""
    return (cells % 2 == other % 2) & (sequence.model.traits.target or sequence.model.traits.obstacle)


def _most_cells(sequence: MeshSequence, used: Callable[[TensorMesh], float]) -> int:
    dim = sequence.space.dim
    fits = bisect.bisect(PLAIN, 1.0, key=lambda cells: used(sequence.padding.mesh(np.full((dim, 1), cells))))
    return PLAIN[max(fits - 1, 0)]
