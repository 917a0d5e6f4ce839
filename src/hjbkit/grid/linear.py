"""Linear systems of a fixed plan: its exact values, and how often it visits each node."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from hjbkit.grid.kernels import substitute


class Transitions:
    """The discounted transition matrix P of a plan."""

    def __init__(self, successor: np.ndarray, weight: np.ndarray) -> None:
        size, used = len(weight), weight > 0
        starts = np.concatenate([[0], np.cumsum(used.sum(axis=1))]).astype(np.int32)
        self.matrix = sparse.csr_array((weight[used], successor[used], starts), shape=(size, size))
        self.matrix.sum_duplicates()
        self.classes, self.labels = csgraph.connected_components(self.matrix, connection="strong")

    def closed_classes(self) -> np.ndarray:
        """The nodes of classes that are never left, and never discounted."""
        edges = self.matrix.tocoo()
        staying = np.bincount(
            edges.row, edges.data * (self.labels[edges.row] == self.labels[edges.col]), len(self.labels)
        )
        leaks = np.bincount(self.labels, staying < 1 - 1e-13, self.classes)
        return np.flatnonzero(leaks[self.labels] == 0)

    def solve(self, source: np.ndarray, tolerance: float, transposed: bool = False) -> np.ndarray:
        """x = source + P x, or the same with P transposed, to a relative residual of `tolerance`.

        SciPy labels each class after those that it leads to. Substitution in that order is exact
        outside cycles, and Krylov iteration removes the few slow modes of the cycles.
        """
        matrix = self.matrix.T.tocsr() if transposed else self.matrix
        order = np.argsort(-self.labels if transposed else self.labels, kind="stable")
        circling = order[(np.bincount(self.labels) > 1)[self.labels[order]]]
        schedule = np.concatenate([order, circling[::-1], order]) if circling.size else order

        def precondition(residual: np.ndarray) -> np.ndarray:
            return substitute(matrix.indptr, matrix.indices, matrix.data, schedule, residual)

        system = linalg.LinearOperator(matrix.shape, lambda x: x - matrix @ x, dtype=float)
        inverse = linalg.LinearOperator(matrix.shape, precondition, dtype=float)
        x = precondition(source)
        return linalg.gcrotmk(system, source, x, rtol=tolerance, M=inverse, m=12, k=6, maxiter=40)[0]
