"""Coarse to fine: how many cells the next level has, and when to stop."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from hjbkit.grid.ladder import Ladder
from hjbkit.grid.lattice import Lattice

FIRST_RATIO = (2.0, 2.0, 1.5, 1.4)
"""Between the first levels, by dimension."""
MOST_EFFORT = 30
"""How many times the default effort `tol` may ask for."""
PLAIN = sorted({mantissa << shift for mantissa in range(1, 16) for shift in range(26)})
"""Cell counts with four binary digits, which put nodes on the window's centre and simple fractions."""


def refine_to(ladder: Ladder, cells: np.ndarray) -> None:
    """Solve on the given cells, by way of coarser levels that find the padding and the order."""
    ladder.require_memory(Lattice(ladder.padding.space, cells, np.zeros((2, *cells.shape), int)))
    k, rungs = ladder.space.dim - 1, [cells]
    while rungs[-1].max() > 2 and (len(rungs) < 3 or rungs[-1].max() > 1.5 * ladder.scheme.first_cells[k]):
        coarser = np.round(rungs[-1] / FIRST_RATIO[k]).astype(int)
        rungs.append(np.maximum(coarser - _stagger(ladder, coarser, rungs[-1]), 2))
    for rung in reversed(rungs):
        ladder.add(rung, cells.max(), lambda lattice: ladder.scheme.bytes_for(lattice) / ladder.memory)


def refine_until_accurate(ladder: Ladder, insist: bool) -> None:
    """Go on until the tolerance is met, or a few seconds' effort is used up, or if `insist` far more."""
    scheme, dim = ladder.scheme, ladder.space.dim

    def budget(effort: float) -> Callable[[Lattice], float]:
        def used(lattice: Lattice) -> float:
            toil = ladder.levels[-1].toil if ladder.levels and effort == 1 else 1
            return max(toil * scheme.effort(lattice) / effort, scheme.bytes_for(lattice) / ladder.memory)

        return used

    usual, granted = budget(1), budget(MOST_EFFORT if insist else 1)
    cells, thorough = scheme.first_cells[dim - 1], scheme.thorough_cells[dim - 1]
    while True:
        ladder.add(np.full((dim, 1), cells), _most_cells(ladder, usual) if ladder.levels else cells, granted)
        ratio, most = FIRST_RATIO[dim - 1], math.inf
        if len(ladder.levels) >= scheme.least_levels:
            wanted = _wanted_cells(ladder, cells, thorough)
            # Without `tol`, refinement goes on a little anyway, lest a small feature be missed.
            wanted = max(wanted, 0 if insist or cells >= thorough else thorough)
            if not wanted:
                return
            most = _most_cells(ladder, granted)
            if wanted > 10 * most or ladder.found.error <= ladder.tolerance:
                most = _most_cells(ladder, usual)  # no more than usual on what is hopeless or not owed
            if most < 1.15 * cells:
                return
            # Equal ratios, large enough for the change between levels to stand out from noise.
            ratio = min(max(wanted, 1.4 * cells), most) / cells
            ratio **= 1 / math.ceil(math.log(ratio, 4.1 if dim == 1 else 2.3))
        plain = int(min(PLAIN[bisect.bisect_left(PLAIN, cells * ratio * 0.97)], most))
        cells = plain + int(_stagger(ladder, np.array(plain), np.array(cells)))


def _wanted_cells(ladder: Ladder, cells: int, thorough: int) -> float:
    """How many would meet the tolerance; zero if it is met, or if finer cells would not help."""
    found = ladder.found
    if ladder.misses_target:
        return math.inf
    if cells >= thorough and all(level.values.max() == -np.inf for level in ladder.levels[-3:]):
        return 0
    if cells >= thorough and ladder.tail and ladder.tail > max(ladder.tolerance, 3 * found.discretisation):
        return 0
    shortfall = max(found.error, found.undecided / 5) / ladder.tolerance
    return cells * (1.2 * shortfall) ** (1 / max(found.order, 0.75)) if shortfall > 1 else 0


def _stagger(ladder: Ladder, cells: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Grids that share nodes can all misplace a region's edge alike, so there odd and even take turns."""
    return (cells % 2 == other % 2) & (ladder.model.has("target") or ladder.model.has("obstacle"))


def _most_cells(ladder: Ladder, used: Callable[[Lattice], float]) -> int:
    dim = ladder.space.dim
    fits = bisect.bisect(PLAIN, 1.0, key=lambda cells: used(ladder.padding.lattice(np.full((dim, 1), cells))))
    return PLAIN[max(fits - 1, 0)]
