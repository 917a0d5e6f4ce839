"""The error of the finest level, from how fast the coarser levels approach it."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.adapt.refinement import SAFETY, fitted_order
from hjbkit.grid.mesh.interpolation import interpolate, resample, time_slices
from hjbkit.grid.mesh.measures import distance
from hjbkit.grid.schemes.level import Level
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate
from hjbkit.runtime.arrays import Array

LOWEST_ORDER = 0.5
"""That of a jump in the value."""
FLAT = 1e-10
"""A range below this share of the value's size is too near its rounding to measure errors by."""


@dataclass(frozen=True)
class ErrorEstimate:
    """Errors are relative to `scale`, the range of the value."""

    discretisation: float = np.inf
    truncation: float = 0.0
    undecided: float = 0.0  # the share of the window that the last two levels do not agree is finite
    order: float = 1.0
    scale: float = 1.0

    @property
    def error(self) -> float:
        return self.discretisation + self.truncation


def estimate(model: Model, levels: list[Level], highest_order: float) -> ErrorEstimate:
    if len(levels) < 2:
        return ErrorEstimate()
    edge = levels[-1].edge
    mesh = levels[-1].mesh
    state = mesh.space.in_all_regimes(mesh.space.sample(int(np.clip(mesh.size // 4, 512, 2**15))))
    if model.traits.obstacle:
        state = state.take(tabulate(model, ["obstacle"], state)["obstacle"] > 0)
    *coarser, finest = (level.at_start(state.y, state.regime) for level in levels[-4:])
    finite = finest > -np.inf
    undecided = np.sum(finite != (coarser[-1] > -np.inf))
    if undecided >= finite.sum() / 2:
        return ErrorEstimate(undecided=undecided / max(len(finite), 1))

    gaps = np.array(
        [distance(values, finest, 0).sum() / max(np.sum(finite & (values > -np.inf)), 1) for values in coarser]
    )
    size = np.abs(finest[finite] + float(model.origin)).max()
    spread = np.ptp(finest[finite])
    is_flat = spread <= FLAT * size or (spread <= 1e-6 * size and spread < 10 * gaps[-1])  # it may all be error
    scale = float(size or 1.0 if is_flat else spread)
    coarseness = np.array([mesh.cells.mean() / level.mesh.cells.mean() for level in levels[-4:-1]])
    error, order = _extrapolate(gaps / scale + 1e-14, coarseness, highest_order, mesh.space.dim)
    error = max(error, levels[-1].iteration_error)
    truncation = interpolate(mesh, edge.truncation_error, state.y, state.regime)[finite].mean() / scale if edge else 0
    return ErrorEstimate(error, float(truncation), float(undecided / len(finite)), order, scale)


def _extrapolate(gaps: np.ndarray, coarseness: np.ndarray, highest_order: float, dim: int) -> tuple[float, float]:
    """The error and the order."""
    order, implied = fitted_order(gaps, coarseness, np.arange(LOWEST_ORDER, highest_order + 0.01, 0.05))
    # Orders fall as the smooth part of the error dies out, so a high one is only half believed.
    trusted = min(order, (1 + order) / 2, 2)
    # A small last gap may be luck, so all have a say. A kink that is a curve meets the cells at every offset, which
    # evens luck out. In one dimension it is a point, and the worst gap counts.
    overall = implied.max() if dim == 1 else np.exp(np.log(implied).mean())
    return float(SAFETY * max(gaps[-1] / (coarseness[-1] ** trusted - 1), overall)), order


def node_errors(levels: list[Level], found: ErrorEstimate) -> np.ndarray:
    """The estimate, spread over the nodes and times as the last change is."""
    level = levels[-1]
    mesh = levels[-1].mesh
    if not np.isfinite(found.error):
        return np.full(len(level.values), np.inf)
    coarser = levels[-2]
    slices = len(level.times)
    if coarser.high_order and slices == 1:
        before = coarser.guess_for(mesh)
    else:
        before = resample(coarser.mesh, coarser.values, mesh)
    if slices > 1:
        known = np.where(before > -np.inf, before, np.nan).reshape(len(coarser.times), -1)
        k, share = time_slices(coarser.times, level.times)
        before = np.nan_to_num(known[k] + share[:, None] * (known[k + 1] - known[k]), nan=-np.inf).reshape(-1)
    change = distance(level.values, before, mismatch=0)
    mean = mesh.in_window(change[: len(change) // slices]).mean()
    # A change passes through zero where the error does not, so it is widened and given a floor.
    shape = np.maximum(mesh.largest_near(change) / mean, 0.25) if mean > 0 else np.ones(len(change))
    errors = shape * found.discretisation * found.scale
    return errors + np.tile(level.edge.truncation_error, slices) if level.edge else errors


def unproven_nodes(level: Level, in_obstacle: Array) -> np.ndarray:
    """Those whose value is -inf without evidence. The border of the evidence is only known to a cell."""
    assert level.hopeless is not None
    infeasible = level.values == -np.inf
    claimed = infeasible & ~in_obstacle
    if not claimed.any():
        return claimed
    return claimed & level.mesh.largest_near(~((infeasible & level.hopeless()) | in_obstacle))
