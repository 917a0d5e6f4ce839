"""A law as the means of its quantile function over cells of levels, which are narrow in the tails.

Within a cell the quantile function is two straight pieces that keep its mean. So it is continuous and never
falls, yet it can lie flat on an atom. The scalar formulas serve Numba, NumPy and JAX alike; after
changing them, touch `mixing.py`, as Numba only watches that file.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from hjbkit.runtime.arrays import Array, namespace

TINY = 1e-150
SHARPEST = 1e-7
TAIL = 2.0
"""The outermost cell reaches this many times further outwards from its mean than inwards."""


class Layout(NamedTuple):
    """The cells, and how a standard normal law lies in them."""

    levels: np.ndarray  # (n + 1,)
    masses: np.ndarray  # (n,)
    normal: np.ndarray  # (n,): its cell means
    gaps: np.ndarray  # (n - 1,): between those
    shares: np.ndarray  # (n - 1,): where in each gap the cells meet


@functools.cache
def layout(count: int) -> Layout:
    scores = np.sqrt(3) * ndtri(np.arange(count + 1) / count)
    masses = np.diff(ndtr(scores))
    normal = -np.diff(np.exp(-(scores**2) / 2)) / np.sqrt(2 * np.pi) / masses
    return Layout(ndtr(scores), masses, normal, np.diff(normal), (scores[1:-1] - normal[:-1]) / np.diff(normal))


def bent(share: Array, knee: Array) -> tuple[Array, Array]:
    """The line from (0, 0) through (knee, 1 - knee) to (1, 1), and its integral, at `share`."""
    past = (share - knee + abs(share - knee)) / 2
    slope = (1 - knee) / knee
    before = share - past
    return before * slope + past / slope, before * slope * (before / 2 + past) + past**2 / (2 * slope)


def meeting(normal_share: Array, root_before: Array, root_after: Array) -> Array:
    """Where in a gap two cells meet, from the roots of the gaps on either side: nearer the flatter one."""
    pull = normal_share * (root_before + TINY)
    return pull / (pull + (1 - normal_share) * (root_after + TINY))


def with_mean(means: Array, mean: Array, bounds: Array) -> Array:
    """Laws (lanes, n) moved to a given `mean`. What lies at a bound of the possible returns stays there."""
    xp = namespace(means, mean)
    masses = layout(means.shape[-1]).masses
    means = xp.clip(means, bounds[0], bounds[1])
    own = means @ masses
    room = xp.minimum(xp.minimum(means - bounds[0], bounds[1] - means), (abs(means - own[:, None]) @ masses)[:, None])
    # A move that is larger than the room would fold the law over, so the rest of it is a plain shift.
    mean_room = room @ masses
    move = mean - own
    tilt = xp.clip(move, -mean_room, mean_room)
    return means + room * (tilt / (mean_room + TINY))[:, None] + (move - tilt)[:, None]


def recounted(means: np.ndarray, count: int) -> np.ndarray:
    """Roughly the same laws in another layout: exactly, if they are normal."""
    old = layout(means.shape[1]).normal
    new = layout(count).normal
    below = (np.searchsorted(old, new) - 1).clip(0, len(old) - 2)
    return means[:, below] + (new - old[below]) / np.diff(old)[below] * np.diff(means)[:, below]


class Cells(NamedTuple):
    """A batch of laws, each array (laws, n). A method answers for the law in `row`, element by element."""

    low: Array
    mean: Array
    high: Array
    mass: Array

    @classmethod
    def of(cls, means: Array, bounds: Array) -> Cells:
        xp = namespace(means)
        cells = layout(means.shape[-1])
        gaps = xp.maximum(xp.diff(means), 0)
        roots = xp.pad(xp.sqrt(gaps / cells.gaps + TINY), [(0, 0), (1, 1)], mode="edge")
        inner = means[:, :-1] + gaps * meeting(cells.shares, roots[:, :-2], roots[:, 2:])
        first, last = (means[:, [k]] + TAIL * (means[:, [k]] - inner[:, [k]]) for k in (0, -1))
        low = xp.minimum(xp.hstack([xp.maximum(first, bounds[0]), inner]), means)
        high = xp.maximum(xp.hstack([inner, xp.minimum(last, bounds[1])]), means)
        flat = xp.minimum(means - low, high - means) <= SHARPEST * (high - low)
        return cls(xp.where(flat, means, low), means, xp.where(flat, means, high), cells.masses + 0 * means)

    def mirrored(self) -> Cells:
        """The laws of minus the return."""
        high, mean, low = (0.0 - part[:, ::-1] for part in self[:3])
        return Cells(low, mean, high, self.mass[:, ::-1])

    @property
    def average(self) -> Array:
        return self.mean[:, 0] + (self.mass * (self.mean - self.mean[:, :1])).sum(axis=1)

    @property
    def variance(self) -> Array:
        within = (self.mean - self.low) * (self.high - self.mean) / 3
        return (self.mass * ((self.mean - self.average[:, None]) ** 2 + within)).sum(axis=1)

    def quantile(self, row: Array, level: Array) -> tuple[Array, Array]:
        """The quantile, and the integral of the quantile function up to it."""
        xp = namespace(self.mean, level)
        levels = _before(self.mass)
        at = row, _last_where(lambda k: levels[row, k] < level, levels.shape[1])
        low, width, knee = self._shape(at)
        share = xp.clip((level - levels[at]) / (self.mass[at] + TINY), 0, 1)
        height, area = bent(share, 1 - knee)
        return low + width * height, _before(self.mass * self.mean)[at] + self.mass[at] * (share * low + width * area)

    def cdf(self, row: Array, z: Array) -> tuple[Array, Array]:
        """The chance of at most `z`, and its integral: the mean by which the return falls short of `z`."""
        xp = namespace(self.mean, z)
        at = row, _last_where(lambda k: self.low[row, k] <= z, self.low.shape[1])
        low, width, knee = self._shape(at)
        passed = _before(self.mass)[at]
        mass = self.mass[at]
        z = xp.clip(z, -1 / TINY, 1 / TINY)
        height, area = bent(xp.where(z >= self.high[at], 1, xp.clip((z - low) / (width + TINY), 0, 1)), knee)
        inside = width * area + xp.maximum(z - self.high[at], 0)
        chance = xp.where(z >= self.high[row, -1], 1, xp.clip(passed + mass * height, 0, 1))
        return chance, passed * z - _before(self.mass * self.mean)[at] + mass * inside

    def cell_means(self, count: int) -> Array:
        """In the layout of `count` cells."""
        cells = layout(count)
        middle = self.mean[:, [self.mean.shape[1] // 2]]  # which is taken off, to spare digits
        centred = Cells(self.low - middle, self.mean - middle, self.high - middle, self.mass)
        return middle + namespace(self.mean).diff(centred.quantile(self.rows, cells.levels)[1]) / cells.masses

    def distance(self, other: Cells) -> Array:
        """Wasserstein's, between the laws of each row."""
        cells = layout(128)
        middles = cells.levels[:-1] + cells.masses / 2
        return abs(self.quantile(self.rows, middles)[0] - other.quantile(self.rows, middles)[0]) @ cells.masses

    @property
    def rows(self) -> Array:
        return np.arange(len(self.mean))[:, None]

    def _shape(self, at: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        low = self.low[at]
        width = self.high[at] - self.low[at]
        return low, width, namespace(low).clip((self.mean[at] - low) / (width + TINY), SHARPEST, 1 - SHARPEST)


def _before(terms: Array) -> Array:
    """The sums of the terms before each."""
    xp = namespace(terms)
    return xp.pad(xp.cumsum(terms[:, :-1], axis=1), [(0, 0), (1, 0)])


def _last_where(holds: Array, count: int) -> Array:
    """Bisection for the last index at which something `holds`; zero if there is none."""
    found: Array = 0
    for step in 2 ** np.arange((count - 1).bit_length())[::-1]:
        xp = namespace(found)
        found = found + step * ((found + step < count) & holds(xp.minimum(found + step, count - 1)))
    return found
