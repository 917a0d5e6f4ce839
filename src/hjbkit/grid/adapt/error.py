"""The error of the finest level, from how fast the coarser levels approach it."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.schemes.level import Level, distance, time_slices
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate

SAFETY = 1.2
LOWEST_ORDER = 0.5
"""That of a jump in the value."""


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
    edge, mesh = levels[-1].edge, levels[-1].mesh
    state = mesh.space.in_all_regimes(mesh.space.sample(int(np.clip(mesh.size // 4, 512, 2**15))))
    if model.has("obstacle"):
        state = state.take(tabulate(model, ["obstacle"], state)["obstacle"] > 0)
    *coarser, finest = (level.at_start(state.y, state.regime) for level in levels[-4:])
    finite = finest > -np.inf
    undecided = np.sum(finite != (coarser[-1] > -np.inf))
    if undecided >= finite.sum() / 2:
        return ErrorEstimate(undecided=undecided / max(len(finite), 1))
    size, spread = np.abs(finest[finite]).max(), np.ptp(finest[finite])
    scale = float(spread if spread > 1e-6 * size else size or 1.0)
    gaps = np.array(
        [
            distance(values, finest, 0).sum() / max(np.sum(finite & (values > -np.inf)), 1)
            for values in coarser
        ]
    )
    coarseness = np.array([mesh.cells.mean() / level.mesh.cells.mean() for level in levels[-4:-1]])
    error, order = _extrapolate(gaps / scale + 1e-14, coarseness, highest_order)
    truncation = (
        mesh.interpolate(edge.truncation_error, state.y, state.regime)[finite].mean() / scale if edge else 0
    )
    return ErrorEstimate(error, float(truncation), float(undecided / len(finite)), order, scale)


def _extrapolate(gaps: np.ndarray, coarseness: np.ndarray, highest_order: float) -> tuple[float, float]:
    """The error E and the order p for which each coarser level's gap is about E (coarseness^p - 1)."""
    orders = np.arange(LOWEST_ORDER, highest_order + 0.01, 0.05)
    implied = np.log(gaps) - np.log(coarseness ** orders[:, None] - 1)
    best = np.round(implied.std(axis=1), 9).argmin()
    # Orders fall as the smooth part of the error dies out, so a high one is only half believed.
    trusted = min(orders[best], (1 + orders[best]) / 2)
    # A small last gap may be luck, so the fit to all of them has a say too.
    error = max(gaps[-1] / (coarseness[-1] ** trusted - 1), np.exp(implied[best].mean()))
    return float(SAFETY * error), float(orders[best])


def node_errors(levels: list[Level], found: ErrorEstimate) -> np.ndarray:
    """The estimate, spread over the nodes and times as the last change is."""
    level, mesh = levels[-1], levels[-1].mesh
    if not np.isfinite(found.error):
        return np.full(len(level.values), np.inf)
    coarser, slices = levels[-2], len(level.times)
    if coarser.high_order and slices == 1:
        before = coarser.guess_for(mesh)
    else:
        before = coarser.mesh.resample(coarser.values, mesh)
    if slices > 1:
        known = before.reshape(len(coarser.times), -1).clip(-1e300)
        k, share = time_slices(coarser.times, level.times)
        before = known[k] + share[:, None] * (known[k + 1] - known[k])
        before = np.where(before > -1e290, before, -np.inf).reshape(-1)
    change = distance(level.values, before, mismatch=0)
    mean = mesh.in_window(change[: len(change) // slices]).mean()
    # A change passes through zero where the error does not, so it is widened and given a floor.
    shape = np.maximum(mesh.largest_near(change) / mean, 0.25) if mean > 0 else np.ones(len(change))
    errors = shape * found.discretisation * found.scale
    return errors + np.tile(level.edge.truncation_error, slices) if level.edge else errors
