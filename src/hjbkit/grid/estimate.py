"""The error of the finest level, from how fast the coarser levels approach it."""

from dataclasses import dataclass

import numpy as np

from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Level, distance

SAFETY = 1.2
ORDERS = np.linspace(0.5, 2, 31)
"""A jump in the value converges at about order 1/2, and linear interpolation at order 2 at best."""


@dataclass(frozen=True)
class Estimate:
    """Errors are relative to `scale`, the range of the value."""

    discretisation: float
    truncation: float
    undecided: float  # the share of the window that the last two levels do not agree is finite
    order: float
    scale: float

    @property
    def error(self) -> float:
        return self.discretisation + self.truncation


def estimate(levels: list[Level]) -> Estimate:
    y = levels[-1].lattice.space.sample(2**15 if levels[-1].lattice.size > 10**5 else 2**12)
    sampled = [level.lattice.interpolate_finite(level.values, y) for level in levels[-4:]]
    finite = sampled[-1] > -np.inf
    if len(levels) < 2 or not (finite & (sampled[-2] > -np.inf)).any():
        return Estimate(np.inf, 0.0, 1.0, ORDERS[0], 1.0)
    size, spread = np.abs(sampled[-1][finite]).max(), np.ptp(sampled[-1][finite])
    scale = float(spread if spread > 1e-6 * size else size or 1.0)

    both = [finite & (values > -np.inf) for values in sampled[:-1]]
    gaps = np.array(
        [np.abs(v[b] - sampled[-1][b]).sum() / max(b.sum(), 1) for v, b in zip(sampled, both, strict=False)]
    )
    coarseness = np.array(
        [levels[-1].lattice.cells.mean() / level.lattice.cells.mean() for level in levels[-4:-1]]
    )
    error, order = _extrapolate(gaps / scale, coarseness)

    edge, lattice = levels[-1].edge, levels[-1].lattice
    truncation = float(lattice.interpolate(edge.doubt, y)[finite].mean()) / scale if edge else 0.0
    undecided = float(np.mean(finite != (sampled[-2] > -np.inf)))
    return Estimate(error, truncation, undecided, order, scale)


def _extrapolate(gaps: np.ndarray, coarseness: np.ndarray) -> tuple[float, float]:
    """The error E and the order p for which each coarser level's gap is about E (coarseness^p - 1)."""
    implied = np.log(np.maximum(gaps, 1e-300)) - np.log(coarseness ** ORDERS[:, None] - 1)
    order = float(ORDERS[np.round(implied.std(axis=1), 9).argmin()])
    # Orders fall as the smooth part of the error dies out, so a high one is only half believed.
    trusted = min(order, (1 + order) / 2)
    # A small last gap may be luck, so the fit to all of them has a say too.
    error = max(
        gaps[-1] / (coarseness[-1] ** trusted - 1),
        np.exp(np.mean(np.log(gaps / (coarseness**order - 1) + 1e-300))),
    )
    return float(SAFETY * error), order


def node_errors(levels: list[Level], found: Estimate) -> np.ndarray:
    """The estimate, spread over the nodes as the last change is."""
    level = levels[-1]
    lattice: Lattice = level.lattice
    if not np.isfinite(found.error):
        return np.full(lattice.size, np.inf)
    before = levels[-2].lattice.resample(levels[-2].values, lattice)
    change = distance(level.values, before, mismatch=0)
    mean = change.reshape(lattice.shape)[lattice.window].mean()
    # A change passes through zero where the error does not, so it is widened and given a floor.
    shape = np.maximum(lattice.largest_near(change) / mean, 0.25) if mean > 0 else np.ones(lattice.size)
    errors = shape * found.discretisation * found.scale
    return errors + level.edge.doubt if level.edge else errors
