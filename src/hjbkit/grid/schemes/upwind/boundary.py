"""What the upwind scheme finds at and next to each node: faces, regions, and payoffs for quitting."""

import numpy as np

from hjbkit.dynamics.hamiltonian import FEASIBLE
from hjbkit.grid.adapt.truncation import Undefined
from hjbkit.grid.mesh.stencils import BLOCKED, EDGE, NODE, TARGET, WALL, Sides
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.upwind.choosing import HamiltonianInputs, choose
from hjbkit.grid.schemes.walls import beside_thin_walls
from hjbkit.model.model import Model
from hjbkit.model.probing import faulty_states, tabulate
from hjbkit.runtime.arrays import Array

FACE_KINDS = {"open": EDGE, "reflect": WALL, "constrain": BLOCKED, "exit": BLOCKED, "periodic": NODE}
"""On an exit face, leaving is a way to quit, and going on must not cross."""


class BoundaryData:
    """Arrays run over the nodes of every regime."""

    def __init__(self, model: Model, mesh: TensorMesh, crossing_time: float, forbidden: Array) -> None:
        self.model, self.mesh, self.crossing_time = model, mesh, crossing_time
        self.states = mesh.states(float(model.horizon) if model.has("final") else 0.0)
        self.size = len(self.states.t)
        position = np.tile(np.indices(mesh.shape).reshape(len(mesh.shape), -1), mesh.space.regimes)
        self.on_face = np.stack([position == 0, position == mesh.counts - 1]) & ~mesh.periodic
        kinds = np.array([[FACE_KINDS[end] for end in pair] for pair in mesh.space.ends]).T[..., None]
        self._face_kinds = np.where(self.on_face, np.where(forbidden, BLOCKED, kinds), NODE).astype(np.int8)
        self._always_constrained = model.has("obstacle") or bool((self._face_kinds == BLOCKED).any())
        self.infeasible = beside_thin_walls(model, mesh)
        self.saw_target = False
        self._survey()

    @property
    def constrained(self) -> bool:
        return self._always_constrained or bool(self.infeasible.any())

    def set_time(self, t: float) -> None:
        self.states = self.states._replace(t=np.full(self.size, t))
        if self.model.uses("t"):
            self._survey()

    def mark_infeasible(self, nodes: np.ndarray) -> None:
        """Give these nodes the value -inf, and forbid moves to them."""
        self.infeasible |= nodes
        if self.infeasible.any():
            self.sides.kind[self._around(1.0 * self.infeasible) > 0] = BLOCKED
        self.keep_monotone_near(self.infeasible)

    def keep_monotone_near(self, nodes: np.ndarray) -> None:
        if nodes.any():
            self.clear &= ~self.mesh.largest_near(nodes, 2)

    def require_defined(self, nodes: np.ndarray) -> None:
        """Raise `Undefined` if some function is, at one of these numbered nodes."""
        if (faulty := faulty_states(self.model, self.states.take(nodes))).y.size:
            raise Undefined(faulty)

    def _survey(self) -> None:
        model, nothing = self.model, np.full(self.size, -np.inf)
        ends = model.can_exit
        tables = tabulate(model, ["target", "obstacle", "stop", "stop rule", *["exit"] * ends], self.states)
        level, obstacle = (tables.get(region, -nothing) for region in ("target", "obstacle"))
        self.infeasible |= obstacle <= 0
        self.arrived = (level <= 0) & ~self.infeasible
        self.saw_target |= bool(self.arrived.any())
        self.stop = np.where(tables.get("stop rule", 1) > 0, tables.get("stop", nothing), -np.inf)
        self.must_end = self.arrived | (tables.get("stop rule", 0) > 0)
        self.stopping_value = np.where(self.arrived, tables.get("exit", 0), self.stop)
        if ends:
            np.maximum(
                self.stopping_value,
                tables["exit"],
                out=self.stopping_value,
                where=self._can_leave() & ~self.must_end,
            )
        self.require_defined(
            np.flatnonzero(~(self.stopping_value < np.inf) | np.isnan(level) | np.isnan(obstacle))
        )
        self.stopping_value[self.infeasible] = -np.inf

        self.sides = Sides(self._face_kinds.copy(), *np.zeros((2, 2, model.space.dim, 0)))
        self.clear = np.ones(self.size, bool)
        """Whether high-order stencils have room."""
        if self.arrived.any():
            self._find_target(level.clip(-1e150, 1e150))
            self.keep_monotone_near(self.arrived)
        self.mark_infeasible(self.infeasible)

    def _can_leave(self) -> np.ndarray:
        """Where some control crosses an exit face, as the one does that tries hardest to."""
        leaves = np.zeros(self.size, bool)
        for side, axis, _ in np.argwhere(self.model.space.faces("exit")):
            nodes, outward, width = (
                np.flatnonzero(self.on_face[side, axis]),
                2 * side - 1,
                self.mesh.space.width[axis],
            )
            inputs = HamiltonianInputs.blank(self.model, self.states.take(nodes))
            inputs.derivatives.slopes[:, axis], inputs.derivatives.curvature[axis, axis] = (
                outward * 1e60,
                1e60,
            )
            process, _ = choose(self.model, self.crossing_time, self.constrained, inputs)
            leaves[nodes] |= outward * process.drift[axis] / width * self.crossing_time > FEASIBLE
            leaves[nodes] |= process.covariance[axis, axis] / width**2 * self.crossing_time > FEASIBLE**2
        return leaves

    def _find_target(self, level: np.ndarray) -> None:
        """Shorten the arms that end in the target to where it begins, which keeps second order."""
        beyond = self._around(level)
        arm = side, axis, node = np.nonzero((beyond <= 0) & (level > 0))
        if not node.size:
            return
        states, way = self.states.take(node), np.eye(len(beyond[0]))[:, axis] * (2 * side - 1)
        # Rows: the share of the cell, the level and the payoff, just outside the target and just inside.
        outside = np.stack([0 * level[node], level[node], 0 * level[node]])
        inside = np.stack([1 + outside[0], beyond[arm], self._around(self.stopping_value)[arm]])
        for round_ in range(6):
            secant = outside[1] / (outside[1] - inside[1])
            share = outside[0] + (inside[0] - outside[0]) * (secant + 0.02 * (-1) ** round_).clip(0.01, 0.99)
            y = self.mesh.coordinates(self.mesh.unravel(node) + way * share)
            found = tabulate(self.model, ["target", "exit"], states._replace(y=y))
            trial = np.stack([share, found["target"].clip(-1e150, 1e150), found["exit"]])
            outside, inside = np.where(trial[1] > 0, trial, outside), np.where(trial[1] <= 0, trial, inside)
        self.sides = Sides(self.sides.kind, *np.zeros((2, *beyond.shape)))
        self.sides.kind[arm], self.sides.share[arm], self.sides.payoff[arm] = (
            TARGET,
            inside[0].clip(1e-4),
            inside[2],
        )

    def _around(self, table: np.ndarray) -> np.ndarray:
        """The table on each side of each node, (2, d, nodes); NaN past the mesh."""
        return np.stack([self.mesh.neighbours(table, axis) for axis in range(self.model.space.dim)], axis=1)
