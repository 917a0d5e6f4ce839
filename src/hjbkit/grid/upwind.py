"""A model on a lattice: what surrounds each node, its best control, and the rows that follow."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from hjbkit.arrays import Array, hot_loop, map_lanes
from hjbkit.errors import ProblemError
from hjbkit.grid import stencils
from hjbkit.grid.generator import Coefficients, Equation, assemble
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Undefined, window_spread
from hjbkit.grid.stencils import BLOCKED, EDGE, NODE, TARGET, WALL, Sides, Stencils
from hjbkit.grid.walls import beside_thin_walls
from hjbkit.problem.model import Model
from hjbkit.problem.probing import faulty_states, require_defined, tabulate
from hjbkit.problem.space import State
from hjbkit.process.hamiltonian import FEASIBLE, Fence, Local, best_control, covariance, violation

FACE_KINDS = {"open": EDGE, "reflect": WALL, "constrain": BLOCKED, "exit": BLOCKED, "periodic": NODE}
"""On an exit face, leaving is a way to quit, and going on must not cross."""
MOST_LAYERS = 3
"""Upwinding gives every path some chance to stray, so it overstates a deep infeasible region."""


class System(NamedTuple):
    matrix: sparse.csr_array
    right: np.ndarray
    duration: np.ndarray  # zero where the process quits


class Upwind:
    """Arrays run over the nodes of every regime."""

    def __init__(self, model: Model, lattice: Lattice, crossing_time: float, forbidden: Array) -> None:
        self.model, self.lattice, self.crossing_time = model, lattice, np.float64(crossing_time)
        self.stencils, self.states = Stencils.of(lattice), lattice.states()
        self.size = len(self.states.t)
        self.mixed = (
            model.has("diffusion") and len(model.functions["diffusion"].shape) == 2 and len(lattice.shape) > 1
        )
        position = np.tile(np.indices(lattice.shape).reshape(len(lattice.shape), -1), lattice.space.regimes)
        self.on_face = np.stack([position == 0, position == lattice.counts - 1]) & ~lattice.periodic
        kinds = np.array([[FACE_KINDS[end] for end in pair] for pair in lattice.space.ends]).T[..., None]
        self._face_kinds = np.where(self.on_face, np.where(forbidden, BLOCKED, kinds), NODE).astype(np.int8)
        self.dead = beside_thin_walls(model, lattice)
        self._incumbent = np.full((len(model.choices), self.size), np.nan)
        self._survey()

    def set_time(self, t: float) -> None:
        self.states = self.states._replace(t=np.full(self.size, t))
        if self.model.uses("t"):
            self._incumbent[:] = np.nan  # the bounds may have moved
            self._survey()

    def _survey(self) -> None:
        """Tabulate the regions and the payoffs for quitting, and find what lies next to each node."""
        model, states = self.model, self.states
        self.sides = Sides(self._face_kinds.copy(), *np.zeros((2, 2, len(states.y), 0)))
        ends = model.has("target") or model.space.faces("exit").any()
        tables = tabulate(model, ["target", "obstacle", "stop", "stop rule", *["exit"] * bool(ends)], states)
        self.dead |= tables.get("obstacle", 1) <= 0
        self.arrived = (tables.get("target", 1) <= 0) & ~self.dead
        self.stop = np.where(
            tables.get("stop rule", 1) > 0, tables.get("stop", np.full(self.size, -np.inf)), -np.inf
        )
        self.must_quit = self.arrived | (tables.get("stop rule", 0) > 0)
        self.quit = np.where(self.arrived, tables.get("exit", 0), self.stop)
        if ends:
            self.quit = np.where(
                self._can_leave() & ~self.must_quit, np.maximum(self.quit, tables["exit"]), self.quit
            )
        self._require_defined(~(self.quit < np.inf) | np.isnan(tables.get("target", 0) + 0.0 * self.dead))
        self.quit[self.dead] = -np.inf
        if model.has("target"):
            self._find_target(tables["target"].clip(-1e300, 1e300))
        self.bury(self.dead)

    def _can_leave(self) -> np.ndarray:
        """Where some control crosses an exit face, as the one does that tries hardest to."""
        leaves = np.zeros(self.size, bool)
        for side, axis, _ in np.argwhere(self.model.space.faces("exit")):
            nodes, outward = np.flatnonzero(self.on_face[side, axis]), 2 * side - 1
            local = self._flat(len(nodes))
            local.slopes[:, axis], local.curvature[axis, axis] = outward * 1e60, 1e60
            process, _ = self._choose(nodes, local, np.zeros(len(nodes)), fenced=False)
            pace = outward * process.drift[axis] / self.lattice.space.width[axis] * self.crossing_time
            spread = process.covariance[axis, axis] / self.lattice.space.width[axis] ** 2 * self.crossing_time
            leaves[nodes] |= (pace > FEASIBLE) | (spread > FEASIBLE**2)
        return leaves

    def _find_target(self, level: np.ndarray) -> None:
        """Shorten the arms that end in the target to where it begins, which keeps second order."""
        beyond = self._around(level)
        side, axis, node = np.nonzero((beyond <= 0) & (level > 0))
        share, payoff = np.zeros((2, *beyond.shape))
        share[side, axis, node] = (level[node] / (level[node] - beyond[side, axis, node])).clip(1e-3)
        position = self.lattice.unravel(node).astype(float)
        position[axis, np.arange(len(node))] += (2 * side - 1) * share[side, axis, node]
        if node.size:
            states = self.states.take(node)
            at_edge = tabulate(
                self.model, ["target", "exit"], states._replace(y=self.lattice.coordinates(position))
            )
            deeper = self._around(self.quit)[side, axis, node]
            # The crossing may fall just outside the target, where the payoff may be anything.
            plausible = np.abs(at_edge["exit"] - deeper) <= 0.2 * np.ptp(deeper)
            payoff[side, axis, node] = np.where((at_edge["target"] <= 0) | plausible, at_edge["exit"], deeper)
        self.sides.kind[side, axis, node] = TARGET
        self.sides = Sides(self.sides.kind, share, payoff)

    def _around(self, table: np.ndarray) -> np.ndarray:
        """The table on each side of each node, (2, d, nodes); NaN past the lattice."""
        return np.stack(
            [self.lattice.neighbours(table, axis) for axis in range(len(self.lattice.shape))], axis=1
        )

    def bury(self, nodes: np.ndarray) -> None:
        """Give these nodes the value -inf, and forbid moves to them."""
        self.dead |= nodes
        self.clear = np.ones(self.size, bool)
        """Whether high-order stencils have room."""
        if self.dead.any():
            self.sides.kind[self._around(1.0 * self.dead) > 0] = BLOCKED
        if (special := self.dead | self.arrived).any():
            self.clear = ~self.lattice.largest_near(special, 2)

    def best(self, values: np.ndarray, smooth: np.ndarray, pace: float) -> tuple[Coefficients, np.ndarray]:
        """The best controls given `values`, and where the Hamiltonian has no maximum.

        There, as a first guess may well be convex or falling, speeds well above `pace` are held back.
        """
        centre, scale = window_spread(self.lattice, np.where(self.dead, -np.inf, values))
        stake = np.abs(values - centre) + scale
        slopes, curvature, smear = stencils.derivatives(
            self.stencils, self.sides, smooth, values, 4 * stake, self.mixed
        )
        by_regime = np.where(self.dead, -1e100, values).reshape(self.lattice.space.regimes, -1)
        local = Local(slopes, curvature, np.tile(by_regime, len(by_regime)) - values, smear)
        return self._feasible(local, np.zeros(self.size), 0.02 * stake / pace)

    def stillest(self) -> Coefficients:
        """The controls that move least, which make a sound first plan whatever the units."""
        friction = np.full(self.size, 1e30 * self.crossing_time**2)
        return self._feasible(self._flat(self.size), friction, friction)[0]

    def _feasible(
        self, local: Local, friction: np.ndarray, restraint: np.ndarray
    ) -> tuple[Coefficients, np.ndarray]:
        """Choose at every node, and bury those that can neither go on nor quit, layer by layer."""
        process, runaway = self._choose(np.arange(self.size), local, friction)
        again, layers = runaway, 0
        while True:
            if (nodes := np.flatnonzero(again)).size:
                part = Local(*(field[..., nodes] for field in local))
                redone, _ = self._choose(nodes, part, np.where(runaway, restraint, friction)[nodes])
                for field, new in zip(process, redone, strict=True):
                    field[..., nodes] = new
            by_regime = self.dead.reshape(len(process.switching), -1)
            doomed = (process.switching * np.tile(by_regime, len(by_regime))).any(axis=0)
            process.running[self.must_quit | self.dead | doomed] = -np.inf
            dying = (process.running == -np.inf) & (self.quit == -np.inf) & ~self.dead
            if not dying.any():
                break
            self.bury(dying)
            layers += 1
            again = self.lattice.largest_near(dying) & ~self.dead
        if (
            layers > MOST_LAYERS
            and len(self.lattice.shape) > 1
            and not self.lattice.in_window(self.dead).all()
        ):
            raise ProblemError(
                "From part of the window a constraint cannot be kept, and with noise, regimes, a horizon or "
                "unbounded controls the grid cannot tell how far that part reaches. Shrink the window to "
                "where it can be kept, bound the `Box`, or make the face an 'exit' with a penalty."
            )
        self._incumbent = process.control.copy()
        return process, runaway & (process.running > -np.inf)

    def _flat(self, count: int) -> Local:
        dim, regimes = len(self.lattice.shape), self.lattice.space.regimes
        return Local(
            np.zeros((2, dim, count)),
            np.zeros((dim, dim, count)),
            np.zeros((regimes, count)),
            np.zeros((2, dim, count)),
        )

    def _choose(
        self, nodes: np.ndarray, local: Local, friction: np.ndarray, fenced: bool = True
    ) -> tuple[Coefficients, np.ndarray]:
        blocked = (self.sides.kind[..., nodes] == BLOCKED) & fenced
        blocked &= ~(self.dead | self.must_quit)[nodes]
        choose = functools.partial(_choose, self.model, self.crossing_time, self._has_fence)
        lanes = 256 if len(self.lattice.shape) == 1 else 1024
        given = self.states.take(nodes), local, blocked, friction, self._incumbent[:, nodes]
        if len(nodes) > lanes and self.model.continuous and blocked.any():
            # Keeping to a fence slows a whole chunk, so the fenced nodes are taken together.
            order = np.argsort(blocked.any(axis=(0, 1)), kind="stable")
            found = map_lanes(choose, *jax.tree.map(lambda field: field.take(order, -1), given), lanes=lanes)
            back = np.argsort(order)
            process, runaway = jax.tree.map(lambda field: field.take(back, -1), found)
        else:
            process, runaway = map_lanes(choose, *given, lanes=lanes)
        sound = (process.running < np.inf) & np.isfinite(
            process.drift.sum(axis=0) + process.covariance.sum(axis=(0, 1))
        )
        sound &= (process.switching >= 0).all(axis=0) & np.isfinite(process.control).all(axis=0)
        if not sound.all():
            self._require_defined(nodes[~sound & ~self.arrived[nodes] & ~self.dead[nodes]])
            process = Coefficients(*(np.where(sound, field, 0) for field in process))
            process.running[~sound] = -np.inf
        return process, runaway

    @property
    def _has_fence(self) -> bool:
        return bool(self.dead.any() or (self._face_kinds == BLOCKED).any() or self.model.has("obstacle"))

    def _require_defined(self, nodes: np.ndarray) -> None:
        suspects = self.states.take(nodes)
        if (faulty := faulty_states(self.model, suspects)).y.size:
            raise Undefined(faulty)
        require_defined(self.model, suspects)

    def system(
        self,
        process: Coefficients,
        smooth: np.ndarray,
        values: np.ndarray,
        decay: Array,
        source: Array = 0.0,
    ) -> System:
        equation = Equation(np.full(self.size, decay), np.full(self.size, source), self.quit, self.dead)
        *csr, right, duration = assemble(
            self.stencils, self.sides, smooth, process, equation, values, self.mixed
        )
        return System(sparse.csr_array(tuple(csr), shape=(self.size, self.size)), right, duration)


@functools.partial(hot_loop, static_argnums=2)
def _choose(
    model: Model,
    crossing_time: Array,
    fenced: bool,
    state: State,
    local: Local,
    blocked: Array,
    friction: Array,
    incumbent: Array,
) -> tuple[Coefficients, Array]:
    model, y, width = model.at(state), state.y, model.space.width
    outward = np.array([-1.0, 1.0])[:, None, None, None] * np.eye(len(y))[..., None] / width
    fence = Fence((outward * blocked[:, :, None]).reshape(-1, *y.shape), crossing_time) if fenced else None

    def drag(u: Array) -> Array:
        return friction * sum(
            (model.drift(y, u) / width) ** 2 + (sum(model.noise(y, u) ** 2) / width**2) ** 2
        )

    u, runaway = best_control(model, y, local, fence, drag, incumbent)
    running = model.running(y, u)
    if fence is not None:
        running = jnp.where(
            violation(model, y, u, fence) > FEASIBLE, -jnp.inf + 0 * running.clip(-1, 1), running
        )
    return Coefficients(
        u, running, model.drift(y, u), covariance(model, y, u), model.switching(y, u)
    ), runaway
