"""Approximate inverses of a monotone matrix I - P."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from hjbkit.runtime.compilation import kernel

STALE = 20
"""Krylov steps after which a new factorisation costs less than going on with that of an earlier matrix."""


class Substitution:
    """Gauss-Seidel on I - P with each class of the chain after those that it leads to.

    That is exact outside cycles, and leaves Krylov iteration only the few slow modes of the cycles.
    """

    def __init__(self, matrix: sparse.csr_array) -> None:
        matrix.sum_duplicates()
        self.matrix = matrix
        _, self.labels = csgraph.connected_components(matrix, connection="strong")
        self._passes: dict[str, tuple[np.ndarray, ...]] = {}

    def solve(self, right: np.ndarray, trans: str = "N") -> np.ndarray:
        if trans not in self._passes:
            matrix = self.matrix if trans == "N" else self.matrix.T.tocsr()
            order = np.argsort(self.labels if trans == "N" else -self.labels, kind="stable")
            circling = order[(np.bincount(self.labels) > 1)[self.labels[order]]]
            again = [circling[::-1], order] if 0 < len(circling) < 0.7 * len(order) else [circling[::-1]]
            self._passes[trans] = matrix.indptr, matrix.indices, matrix.data, np.concatenate([order, *again])
        return substitute(*self._passes[trans], right)

    def closed_classes(self) -> np.ndarray:
        """The nodes of classes that are never left, and never discounted."""
        edges = self.matrix.tocoo()
        leaving = np.bincount(edges.row, edges.data * (self.labels[edges.row] == self.labels[edges.col]))
        return np.flatnonzero(np.bincount(self.labels, leaving > 1e-13)[self.labels] == 0)


@kernel
def substitute(
    starts: np.ndarray, columns: np.ndarray, entries: np.ndarray, order: np.ndarray, source: np.ndarray
) -> np.ndarray:
    """Gauss-Seidel from zero on A x = source for a CSR matrix A with a unit diagonal, visiting the rows in `order`."""
    x = np.zeros(len(source))
    for row in order:
        total = source[row]
        for k in range(starts[row], starts[row + 1]):
            total -= entries[k] * x[np.uint32(columns[k])]
        x[row] += total
    return x


def dominant_lu(matrix: sparse.csr_array, pivoting: float) -> Any:
    """A diagonally dominant matrix needs hardly any pivoting, which would spoil the fill-reducing order."""
    return linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=pivoting, options={"SymmetricMode": True})


class KeptFactors:
    """An LU factorisation that serves a run of similar matrices, for as long as it works."""

    def __init__(self) -> None:
        self.lu: Any = None
        self.source: Any = None  # the matrix that it was made for
        self.steps = 0  # that the last solve took

    @property
    def is_stale(self) -> bool:
        return self.lu is None or self.steps > STALE

    def renew(self, monotone: sparse.csr_array, source: Any) -> None:
        self.lu = dominant_lu(monotone, pivoting=1e-3)
        self.source = source

    def solve(self, right: np.ndarray, trans: str = "N") -> np.ndarray:
        return self.lu.solve(right, trans)
