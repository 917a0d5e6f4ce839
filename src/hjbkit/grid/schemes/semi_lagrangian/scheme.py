"""One level of a deterministic problem: build its chain, solve it, and weigh the padding's edge."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hjbkit.dynamics.integrators.holds import HoldSchedule
from hjbkit.dynamics.turnpikes import Turnpikes
from hjbkit.errors import ProblemError
from hjbkit.grid.markov.occupation import occupation, start_weights
from hjbkit.grid.mesh.differences import second_differences
from hjbkit.grid.mesh.interpolation import resample
from hjbkit.grid.mesh.measures import value_scales
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.closure import Closure, Edge, gap_between, weigh_edge
from hjbkit.grid.schemes.level import Level
from hjbkit.grid.schemes.regions import beside_thin_walls
from hjbkit.grid.schemes.semi_lagrangian.assembly import HeldChain, build_chain, bypass_infeasible_nodes, kept_holds
from hjbkit.grid.schemes.semi_lagrangian.chain import STOP, Chain, DiscretePolicy
from hjbkit.grid.schemes.semi_lagrangian.evidence import hopeless_nodes
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import solve_chain
from hjbkit.grid.schemes.semi_lagrangian.idling import allow_resting
from hjbkit.grid.schemes.semi_lagrangian.policy_table import tabulate_choices
from hjbkit.model.model import Model
from hjbkit.model.probing import Undefined, tabulate
from hjbkit.model.scales import Scales


@dataclass(frozen=True)
class SemiLagrangian:
    model: Model
    scales: Scales
    turnpikes: Turnpikes
    control_grid: Callable[[int], np.ndarray] | None = None
    """Gives the choices that stand for continuous controls on a grid of so many cells."""

    name = "semi-Lagrangian"
    for_comparing_widths = None
    """Needless, as its two closures of the edge lie on either side of the truth."""
    least_levels = 3
    least_padding = 0
    first_cells = (64, 16, 8, 6)
    thorough_cells = (1024, 128, 32, 14)

    @property
    def highest_order(self) -> float:
        """A region's edge falls between nodes at random, so there a faster fall is luck."""
        return 1.2 if self.model.traits.target or self.model.traits.obstacle else 2.0

    def bytes_for(self, mesh: TensorMesh) -> float:
        model = self._finite(mesh)
        kept = kept_holds(model, HoldSchedule.of(int(mesh.cells.max()), self.scales))
        controls = model.choices.shape[1]
        holds = int(kept.stop - kept.start)
        chain = Chain.bytes_per_node(controls * holds, mesh.space.dim + 1)
        return float(mesh.size) * (chain + controls * (60 + 5 * holds) + 300)

    def effort(self, mesh: TensorMesh) -> float:
        """In units of a few seconds. Open faces take a second solve."""
        return self.bytes_for(mesh) / (0.7e9 if mesh.padding.any() else 1.2e9)

    def solve(self, mesh: TensorMesh, coarser: Level | None, tolerance: float, closure: Closure) -> Level:
        model = self._finite(mesh)
        precision = tolerance / 20
        held, free, stopping = self._chain(model, mesh)
        chain = held.chain
        guess, bias = np.zeros((2, mesh.size))
        if coarser:
            guess = coarser.guess_for(mesh)
            bias = interpolation_bias(coarser, mesh)
            held.charge(bias)
        if closure.forbidden.any():
            held.end_at_edge(closure.forbidden, np.full(chain.size, -np.inf))
        feasible = ~beside_thin_walls(model, mesh) | ~free
        if model.choices.shape[1] == 1:
            feasible = bypass_infeasible_nodes(chain, feasible)
        policy = solve_chain(chain, precision, guess - bias, feasible)
        edge = None
        if mesh.space.faces("open").any():
            policy, edge = _close_edge(held, policy, precision, closure)

        def hopeless() -> np.ndarray:
            """Closing the edge and bypassing nodes both forbid moves, so after those the chain is built again."""
            is_intact = edge is None and model.choices.shape[1] > 1
            return hopeless_nodes(model, held if is_intact else self._chain(model, mesh)[0])

        table = functools.partial(tabulate_choices, held, policy, np.asarray(model.choices), stopping)
        return Level(mesh, policy.values + bias, edge, bool(held.lanes.reaches_target.any()), table, hopeless)

    def _chain(self, model: Model, mesh: TensorMesh) -> tuple[HeldChain, np.ndarray, np.ndarray | None]:
        """Also gives the nodes outside the regions, and those at which to end means to stop at will."""
        held = build_chain(model, mesh, HoldSchedule.of(int(mesh.cells.max()), self.scales), self.scales)
        free = held.lanes.region[:, 0] == 0
        if model.traits.varying_discount and held.chain.reward.max() == np.inf:
            raise ProblemError("`discount_rate` is not positive at some state of rest. Use hk.Grid(scheme='upwind').")
        if not held.chain.discounted:
            allow_resting(model, held.chain, free, self.scales.longest_crossing)
        elif self.turnpikes.running.size and not model.is_steering("discount_rate"):
            self._allow_staying(held.chain, free)
        return held, free, self._allow_stopping(held.chain, free)

    def _allow_staying(self, chain: Chain, free: np.ndarray) -> None:
        """At a turnpike, which only a mixture of the choices may hold: the chain would hop about it.

        Diagonal moves may never land on its very node, so the next ones may stay too, at the cost of two cells' way.
        """
        mesh = chain.mesh
        y, running = self.turnpikes
        inside = (np.clip(y, *mesh.walls) == y).all(axis=0)
        worth = np.full(chain.size, -np.inf)
        np.maximum.at(worth, mesh.nearest(y[:, inside]), running[inside] / float(self.model.discount_rate))
        worth[~free] = -np.inf
        if mesh.space.dim > 1 and self.model.traits.steered:
            detour = self.scales.running_range * self.scales.longest_crossing * (2 / mesh.cells.min()) ** 2
            worth = np.maximum(worth, mesh.largest_near(worth) - detour)
        worth -= float(self.model.origin)
        np.maximum(chain.stopping_value, worth, out=chain.stopping_value, where=free)

    def _finite(self, mesh: TensorMesh) -> Model:
        return (
            self.model.with_choices(self.control_grid(min(int(mesh.cells.max()), 2**14)))
            if self.control_grid
            else self.model
        )

    def _allow_stopping(self, chain: Chain, free: np.ndarray) -> np.ndarray | None:
        """The nodes at which to end means to stop at will."""
        if not self.model.traits.stopping:
            return None
        states = chain.mesh.states()
        stop = np.where(free, tabulate(self.model, ["stop"], states)["stop"], -np.inf)
        if not np.all(stop < np.inf):
            raise Undefined(states.take(~(stop < np.inf)))
        np.maximum(chain.stopping_value, stop, out=chain.stopping_value)
        return (stop == chain.stopping_value) & (stop > -np.inf)


def _close_edge(
    held: HeldChain, reflected: DiscretePolicy, precision: float, closure: Closure
) -> tuple[DiscretePolicy, Edge]:
    """Solve again with an edge that is worse than any state, so that no plan gains from it."""
    chain = held.chain
    mesh = held.chain.mesh
    free = reflected.values
    feasible = free > -np.inf
    system = chain.system(reflected)
    visits = occupation(system, start_weights(mesh), precision / 50)
    face, last_foot = held.destinations(np.where(feasible, reflected.choices, STOP))
    touches = np.where(closure.doubted(face), visits, 0)
    if held.lanes.reaches_target.any():
        # A path that ends in the padding needs the nodes around its end, though it visits none of them.
        visits += mesh.largest_near(
            np.bincount(last_foot, np.where(np.diff(system.matrix.indptr) > 1, 0, visits), chain.size)
        )
    policy = reflected
    if closure.doubted(face).any():
        held.end_at_edge(~(closure.forbidden | closure.trusted), free - value_scales(mesh, free))
        policy = solve_chain(chain, precision, np.where(feasible, free, 0), feasible)
    return policy, weigh_edge(mesh, free, gap_between(mesh, free, policy.values), visits, touches, face)


def interpolation_bias(coarser: Level, mesh: TensorMesh) -> np.ndarray:
    """Sum of max(h²V'', 0)/8 over the axes: how far linear interpolation overestimates a convex V.

    It comes from the coarser level, and is capped so that no node falls below its lowest neighbour. Without
    this charge the chain would gamble, taking short holds for the sake of their spread.
    """
    coarse = coarser.mesh
    values = coarser.values
    finite = values > -np.inf
    added = (coarse.cells / mesh.cells)[:, 0] ** 2 @ second_differences(coarse, values).clip(0) / 8
    above_neighbours = np.where(finite, values, 0) + coarse.largest_near(np.where(finite, -values, values))
    return resample(coarse, np.minimum(added, above_neighbours).clip(0), mesh)
