"""The state space in the solvers' coordinates: y = x on linear axes and y = ln x on log axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from hjbkit.arrays import Array, is_traced, namespace, spread_points
from hjbkit.errors import ProblemError
from hjbkit.problem.axis import Axis
from hjbkit.problem.numbers import as_array

ROUNDING = 1e-6
"""A query this share of the window past a face counts as on it, as a bound in float32 may be."""


def static() -> Any:
    """Marks a field of a pytree whose change means a new compilation."""
    return field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    window: Array  # (2, d, 1): the low and the high face
    walls: Array  # (2, d, 1): how far the state can go, infinite past open and periodic faces
    names: tuple[str, ...] = static()
    ends: tuple[tuple[str, str], ...] = static()
    logs: tuple[bool, ...] = static()

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Space":
        bounds = [np.log([a.low, a.high]) if a.scale == "log" else [a.low, a.high] for a in axes]
        window = np.array(bounds).T[..., None]
        ends = tuple(axis.faces for axis in axes)
        endless = np.isin(ends, ["open", "periodic"]).T[..., None]
        walls = np.where(endless, np.array([-np.inf, np.inf])[:, None, None], window)
        return cls(window, walls, tuple(a.name for a in axes), ends, tuple(a.scale == "log" for a in axes))

    @property
    def dim(self) -> int:
        return len(self.ends)

    @property
    def width(self) -> Array:
        return self.window[1] - self.window[0]

    def faces(self, kind: str) -> np.ndarray:
        """Which faces are of this kind, (2, d, 1)."""
        return np.isin(self.ends, [kind]).T[..., None]

    def face_name(self, side: int, axis: int) -> str:
        return f"the {('low', 'high')[side]} face of axis {self.names[axis]!r}"

    def to_user(self, y: Array) -> Array:
        return self._on_log_axes(namespace(y).exp, y)

    def from_user(self, x: Array) -> Array:
        with np.errstate(divide="ignore"):
            xp = namespace(x)
            return self._on_log_axes(lambda row: xp.log(xp.maximum(row, 0)), x)

    def stretch(self, y: Array) -> Array:
        """dx/dy along each axis."""
        return namespace(y).where(np.array(self.logs)[:, None], self.to_user(y), 1) if any(self.logs) else 1

    def _on_log_axes(self, function: Any, rows: Array) -> Array:
        if not any(self.logs):
            return rows
        mapped = [function(row) if log else row for row, log in zip(rows, self.logs, strict=True)]
        return namespace(rows).stack(mapped)

    def confine(self, y: Array) -> Array:
        """The state that `y` stands for: angles wrapped, and nothing past a wall."""
        xp = namespace(y)
        periodic = self.faces("periodic")[0]
        if periodic.any():
            y = xp.where(periodic, y - self.width * xp.floor((y - self.window[0]) / self.width), y)
        return xp.clip(y, self.walls[0], self.walls[1])

    def sample(self, count: int) -> np.ndarray:
        """Evenly spread states of the window, (d, count)."""
        return np.asarray(self.window[0]) + np.asarray(self.width) * spread_points(self.dim, count)

    def describe(self, y: Array) -> str:
        """One state, (d,), in the user's words."""
        x = self.to_user(np.asarray(y))
        return ", ".join(f"{name}={value:.6g}" for name, value in zip(self.names, x, strict=True))

    def read(self, x: Any, past_open: bool = False) -> tuple[Array, tuple[int, ...], Array]:
        """Turn a user's states (..., d) into a batch (d, lanes).

        Also gives the batch's shape and which states are inside. Only a traced state can be outside.
        """
        traced = not isinstance(x, np.ndarray) and is_traced(*jax.tree.leaves(x))
        x = jax.numpy.asarray(x, dtype=float) if traced else as_array("A state", x)
        if self.dim == 1 and x.shape[-1:] != (1,):
            x = x[..., None]
        if x.shape[-1:] != (self.dim,):
            raise ProblemError(
                f"A state has {self.dim} coordinates ({', '.join(self.names)}), so states have the shape "
                f"(..., {self.dim}), not {x.shape}."
            )
        xp = namespace(x)
        given = x.reshape(-1, self.dim).T
        y = self.from_user(given if traced else np.ascontiguousarray(given))
        low, high = self.walls if past_open else np.where(self.faces("periodic"), self.walls, self.window)
        slack = ROUNDING * self.width
        inside = (y >= low - slack) & (y <= high + slack) & xp.isfinite(y)
        if not traced and not inside.all():
            axis, lane = np.argwhere(~inside)[0]
            first, last = self.to_user(self.window[..., 0].T)[axis]
            raise ProblemError(
                f"{self.names[axis]}={given[axis, lane]:g} is outside the window [{first:g}, {last:g}] of "
                f"axis {self.names[axis]!r}. Ask inside it, or widen the axis and solve again."
            )
        y = xp.where(inside, y, self.window[0]) if traced else y
        return self.confine(xp.clip(y, low, high)), x.shape[:-1], inside.all(axis=0)
