"""A grid solution: tables over the nodes of a mesh, in each regime and at each time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from hjbkit.grid.adapt.error import unproven_nodes
from hjbkit.grid.feedback import Lookup, Shielded, rounded_up
from hjbkit.grid.mesh.differences import slopes
from hjbkit.grid.mesh.grading import Grading
from hjbkit.grid.mesh.interpolation import ON_NODE, Surface, interpolate, interpolate_finite, time_slices
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.level import Level, PolicyTable
from hjbkit.grid.schemes.semi_lagrangian.lookahead import Lookahead
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, tabulate
from hjbkit.model.scales import scales
from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array, is_traced, namespace
from hjbkit.solution.outline import Outline
from hjbkit.solution.representation import Variables, apply_feedback

REGIONS = ["target", "obstacle"]
VERSION_1_BEND = 0.25


@dataclass(frozen=True)
class Tables:
    kind = "grid"
    knows_policy = True
    network = None

    model: Model | None
    surface: Surface
    times: np.ndarray
    errors: np.ndarray
    regions: dict[str, np.ndarray]  # the target and obstacle functions, which place their edges between nodes
    table: PolicyTable

    @classmethod
    def of(cls, model: Model, level: Level, errors: np.ndarray) -> Tables:
        assert level.policy is not None
        mesh = level.mesh
        table = level.policy()
        regions = {}
        if model.traits.target or model.traits.obstacle:
            slices = [tabulate(model, REGIONS, mesh.states(t)) for t in level.times]
            largest = float(np.finfo(np.float32).max)  # an infinite level could not be interpolated
            regions = {name: np.concatenate([s[name] for s in slices]).clip(-largest, largest) for name in slices[0]}
        if model.traits.closed_loop and not level.high_order:
            table = table._replace(controls=np.nan_to_num(probe(model, mesh.states())["u"][:, 0]))
        in_obstacle = regions.get("obstacle", np.ones(len(errors))) <= 0
        errors = np.where(
            unproven_nodes(level, in_obstacle), np.inf, np.where(in_obstacle & (errors == np.inf), 0, errors)
        )
        surface = Surface(mesh, level.values + float(model.origin), level.high_order)
        return cls(replace(model, origin=jax.device_put(np.float64(0))), surface, level.times, errors, regions, table)

    @property
    def mesh(self) -> TensorMesh:
        return self.surface.mesh

    def value(self, state: State) -> Array:
        value = self._in_time(self.surface, state)
        xp = namespace(*state)
        if "target" in self.regions and len(self.times) == 1:  # the value may jump at its edge
            inside = self._plain(self.regions["target"], state) <= 0
            if xp is not np or inside.any():
                value = xp.where(inside, self._among_finite(self._in_target, state), value)
        if "obstacle" in self.regions:
            value = xp.where(self._plain(self.regions["obstacle"], state) <= 0, -np.inf, value)
        return value

    def gradient(self, state: State) -> Array:
        return self._derivative(self._slopes, state)

    def curvature(self, state: State) -> Array:
        return self._derivative(self._curvatures, state).reshape(len(state.y), *state.y.shape)

    def rate(self, state: State) -> Array:
        return self._derivative(self._rates, state) if len(self.times) > 1 else 0 * state.y[0]

    def error(self, state: State) -> Array:
        """Infinite in a cell that the border of the finite values runs through, and where no evidence backs -inf."""
        xp = namespace(*state)
        error = -self._among_finite(-self.errors, state)
        error = xp.where(self._plain(self._certain, state) > 1 - ON_NODE, error, np.inf)
        in_doubt = self._plain(self._unknown, state) > ON_NODE
        if "obstacle" in self.regions:
            in_doubt &= self._plain(self.regions["obstacle"], state) > 0
        return xp.where(in_doubt, np.inf, xp.where(self._among_finite(self.surface.values, state) == -np.inf, 0, error))

    def control(self, state: State) -> Array:
        if is_traced(*state) or self._needs_model:
            return apply_feedback(self.feedback, state)
        u = self.tabulated_control(state)
        if self.model is not None and self.table.rivals is not None:
            delicate = (self.table.rivals[:, self.mesh.nearest(state.y)] != u).any(axis=0)
            if delicate.any():
                u[:, delicate] = apply_feedback(self.feedback, state.take(delicate))
        return u

    def tabulated_control(self, state: State) -> Array:
        return self._controls(state)

    def stops(self, state: State) -> Array:
        return self._stops(state)[0] if self._stops else state.y[0] > np.inf

    @functools.cached_property
    def feedback(self) -> Any:
        model = self.model
        table = self.table
        with jax.ensure_compile_time_eval():
            if model is not None and model.traits.closed_loop:
                return jax.tree_util.Partial(_feedback, model)
            if model is not None and table.rivals is not None:
                in_obstacle = self.regions.get("obstacle", 1) <= 0
                return Lookahead.of(model, self.mesh, table, self.surface.values, in_obstacle)
            lookup = _compilable(self._controls)
            if model is not None and self._needs_model:
                return Shielded(lookup, model, jax.device_put(scales(model).crossing_time))
            return lookup

    @functools.cached_property
    def stop_feedback(self) -> Any:
        return self._stops and _compilable(self._stops)

    def nodes(self) -> list[np.ndarray]:
        return [along[part] for along, part in zip(self.mesh.axes(), self.mesh.window, strict=True)]

    def variables(self, sign: float) -> Variables:
        mesh = self.mesh
        table = self.table
        axes = tuple(f"axis{k}" for k in range(mesh.space.dim))
        shape = len(self.times), mesh.space.regimes, *mesh.shape
        on_nodes = {"value": sign * self.surface.values, "error": self.errors, **self.regions}
        on_nodes |= {} if table.stops is None else {"stop": table.stops.astype(np.int8)}
        stored: Variables = {name: (("time", "regime", *axes), t.reshape(shape)) for name, t in on_nodes.items()}
        for name, controls in (("control", table.controls), ("rival_control", table.rivals)):
            if controls is not None and len(controls):
                stored[name] = ("component", "time", "regime", *axes), controls.reshape(-1, *shape)
        for axis, along, log in zip(axes, mesh.axes(), mesh.space.logs, strict=True):
            stored[axis] = (axis,), np.exp(along) if log else along
        stored["time"] = ("time",), self.times
        stored["cells"] = ("axis",), mesh.cells[:, 0].astype(np.int32)
        stored["padding"] = ("side", "axis"), mesh.padding[..., 0].astype(np.int32)
        stored["bend"] = (), np.array(mesh.bend, float)
        stored["high_order"] = (), np.array(self.surface.high_order, np.int8)
        stored["interpolate_control"] = (), np.array(table.interpolated, np.int8)
        return stored

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], outline: Outline, model: Model | None, network: Any) -> Tables:
        space = outline.space
        sign = outline.sign
        mesh = _stored_mesh(space, stored)
        values = sign * stored["value"].reshape(-1)
        flat = {name: array.reshape(-1, len(values)) for name, array in stored.items() if array.ndim > 2}
        stops = flat["stop"][0] > 0 if "stop" in flat else None
        controls = flat.get("control", np.zeros((0, len(values))))
        table = PolicyTable(controls, flat.get("rival_control"), stops, bool(stored["interpolate_control"].item()))
        regions = {name: flat[name][0] for name in REGIONS if name in flat}
        surface = Surface(mesh, values, bool(stored["high_order"].item()))
        return cls(model, surface, stored["time"], flat["error"][0], regions, table)

    def _in_time(self, at_layer: Callable[[Array, Array], Array], state: State) -> Array:
        if len(self.times) == 1:
            return at_layer(state.y, state.regime)
        xp = namespace(*state)
        regimes = self.mesh.space.regimes
        before, share = time_slices(self.times, state.t)
        now, then = (at_layer(state.y, (before + k) * regimes + state.regime) for k in (0, 1))
        finite = (now > -np.inf) & (then > -np.inf)
        return xp.where(finite, (1 - share) * xp.where(finite, now, 0) + share * xp.where(finite, then, 0), -np.inf)

    def _plain(self, table: np.ndarray, state: State) -> Array:
        return self._in_time(functools.partial(interpolate, self.mesh, table), state)

    def _among_finite(self, table: np.ndarray, state: State) -> Array:
        return self._in_time(functools.partial(interpolate_finite, self.mesh, table), state)

    def _derivative(self, table: np.ndarray, state: State) -> Array:
        found = self._among_finite(table, state)
        return namespace(found).where(found > -np.inf, found, 0)

    @functools.cached_property
    def _needs_model(self) -> bool:
        """Whether every control must pass through the model: that of a given policy, or a shielded one."""
        model = self.model
        if model is None or model.traits.closed_loop:
            return model is not None
        return (
            self.surface.high_order
            and model.controls.size > 0
            and (model.traits.constrained or model.traits.moving_bounds)
        )

    @functools.cached_property
    def _controls(self) -> Lookup:
        return Lookup.of(self.mesh, self.times, self.table.controls, self.table.interpolated)

    @functools.cached_property
    def _stops(self) -> Lookup | None:
        stops = self.table.stops
        return None if stops is None else Lookup.of(self.mesh, self.times, stops[None], False)

    @functools.cached_property
    def _in_target(self) -> np.ndarray:
        return np.where(self.regions["target"] <= 0, self.surface.values, -np.inf)

    @functools.cached_property
    def _certain(self) -> np.ndarray:
        """One at nodes whose finiteness is beyond doubt: the finite ones, and those in the obstacle."""
        return 1.0 * ((self.surface.values > -np.inf) | (self.regions.get("obstacle", 1) <= 0))

    @functools.cached_property
    def _unknown(self) -> np.ndarray:
        return 1.0 * (self.errors == np.inf)

    @functools.cached_property
    def _slopes(self) -> np.ndarray:
        return slopes(self.mesh, self.surface.values)

    @functools.cached_property
    def _curvatures(self) -> np.ndarray:
        return np.vstack([slopes(self.mesh, slope) for slope in self._slopes])

    @functools.cached_property
    def _rates(self) -> np.ndarray:
        known = np.where(self.surface.values > -np.inf, self.surface.values, np.nan).reshape(len(self.times), -1)
        return np.nan_to_num(
            np.gradient(known, self.times, axis=0, edge_order=2 if len(known) > 2 else 1), nan=-np.inf
        ).reshape(-1)


def _stored_mesh(space: Space, stored: dict[str, np.ndarray]) -> TensorMesh:
    cells = stored["cells"][:, None].astype(int)
    padding = stored["padding"][..., None].astype(int)
    nodes = []
    for axis, log in enumerate(space.logs):
        inner = stored[f"axis{axis}"][padding[0, axis, 0] :][1 : cells[axis, 0]]
        shares = ((np.log(inner) if log else inner) - space.window[0, axis]) / space.width[axis]
        nodes.append(np.concatenate([[0], shares, [1]]))
    rounding = np.finfo(float).eps * (
        (1 + np.abs(space.window).max(axis=0)) if any(space.logs) else np.abs(space.window).max(axis=0)
    )
    bend = stored["bend"].item() if "bend" in stored else VERSION_1_BEND
    return TensorMesh(space, cells, padding, bend, Grading.of(nodes, rounding=(rounding / space.width).max()))


def _feedback(model: Model, state: State) -> Array:
    return model.at(state).feedback(state.y)


def _compilable(lookup: Lookup) -> Lookup:
    with jax.ensure_compile_time_eval():
        return jax.device_put(replace(lookup, table=rounded_up(lookup.table)))
