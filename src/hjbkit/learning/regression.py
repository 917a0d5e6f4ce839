"""Weighted least squares with as few terms as the data call for."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from hjbkit.learning.frame import LABELS
from hjbkit.learning.splines import KNOTS, Fit, Shapes, Term, stencil

MOST_ROWS = 20_000
COARSEST_BINS = 10
MOST_TERMS = 64
SHORTLIST = 96
MOST_ROUNDS = 12
EVIDENCE = 6.0
"""The squared t-statistic that the plainest term needs. Others need their shapes' cost on top."""


class Design:
    """The positions of the rows. Many are pooled in small bins, so that a finer time step costs no more."""

    def __init__(self, shapes: list[Shapes], kinds: tuple[str, ...], shares: np.ndarray) -> None:
        self.shapes = shapes
        self.shares = shares
        self.bins = _bins(kinds, shares) if len(shares[0]) > MOST_ROWS else np.arange(len(shares[0]))

    def fit(self, target: np.ndarray, weight: np.ndarray, precision: float, start: Sequence[Term] = ()) -> Fit:
        """Stops at a misfit of `precision` times the target's size. The bounds are those of the fitted values."""
        mass = np.bincount(self.bins, weight)
        used = np.flatnonzero(mass)
        if len(used) > 3 * MOST_ROWS:
            used = np.random.default_rng(0).choice(used, 3 * MOST_ROWS, replace=False)

        def pooled(rows: np.ndarray) -> np.ndarray:
            return np.bincount(self.bins, weight * rows)[used] / mass[used]

        splines = [_spline_matrix(pooled(share)) for share in self.shares]
        return _Search(self.shapes, splines, pooled(target), mass[used], precision).run(start)


def _bins(kinds: tuple[str, ...], shares: np.ndarray) -> np.ndarray:
    def keys(shares: np.ndarray, count: int) -> np.ndarray:
        counts = [LABELS if kind == "label" else count for kind in kinds]
        return np.ravel_multi_index(tuple((shares.T * counts).T.astype(np.int64)), counts, mode="clip")

    count = 2 ** min(11, 56 // len(kinds))
    sample = shares[:, :: 1 + shares.shape[1] // 10**5]
    while count > COARSEST_BINS and len(np.unique(keys(sample, count))) > 0.6 * MOST_ROWS:
        count //= 2
    return np.unique(keys(shares, count), return_inverse=True)[1]


def _spline_matrix(share: np.ndarray) -> sparse.csr_array:
    index, weights = stencil(share)
    return sparse.csr_array((weights.ravel(), index.ravel(), np.arange(0, index.size + 1, 3)), (len(share), KNOTS + 2))


class _Search:
    """Adds the terms that explain most, if chance could not do as much, and drops those made redundant."""

    def __init__(
        self,
        shapes: list[Shapes],
        splines: list[sparse.csr_array],
        target: np.ndarray,
        weight: np.ndarray,
        precision: float,
    ) -> None:
        self.shapes = shapes
        self.splines = splines
        self.root = np.sqrt(weight / weight.sum())
        self.target = self.root * target
        spread = np.sum((self.target - self.root * (self.root @ self.target)) ** 2)
        self.enough = precision**2 * spread + 1e-13 * self.target @ self.target + 1e-300
        self.constant: Term = (0,) * len(shapes)
        self._factors: dict[tuple[int, int], np.ndarray] = {}

    def run(self, start: Sequence[Term]) -> Fit:
        terms = self._pruned(list(start or [self.constant]))
        seen: set[frozenset[Term]] = set()
        while len(seen) < MOST_ROUNDS and frozenset(terms) not in seen:
            seen.add(frozenset(terms))
            terms = self._pruned(self._grown(terms))
        columns = self._columns(terms)
        weights, _ = self._solved(columns)
        fitted = weights @ columns / self.root
        return Fit(terms, weights, fitted.min(), fitted.max())

    def _columns(self, terms: Sequence[Term]) -> np.ndarray:
        columns = np.tile(self.root, (len(terms), 1))
        for column, term in zip(columns, terms, strict=True):
            for k in np.flatnonzero(term).tolist():
                if (k, term[k]) not in self._factors:
                    self._factors[k, term[k]] = self.splines[k] @ self.shapes[k].table[term[k]]
                column *= self._factors[k, term[k]]
        return columns

    def _solved(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and the inverse of the Gram matrix."""
        gram = columns @ columns.T
        inverse = np.linalg.inv(gram + np.diag(1e-12 * gram.diagonal() + 1e-18))
        return inverse @ (columns @ self.target), inverse

    def _cost(self, term: Term) -> float:
        return EVIDENCE + sum(2 + self.shapes[k].cost[number] for k, number in enumerate(term) if number)

    def _noise(self, residual: np.ndarray, terms: int) -> float:
        """The gain that a useless term is expected to bring."""
        return max(residual @ residual / max(len(residual) - terms, 1), self.enough / 300)

    def _pruned(self, terms: list[Term]) -> list[Term]:
        columns = self._columns(terms)
        while len(terms) > 1:
            weights, inverse = self._solved(columns)
            worth = weights**2 / inverse.diagonal() / [self._cost(term) for term in terms]
            worst = 1 + worth[1:].argmin()
            if worth[worst] > 0.8 * self._noise(self.target - weights @ columns, len(terms)):
                break
            terms = terms[:worst] + terms[worst + 1 :]
            columns = np.delete(columns, worst, axis=0)
        return terms

    def _grown(self, terms: list[Term]) -> list[Term]:
        basis = np.linalg.qr(self._columns(terms).T)[0].T
        residual = self.target - (basis @ self.target) @ basis
        if residual @ residual <= self.enough or not (candidates := self._shortlist(terms, residual)):
            return terms
        # Each candidate counts for what it adds to the terms so far.
        columns = self._columns(candidates)
        terms = list(terms)
        least = 1e-7 * np.einsum("ij,ij->i", columns, columns) + 1e-9
        columns -= (columns @ basis.T) @ basis
        gram = columns @ columns.T
        pull = columns @ residual
        mixtures = np.eye(len(candidates))
        costs = np.array([self._cost(term) for term in candidates])
        untried = np.ones(len(candidates), bool)
        first = 0.0
        while len(terms) < min(MOST_TERMS, len(residual) // 3 + 1) and residual @ residual > self.enough:
            merit = np.where(untried & (gram.diagonal() > least), pull**2 / gram.diagonal().clip(least), 0) / costs
            best = merit.argmax()
            noise = self._noise(residual, len(terms))
            # Once the large gains are taken, a new shortlist serves better than the rest of this one.
            if merit[best] <= max(noise, first / 300):
                break
            untried[best] = False
            column = mixtures[best] @ columns
            # This t-statistic is robust to uneven noise, and is at most the number of rows that agree.
            agreement = pull[best] ** 2 / np.sum((column * residual) ** 2)
            if agreement > costs[best] * 0.8 or (agreement > 2.5 and merit[best] > 10 * noise):
                terms.append(candidates[best])
                along = gram[best] / gram[best, best]
                first = first or merit[best]
                residual = residual - pull[best] / gram[best, best] * column
                mixtures = mixtures - np.outer(along, mixtures[best])
                pull = pull - along * pull[best]
                gram = gram - np.outer(along, gram[best])
        return terms

    def _shortlist(self, terms: list[Term], residual: np.ndarray) -> list[Term]:
        """Terms that differ from a present one in one input: the likeliest of each family of shapes."""
        merits: dict[Term, float] = {}
        for k, (shapes, spline) in enumerate(zip(self.shapes, self.splines, strict=True)):
            stems = list(dict.fromkeys((*term[:k], 0, *term[k + 1 :]) for term in terms))
            columns = self._columns(stems)
            pull, mass = (spline.T @ rows.T for rows in (columns * residual, columns**2))
            total = mass.sum(axis=0) + 1e-300
            mean = shapes.table @ mass / total
            spread = (shapes.table**2 @ mass - total * mean**2).clip(1e-9 * total)
            gain = (shapes.table @ pull - mean * pull.sum(axis=0)) ** 2 / spread
            for s, stem in enumerate(stems):
                merits[stem] = np.inf
                for rank, family in enumerate(shapes.families):
                    number = family.start + int(gain[family, s].argmax())
                    term = (*stem[:k], number, *stem[k + 1 :])
                    plain = rank < 2 and stem == self.constant
                    merits[term] = np.inf if plain else gain[number, s] / self._cost(term) ** 3
        return sorted(merits.keys() - set(terms), key=lambda term: (-merits[term], term))[:SHORTLIST]
