"""A tensor grid: uniform in the window, and ever wider in the padding past open faces."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from scipy import ndimage

from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array, namespace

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

    def coordinates(self, position: Array) -> Array:
        xp = namespace(position, self.cells)
        offset, bend = position - self.padding[0], self.bend * self.cells
        inside = xp.clip(offset, 0, self.cells)
        share = inside / self.cells
        y = (1 - share) * self.space.window[0] + share * self.space.window[1]
        return y + self.spacing * bend * xp.sinh((offset - inside) / bend)

    def position(self, y: Array) -> Array:
        """The inverse of `coordinates`."""
        xp = namespace(y, self.cells)
        offset = (y - self.space.window[0]) / self.spacing
        if not self.space.faces("open").any():
            return offset
        inside, bend = xp.clip(offset, 0, self.cells), self.bend * self.cells
        past = xp.abs(offset - inside) / bend
        # arcsinh, spelt out because XLA's own is not vectorised
        return self.padding[0] + inside + xp.sign(offset) * bend * xp.log(past + xp.sqrt(1 + past**2))

    def cell(self, y: Array) -> Array:
        """The local spacing along each axis."""
        if not self.space.faces("open").any():
            return self.spacing
        xp = namespace(y, self.cells)
        past = (y - xp.clip(y, *self.space.window)) / (self.bend * self.space.width)
        return self.spacing * xp.sqrt(1 + past**2)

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

    def nearest(self, y: Array, layer: Array = 0) -> Array:
        """The number of the nearest node."""
        xp, number = namespace(y, self.cells), layer
        index = xp.round(self.position(y)).astype(int)
        index = xp.where(self.periodic, index % self.counts, xp.clip(index, 0, self.counts - 1))
        for row, count in zip(index, self.counts, strict=True):
            number = number * count + row
        return number

    def corners(self, y: Array, layer: Array) -> Iterator[tuple[Array, Array]]:
        """The nodes around each state, with their multilinear weights."""
        xp = namespace(y, self.cells)
        last = self.counts - ~self.periodic
        position = xp.clip(self.position(y), 0, last)
        below = xp.minimum(xp.floor(position), last - 1)
        share, below = position - below, below.astype(int)
        above = xp.where(below + 1 == self.counts, 0, below + 1)
        for sides in itertools.product((False, True), repeat=self.space.dim):
            node, weight = layer, 1.0
            for axis, side in enumerate(sides):
                node = node * self.counts[axis] + (above if side else below)[axis]
                weight = weight * (share[axis] if side else 1 - share[axis])
            yield node, weight

    def neighbours(self, table: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """The table at the previous and at the next node along an axis; NaN past its ends."""
        table = self.layers(table)
        before, after = np.roll(table, 1, axis + 1), np.roll(table, -1, axis + 1)
        if not self.periodic[axis, 0]:
            np.moveaxis(before, axis + 1, 0)[0] = np.moveaxis(after, axis + 1, 0)[-1] = np.nan
        return before.reshape(-1), after.reshape(-1)

    def slopes(self, table: np.ndarray) -> np.ndarray:
        """Derivatives along each axis, (d, nodes): one-sided next to an end or to -inf, and -inf if unknown."""
        known, slopes = np.where(table > -np.inf, table, np.nan), []
        for axis, cell in enumerate(np.broadcast_to(self.cell(self.nodes()), (len(self.shape), self.size))):
            before, after = self.neighbours(known, axis)
            bend_before, bend_after = np.nan_to_num(self.neighbours(before + after - 2 * known, axis))
            one_sided = np.where(
                np.isnan(before), after - known - bend_after / 2, known - before + bend_before / 2
            )
            slope = np.where(np.isnan(before + after), one_sided, (after - before) / 2) + 0 * known
            slopes.append((slope.reshape(-1, self.size) / cell).reshape(-1))
        return np.nan_to_num(slopes, nan=-np.inf)

    def second_differences(self, table: np.ndarray) -> np.ndarray:
        """Second differences along each axis, (d, nodes); zero next to an end or an infinite entry."""
        known = np.where(table > -np.inf, table, np.nan)
        return np.nan_to_num(
            [sum(self.neighbours(known, axis)) - 2 * known for axis in range(self.space.dim)]
        )

    def largest_near(self, table: np.ndarray, radius: int = 1) -> np.ndarray:
        """The largest entry within `radius` nodes along every axis."""
        return self._filter(ndimage.maximum_filter, table, radius)

    def mean_near(self, table: np.ndarray, radius: int = 1) -> np.ndarray:
        return self._filter(ndimage.uniform_filter, table, radius)

    def _filter(self, kind: Callable[..., np.ndarray], table: np.ndarray, radius: int) -> np.ndarray:
        modes = ["wrap" if periodic else "nearest" for periodic in self.periodic[:, 0]]
        return kind(self.layers(table), 2 * radius + 1, mode=modes, axes=range(1, len(modes) + 1)).reshape(-1)

    def interpolate(self, table: Array, y: Array, layer: Array = 0) -> Array:
        """A finite table, or a stack of them, at the states `y`."""
        xp = namespace(y, layer)
        table = xp.asarray(table)
        return sum(weight * xp.take(table, node, axis=-1) for node, weight in self.corners(y, layer))

    def interpolate_finite(self, table: Array, y: Array, layer: Array = 0) -> Array:
        """Interpolation among the finite corners alone; -inf where there is none."""
        xp = namespace(y, layer)
        table, total, share = xp.asarray(table), 0.0, 0.0
        for node, weight in self.corners(y, layer):
            corner = xp.take(table, node, axis=-1)
            finite = corner > -np.inf
            total, share = total + weight * xp.where(finite, corner, 0), share + weight * finite
        return xp.where(share > 1e-9, total / xp.maximum(share, 1e-9), -np.inf)

    def sag(self, second_differences: Array, y: Array, layer: Array = 0) -> Array:
        """How far a function with these second differences lies from its multilinear interpolant."""
        position = self.position(y)
        share = position - namespace(position).floor(position)
        return sum(share * (share - 1) / 2 * self.interpolate(second_differences, y, layer))

    def resample(self, table: np.ndarray, onto: TensorMesh) -> np.ndarray:
        """`interpolate_finite` at all nodes of another mesh, one axis at a time."""
        finite = table > -np.inf
        if not finite.all():
            total, share = self.resample(np.where(finite, table, 0), onto), self.resample(1.0 * finite, onto)
            return np.where(share > 1e-9, total / share.clip(1e-9), -np.inf)
        table = self.layers(table)
        positions = self.position(onto.coordinates(np.minimum(np.arange(max(onto.shape)), onto.counts - 1)))
        for axis, (count, last) in enumerate(
            zip(onto.shape, (self.counts - ~self.periodic)[:, 0], strict=True)
        ):
            position = np.clip(positions[axis, :count], 0, last)
            below = np.minimum(position.astype(int), last - 1)
            share = (position - below).reshape(-1, *[1] * (table.ndim - axis - 2))
            table = (1 - share) * table.take(below, axis + 1) + share * table.take(
                below + 1, axis + 1, mode="wrap"
            )
        return table.reshape(-1)
