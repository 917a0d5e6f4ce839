"""A policy table as a function of the state."""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from hjbkit.dynamics.hamiltonian import constraint_at, violation
from hjbkit.grid.mesh.interpolation import interpolate, time_slices
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, namespace, static


def rounded_up(table: np.ndarray) -> np.ndarray:
    """Tables of a rounded length let solutions of like size share compiled code."""
    length = table.shape[-1]
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, 2 ** (length - 1).bit_length() - length)], mode="edge")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookup:
    """The entry of the nearest node, or with `interpolated` a blend wherever the entries do not jump."""

    mesh: TensorMesh
    times: Array
    table: Array  # (rows, layers * nodes)
    jump: Array  # (rows, 1)
    interpolated: bool = static()

    @classmethod
    def of(cls, mesh: TensorMesh, times: np.ndarray, table: np.ndarray, interpolated: bool) -> Lookup:
        spread = [np.ptp(mesh.in_window(row)) if interpolated else 0 for row in table]
        return cls(mesh, times, table, 0.15 * np.reshape(spread, (-1, 1)), interpolated)

    def __call__(self, state: State) -> Array:
        mesh = self.mesh
        regimes = self.mesh.space.regimes
        xp = namespace(*state, self.table)
        before, share = time_slices(self.times, state.t) if len(self.times) > 1 else (0, 0.0)
        layer = before * regimes + state.regime
        nearest = xp.take(xp.asarray(self.table), mesh.nearest(state.y, layer + regimes * (share > 0.5)), axis=1)
        if not self.interpolated:
            return nearest
        blend = interpolate(mesh, self.table, state.y, layer)
        if len(self.times) > 1:
            blend = blend + share * (interpolate(mesh, self.table, state.y, layer + regimes) - blend)
        return xp.where((xp.abs(blend - nearest) > self.jump).any(axis=0), nearest, blend)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shielded:
    """A table's control, made to respect the bounds and the constraints at the very state."""

    lookup: Lookup
    model: Model
    crossing_time: Array

    def __call__(self, state: State) -> Array:
        model = self.model.at(state)
        y = state.y
        u = self.lookup(state)
        constraint = constraint_at(model, y, self.crossing_time)
        excess = None if constraint is None else functools.partial(violation, model, y, constraint=constraint)
        return model.control_set(y).project(u, excess)
