"""The levels solved so far, each with the padding that its open faces turn out to need."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.grid.adapt.error import FLAT, ErrorEstimate, estimate
from hjbkit.grid.adapt.truncation import Padding
from hjbkit.grid.mesh.grading import Placement
from hjbkit.grid.mesh.measures import distance, window_spread
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.closure import Closure, Edge
from hjbkit.grid.schemes.level import Level
from hjbkit.grid.schemes.selection import Scheme
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.scales import scales
from hjbkit.runtime.arrays import TINY
from hjbkit.runtime.progress import log

LARGE_GAP = 0.05
"""A truncation error above this is no answer, and `Grid` raises."""
FAR_FROM_ZERO = 1 / 16
"""A value is, if its range is below this share of its size."""
MOST_NODES = 2**26
"""Rows of up to 32 entries can still be indexed by 32-bit integers."""


class MeshSequence:
    def __init__(self, scheme: Scheme, tolerance: float, memory: float, placement: Placement) -> None:
        self.scheme = scheme
        self.tolerance = tolerance
        self.memory = memory
        self.space = scheme.model.space
        self.padding = Padding.survey(self.space, scheme.least_padding, placement=placement)
        self.closure = Closure(*np.zeros((2, 2, self.space.dim, 1), bool))
        self.levels: list[Level] = []
        self.found = ErrorEstimate()
        self.tail: float | None = None
        """Once it is known that only a wide padding will do: the truncation error that is left."""
        self._aim = tolerance
        self._widths_compared = False
        self._centred = False
        self._blown_up_to = 0.0  # the value's range when widening last failed to settle the edge

    @property
    def model(self) -> Model:
        return self.scheme.model

    @property
    def misses_target(self) -> bool:
        return self.model.traits.target and not any(level.saw_target for level in self.levels)

    def add(self, cells: np.ndarray, finest: int, used: Callable[[TensorMesh], float]) -> ErrorEstimate:
        """Solve one more level and fit the next one's padding. `used` gives a mesh's share of the budget."""
        if self.levels:
            self.levels[-1] = replace(self.levels[-1], policy=None, hopeless=None)
        # The edge need be no better than the error that the finest level is expected to have.
        expected = self.found.discretisation * (cells.max() / finest) ** max(self.found.order, 1) / 2
        self._aim = aim = max(self.tolerance, min(expected, 1e-2) if np.isfinite(expected) else 0)
        level, found, settled = self._widen(cells, used)
        rougher = self.scheme.for_comparing_widths
        if level.edge and level.edge.gap < LARGE_GAP and rougher is not None and not self._widths_compared:
            self._widths_compared = True
            self._compare_widths(rougher, level, level.edge)
            if self.tail is not None:
                level, found = self._solve(cells)
        if (exhausted := self.padding.exhausted() & ~self.closure.trusted & ~self.closure.forbidden).any():
            self.tail = self._tail_past_limit(level, exhausted)
        self.levels.append(level)
        self.found = replace(found, truncation=max(found.truncation, self.tail or 0))
        if (edge := level.edge) and settled and edge.occupation.any() and self.tail is None and not self.misses_target:
            # Where the grid does far better than it was asked to, the edge should not spoil that.
            negligible = np.clip(found.discretisation / 10, aim / 100, aim) / 50
            self.padding = self.padding.trimmed(level.mesh, edge.occupation, negligible)
            self.padding = self.padding.grown(edge.faces & (edge.gap > aim / 5))
        return self.found

    def require_finite_tail(self) -> None:
        if self.tail and self.tail > LARGE_GAP and (exhausted := self.padding.exhausted()).any():
            raise self._outgrown(exhausted)

    def require_memory(self, mesh: TensorMesh) -> None:
        if (needed := self.scheme.bytes_for(mesh)) > self.memory or mesh.size >= MOST_NODES:
            shape = " x ".join(map(str, mesh.shape)) + (", padding included," if mesh.padding.any() else "")
            raise ProblemError(
                f"A grid of {shape} nodes needs about {needed / 1e9:,.1f} GB of memory, and the limits are "
                f"{self.memory / 1e9:.1f} GB and {MOST_NODES:,} nodes. Use fewer `points` or fewer choices, or "
                "raise Grid(memory=...)."
            )

    def _solve(self, cells: np.ndarray) -> tuple[Level, ErrorEstimate]:
        def work(mesh: TensorMesh) -> Level:
            self.require_memory(mesh)
            return self.scheme.solve(mesh, self.levels[-1] if self.levels else None, self._aim, self.closure)

        self.padding, level = self.padding.attempt(self.model, cells, work)
        if not self._centred:
            self._centred = True
            if origin := origin_for(self.model, level):
                centred = replace(self.model, origin=jax.device_put(origin))
                self.scheme = replace(self.scheme, model=centred, scales=scales(centred))
                return self._solve(cells)
        found = estimate(self.model, [*self.levels, level], self.scheme.highest_order)
        log.info("%s nodes: estimated error %.1e", f"{level.mesh.size:,}", found.error)
        return level, found

    def _widen(self, cells: np.ndarray, used: Callable[[TensorMesh], float]) -> tuple[Level, ErrorEstimate, bool]:
        """Solve, wider again and again while the edge spoils the level. False if widening had to be undone."""
        narrow = self.padding
        narrow_scale = 0.0
        while True:
            level, found = self._solve(cells)
            edge = level.edge
            scale = _scale(level)
            narrow_scale = narrow_scale or scale
            if edge is None or edge.gap <= max(self._aim / 5, min(found.discretisation / 3, 0.01)):
                return level, found, True
            wider = self.padding.grown(edge.faces)
            affordable = used(wider.mesh(cells)) <= (1 if len(self.levels) > 1 else 1 / 4)
            blown_up = edge.gap > LARGE_GAP and scale > 1e3 * narrow_scale
            if affordable and not blown_up and not np.array_equal(wider.share, self.padding.share):
                self.padding = wider
            elif not self._judge(edge, edge.faces & (blown_up | self.padding.exhausted()), scale):
                if edge.gap <= LARGE_GAP or scale <= 10 * narrow_scale:
                    return level, found, True
                # A coarse grid can smear bounded paths out to the edge, and the wider it is, the worse.
                self.padding = narrow
                return *self._solve(cells), False
            del level

    def _judge(self, edge: Edge, faces: np.ndarray, scale: float) -> bool:
        """Decide on faces that matter however far out they are; true if the level must be solved again."""
        if not faces.any() or not self.model.discount_rate or self.model.traits.timed:
            return False
        if abs(edge.value) < 100 * self.scheme.scales.payoff_size / float(self.model.discount_rate):
            self.closure = replace(self.closure, trusted=self.closure.trusted | faces)
            return True
        # Real growth looks the same on two levels, and a coarse grid's smearing does not.
        repeated = 1 / 3 < self._blown_up_to / scale < 3
        self._blown_up_to = scale
        if edge.gap < LARGE_GAP or not repeated:
            return False
        if edge.value > 0:
            raise self._outgrown(faces)
        self.closure = replace(self.closure, forbidden=self.closure.forbidden | faces)
        self.levels.clear()
        return True

    def _compare_widths(self, scheme: Scheme, level: Level, edge: Edge) -> None:
        """Check that the width does not matter, and else widen for good until it does not.

        Few paths may meet the edge only because they shun it, or far more may be at stake there than it seems.
        """
        first = self.padding
        small = self._aim / 3
        cells = level.mesh.cells
        trimmed = first.trimmed(level.mesh, edge.occupation, self._aim / 50)
        level, _ = self._change(scheme, level, first)
        _, change = self._change(scheme, level, replace(first, share=np.minimum(trimmed.share, 0.9 * first.share)))
        if change <= small:
            return
        while not np.array_equal((wider := self.padding.grown(first.share > 0)).share, self.padding.share):
            if scheme.effort(wider.mesh(cells)) > 0.1:
                break
            found, change = self._change(scheme, level, wider)
            if change <= small:
                break
            self.padding = wider
            level = found
        if self.padding is not first or self._change(scheme, level, trimmed)[1] > small:
            self.tail = change

    def _tail_past_limit(self, level: Level, faces: np.ndarray) -> float:
        """Where the padding can go no further, a step back stands in for a step on."""
        share = self.padding.share
        back = share - faces * np.maximum(0.03 * share, 1.5 / level.mesh.cells)
        return 2 * self._change(self.scheme, level, replace(self.padding, share=back))[1]

    def _change(self, scheme: Scheme, level: Level, padding: Padding) -> tuple[Level, float]:
        """The same level with another padding, and how much that moves the window's values."""
        _, other = padding.attempt(
            self.model, level.mesh.cells, lambda mesh: scheme.solve(mesh, level, self._aim, self.closure)
        )
        new, old = (each.mesh.in_window(each.at_start.values) for each in (other, level))
        return other, float(distance(new, old, 0).mean()) / _scale(other)

    def _outgrown(self, faces: np.ndarray) -> ProblemError:
        side, axis, _ = np.argwhere(faces)[-1]
        return ProblemError(
            f"The problem has no finite value, or very nearly none: past {self.space.face_name(side, axis)}, "
            "payoffs gain faster than the discount takes away, or about as fast. Raise `discount_rate`, close "
            "that face with `ends`, or give a state that grows scale='log'."
        )


def origin_for(model: Model, level: Level) -> float:
    """A value just below those of a first solve if they lie far from zero, and else zero.

    Counted from there, no tolerance and no vanishing discount sees a constant that was added to the payoffs.
    """
    window = level.mesh.in_window(level.at_start.values)
    finite = window[window > -np.inf]
    if not finite.size or not FLAT < np.ptp(finite) / (np.abs(finite).max() + TINY) < FAR_FROM_ZERO:
        return 0.0
    if not model.traits.timed and not scales(model).discounted:
        running = probe(model, scattered(model, model.space.sample(256)))["running"]
        if (running == 0).any():  # then never ending is worth zero, and a vanishing discount must say so
            return 0.0
    return float(finite.min() - np.ptp(finite))


def _scale(level: Level) -> float:
    return window_spread(level.mesh, level.at_start.values)[1]
