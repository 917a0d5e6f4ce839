"""One level of a deterministic problem: build its chain, solve it, and weigh the padding's edge."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hjbkit.grid import semi_lagrangian
from hjbkit.grid.chain import QUIT, Chain, Plan
from hjbkit.grid.closure import Closure, gap_between, weigh_edge
from hjbkit.grid.fixed_point import solve_chain
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Edge, Level, stakes
from hjbkit.grid.linear import Inverse
from hjbkit.grid.padding import Undefined, start_weights
from hjbkit.grid.policy_table import tabulate_choices
from hjbkit.grid.resting import allow_resting
from hjbkit.grid.semi_lagrangian import HeldChain
from hjbkit.grid.walls import beside_thin_walls
from hjbkit.problem.model import Model
from hjbkit.problem.probing import tabulate
from hjbkit.process.holds import Schedule
from hjbkit.process.scales import HARDLY_DISCOUNTED, Scales


@dataclass(frozen=True)
class SemiLagrangian:
    model: Model
    scales: Scales
    mesh: Callable[[int], np.ndarray] | None = None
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
        return 1.2 if self.model.has("target") or self.model.has("obstacle") else 2.0

    def bytes_for(self, lattice: Lattice) -> float:
        model = self._finite(lattice)
        kept = semi_lagrangian.kept_holds(model, Schedule.of(int(lattice.cells.max()), self.scales))
        controls, holds = model.choices.shape[1], int(kept.stop - kept.start)
        chain = Chain.bytes_per_node(controls * holds, lattice.space.dim + 1)
        return float(lattice.size) * (chain + controls * (60 + 5 * holds) + 300)

    def effort(self, lattice: Lattice) -> float:
        """In units of a few seconds. Open faces take a second solve."""
        return self.bytes_for(lattice) / (0.7e9 if lattice.padding.any() else 1.2e9)

    def solve(self, lattice: Lattice, coarser: Level | None, tolerance: float, closure: Closure) -> Level:
        model, precision = self._finite(lattice), tolerance / 20
        held = semi_lagrangian.build(
            model, lattice, Schedule.of(int(lattice.cells.max()), self.scales), self.scales
        )
        chain, free = held.chain, held.lanes.region[:, 0] == 0
        if float(model.discount_rate) * self.scales.crossing_time < HARDLY_DISCOUNTED:
            allow_resting(model, chain, free, self.scales.longest_crossing)
        stopping = self._allow_stopping(chain, free)
        guess, toll = np.zeros((2, lattice.size))
        if coarser:
            guess, toll = coarser.guess_for(lattice), _toll(coarser, lattice)
            held.charge(toll)
        if closure.forbidden.any():
            held.end_at_edge(closure.forbidden, np.full(chain.size, -np.inf))
        alive = ~beside_thin_walls(model, lattice) | ~free
        if model.choices.shape[1] == 1:
            alive = semi_lagrangian.bypass_dead_nodes(chain, alive)
        plan, edge = solve_chain(chain, precision, guess - toll, alive), None
        if lattice.space.faces("open").any():
            plan, edge = _close_edge(held, plan, precision, closure)
        policy = functools.partial(tabulate_choices, held, plan, np.asarray(model.choices), stopping)
        return Level(lattice, plan.values + toll, edge, bool(held.lanes.reaches_target.any()), policy)

    def _finite(self, lattice: Lattice) -> Model:
        return (
            self.model.with_choices(self.mesh(min(int(lattice.cells.max()), 2**14)))
            if self.mesh
            else self.model
        )

    def _allow_stopping(self, chain: Chain, free: np.ndarray) -> np.ndarray | None:
        """The nodes at which quitting means stopping at will."""
        if not self.model.has("stop"):
            return None
        states = chain.lattice.states()
        stop = np.where(free, tabulate(self.model, ["stop"], states)["stop"], -np.inf)
        if not np.all(stop < np.inf):
            raise Undefined(states.take(~(stop < np.inf)))
        np.maximum(chain.quit, stop, out=chain.quit)
        return (stop == chain.quit) & (stop > -np.inf)


def _close_edge(held: HeldChain, reflected: Plan, precision: float, closure: Closure) -> tuple[Plan, Edge]:
    """Solve again with an edge that is worse than any state, so that no plan gains from it."""
    chain, lattice, free = held.chain, held.chain.lattice, reflected.values
    alive = free > -np.inf
    _, successor, weight = chain.rows(reflected)
    visits = np.abs(
        Inverse.of_plan(successor, weight).solve(start_weights(lattice), precision / 50, transposed=True)
    )
    face, last_foot = held.destinations(np.where(alive, reflected.choices, QUIT))
    touches = np.where(closure.doubted(face), visits, 0)
    if held.lanes.reaches_target.any():
        # A path that ends in the padding needs the nodes around its end, though it visits none of them.
        visits += lattice.largest_near(
            np.bincount(last_foot, np.where(weight.any(axis=1), 0, visits), chain.size)
        )
    plan = reflected
    if closure.doubted(face).any():
        held.end_at_edge(~(closure.forbidden | closure.trusted), free - stakes(lattice, free))
        plan = solve_chain(chain, precision, np.where(alive, free, 0), alive)
    return plan, weigh_edge(lattice, free, gap_between(lattice, free, plan.values), visits, touches, face)


def _toll(coarser: Level, lattice: Lattice) -> np.ndarray:
    """What interpolating at each node adds to a convex value, going by the coarser level.

    Without this charge the chain would gamble, taking short holds for the sake of their spread.
    """
    coarse, values = coarser.lattice, coarser.values
    finite = values > -np.inf
    added = (coarse.cells / lattice.cells)[:, 0] ** 2 @ coarse.bends(values).clip(0) / 8
    above_neighbours = np.where(finite, values, 0) + coarse.largest_near(np.where(finite, -values, values))
    return coarse.resample(np.minimum(added, above_neighbours).clip(0), lattice)
