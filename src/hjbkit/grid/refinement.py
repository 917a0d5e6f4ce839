"""Coarse to fine: which lattice comes next, and when to stop."""

import bisect
import logging
import math
from collections.abc import Callable

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.grid.closure import Closure
from hjbkit.grid.estimate import Estimate, estimate
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Edge, Level, window_spread
from hjbkit.grid.padding import Padding
from hjbkit.grid.schemes import Scheme

log = logging.getLogger("hjbkit")

FIRST_RATIO = (2.0, 2.0, 1.5, 1.4)
"""Between the first levels, by dimension."""
PLAIN = sorted({mantissa << shift for mantissa in range(1, 16) for shift in range(26)})
"""Cell counts with four binary digits, which put nodes on the window's centre and simple fractions."""


class Refinement:
    def __init__(self, scheme: Scheme, tolerance: float, memory: float) -> None:
        self.scheme, self.tolerance, self.memory = scheme, tolerance, memory
        self.model, self.space = scheme.model, scheme.model.space
        self.padding = Padding.survey(self.space, scheme.least_padding)
        self.closure = Closure(*np.zeros((2, 2, self.space.dim, 1), bool))
        self.levels: list[Level] = []
        self.found = Estimate()
        self._blown_up_to = 0.0
        """The value's range when padding last failed to settle the edge."""

    @property
    def misses_target(self) -> bool:
        return self.model.has("target") and not any(level.saw_target for level in self.levels)

    def up_to(self, cells: np.ndarray) -> None:
        """Solve on the given cells, by way of coarser levels that find the padding and the order."""
        self._require_memory(Lattice(self.padding.space, cells, np.zeros((2, *cells.shape), int)))
        k, ladder = self.space.dim - 1, [cells]
        while ladder[-1].max() > 2 and (
            len(ladder) < 3 or ladder[-1].max() > 1.5 * self.scheme.first_cells[k]
        ):
            coarser = np.round(ladder[-1] / FIRST_RATIO[k]).astype(int)
            ladder.append(np.maximum(self._staggered(coarser, ladder[-1], -1), 2))
        for rung in reversed(ladder):
            self._add(rung, cells.max(), lambda lattice: self.scheme.bytes_for(lattice) / self.memory)

    def until_accurate(self, insist: bool) -> None:
        """Refine until the tolerance is met, or a few seconds' effort is used up, or if `insist` the memory."""

        def of_memory(lattice: Lattice) -> float:
            return self.scheme.bytes_for(lattice) / self.memory

        def of_effort(lattice: Lattice) -> float:
            return max(self.scheme.effort(lattice), of_memory(lattice))

        dim, used = self.space.dim, of_memory if insist else of_effort
        cells, thorough = self.scheme.first_cells[dim - 1], self.scheme.thorough_cells[dim - 1]
        while True:
            self._add(np.full((dim, 1), cells), self._most_cells(of_effort), used)
            ratio, most = FIRST_RATIO[dim - 1], math.inf
            if len(self.levels) >= self.scheme.least_levels:
                shortfall = max(self.found.error, self.found.undecided / 5) / self.tolerance
                if self.misses_target:
                    shortfall = np.inf
                elif cells >= thorough and all(level.values.max() == -np.inf for level in self.levels[-3:]):
                    return
                wanted = (
                    cells * (1.2 * shortfall) ** (1 / max(self.found.order, 0.75)) if shortfall > 1 else 0
                )
                # Without `tol`, refinement goes on a little anyway, lest a small feature be missed.
                wanted = max(wanted, 0 if insist or cells >= thorough else thorough)
                most = self._most_cells(used)
                if wanted > 10 * most or self.found.error <= self.tolerance:
                    most = self._most_cells(of_effort)  # no more than usual on what is hopeless or not owed
                if not wanted or most < 1.15 * cells:
                    return
                # Equal ratios, large enough for the change between levels to stand out from noise.
                ratio = min(max(wanted, 1.4 * cells), most) / cells
                ratio **= 1 / math.ceil(math.log(ratio, 4.1 if dim == 1 else 2.3))
            plain = int(min(PLAIN[bisect.bisect_left(PLAIN, cells * ratio * 0.97)], most))
            cells = int(self._staggered(np.array(plain), np.array(cells), 1))

    def _staggered(self, cells: np.ndarray, other: np.ndarray, direction: int) -> np.ndarray:
        """Grids that share nodes can all misplace a region's edge alike, so there odd and even take turns."""
        regions = self.model.has("target") or self.model.has("obstacle")
        return cells + direction * (regions & (cells % 2 == other % 2))

    def _add(self, cells: np.ndarray, finest: int, used: Callable[[Lattice], float]) -> None:
        """Solve one more level, wider again and again if the edge spoils it, and fit the next padding."""
        if self.levels:
            self.levels[-1].make_policy = None
        # The edge need be no better than the error that the finest level is expected to have.
        expected = self.found.discretisation * (cells.max() / finest) ** max(self.found.order, 1) / 2
        aim = max(self.tolerance, min(expected, 1e-2) if np.isfinite(expected) else 0)
        narrow, narrow_scale = self.padding, 0.0
        while True:
            level, found = self._solve(cells, aim)
            edge, scale = level.edge, window_spread(level.lattice, level.at_start.values)[1]
            narrow_scale = narrow_scale or scale
            if edge is None or edge.gap <= max(aim / 5, min(found.discretisation / 3, 0.01)):
                break
            wider = self.padding.grown(edge.faces)
            affordable = used(wider.lattice(cells)) <= (1 if len(self.levels) > 1 else 1 / 4)
            if affordable and not np.array_equal(wider.share, self.padding.share):
                self.padding = wider
            elif not self._settle_edge(edge, scale):
                # A coarse grid can smear bounded paths out to the edge, and the wider it is, the worse.
                if edge.gap > 0.05 and scale > 10 * narrow_scale:
                    self.padding, edge = narrow, None
                    level, found = self._solve(cells, aim)
                break
            del level, edge
        self.levels.append(level)
        self.found = found
        if edge and edge.visits.any() and not self.misses_target:
            self.padding = self.padding.trimmed(level.lattice, edge.visits, aim / 50)
            self.padding = self.padding.grown(edge.faces & (edge.gap > aim / 5))

    def _solve(self, cells: np.ndarray, aim: float) -> tuple[Level, Estimate]:
        def work(lattice: Lattice) -> Level:
            self._require_memory(lattice)
            return self.scheme.solve(lattice, self.levels[-1] if self.levels else None, aim, self.closure)

        self.padding, level = self.padding.attempt(self.model, cells, work)
        found = estimate(self.model, [*self.levels, level], self.scheme.highest_order)
        log.info("%s nodes: estimated error %.1e", f"{level.lattice.size:,}", found.error)
        return level, found

    def _settle_edge(self, edge: Edge, scale: float) -> bool:
        """Judge the faces that matter even at the widest padding; true if the level must be solved again."""
        faces = edge.faces & self.padding.exhausted()
        if not faces.any() or not self.model.discount_rate or self.model.has("final"):
            return False
        if abs(edge.value) < 100 * self.scheme.scales.payoff_size / float(self.model.discount_rate):
            self.closure = Closure(self.closure.forbidden, self.closure.trusted | faces)
            return True
        # Real growth looks the same on two levels, and a coarse grid's smearing does not.
        repeated, self._blown_up_to = 1 / 3 < self._blown_up_to / scale < 3, scale
        if edge.gap < 0.05 or not repeated:
            return False
        if edge.value > 0:
            side, axis, _ = np.argwhere(faces)[0]
            raise ProblemError(
                f"The problem has no finite value: paths that leave through {self.space.face_name(side, axis)} "
                "gain faster than the discount takes away. Raise `discount_rate`, or close that face with "
                "`ends`. If the growth is only just slower than the discount, use scale='log'."
            )
        self.closure = Closure(self.closure.forbidden | faces, self.closure.trusted)
        self.levels.clear()
        return True

    def _most_cells(self, used: Callable[[Lattice], float]) -> int:
        fits = bisect.bisect(
            PLAIN, 1.0, key=lambda n: used(self.padding.lattice(np.full((self.space.dim, 1), n)))
        )
        return PLAIN[max(fits - 1, 0)]

    def _require_memory(self, lattice: Lattice) -> None:
        if (needed := self.scheme.bytes_for(lattice)) > self.memory or lattice.size >= 2**26:
            padding = ", padding included," if lattice.padding.any() else ""
            raise ProblemError(
                f"A grid of {' x '.join(map(str, lattice.shape))}{padding} nodes needs about {needed / 1e9:,.1f} GB "
                f"of memory, and the limits are {self.memory / 1e9:.1f} GB and 2^26 nodes. Use fewer `points` "
                "or fewer choices, or raise Grid(memory=...)."
            )
