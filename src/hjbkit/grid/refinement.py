"""Coarse to fine: which lattice comes next, and when to stop."""

import bisect
import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.grid.deterministic import SemiLagrangian
from hjbkit.grid.estimate import Estimate, estimate
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Level, Undefined
from hjbkit.grid.padding import Padding

log = logging.getLogger("hjbkit")

FIRST_CELLS = {1: 64, 2: 16, 3: 8, 4: 6}
FIRST_RATIO = {1: 2.0, 2: 2.0, 3: 1.5, 4: 1.4}
THOROUGH_CELLS = {1: 1024, 2: 128, 3: 32, 4: 14}
"""Without `tol` or `points`, refinement goes on at least this far, lest a small feature be missed."""
DEFAULT_TOLERANCE = 1e-3
DEFAULT_BYTES = 1.2e9
"""The size of a few seconds' work."""
PLAIN = sorted({mantissa << shift for mantissa in range(1, 16) for shift in range(26)})
"""Cell counts with four binary digits, which put nodes on the window's centre and simple fractions."""


def _plain(cells: float) -> int:
    return PLAIN[min(bisect.bisect_left(PLAIN, cells * 0.97), len(PLAIN) - 1)]


@dataclass
class Refinement:
    scheme: SemiLagrangian
    tolerance: float
    memory: float
    """Bytes that no level may exceed."""
    padding: Padding
    levels: list[Level] = field(default_factory=list)
    found: Estimate = field(default_factory=lambda: Estimate(np.inf, 0.0, 1.0, 1.0, 1.0))

    def up_to(self, cells: np.ndarray) -> None:
        """Solve on the given cells, by way of coarser levels that find the padding and the order."""
        self.require_memory(Lattice(self.padding.space, cells, np.zeros((2, *cells.shape), int)))
        dim, ladder = len(cells), [cells]
        while ladder[-1].max() > 1 and (len(ladder) < 3 or ladder[-1].max() > 1.5 * FIRST_CELLS[dim]):
            ladder.append(np.maximum(np.round(ladder[-1] / FIRST_RATIO[dim]).astype(int), 1))
        for rung in reversed(ladder):
            self.add(rung, finest=cells.max(), budget=self.memory)

    def until_accurate(self, insist: bool) -> None:
        """Refine until the tolerance is met, or the default size is used up, or if `insist` the memory."""
        dim = self.padding.space.dim
        cells, usual = FIRST_CELLS[dim], min(DEFAULT_BYTES, self.memory)
        while True:
            budget = self.memory if insist else usual
            self.add(np.full((dim, 1), cells), self._most_cells(usual), budget)
            if len(self.levels) < 3:
                cells = _plain(cells * FIRST_RATIO[dim])
                continue
            shortfall = max(self.found.error, 0 if insist else self.found.undecided / 5) / self.tolerance
            if self.scheme.model.has("target") and not any(level.saw_target for level in self.levels):
                shortfall = np.inf
            wanted = cells * (1.2 * shortfall) ** (1 / max(self.found.order, 0.75)) if shortfall > 1 else 0
            wanted = max(wanted, 0 if insist or cells >= THOROUGH_CELLS[dim] else THOROUGH_CELLS[dim])
            most = self._most_cells(budget)
            if wanted > 10 * most:  # hopeless, so no more than the usual effort is spent
                most = self._most_cells(usual)
            if not wanted or most < 1.15 * cells:
                return
            # Equal ratios, large enough for the change between levels to stand out from noise.
            ratio = min(max(wanted, 1.4 * cells), most) / cells
            cells = min(
                _plain(cells * ratio ** (1 / math.ceil(math.log(ratio, 4.1 if dim == 1 else 2.3)))), most
            )

    def add(self, cells: np.ndarray, finest: int, budget: float) -> None:
        """Solve one more level, wider again and again if the edge spoils it, and fit the next padding."""
        if self.levels:
            self.levels[-1].make_policy = None
        # The edge need be no better than the error that the finest level is expected to have.
        expected = self.found.discretisation * cells.max() / (2 * finest) if len(self.levels) > 1 else 0
        aim = max(self.tolerance, expected if np.isfinite(expected) else 0)
        while True:
            level = self._solve(cells, aim)
            found = estimate([*self.levels, level])
            log.info("%s nodes: estimated error %.1e", f"{level.lattice.size:,}", found.error)
            edge = level.edge
            if edge is None or edge.gap <= max(aim / 5, min(found.discretisation / 3, 0.01)):
                break
            wider = self.padding.grown(edge.faces)
            if np.array_equal(wider.share, self.padding.share):
                if not self._give_up_on_edge(level):
                    break
            elif self._bytes(wider.lattice(cells)) > (budget if len(self.levels) > 1 else budget / 4):
                break
            else:
                self.padding = wider
            del level, edge
        self.levels.append(level)
        self.found = found
        if edge and (level.saw_target or not self.scheme.model.has("target")) and edge.visits.any():
            self.padding = self.padding.trimmed(level.lattice, edge.visits, aim / 50)
            self.padding = self.padding.grown(edge.faces & (edge.gap > aim / 5))

    def _solve(self, cells: np.ndarray, aim: float) -> Level:
        while True:
            lattice = self.padding.lattice(cells)
            self.require_memory(lattice)
            try:
                return self.scheme.solve(lattice, self.levels[-1] if self.levels else None, aim)
            except Undefined as undefined:
                self.padding = self.padding.short_of(self.scheme.model, lattice, undefined.states)

    def _give_up_on_edge(self, level: Level) -> bool:
        """If the edge still matters a million windows away, the payoff outgrows the discount."""
        assert level.edge is not None
        faces = level.edge.faces & self.padding.exhausted()
        if level.edge.gap < 0.01 or not faces.any():
            return False
        if level.edge.gaining:
            side, axis, _ = np.argwhere(faces)[0]
            raise ProblemError(
                f"The problem has no finite value: paths that leave through {self.padding.space.face_name(side, axis)} "
                "gain faster than the discount takes away. Raise `discount_rate`, or close that face with `ends`."
            )
        self.scheme = replace(self.scheme, edge_forbidden=True)
        return True

    def _bytes(self, lattice: Lattice) -> int:
        return lattice.size * int(self.scheme.bytes_per_node(int(lattice.cells.max())))

    def _most_cells(self, budget: float) -> int:
        dim = self.padding.space.dim
        fits = bisect.bisect(
            PLAIN, budget, key=lambda cells: self._bytes(self.padding.lattice(np.full((dim, 1), cells)))
        )
        return PLAIN[max(fits - 1, 0)]

    def require_memory(self, lattice: Lattice) -> None:
        if (needed := self._bytes(lattice)) > self.memory or lattice.size >= 2**31 - 1:
            shape = " x ".join(map(str, lattice.shape)) + (
                ", padding included," if lattice.padding.any() else ""
            )
            raise ProblemError(
                f"A grid of {shape} nodes needs about {needed / 1e9:,.1f} GB of memory, and the limit is "
                f"{self.memory / 1e9:.1f} GB. Use fewer `points` or fewer choices, or raise Grid(memory=...)."
            )
