"""Linear systems of a fixed plan: its exact values, and how often it visits each node."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from hjbkit.grid.schemes.semi_lagrangian.kernels import substitute
from hjbkit.runtime.arrays import Array

DIRECT_SIZE = 1500
STALE = 20
"""Krylov steps after which a factorisation of an earlier matrix is renewed."""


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


class Inverse:
    """Solves with a matrix A = I - P, or one of high order that such a monotone one preconditions."""

    def __init__(self) -> None:
        self.converged: Any = True
        self.factors: Any = None
        self._steps = 0
        self._renew: Callable[[], sparse.csr_array] | None = (
            None  # set while the factors are of an earlier matrix
        )

    @classmethod
    def of_plan(cls, successor: np.ndarray, weight: np.ndarray) -> Inverse:
        size = len(weight)
        entries, columns = (
            np.hstack([np.ones((size, 1)), -weight]),
            np.hstack([np.arange(size, dtype=np.int32)[:, None], successor]),
        )
        used = entries != 0
        starts = np.append(0, np.cumsum(used.sum(axis=1))).astype(np.int32)
        matrix, inverse = sparse.csr_array((entries[used], columns[used], starts), shape=(size, size)), cls()
        inverse.update(matrix, None, lambda: matrix)
        return inverse

    def like(self, monotone: sparse.csr_array) -> Inverse:
        inverse = Inverse()
        inverse.update(monotone, self.dim, lambda: monotone)
        return inverse

    def update(
        self, matrix: sparse.csr_array, dim: int | None, monotone: Callable[[], sparse.csr_array]
    ) -> None:
        """`dim` is that of a mesh whose near nodes the matrix couples; sparse LU pays up to two."""
        self.matrix, self.dim, self._renew = matrix, dim, None
        self.direct = dim == 1 or (dim == 2 and matrix.shape[0] <= DIRECT_SIZE)
        if self.direct:
            self.factors = linalg.splu(matrix.tocsc())
        elif dim != 2:
            self.factors = Substitution(monotone())
        elif self.factors is None or self._steps > STALE:
            self.factors = _factorise(monotone())
        else:
            self._renew = monotone

    def solve(
        self, right: np.ndarray, tolerance: float, transposed: bool = False, sizes: Array = 1.0
    ) -> np.ndarray:
        """To a residual of `tolerance` times `right`, with each row measured against its `sizes`."""
        trans, matrix = ("T", self.matrix.T) if transposed else ("N", self.matrix)
        self.converged = True
        if self.direct or not right.any():
            return self.factors.solve(right, trans)
        self._steps = 0

        def precondition(residual: np.ndarray) -> np.ndarray:
            self._steps += 1
            return self.factors.solve(residual * sizes, trans) / sizes

        system = linalg.LinearOperator(matrix.shape, lambda x: matrix @ (x * sizes) / sizes, dtype=float)
        near = linalg.LinearOperator(matrix.shape, precondition, dtype=float)
        x, failed = linalg.gcrotmk(
            system, right / sizes, rtol=tolerance, M=near, m=10, k=5, maxiter=3 if self._renew else 30
        )
        if failed and self._renew:
            self.factors, self._renew = _factorise(self._renew()), None
            return self.solve(right, tolerance, transposed, sizes)
        # Rounding may bar the last digits, but a residual that hardly fell is no solution.
        self.converged = not failed or np.linalg.norm(right / sizes - system @ x) < max(
            0.1 * np.linalg.norm(right / sizes), 1e-12
        )
        return x * sizes


def _factorise(monotone: sparse.csr_array) -> Any:
    """A diagonally dominant matrix needs hardly any pivoting, which would spoil the fill-reducing order."""
    return linalg.splu(
        monotone.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=1e-3, options={"SymmetricMode": True}
    )
