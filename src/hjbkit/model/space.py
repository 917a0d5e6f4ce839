"""The state space in the solvers' coordinates: y = x on linear axes and y = ln x on log axes."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from hjbkit.runtime.arrays import Array, Reals, States, is_traced, namespace, spread_points, static


def _frozen(array: Array) -> Array:
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def _at_hand(array: Array) -> Array:
    """Outside a trace, JAX would compile each small operation on its own."""
    return array if is_traced(array) else np.asarray(array)


@functools.cache
def _faces(ends: tuple[tuple[str, str], ...], kind: str) -> np.ndarray:
    found = np.isin(ends, [kind]).T[..., None]
    found.flags.writeable = False
    return found


class State(NamedTuple):
    """A batch of states with their times and regimes."""

    y: States
    t: Reals
    regime: Reals

    @classmethod
    def of(cls, y: States, t: Array = 0.0, regime: Array = 0) -> State:
        xp = namespace(y, t, regime)
        return cls(y, xp.full(y.shape[-1], t, dtype=float), xp.full(y.shape[-1], regime, dtype=int))

    def take(self, lanes: Any) -> State:
        return State(*(field[..., lanes] for field in self))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    window: Array  # (2, d, 1): the low and the high face
    bounds: Array  # the same in the user's coordinates
    walls: Array  # (2, d, 1): how far the state can go, infinite past open and periodic faces
    names: tuple[str, ...] = static()
    ends: tuple[tuple[str, str], ...] = static()
    logs: tuple[bool, ...] = static()
    regimes: int = static()

    @property
    def dim(self) -> int:
        return len(self.ends)

    @property
    def width(self) -> Array:
        low, high = _at_hand(self.window)
        return high - low

    def faces(self, kind: str) -> np.ndarray:
        """Which faces are of this kind, (2, d, 1)."""
        return _faces(self.ends, kind)

    def face_name(self, side: int, axis: int) -> str:
        return f"the {('low', 'high')[side]} face of axis {self.names[axis]!r}"

    def to_user(self, y: States) -> Array:
        if not any(self.logs):
            return y
        # exp(log(b)) is not always b, and a payoff may ask whether the state is on a face.
        xp = namespace(y, self.window)
        shape = (2, -1, *[1] * (y.ndim - 1))
        window = _at_hand(self.window).reshape(shape)
        bounds = _at_hand(self.bounds).reshape(shape)
        x = self._on_log_axes(xp.exp, y)
        return x + sum(xp.where(y == window[side], _frozen(bounds[side] - x), 0) for side in range(2))

    def from_user(self, x: Array) -> Array:
        with np.errstate(divide="ignore"):
            xp = namespace(x)
            return self._on_log_axes(lambda row: xp.log(xp.maximum(row, 0)), x)

    def stretch(self, y: States) -> Array:
        """dx/dy along each axis."""
        return namespace(y).where(np.array(self.logs)[:, None], self.to_user(y), 1) if any(self.logs) else 1

    def _on_log_axes(self, function: Any, rows: Array) -> Array:
        if not any(self.logs):
            return rows
        mapped = [function(row) if log else row for row, log in zip(rows, self.logs, strict=True)]
        return namespace(rows).stack(mapped)

    def confine(self, y: States) -> Array:
        """The state that `y` stands for: angles wrapped, and nothing past a wall."""
        xp = namespace(y)
        window = _at_hand(self.window)
        walls = _at_hand(self.walls)
        periodic = self.faces("periodic")[0]
        if periodic.any():
            y = xp.where(periodic, y - self.width * xp.floor((y - window[0]) / self.width), y)
        return xp.clip(y, walls[0], walls[1])

    def holds(self, y: States) -> Array:
        """Whether each state is in the window."""
        return ((y >= self.window[0]) & (y <= self.window[1])).all(axis=0)

    def sample(self, count: int) -> np.ndarray:
        """Evenly spread states of the window, (d, count)."""
        low, high = np.asarray(self.window)
        return low + (high - low) * spread_points(self.dim, count)

    def magnified(self, y: np.ndarray, factor: float) -> np.ndarray:
        """States of the window, moved that many times further from its centre if they can go there."""
        centre = np.mean(np.asarray(self.window), axis=0)
        return np.asarray(self.confine(factor * y - (factor - 1) * centre))

    def in_all_regimes(self, y: np.ndarray, t: float = 0.0) -> State:
        return State.of(np.tile(y, self.regimes), t, np.repeat(np.arange(self.regimes), y.shape[1]))

    def describe(self, y: States) -> str:
        """One state, (d,), in the user's words."""
        x = self.to_user(np.asarray(y))
        return ", ".join(f"{name}={value:.6g}" for name, value in zip(self.names, x, strict=True))
