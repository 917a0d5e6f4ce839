"""The controlled Markov chain that stands for a problem on a mesh."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hjbkit.grid.markov.system import Method, PolicySystem
from hjbkit.grid.mesh.tensor import TensorMesh

STOP = -1


@dataclass(frozen=True)
class Chain:
    """The equation V = max(stopping value, max over candidates of reward + sum(weight * V[successor])).

    A weight is a transition probability times the discount, and is never negative, which makes the
    scheme monotone. A node's weight on itself is solved out. An unused slot has the weight zero
    and the successor `size`, an extra node worth zero. A forbidden candidate has the reward -inf.
    """

    mesh: TensorMesh
    reward: np.ndarray  # (nodes, candidates)
    successor: np.ndarray  # (nodes, candidates, slots)
    weight: np.ndarray  # (nodes, candidates, slots)
    stopping_value: np.ndarray  # (nodes,), the payoff for ending here, or -inf
    discounted: bool
    longest_way: float  # about how many of its longest moves cross the window along the slowest axis

    @classmethod
    def empty(cls, mesh: TensorMesh, candidates: int, slots: int, discounted: bool, longest_way: float) -> Chain:
        shape = (mesh.size, candidates, slots)
        arrays = np.empty(shape[:2]), np.empty(shape, np.int32), np.empty(shape)
        return cls(mesh, *arrays, np.full(mesh.size, -np.inf), discounted, longest_way)

    @staticmethod
    def bytes_per_node(candidates: int, slots: int) -> int:
        return candidates * (8 + 12 * slots)

    @property
    def size(self) -> int:
        return len(self.stopping_value)

    def system(self, policy: DiscretePolicy) -> PolicySystem:
        """That of each node's choice. Where the value is -inf, the row says zero."""
        feasible = policy.values > -np.inf
        moving = (policy.choices != STOP) & feasible
        entry = np.arange(self.size) * self.reward.shape[1] + np.maximum(policy.choices, 0)
        successor, weight = (a.reshape(-1, a.shape[2]).take(entry, 0) for a in (self.successor, self.weight))
        entries = np.hstack([np.ones((self.size, 1)), -weight * moving[:, None]])
        columns = np.hstack([np.arange(self.size, dtype=np.int32)[:, None], successor])
        used = entries != 0
        starts = np.append(0, np.cumsum(used.sum(axis=1))).astype(np.int32)
        matrix = sparse.csr_array((entries[used], columns[used], starts), shape=(self.size, self.size))
        rewards = np.where(moving, self.reward.take(entry), np.where(feasible, self.stopping_value, 0))
        return PolicySystem(matrix, rewards, Method.KRYLOV_WITH_SUBSTITUTION)


class DiscretePolicy(NamedTuple):
    """Each node's value, and the candidate that earns it, or STOP."""

    values: np.ndarray
    choices: np.ndarray
