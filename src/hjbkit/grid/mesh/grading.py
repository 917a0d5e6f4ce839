"""Uneven nodes within the window."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
lazy from jaxtyping import Float

from hjbkit.runtime.arrays import Array, States, namespace

EVEN = 1e-9
"""A node within this share of a cell of where even spacing would put it is there, up to rounding."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grading:
    """For each axis, a piecewise linear map from the share of the cells to the share of the window.

    Its knots lie on nodes. Rows end in ones up to a power of two, so that meshes share compiled code.
    """

    counted: Float[Array, "d knots"]
    measured: Float[Array, "d knots"]

    @classmethod
    def of(cls, nodes: Sequence[np.ndarray], knots: int = 4, rounding: float = 0.0) -> Grading | None:
        """Through these nodes, as shares of the window from 0 to 1. None if they are even, up to `rounding`."""
        rows = []
        for along in nodes:
            gaps = np.diff(along)
            bends = np.abs(np.diff(gaps)) > EVEN * gaps[1:] + 8 * (np.finfo(float).eps + rounding)
            kept = np.flatnonzero(np.concatenate([[True], bends, [True]]))
            rows.append(np.stack([kept / len(gaps), along[kept]]))
        longest = max(row.shape[1] for row in rows)
        if longest == 2:
            return None
        length = 2 ** (max(longest, knots) - 1).bit_length()
        return cls(*np.stack([np.pad(row, [(0, 0), (0, length - row.shape[1])], "edge") for row in rows], axis=1))

    def place(self, counted: States) -> States:
        return _piecewise(self.counted, self.measured, counted)[0]

    def count(self, measured: States) -> tuple[States, States]:
        """The inverse of `place`, and the size of the cell there over that of an even one."""
        counted, slope = _piecewise(self.measured, self.counted, measured)
        return counted, 1 / slope


def _piecewise(known: Array, wanted: Array, at: States) -> tuple[States, States]:
    """The value and the slope. JAX's own search fails on float64 inside a user's float32 `jit`."""
    xp = namespace(known, at)
    known = xp.asarray(known)
    wanted = xp.asarray(wanted)
    rows = np.arange(len(known))[:, None]
    piece = xp.zeros(at.shape, np.int32)
    for step in 2 ** np.arange(known.shape[1].bit_length() - 1, dtype=np.int32)[::-1]:
        piece = xp.where(known[rows, piece + step] < at, piece + step, piece)
    start = known[rows, piece]
    run = known[rows, piece + 1] - start
    low = wanted[rows, piece]
    high = wanted[rows, piece + 1]
    share = (at - start) / run
    return (1 - share) * low + share * high, (high - low) / run


@dataclass(frozen=True)
class Placement:
    """Where the nodes of each level go, in shares of the window."""

    given: Sequence[np.ndarray | None]  # by axis: the finest level's nodes, whose spacing the others follow
    pins: Float[np.ndarray, "d count"]  # states that get a node on the other axes. The first have priority.

    def grading(self, cells: np.ndarray) -> Grading | None:
        nodes = [
            _through(pins, count) if given is None else _like(given, count)
            for given, pins, count in zip(self.given, self.pins, cells[:, 0], strict=True)
        ]
        return Grading.of(nodes, max(2 + self.pins.shape[1], *(len(row) for row in self.given if row is not None), 4))


def _like(given: np.ndarray, cells: int) -> np.ndarray:
    return np.interp(np.linspace(0, len(given) - 1, cells + 1), np.arange(len(given)), given)


def _through(pins: np.ndarray, cells: int) -> np.ndarray:
    """Evenly spaced between the pins, each of which takes the nearest inner node."""
    knots = {0: 0.0, cells: 1.0}
    for pin in pins[(pins > EVEN) & (pins < 1 - EVEN)]:
        knots.setdefault(int(np.clip(round(pin * cells), 1, cells - 1)), pin)
    numbers = sorted(knots)
    return np.interp(np.arange(cells + 1), numbers, [knots[number] for number in numbers])
