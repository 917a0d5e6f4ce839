"""How far a state and a control are from anything that the log shows."""

import functools
import itertools
from dataclasses import dataclass

import jax
import numpy as np
from scipy import ndimage

from hjbkit.learning.frame import LABELS, Frame
from hjbkit.learning.logs import Log
from hjbkit.runtime.arrays import Array, namespace, static

CELLS, CONTROL_CELLS = (256, 64, 28, 16), 8
"""By the number of states in a table."""
LEAST_REACH, MOST_REACH = 0.015, 0.2
"""In window widths."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Coverage:
    """Distances to the data, in units of the gaps that are usual in it.

    A table spans the states and one control. Above four states it spans two inputs, for each pair of them.
    """

    tables: Array  # flattened, one after another
    reach: Array
    layout: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = static()  # each table's inputs and shape

    @classmethod
    def of(cls, frame: Frame, log: Log) -> Coverage:
        states = tuple(range(frame.dim))
        controls = range(frame.dim, len(frame.kinds))
        subsets = [(*states, control) for control in controls] or [states]
        if frame.dim > len(CELLS):
            subsets = [*itertools.combinations(states, 2), *itertools.product(states, controls)]
        longest = np.abs(log.move / frame.span[:, None]).max(axis=0)
        stops = np.linspace(0, 1, 2 + min(int(np.quantile(longest, 0.99) / LEAST_REACH), 6))
        halves = [log.take(log.folds(2) == k) for k in range(2)]
        visits = [
            frame.place(np.hstack([half.y + stop * half.move for stop in stops]), np.tile(half.u, len(stops)))
            for half in halves
        ]
        tables = []
        reaches = []
        for subset in subsets:
            one, other = (_visited(frame, subset, shares) for shares in visits)
            gaps = [_distance(frame, subset, marked) for marked in (one, other)]
            usual = np.quantile(np.append(gaps[0][other], gaps[1][one]), 0.9)
            reaches.append(np.clip(usual, LEAST_REACH, MOST_REACH))
            tables.append(_distance(frame, subset, one | other) / reaches[-1])
        layout = tuple((subset, table.shape) for subset, table in zip(subsets, tables, strict=True))
        return cls(np.concatenate(tables, axis=None), np.max(reaches), layout)

    def thinness(self, frame: Frame, y: Array, u: Array) -> Array:
        """Zero where the log reaches and one where it does not, then slowly rising, to show the way back."""
        xp = namespace(y)
        inputs, shapes = map(np.array, zip(*self.layout, strict=True))
        is_label = np.array(frame.kinds)[inputs] == "label"
        position = frame.place(y, u).T[..., inputs] * np.where(is_label, LABELS, shapes - 1) - 0.5 * is_label
        below = xp.clip(xp.floor(position + 0.5 * is_label), 0, shapes - 2 + is_label)
        strides = np.cumprod(shapes[:, ::-1], axis=1)[:, ::-1] // shapes
        sizes = shapes.prod(axis=1)
        sides = np.array([*itertools.product(*(range(1 if label else 2) for label in is_label.all(axis=0)))])
        first = sum(below[..., k] * strides[:, k] for k in range(inputs.shape[1])) + sizes.cumsum() - sizes
        index = first.astype(np.int32)[..., None] + (strides @ sides.T).astype(np.int32)
        corners = self.tables.take(index, mode="clip")
        share = position - below
        for k in np.flatnonzero(sides.any(axis=0)):
            near, far = xp.split(corners, 2, axis=-1)
            corners = near + share[..., k, None] * (far - near)
        past = functools.reduce(xp.maximum, xp.abs(frame.overshoot(y.T)).T)
        distance = corners[..., 0].max(axis=-1) + past / self.reach
        return xp.clip(distance - 1, 0, 1) + xp.clip((distance - 2) * self.reach, 0, 1)


def _visited(frame: Frame, subset: tuple[int, ...], shares: np.ndarray) -> np.ndarray:
    """The corners of the cells that hold data."""
    cells = CELLS[sum(k < frame.dim for k in subset) - 1]
    counts = [
        len(frame.choices) if frame.kinds[k] == "label" else cells if k < frame.dim else CONTROL_CELLS for k in subset
    ]
    marked = np.zeros(counts, bool)
    corners = [frame.kinds[k] != "label" for k in subset]
    index = [
        np.minimum(shares[k] * (count if spread else LABELS), count - 1).astype(int)
        for k, count, spread in zip(subset, counts, corners, strict=True)
    ]
    marked[tuple(index)] = True
    marked = np.pad(marked, [(0, int(spread)) for spread in corners])
    for axis in np.flatnonzero(corners):
        marked |= np.roll(marked, 1, axis)
    return marked


def _distance(frame: Frame, subset: tuple[int, ...], marked: np.ndarray) -> np.ndarray:
    """Along the states alone. A continuous control counts as tried if it lies between two that were."""
    if subset[-1] >= frame.dim:
        by_control = np.stack([_distance(frame, subset[:-1], part) for part in np.moveaxis(marked, -1, 0)])
        if frame.kinds[subset[-1]] == "line":
            lower = np.minimum.accumulate(by_control)
            higher = np.minimum.accumulate(by_control[::-1])[::-1]
            by_control = np.maximum(lower, higher)
        return np.moveaxis(by_control, 0, -1)
    if not marked.any():
        return np.ones(marked.shape)
    cells = len(marked) - 1
    extra = [cells // 2 * (frame.kinds[k] == "circle") for k in subset]
    spacing = [frame.width[k] / frame.span[k] / cells for k in subset]
    distance = ndimage.distance_transform_edt(~np.pad(marked, np.transpose([extra] * 2), "wrap"), spacing)
    return distance[tuple(slice(k, k + cells + 1) for k in extra)]
