"""A tensor mesh: even or graded in the window, and ever wider in the padding past open faces."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from scipy import ndimage

from hjbkit.grid.mesh.grading import Grading
from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array, States, namespace

BEND = 0.25
"""Padding of p windows' worth of cells reaches BEND * sinh(p / BEND) window widths past its face."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TensorMesh:
    """Positions are fractional node indices, (d, lanes); nodes are numbered in C order.

    A table is flat, and holds one layer of `size` numbers for each regime, and perhaps for each time.
    """

    space: Space
    cells: Array  # (d, 1), across the window
    padding: Array  # (2, d, 1), cells past the low and the high face
    bend: Array = BEND  # for all axes, or (d, 1)
    grading: Grading | None = None  # without one, a state is located in closed form

    @property
    def periodic(self) -> np.ndarray:
        return self.space.faces("periodic")[0]

    @property
    def counts(self) -> Array:
        """Nodes along each axis, (d, 1)."""
        return self.cells + self.padding.sum(axis=0) + ~self.periodic

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.counts[:, 0].tolist())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spacing(self) -> Array:
        """The mean one in the window, (d, 1)."""
        return self.space.width / self.cells

    @property
    def window(self) -> tuple[slice, ...]:
        """Picks the window's nodes from an array of `shape`."""
        return tuple(map(slice, self.padding[0, :, 0], (self.counts - self.padding[1])[:, 0], strict=True))

    def layers(self, table: np.ndarray) -> np.ndarray:
        return table.reshape(-1, *self.shape)

    def in_window(self, table: np.ndarray) -> np.ndarray:
        return self.layers(table)[(slice(None), *self.window)]

    def outer_sums(self, table: np.ndarray) -> np.ndarray:
        """Over the outer tenth of each open face's padding, (2, d, 1)."""
        outer = np.zeros(self.padding.shape)
        for side, axis, _ in np.argwhere(self.space.faces("open")):
            layers = np.moveaxis(self.layers(table), axis + 1, 0)[:: 1 - 2 * side]
            outer[side, axis] = layers[: 1 + self.padding[side, axis, 0] // 10].sum()
        return outer

    def states(self, t: float = 0.0) -> State:
        """Every node in every regime."""
        return self.space.in_all_regimes(self.nodes(), t)

    @property
    def walls(self) -> np.ndarray:
        edges = np.stack([self.coordinates(0 * self.counts), self.coordinates(self.counts - 1)])
        return np.where(self.space.faces("open"), edges, self.space.walls)

    def coordinates(self, position: States) -> States:
        """An angle goes on past its seam."""
        xp = namespace(position, self.cells)
        offset = position - self.padding[0]
        turns = xp.where(self.periodic, xp.floor(offset / self.cells), 0) if self.periodic.any() else 0
        offset = offset - turns * self.cells
        inside = xp.clip(offset, 0, self.cells)
        share = inside / self.cells
        if self.grading is not None:
            share = self.grading.place(share)
        y = (1 - share) * self.space.window[0] + share * self.space.window[1] + turns * self.space.width
        bend = self.bend * self.cells
        return y + self.spacing * bend * xp.sinh((offset - inside) / bend)

    def position(self, y: States) -> States:
        """The inverse of `coordinates`."""
        xp = namespace(y, self.cells)
        offset = (y - self.space.window[0]) / self.spacing
        inside = xp.clip(offset, 0, self.cells)
        past = offset - inside
        if self.grading is not None:
            inside = self.cells * self.grading.count(inside / self.cells)[0]
        if not self.space.faces("open").any():
            return inside + past
        bend = self.bend * self.cells
        depth = xp.abs(past) / bend
        # arcsinh, spelt out because XLA's own is not vectorised
        return self.padding[0] + inside + xp.sign(past) * bend * xp.log(depth + xp.sqrt(1 + depth**2))

    def locate(self, y: States) -> tuple[Array, Array, States]:
        """Along each axis: the node below each state, the node above, and the share of the way between them."""
        xp = namespace(y, self.cells)
        last = self.counts - ~self.periodic
        position = xp.clip(self.position(y), 0, last)
        below = xp.minimum(xp.floor(position), last - 1)
        share = position - below
        below = below.astype(int)
        return below, xp.where(below + 1 == self.counts, 0, below + 1), share

    def cell(self, y: States) -> States:
        """The local spacing along each axis."""
        return self._smooth_cell(y) * self.unevenness(y)

    def unevenness(self, y: States) -> States:
        """The factor by which the grading changes the cell at each state."""
        if self.grading is None:
            return 1.0
        xp = namespace(y, self.cells)
        share = (y - self.space.window[0]) / self.space.width
        inside = xp.clip(share, 0, 1)
        return xp.where((share != inside) & self._padded(share), 1, self.grading.count(inside)[1])

    def _padded(self, share: States) -> Array:
        return namespace(share, self.cells).where(share < 0, self.padding[0], self.padding[1]) > 0

    def _smooth_cell(self, y: States) -> States:
        if not self.space.faces("open").any():
            return self.spacing
        xp = namespace(y, self.cells)
        past = (y - xp.clip(y, *self.space.window)) / (self.bend * self.space.width)
        return self.spacing * xp.sqrt(1 + past**2)

    def gaps(self, index: Array) -> States:
        """The `unevenness` of the cell that follows the node of each index along each axis."""
        if self.grading is None:
            return np.ones(index.shape)
        index = np.where(self.periodic, index % self.counts, np.clip(index, 0, self.counts - 2))
        return self.unevenness(self.coordinates(index + 0.5))

    @functools.cached_property
    def volumes(self) -> np.ndarray:
        """Of the nodes' own cells."""
        volumes = np.ones(())
        for along, periodic, width in zip(self.axes(), self.periodic[:, 0], self.space.width[:, 0], strict=True):
            gaps = np.pad(np.diff(along), 1, constant_values=periodic * (along[0] + width - along[-1]))
            volumes = np.multiply.outer(volumes, (gaps[:-1] + gaps[1:]) / 2)
        return volumes.reshape(-1)

    def axes(self) -> list[np.ndarray]:
        """The nodes' coordinates along each axis."""
        rows = self.coordinates(np.minimum(np.arange(max(self.shape)), self.counts - 1))
        return [row[:count] for row, count in zip(rows, self.shape, strict=True)]

    def unravel(self, nodes: Array) -> Array:
        """The positions of numbered nodes."""
        rows = []
        for count in self.counts[::-1]:
            rows.append(nodes % count)
            nodes = nodes // count
        return namespace(*rows).stack(rows[::-1])

    def nodes(self, numbers: Array = None) -> Array:
        """The coordinates of numbered nodes, or of all."""
        if numbers is None:
            return np.stack(np.meshgrid(*self.axes(), indexing="ij", copy=False)).reshape(self.space.dim, -1)
        return self.coordinates(self.unravel(numbers))

    def nearest(self, y: States, layer: Array = 0) -> Array:
        """The number of the nearest node."""
        xp = namespace(y, self.cells)
        number = layer
        index = xp.round(self.position(y)).astype(int)
        index = xp.where(self.periodic, index % self.counts, xp.clip(index, 0, self.counts - 1))
        for row, count in zip(index, self.counts, strict=True):
            number = number * count + row
        return number

    def neighbours(self, table: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """The table at the previous and at the next node along an axis; NaN past its ends."""
        table = self.layers(table)
        before = np.roll(table, 1, axis + 1)
        after = np.roll(table, -1, axis + 1)
        if not self.periodic[axis, 0]:
            np.moveaxis(before, axis + 1, 0)[0] = np.moveaxis(after, axis + 1, 0)[-1] = np.nan
        return before.reshape(-1), after.reshape(-1)

    def largest_near(self, table: np.ndarray, radius: int = 1) -> np.ndarray:
        """The largest entry within `radius` nodes along every axis."""
        return self._filter(ndimage.maximum_filter, table, radius)

    def mean_near(self, table: np.ndarray, radius: int = 1) -> np.ndarray:
        return self._filter(ndimage.uniform_filter, table, radius)

    def _filter(self, kind: Callable[..., np.ndarray], table: np.ndarray, radius: int) -> np.ndarray:
        modes = ["wrap" if periodic else "nearest" for periodic in self.periodic[:, 0]]
        return kind(self.layers(table), 2 * radius + 1, mode=modes, axes=range(1, len(modes) + 1)).reshape(-1)
