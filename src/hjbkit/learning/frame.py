"""The box of states and controls that a log spans, and the position of a pair in it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hjbkit.learning.logs import Log
from hjbkit.model.space import Space
from hjbkit.problem.controls import Choices
from hjbkit.runtime.arrays import Array, first_largest, namespace, static, total

FURTHEST = 1.0
"""How many window widths past the window a transition may start and still be used."""
MARGIN = 0.03
LABELS = 64
"""The most choices. Each has that share of its input's range to itself."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frame:
    """Inputs are the axes, then the components of the control or the number of the choice."""

    low: Array  # (inputs,)
    width: Array
    window: Array  # (2, d)
    choices: Array  # (count, m), or None
    kinds: tuple[str, ...] = static()  # "line", "circle" or "label"

    @classmethod
    def of(cls, space: Space, controls: Any, log: Log) -> Frame:
        window = space.window[..., 0]
        periodic = space.faces("periodic")[0, :, 0]
        reached = np.hstack([log.y, log.next_y, window.T])
        limit = window + FURTHEST * np.ptp(window, axis=0) * [[-1], [1]]
        box = np.clip([reached.min(axis=1), reached.max(axis=1)], *limit)
        box = np.where(periodic, window, box + MARGIN * np.ptp(window, axis=0) * [[-1], [1]])
        kinds = tuple("circle" if wraps else "line" for wraps in periodic)
        if isinstance(controls, Choices):
            choices = controls.values.reshape(len(controls.values), -1)
            box = np.hstack([box, [[-0.5], [LABELS - 0.5]]])
            return cls(box[0], box[1] - box[0], window, choices, (*kinds, "label"))
        box = np.hstack([box, [log.u.min(axis=1), log.u.max(axis=1)]])
        return cls(box[0], np.maximum(box[1] - box[0], 1e-300), window, None, kinds + ("line",) * len(log.u))

    @property
    def dim(self) -> int:
        return self.window.shape[1]

    @property
    def span(self) -> Array:
        """The window's width, in which distances are measured."""
        return self.window[1] - self.window[0]

    def coded(self, u: Array) -> Array:
        """One traced control as a log holds it."""
        if u is None or self.choices is None:
            return u if u is None else u.reshape(-1)
        return first_largest(-total((self.choices - u.reshape(-1)).T ** 2))[None]

    def place(self, y: Array, u: Array = None) -> Array:
        """Each input's share of the box, (inputs, ...), from `y` (d, ...) and perhaps `u` (m, ...)."""
        xp = namespace(y)
        inputs = y if u is None else xp.concatenate([y, u])
        column = (slice(len(inputs)), *[None] * (y.ndim - 1))
        shares = (inputs - self.low[column]) / self.width[column]
        if "circle" in self.kinds:
            shares -= xp.floor(shares) * (np.array(self.kinds)[column] == "circle")
        return xp.clip(shares, 0, 1)

    def overshoot(self, y: Array) -> Array:
        """How far states (..., d) are past the box, in window widths."""
        xp = namespace(y)
        low = self.low[: self.dim]
        past = (y - xp.clip(y, low, low + self.width[: self.dim])) / self.span
        return past * (np.array(self.kinds[: self.dim]) == "line")


def within_reach(space: Space, y: np.ndarray) -> np.ndarray:
    past = np.abs(y - space.window.mean(axis=0)) / space.width - 0.5
    return ((past <= FURTHEST) | space.faces("periodic")[0]).all(axis=0)
