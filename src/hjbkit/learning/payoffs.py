"""What an ending pays: at each end, a mean that may vary along it, and a law about that mean."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.learning.endings import Endings
from hjbkit.learning.frame import Frame
from hjbkit.learning.logs import Log
from hjbkit.learning.motion import PRECISION, Motion, forecast
from hjbkit.learning.regression import Design
from hjbkit.learning.splines import Fit, Separable, shapes_for
from hjbkit.runtime.arrays import Array

LEVELS = 512
STRAY = 0.03
"""A final state further than this from every end belongs to none."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Payoffs:
    mean: Separable  # an output for each end
    luck: Array  # (ends, levels): quantiles about the mean, or None if every payoff is certain
    counts: Array  # (ends,)
    spreads: Array

    def lucky(self, end: Array, level: Array) -> Array:
        position = jnp.clip(level * LEVELS - 0.5, 0, LEVELS - 1)
        below = jnp.minimum(position.astype(np.int32), LEVELS - 2)
        first = self.luck[end, below]
        second = self.luck[end, below + 1]
        return first + (position - below) * (second - first)


def nearest_end(endings: Endings, y: np.ndarray) -> np.ndarray:
    """For final states (d, rows): the number of the end, or -1 if none is near."""
    depths = endings.depths(y.T)
    return np.where(depths.min(axis=1) <= STRAY, depths.argmin(axis=1), -1)


def fit_payoffs(frame: Frame, endings: Endings, motion: Motion, log: Log, like: Payoffs | None) -> Payoffs:
    """From the steps that ended."""
    shapes = shapes_for(frame)[: frame.dim]
    kinds = frame.kinds[: frame.dim]
    count = 2 * frame.dim
    count += len(endings.radii)
    fits = [Fit([(0,) * frame.dim], np.zeros(1), 0, 0)] * count
    luck = np.zeros((count, LEVELS))
    ends = nearest_end(endings, log.next_y)
    for end in np.unique(ends[ends >= 0]):
        part = log.take(ends == end)
        paid, doubt = _paid(frame, motion, part)
        shares = frame.place(part.next_y)
        fit = Design(shapes, kinds, shares).fit(paid, np.ones(len(paid)), PRECISION)
        fits[end] = fit
        rest = paid - Separable.of(shapes, [fit])(shares)[0]
        if rest.std() > doubt + 0.03 * paid.std() + 1e-6 * np.abs(paid).max():
            quantiles = np.quantile(rest, (np.arange(LEVELS) + 0.5) / LEVELS, method="hazen")
            luck[end] = quantiles - quantiles.mean()
    mean = Separable.of(shapes, fits, like.mean.room if like else 0)
    counts = np.bincount(ends[ends >= 0], minlength=count)
    return Payoffs(mean, luck if luck.any() else None, 1.0 * counts, luck.std(axis=1))


def _paid(frame: Frame, motion: Motion, log: Log) -> tuple[np.ndarray, float]:
    """The reward less what ran up before the end, and how far that is in doubt."""
    full = motion.running(frame.place(log.y + log.move / 2, log.u))[0] * log.dt
    size = float(np.sqrt(np.mean(full**2)) + 0.1 * np.ptp(motion.running.bounds) * log.dt.mean())
    if motion.variance is not None:  # then the move does not tell how long the step lasted
        on_one_level = np.any(np.ptp(log.next_y, axis=1) < 1e-6 * frame.span)
        whole = not on_one_level and np.std(log.reward - full) < 0.1 * size
        return log.reward - full * (1 if whole else 0.5), 0.6 * size
    whole_move = forecast(frame, motion.drift, log).move / frame.span[:, None]
    move = log.move / frame.span[:, None]
    share = np.sum(move * whole_move, axis=0) / (np.sum(whole_move**2, axis=0) + 1e-300)
    return log.reward - full * share.clip(0, 1), 0.2 * size
