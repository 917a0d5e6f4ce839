"""The one refinement loop, and Richardson's extrapolation of what it finds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Int

from hjbkit.runtime.arrays import TINY
from hjbkit.runtime.threads import raise_if_cancelled

type CellCounts = Int[np.ndarray, "d 1"]

SAFETY = 1.2
"""The margin on an estimated error, for the terms of higher order that extrapolation leaves out."""


def refine[L](
    solve: Callable[[CellCounts, L | None], L], cells: CellCounts, finer: Callable[[CellCounts, L], CellCounts | None]
) -> L:
    """Solve on `cells`, and then on what `finer` asks for, each time from the last result, until it is content."""
    result = None
    while True:
        raise_if_cancelled()
        result = solve(cells, result)
        following = finer(cells, result)
        if following is None:
            return result
        cells = following


def fitted_order(gaps: np.ndarray, coarseness: np.ndarray, orders: np.ndarray) -> tuple[float, np.ndarray]:
    """The order p among these for which the levels' gaps to the finest are most nearly E (coarseness^p - 1).

    Also gives the E that each gap then implies.
    """
    implied = np.log(gaps + TINY) - np.log(coarseness ** orders[:, None] - 1)
    best = np.round(implied.std(axis=1), 9).argmin()
    return float(orders[best]), np.exp(implied[best])


class Sequel[L](NamedTuple):
    """The last two of a run of results whose cells grow by a fixed ratio."""

    coarser: L | None
    finest: L
    gaps: tuple[float, ...]  # from each result to the next
    ahead: float  # the finest one's error, as a multiple of the last gap

    @property
    def error(self) -> float:
        return self.ahead * self.gaps[-1] if self.gaps else np.inf


def refine_by_ratio[L](
    solve: Callable[[CellCounts, L | None], L],
    distance: Callable[[L, L], float],
    cells: CellCounts,
    ratio: float,
    orders: Sequence[float],
    is_enough: Callable[[CellCounts, Sequel[L]], bool],
) -> Sequel[L]:
    """`distance(finer, coarser)` measures the gaps. Until two show the order, it is the middle of the `orders`."""

    def extend(cells: CellCounts, run: Sequel[L] | None) -> Sequel[L]:
        if run is None:
            return Sequel(None, solve(cells, None), (), np.inf)
        result = solve(cells, run.finest)
        gaps = (*run.gaps, distance(result, run.finest))
        order = float(np.mean(orders))
        if len(gaps) > 1:
            order, _ = fitted_order(np.cumsum(gaps[:-3:-1]), ratio ** np.array([1, 2]), np.array(orders))
        return Sequel(run.finest, result, gaps, 1 / (ratio**order - 1))

    def finer(cells: CellCounts, run: Sequel[L]) -> CellCounts | None:
        return None if run.gaps and is_enough(cells, run) else np.round(ratio * cells).astype(int)

    return refine(extend, cells, finer)
