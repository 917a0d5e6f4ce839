"""What solving on one mesh gives, whatever the scheme."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hjbkit.grid.mesh.stencils import Stencils, smoothness
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.runtime.arrays import Array, namespace


@dataclass(frozen=True)
class Edge:
    """How much the padding and its edge matter to the window."""

    truncation_error: np.ndarray  # per node, how far two closures of the edge are apart
    occupation: np.ndarray  # per node, from `start_weights`, weighed by what is at stake there
    touches: np.ndarray  # (2, d, 1), the same for each face of the edge
    gap: float  # the doubt over `start_weights`, relative to the value's range
    value: float  # the mean value at which paths meet the edge

    @property
    def faces(self) -> np.ndarray:
        """The faces to blame for the gap."""
        return self.touches > 0.05 * self.touches.max()


@dataclass(frozen=True)
class Surface:
    """Values between the nodes: multilinear, and with `high_order` bent by second differences where smooth."""

    mesh: TensorMesh
    values: np.ndarray
    high_order: bool

    def __call__(self, y: Array, layer: Array) -> Array:
        mesh = self.mesh
        value = (mesh.interpolate if self._all_finite else mesh.interpolate_finite)(self.values, y, layer)
        return value + mesh.sag(self._second_differences, y, layer) if self.high_order else value

    @functools.cached_property
    def _all_finite(self) -> bool:
        return bool(self.values.min() > -np.inf)

    @functools.cached_property
    def _second_differences(self) -> np.ndarray:
        mesh = self.mesh
        smooth = smoothness(Stencils.of(mesh), self.values, window_spread(mesh, self.values)[1])
        second_differences = mesh.second_differences(self.values) * smooth
        for axis in np.flatnonzero(~mesh.periodic[:, 0]):
            along = np.moveaxis(mesh.layers(second_differences[axis]), axis + 1, 0)
            along[0], along[-1] = along[1], along[-2]
        return second_differences


@dataclass
class Level:
    mesh: TensorMesh
    values: np.ndarray  # a layer for each time and regime
    edge: Edge | None
    saw_target: bool
    make_policy: Callable[[], Any] | None  # holds much memory, so it is dropped before the next level
    times: np.ndarray = field(default_factory=lambda: np.zeros(1))
    high_order: bool = False
    relative_work: float = 1.0  # how many times the usual work per node it took

    @functools.cached_property
    def at_start(self) -> Surface:
        return Surface(self.mesh, self.values[: len(self.values) // len(self.times)], self.high_order)

    def guess_for(self, mesh: TensorMesh) -> np.ndarray:
        if self.high_order:
            states = mesh.states()
            guess = self.at_start(np.clip(states.y, *self.mesh.walls), states.regime)
        else:
            guess = self.mesh.resample(self.values, mesh)
        finite = guess[guess > -np.inf]
        return np.maximum(guess, finite.min() if finite.size else 0)


def time_slices(times: Array, t: Array) -> tuple[Array, Array]:
    """The slice at or before each time, and the share of the way to the next."""
    xp = namespace(t, times)
    # JAX's own search fails on float64 inside a user's float32 `jit`.
    passed = np.searchsorted(times, t, side="right") if xp is np else xp.sum(times[:, None] <= t, axis=0)
    before = xp.clip(passed - 1, 0, len(times) - 2)
    times = xp.asarray(times)
    return before, xp.clip((t - times[before]) / (times[before + 1] - times[before]), 0, 1)


def distance(one: np.ndarray, other: np.ndarray, mismatch: float) -> np.ndarray:
    """|one - other|, which is zero where both are -inf and `mismatch` where only one is."""
    finite, other_finite = one > -np.inf, other > -np.inf
    gap = np.abs(np.where(finite, one, 0) - np.where(other_finite, other, 0))
    return np.where(finite == other_finite, gap, mismatch)


def window_spread(mesh: TensorMesh, values: np.ndarray) -> tuple[float, float]:
    """The middle and the range of the finite values in the window."""
    window = mesh.in_window(values)
    high = window.max()
    if high == -np.inf:
        return 0.0, 1.0
    low = window.min(where=window > -np.inf, initial=high)
    return float(low + high) / 2, float(max(high - low, 1e-6 * abs(high), 1e-100))


def value_scales(mesh: TensorMesh, values: np.ndarray) -> np.ndarray:
    """For each node, a loss that would leave it well below both its value and every value of the window."""
    centre, scale = window_spread(mesh, values)
    return np.abs(np.where(values > -np.inf, values, centre) - centre) + scale
