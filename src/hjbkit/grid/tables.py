"""A grid solution: tables over the nodes of a lattice."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hjbkit.arrays import Array, is_traced, namespace
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.lookahead import Lookahead
from hjbkit.grid.policy_table import PolicyTable
from hjbkit.problem.model import Model
from hjbkit.problem.probing import levels_of, probe
from hjbkit.problem.space import Space
from hjbkit.solution.representation import Variables, apply_law

REGIONS = ("target", "obstacle")


@dataclass(frozen=True)
class Tables:
    kind = "grid"

    model: Model | None
    lattice: Lattice
    values: np.ndarray
    errors: np.ndarray
    regions: dict[str, np.ndarray]  # the target and obstacle functions, which place their edges between nodes
    controls: np.ndarray  # (m, count): what `table` numbers
    table: PolicyTable

    @classmethod
    def of(
        cls, model: Model, lattice: Lattice, values: np.ndarray, errors: np.ndarray, table: PolicyTable
    ) -> "Tables":
        regions = {name: levels_of(model, name, lattice.nodes()) for name in REGIONS if model.has(name)}
        controls = np.asarray(model.choices)
        if model.has("policy"):
            controls = probe(model, lattice.nodes())["policy"][:, 0]
            table = PolicyTable(*[np.arange(lattice.size, dtype=np.int32)] * 2)
        return cls(model, lattice, values, errors, regions, controls, table)

    def value(self, y: Array) -> Array:
        lattice, xp = self.lattice, namespace(y)
        value = (lattice.interpolate if self._all_finite else lattice.interpolate_finite)(self.values, y)
        if "target" in self.regions:  # the value may jump at its edge
            inside = lattice.interpolate(self.regions["target"], y) <= 0
            if is_traced(y) or inside.any():
                value = xp.where(inside, lattice.interpolate_finite(self._in_target, y), value)
        if "obstacle" in self.regions:
            value = xp.where(lattice.interpolate(self.regions["obstacle"], y) <= 0, -np.inf, value)
        return value

    def gradient(self, y: Array) -> Array:
        slopes = [self.lattice.interpolate_finite(table, y) for table in self._slopes]
        xp = namespace(y)
        return xp.where(xp.stack(slopes) > -np.inf, xp.stack(slopes), 0)

    def error(self, y: Array) -> Array:
        """Infinite in a cell that the border of the finite values runs through."""
        known = namespace(y).abs(self.lattice.interpolate(self._alive, y)) > 1 - 1e-9
        error = -self.lattice.interpolate_finite(-self.errors, y)
        nothing = self.lattice.interpolate_finite(self.values, y) == -np.inf
        return namespace(y).where(nothing, 0, namespace(y).where(known, error, np.inf))

    def control(self, y: Array) -> Array:
        if is_traced(y) or (self.model is not None and self.model.has("policy")):
            return apply_law(self.law, y)
        u, node = self.tabulated_control(y), self.lattice.nearest(y)
        if self.model is not None and (delicate := self.table.best[node] != self.table.rival[node]).any():
            u[:, delicate] = apply_law(self.law, y[:, delicate])
        return u

    def tabulated_control(self, y: Array) -> Array:
        return _look_up(self.lattice, self.controls, self.table.best, y)

    @functools.cached_property
    def law(self) -> Any:
        with jax.ensure_compile_time_eval():
            if self.model is not None and self.model.has("policy"):
                return jax.tree_util.Partial(Model.feedback, self.model)
            if self.model is not None and (self.table.best != self.table.rival).any():
                return Lookahead.of(self.model, self.lattice, self.table, self.values)
            return jax.device_put(
                jax.tree_util.Partial(_look_up, self.lattice, self.controls, self.table.best)
            )

    def nodes(self) -> list[np.ndarray]:
        return [along[part] for along, part in zip(self.lattice.axes(), self.lattice.window, strict=True)]

    def variables(self, sign: float) -> Variables:
        lattice = self.lattice
        dims = tuple(f"axis{k}" for k in range(lattice.space.dim))
        on_nodes = {
            "value": sign * self.values,
            "error": self.errors,
            **self.regions,
            "choice": self.table.best,
            "rival_choice": self.table.rival,
        }
        stored: Variables = {name: (dims, table.reshape(lattice.shape)) for name, table in on_nodes.items()}
        for dim, along, log in zip(dims, lattice.axes(), lattice.space.logs, strict=True):
            stored[dim] = (dim,), np.exp(along) if log else along
        stored["cells"] = ("axis",), lattice.cells[:, 0].astype(np.int32)
        stored["padding"] = ("side", "axis"), lattice.padding[..., 0].astype(np.int32)
        if len(self.controls):
            stored["choices"] = ("control", "option"), self.controls
        return stored

    @classmethod
    def restore(
        cls, stored: dict[str, np.ndarray], space: Space, sign: float, model: Model | None
    ) -> "Tables":
        lattice = Lattice(
            space, stored["cells"][:, None].astype(int), stored["padding"][..., None].astype(int)
        )
        flat = {name: array.reshape(-1) for name, array in stored.items()}
        table = PolicyTable(flat["choice"], flat["rival_choice"])
        regions = {name: flat[name] for name in REGIONS if name in flat}
        controls = stored.get("choices", np.zeros((0, table.best.max() + 1)))
        return cls(model, lattice, sign * flat["value"], flat["error"], regions, controls, table)

    @functools.cached_property
    def _all_finite(self) -> bool:
        return bool(self.values.min() > -np.inf)

    @functools.cached_property
    def _in_target(self) -> np.ndarray:
        return np.where(self.regions["target"] <= 0, self.values, -np.inf)

    @functools.cached_property
    def _alive(self) -> np.ndarray:
        """One at nodes whose finiteness is beyond doubt: the finite ones, and those in the obstacle."""
        return 1.0 * ((self.values > -np.inf) | (self.regions.get("obstacle", 1) <= 0))

    @functools.cached_property
    def _slopes(self) -> list[np.ndarray]:
        """Central differences, one-sided next to a face or an infinite value."""
        lattice, known = self.lattice, np.where(self.values > -np.inf, self.values, np.nan)
        cells = np.broadcast_to(lattice.cell(lattice.nodes()), (len(lattice.shape), lattice.size))
        slopes = []
        for axis, cell in enumerate(cells):
            before, after = lattice.neighbours(known, axis)
            one_sided = np.where(np.isnan(before), after - known, known - before)
            slope = np.where(np.isnan(before + after), one_sided, (after - before) / 2) / cell
            slopes.append(np.where(np.isnan(slope + known), -np.inf, slope))
        return slopes


def _look_up(lattice: Lattice, controls: Array, best: Array, y: Array) -> Array:
    xp = namespace(y)
    return xp.asarray(controls)[:, xp.asarray(best)[lattice.nearest(y)]]
