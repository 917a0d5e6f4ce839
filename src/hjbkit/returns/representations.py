"""The finite forms in which a law is handed out."""

from dataclasses import dataclass

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.problem.arguments import KnownKeywords, as_count, as_finite
from hjbkit.returns.cells import Cells
from hjbkit.runtime.arrays import Array, namespace

MOST = 1024
CUT = 1e-3
"""The most mass that a support may leave out at any state."""


def _as_size(n: object, least: int) -> int:
    count = as_count("`n`", n, least)
    if count > MOST:
        raise ProblemError(f"`n` must be at most {MOST}, not {count}. Far fewer are enough.")
    return count


@dataclass(frozen=True)
class Quantiles(KnownKeywords):
    """`n` means of the quantile function, over cells of levels that are narrow in the tails.

    By default there are as many as the accuracy needs.
    """

    n: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", None if self.n is None else _as_size(self.n, 3))

    def project(self, laws: Cells) -> Cells:
        if self.n is None or self.n == laws.mean.shape[1]:
            return laws
        return Cells.of(laws.cell_means(self.n), (laws.low[:, :1], laws.high[:, -1:]))


@dataclass(frozen=True)
class Categorical(KnownKeywords):
    """Probabilities on `n` evenly spaced returns, the same at every state. They keep the mean of what they span.

    `low` and `high` are the ends of that support. By default they hold the returns of the whole window.
    """

    n: int = 101
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", _as_size(self.n, 2))
        for name in ("low", "high"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_finite(f"`{name}`", getattr(self, name)))
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ProblemError(f"The support is reversed: low={self.low:g} must be below high={self.high:g}.")

    @property
    def atoms(self) -> np.ndarray:
        assert self.low is not None and self.high is not None
        return np.linspace(self.low, self.high, self.n)

    def fitted(self, laws: Cells) -> Categorical:
        """With both ends, if they hold these laws."""
        least, most = laws.quantile(laws.rows, np.array([CUT, 1 - CUT]))[0].T
        first, last = laws.quantile(laws.rows, np.array([CUT / 10, 1 - CUT / 10]))[0].T
        slack = 1e-6 * (np.abs(last).max() + np.abs(first).max()) or 1e-6
        low = first.min() - slack if self.low is None else self.low
        high = last.max() + slack if self.high is None else self.high
        slack += 1e-3 * (high - low)
        if least.min() < low - slack or most.max() > high + slack:
            below, within = laws.cdf(laws.rows, np.array([low - slack, high + slack]))[0].T
            raise ProblemError(
                f"The support [{low:g}, {high:g}] cuts off up to {np.max(below + 1 - within):.1%} of the return's "
                f"mass. Widen it to [{first.min():.3g}, {last.max():.3g}], or leave out `low` and `high`."
            )
        return Categorical(self.n, low, high)

    def project(self, laws: Cells) -> Cells:
        """Each return is shared between the two atoms beside it."""
        xp = namespace(laws.mean)
        atoms = self.atoms
        cdf = xp.clip(xp.diff(laws.cdf(laws.rows, atoms)[1]) / np.diff(atoms), 0, 1)
        mass: Array = xp.maximum(xp.diff(cdf, prepend=0.0, append=1.0), 0)
        atoms = atoms + 0 * mass
        return Cells(atoms, atoms, atoms, mass)
