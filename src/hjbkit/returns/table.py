"""Laws on the nodes of the window, in each regime and at each time."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hjbkit.errors import ProblemError
from hjbkit.grid.mesh.interpolation import corners, time_slices
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.space import Space, State
from hjbkit.returns.cells import layout
from hjbkit.runtime.arrays import Array, namespace
from hjbkit.solution.representation import Variables

VERSION_1_INFINITY = 1e300
"""What files of that version hold for an infinite variance."""


class LocalLaws(NamedTuple):
    """The laws at a batch of states. Their means need not be right, since the solution's value is."""

    means: Array  # (lanes, cells)
    variance: Array
    error: Array


@dataclass(frozen=True)
class Table:
    kind = "table"

    mesh: TensorMesh
    times: np.ndarray
    rows: np.ndarray  # (layers * nodes, cells + 2): the cell means, the variance, and the error
    bounds: np.ndarray

    @classmethod
    def of(
        cls,
        mesh: TensorMesh,
        times: np.ndarray,
        means: np.ndarray,
        variance: np.ndarray,
        bounds: np.ndarray,
        infeasible: np.ndarray,
    ) -> Table:
        """Infeasible nodes take the law of the nearest feasible one."""
        rows = np.column_stack([means, variance, 0 * infeasible])
        if infeasible.any():
            infeasible = mesh.layers(infeasible)
            apart = [1e3] + [1] * len(mesh.shape)
            nearest = ndimage.distance_transform_edt(infeasible, apart, return_distances=False, return_indices=True)
            rows = rows[np.ravel_multi_index(nearest, infeasible.shape).ravel()]
        return cls(mesh, times, rows, bounds)

    @property
    def count(self) -> int:
        return self.rows.shape[1] - 2

    @property
    def first_means(self) -> np.ndarray:
        return self.rows[: len(self.rows) // len(self.times), :-2]

    def window(self) -> Table:
        kept = self.mesh.in_window(np.arange(len(self.rows))).ravel()
        unpadded = TensorMesh(self.mesh.space, self.mesh.cells, 0 * self.mesh.padding)
        return Table(unpadded, self.times, self.rows[kept], self.bounds)

    @property
    def resolution(self) -> np.ndarray:
        return 2 * self.mesh.spacing

    def at(self, state: State) -> LocalLaws:
        """A blend of the nodes around each state, without those across a jump from the nearest."""
        xp = namespace(*state)
        mesh = self.mesh
        regimes = self.mesh.space.regimes
        before, share = time_slices(self.times, state.t) if len(self.times) > 1 else (0, 0.0)
        rows = xp.asarray(self.rows)
        masses = layout(self.count).masses
        layer = before * regimes + state.regime
        nearest = mesh.nearest(state.y, layer + regimes * (share > 0.5))
        total = 0.0
        weights = 0.0
        for later, lag in enumerate((1 - share, share)[: len(self.times)]):
            for node, weight in corners(mesh, state.y, layer + later * regimes):
                if self._jumps is not None:
                    apart = _apart(rows[node, :-2], rows[nearest, :-2], masses)
                    weight = weight * (apart <= xp.asarray(self._jumps)[nearest])
                weight = lag * weight
                counts = weight[:, None] > 0  # a variance may be infinite
                total = total + weight[:, None] * xp.where(counts, rows[node], 0)
                weights = weights + weight
        blend: Array = total / xp.reshape(weights, (-1, 1))
        return LocalLaws(blend[:, :-2], blend[:, -2], blend[:, -1])

    def variables(self) -> Variables:
        dimensions = ("returns_time", "returns_regime", *(f"returns_axis{k}" for k in range(len(self.mesh.shape))))
        rows = self.rows.reshape(len(self.times), -1, *self.mesh.shape, self.rows.shape[1])
        return {
            "returns_means": ((*dimensions, "returns_cell"), rows[..., :-2]),
            "returns_variance": (dimensions, rows[..., -2]),
            "returns_error": (dimensions, rows[..., -1]),
            "returns_time": (("returns_time",), self.times),
            "returns_levels": (("returns_edge",), layout(self.count).levels),
            "returns_bounds": (("side",), self.bounds),
        }

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], space: Space) -> Table:
        means = stored["returns_means"]
        if not np.allclose(stored.get("returns_levels", own := layout(means.shape[-1]).levels), own):
            raise ProblemError("This file's laws lie in other cells of levels, which needs a newer hjbkit.")
        variance = stored["returns_variance"].ravel()
        cells = np.array(means.shape[2:-1])[:, None] - ~space.faces("periodic")[0]
        rows = np.column_stack(
            [
                means.reshape(-1, means.shape[-1]),
                np.where(variance == VERSION_1_INFINITY, np.inf, variance),
                stored["returns_error"].ravel(),
            ]
        )
        return cls(
            TensorMesh(space, cells, np.zeros((2, *cells.shape), int)),
            stored["returns_time"],
            rows,
            stored["returns_bounds"],
        )

    @functools.cached_property
    def _jumps(self) -> np.ndarray | None:
        """For each node, how far a neighbour's law must be to lie across a jump. None if none does."""
        mesh = self.mesh
        means = self.rows[:, :-2]
        masses = layout(means.shape[1]).masses
        numbers = np.arange(len(means), dtype=float)
        pairs = [mesh.neighbours(numbers, axis) for axis in range(len(mesh.shape))]
        if (size := len(self.first_means)) < len(means):
            padded = np.pad(numbers, size, constant_values=np.nan)
            pairs.append((padded[: -2 * size], padded[2 * size :]))
        sides = np.reshape(pairs, (-1, len(means)))
        apart = np.array([_apart(means, means[np.nan_to_num(side).astype(int)], masses) for side in sides]) + 0 * sides
        smooth = np.fmin(apart[::2], apart[1::2]).sum(axis=0)
        limits = 5 * smooth + 0.05 * _apart(means, 0, masses).mean()
        return limits if (apart > limits).any() else None


def _apart(one: Array, other: Array, masses: np.ndarray) -> Array:
    """The distance between laws, their means aside."""
    difference = one - other
    return abs(difference - (difference @ masses)[:, None]) @ masses
