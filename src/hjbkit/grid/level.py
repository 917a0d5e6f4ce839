"""What solving on one lattice gives, whatever the scheme."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.grid.lattice import Lattice
from hjbkit.grid.padding import start_weights


class Undefined(Exception):
    """The model gives no usable result at these states, (d, count)."""

    def __init__(self, states: np.ndarray) -> None:
        self.states = states


@dataclass(frozen=True)
class Edge:
    """How much the padding and its edge matter to the window."""

    doubt: np.ndarray  # per node, how far two closures of the edge are apart
    visits: np.ndarray  # per node, from `start_weights`, weighed by what is at stake there
    touches: np.ndarray  # (2, d, 1), the same for each face of the edge
    gap: float  # the doubt over `start_weights`, relative to the value's range
    gaining: bool  # whether the paths that meet the edge are better off there than in the window

    @property
    def faces(self) -> np.ndarray:
        """The faces to blame for the gap."""
        return self.touches > 0.05 * self.touches.max()


@dataclass
class Level:
    lattice: Lattice
    values: np.ndarray
    edge: Edge | None
    saw_target: bool
    make_policy: Callable[[], Any] | None  # holds the chain, so it is dropped before the next level

    def guess_for(self, lattice: Lattice) -> np.ndarray:
        guess = self.lattice.resample(self.values, lattice)
        return np.maximum(guess, guess.min(where=guess > -np.inf, initial=0))


def edge_payoffs(lattice: Lattice, values: np.ndarray) -> np.ndarray:
    """For each node, a payoff that is well below both its value and every value of the window."""
    centre, scale = window_spread(lattice, values)
    return values - np.abs(np.where(values > -np.inf, values, centre) - centre) - scale


def weigh_edge(
    lattice: Lattice,
    free: np.ndarray,
    penalised: np.ndarray,
    visits: np.ndarray,
    touches: np.ndarray,
    face: np.ndarray,
) -> Edge:
    """Compare the values under a `free` and a `penalised` edge.

    `touches` counts the visits that end on the edge, by node, and `face` says on which face.
    """
    centre, scale = window_spread(lattice, free)
    offset = (np.where(free > -np.inf, free, centre) - centre) / scale
    by_face = np.bincount(face + 1, touches * (1 + np.abs(offset)), 2 * lattice.space.dim + 1)[1:]
    doubt = distance(free, penalised, mismatch=scale)
    gap = float(start_weights(lattice) @ doubt) / scale
    return Edge(
        doubt, visits * (1 + np.abs(offset)), by_face.reshape(2, -1, 1), gap, bool(touches @ offset > 0)
    )


def distance(one: np.ndarray, other: np.ndarray, mismatch: float) -> np.ndarray:
    """|one - other|, which is zero where both are -inf and `mismatch` where only one is."""
    finite, other_finite = one > -np.inf, other > -np.inf
    gap = np.abs(np.where(finite, one, 0) - np.where(other_finite, other, 0))
    return np.where(finite == other_finite, gap, mismatch)


def window_spread(lattice: Lattice, values: np.ndarray) -> tuple[float, float]:
    """The middle and the range of the finite values in the window."""
    window = values.reshape(lattice.shape)[lattice.window]
    high = window.max()
    if high == -np.inf:
        return 0.0, 1.0
    low = window.min(where=window > -np.inf, initial=high)
    return float(low + high) / 2, float(max(high - low, 1e-6 * abs(high), 1e-100))
