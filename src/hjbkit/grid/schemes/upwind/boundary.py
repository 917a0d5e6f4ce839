"""What the upwind scheme finds at and next to each node: faces, regions, and payoffs for ending."""

import numpy as np

from hjbkit.dynamics.events import Event
from hjbkit.grid.mesh.stencils import BLOCKED, EDGE, NODE, TARGET, WALL, Sides
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.regions import beside_thin_walls, entries
from hjbkit.grid.schemes.upwind.choosing import can_leave
from hjbkit.model.model import Model
from hjbkit.model.probing import Undefined, faulty_states, tabulate
from hjbkit.runtime.arrays import Array

FACE_KINDS = {"open": EDGE, "reflect": WALL, "constrain": BLOCKED, "exit": BLOCKED, "periodic": NODE}
"""On an exit face, leaving is a way to end, and going on must not cross."""
SHORTEST_ARM = 1e-4
"""In cells. A shorter one would only spoil the row's scale."""


class BoundaryData:
    """Arrays run over the nodes of every regime."""

    def __init__(self, model: Model, mesh: TensorMesh, crossing_time: float, forbidden: Array) -> None:
        self.model = model
        self.mesh = mesh
        self.crossing_time = crossing_time
        self.states = mesh.states(float(model.horizon) if model.traits.timed else 0.0)
        self.size = len(self.states.t)
        position = np.tile(np.indices(mesh.shape).reshape(len(mesh.shape), -1), mesh.space.regimes)
        self.depth = np.stack([position, mesh.counts - 1 - position]).astype(np.int32)
        """How many nodes lie between each and each face of the mesh, (2, d, nodes)."""
        self.on_face = (self.depth == 0) & ~mesh.periodic
        kinds = np.array([[FACE_KINDS[end] for end in pair] for pair in mesh.space.ends]).T[..., None]
        self._face_kinds = np.where(self.on_face, np.where(forbidden, BLOCKED, kinds), NODE).astype(np.int8)
        self._always_constrained = model.traits.obstacle or bool((self._face_kinds == BLOCKED).any())
        self.infeasible = beside_thin_walls(model, mesh)
        self.saw_target = False
        self._survey()

    @property
    def constrained(self) -> bool:
        return self._always_constrained or bool(self.infeasible.any())

    def set_time(self, t: float) -> None:
        self.states = self.states._replace(t=np.full(self.size, t))
        if self.model.traits.time_varying:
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
        model = self.model
        nothing = np.full(self.size, -np.inf)
        ends = model.traits.can_exit
        tables = tabulate(model, ["target", "obstacle", "stop", "stop_rule", *["exit"] * ends], self.states)
        level, obstacle = (tables.get(region, -nothing) for region in ("target", "obstacle"))
        self.infeasible |= obstacle <= 0
        self.arrived = (level <= 0) & ~self.infeasible
        self.saw_target |= bool(self.arrived.any())
        self.stop = np.where(tables.get("stop_rule", 1) > 0, tables.get("stop", nothing), -np.inf)
        self.must_end = self.arrived | (tables.get("stop_rule", 0) > 0)
        self.stopping_value = np.where(self.arrived, tables.get("exit", 0), self.stop)
        if ends:
            np.maximum(
                self.stopping_value, tables["exit"], out=self.stopping_value, where=self._can_leave() & ~self.must_end
            )
        self.require_defined(np.flatnonzero(~(self.stopping_value < np.inf) | np.isnan(level) | np.isnan(obstacle)))
        self.stopping_value[self.infeasible] = -np.inf

        self.sides = Sides(self._face_kinds.copy(), *np.zeros((2, 2, model.space.dim, 0)))
        self.clear = np.ones(self.size, bool)
        """Whether high-order stencils have room."""
        if model.traits.target:
            self._find_target(level)
        self.mark_infeasible(self.infeasible)

    def _can_leave(self) -> np.ndarray:
        """Where some control crosses an exit face."""
        leaves = np.zeros(self.size, bool)
        space = self.mesh.space
        for side, axis, _ in np.argwhere(space.faces("exit")):
            nodes = np.flatnonzero(self.on_face[side, axis])
            outward = (2 * side - 1) * np.eye(space.dim)[:, [axis]]
            leaves[nodes] |= can_leave(self.model, self.crossing_time, outward, self.states.take(nodes))
        return leaves

    def _find_target(self, level: np.ndarray) -> None:
        """Shorten the arms that meet the target to where it begins, which keeps second order."""
        found = entries(self.model, self.mesh, self.states, level, Event.TARGET)
        self.keep_monotone_near(self.arrived)
        if not found.node.size:
            return
        self.saw_target = True
        self.sides = Sides(self.sides.kind, *np.zeros((2, *self.sides.kind.shape)))
        arm = found.side, found.axis, found.node
        self.sides.kind[arm] = TARGET
        self.sides.share[arm] = found.share.clip(SHORTEST_ARM)
        self.sides.payoff[arm] = found.payoff
        self.keep_monotone_near(np.isin(np.arange(self.size), found.node[level[found.neighbour] > 0]))

    def _around(self, table: np.ndarray) -> np.ndarray:
        """The table on each side of each node, (2, d, nodes); NaN past the mesh."""
        return np.stack([self.mesh.neighbours(table, axis) for axis in range(self.model.space.dim)], axis=1)
