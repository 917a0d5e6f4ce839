"""Policy evaluation: the linear system of one fixed policy, and its transpose."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from hjbkit.grid.markov.preconditioners import KeptFactors, Substitution, dominant_lu
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.threads import raise_if_cancelled

DIRECT_SIZE = 1500
"""In a plane, the nodes up to which factorising every matrix anew is faster than iterating."""


class Method(enum.Enum):
    SPARSE_LU = enum.auto()
    MONOTONE_LU = enum.auto()
    """Without pivoting. On monotone rows nothing then cancels, so even the tiniest probabilities keep their digits."""
    KRYLOV_WITH_LU = enum.auto()
    """Preconditioned by factors of the monotone rows, or of those of an earlier policy."""
    KRYLOV_WITH_SUBSTITUTION = enum.auto()

    @classmethod
    def for_neighbours(cls, dim: int, size: int) -> Method:
        """For rows that couple near nodes of a mesh. The fill of an LU stays small up to two dimensions."""
        if dim == 1 or (dim == 2 and size <= DIRECT_SIZE):
            return cls.SPARSE_LU
        return cls.KRYLOV_WITH_LU if dim == 2 else cls.KRYLOV_WITH_SUBSTITUTION


class LinearSolution(NamedTuple):
    values: np.ndarray
    converged: bool


@dataclass(frozen=True, eq=False)
class PolicySystem:
    """matrix @ V = rhs. Rows of high order have negative weights, so what moves probability needs `monotone`."""

    matrix: sparse.csr_array
    rhs: np.ndarray
    method: Method
    duration: Array = None  # of each node's step, if the scheme keeps it; zero where the process ends
    low_order: Callable[[], sparse.csr_array] | None = None  # builds `monotone`, unless the matrix is that
    kept: KeptFactors = field(default_factory=KeptFactors)

    @classmethod
    def of_moves(cls, moves: sparse.csr_array, rewards: np.ndarray, method: Method) -> PolicySystem:
        """V = rewards + moves @ V, where a move's weight is its probability times its discount."""
        return cls(sparse.eye_array(len(rewards), format="csr") - moves, rewards, method)

    @functools.cached_property
    def monotone(self) -> sparse.csr_array:
        """I - P for a discounted Markov chain P."""
        return self.low_order() if self.low_order else self.matrix

    @property
    def terminal(self) -> np.ndarray:
        return self.duration == 0

    def evaluate(self, guess: np.ndarray, tolerance: float, sizes: Array = 1.0) -> LinearSolution:
        """The policy's values. The residual of `guess` falls by the factor `tolerance`."""
        correction, converged = self.solve(self.rhs - self.matrix @ guess, tolerance, sizes)
        return LinearSolution(guess + correction, converged)

    def solve(self, right: np.ndarray, tolerance: float, sizes: Array = 1.0) -> LinearSolution:
        """To a residual of `tolerance` times `right`, with each row measured against its `sizes`."""
        return self._solve(self.matrix, "N", right, tolerance, sizes)

    def solve_transposed(self, right: np.ndarray, tolerance: float) -> LinearSolution:
        return self._solve(self.matrix.T, "T", right, tolerance, 1.0)

    def closed_classes(self) -> np.ndarray:
        """The nodes of classes that are never left, and never discounted."""
        return self._substitution.closed_classes()

    @functools.cached_property
    def _substitution(self) -> Substitution:
        return Substitution(self.monotone)

    @functools.cached_property
    def _lu(self) -> Any:
        if self.method is Method.MONOTONE_LU:
            return dominant_lu(self.matrix, pivoting=0)
        return linalg.splu(self.matrix.tocsc())

    def _solve(self, matrix: Any, trans: str, right: np.ndarray, tolerance: float, sizes: Array) -> LinearSolution:
        raise_if_cancelled()
        if not right.any() or (matrix.nnz == len(right) and (matrix.diagonal() == 1).all()):
            return LinearSolution(right.copy(), True)
        if self.method in (Method.SPARSE_LU, Method.MONOTONE_LU):
            return LinearSolution(self._lu.solve(right, trans), True)
        krylov = functools.partial(_krylov, matrix, trans, right, tolerance, sizes)
        if self.method is Method.KRYLOV_WITH_SUBSTITUTION:
            return krylov(self._substitution, restarts=30)[0]
        if self.kept.source is not self.matrix and not self.kept.is_stale:
            found, self.kept.steps, met = krylov(self.kept, restarts=3)
            if met:
                return found
        if self.kept.source is not self.matrix:
            self.kept.renew(self.monotone, self.matrix)
        found, self.kept.steps, _ = krylov(self.kept, restarts=30)
        return found


def _krylov(
    matrix: Any, trans: str, right: np.ndarray, tolerance: float, sizes: Array, near: Any, restarts: int
) -> tuple[LinearSolution, int, bool]:
    """Also gives the steps that it took, and whether it met the tolerance in full."""
    steps = 0

    def precondition(residual: np.ndarray) -> np.ndarray:
        nonlocal steps
        steps += 1
        raise_if_cancelled()
        return near.solve(residual * sizes, trans) / sizes

    right = right / sizes
    system = linalg.LinearOperator(matrix.shape, lambda x: matrix @ (x * sizes) / sizes, dtype=float)
    preconditioner = linalg.LinearOperator(matrix.shape, precondition, dtype=float)
    x, failed = linalg.gcrotmk(system, right, rtol=tolerance, M=preconditioner, m=10, k=5, maxiter=restarts)
    # Rounding may bar the last digits, but a residual that hardly fell is no solution.
    converged = not failed or np.linalg.norm(right - system @ x) < max(0.1 * np.linalg.norm(right), 1e-12)
    return LinearSolution(x * sizes, bool(converged)), steps, not failed
