"""One level of a deterministic problem: build its chain, solve it, and weigh the padding's edge."""

import functools
from dataclasses import dataclass

import numpy as np

from hjbkit.grid import semi_lagrangian
from hjbkit.grid.chain import QUIT, Chain, Plan
from hjbkit.grid.fixed_point import solve_chain
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import Edge, Level, edge_payoffs, weigh_edge
from hjbkit.grid.linear import Transitions
from hjbkit.grid.padding import start_weights
from hjbkit.grid.policy_table import tabulate
from hjbkit.grid.resting import allow_resting
from hjbkit.problem.model import Model
from hjbkit.process.holds import Schedule
from hjbkit.process.scales import Scales


@dataclass(frozen=True)
class SemiLagrangian:
    model: Model
    scales: Scales
    edge_forbidden: bool = False
    """Set once it is known that paths to the edge cost without bound."""

    name = "semi-Lagrangian"

    def bytes_per_node(self, cells: int) -> int:
        kept = semi_lagrangian.kept_holds(self.model, Schedule.of(cells, self.scales))
        controls, holds = self.model.choices.shape[1], kept.stop - kept.start
        return (
            Chain.bytes_per_node(controls * holds, self.model.space.dim + 1)
            + controls * (60 + 5 * holds)
            + 300
        )

    def solve(self, lattice: Lattice, coarser: Level | None, tolerance: float) -> Level:
        schedule = Schedule.of(int(lattice.cells.max()), self.scales)
        held = semi_lagrangian.build(self.model, lattice, schedule)
        chain, precision = held.chain, tolerance / 20
        if not chain.discounted:
            allow_resting(self.model, chain, free=held.lanes.region[:, 0] == 0)
        guess, toll = np.zeros((2, lattice.size))
        if coarser:
            guess, toll = coarser.guess_for(lattice), _toll(coarser, lattice)
            held.charge(toll)
        if self.edge_forbidden:
            held.end_at_edge(np.full(chain.size, -np.inf))
        plan, edge = solve_chain(chain, precision, guess - toll, np.ones(chain.size, bool)), None
        if lattice.space.faces("open").any():
            plan, edge = self._close_edge(held, plan, tolerance)
        policy = functools.partial(tabulate, held, plan)
        return Level(lattice, plan.values + toll, edge, bool(held.lanes.reaches_target.any()), policy)

    def _close_edge(
        self, held: semi_lagrangian.HeldChain, reflected: Plan, tolerance: float
    ) -> tuple[Plan, Edge]:
        """If reflected paths meet the edge, solve again with an edge that is worse than any state."""
        chain, lattice = held.chain, held.chain.lattice
        alive, payoffs = reflected.values > -np.inf, edge_payoffs(lattice, reflected.values)
        _, successor, weight = chain.rows(reflected)
        visits = np.abs(Transitions(successor, weight).solve(start_weights(lattice), 1e-3 * tolerance, True))
        face, foot = held.last_feet(np.where(alive, reflected.choices, QUIT))
        touches = np.where(face >= 0, visits, 0)
        # A path that ends in the padding needs the nodes around its end, though it visits none of them.
        ends = np.bincount(foot, np.where(weight.any(axis=1), 0, visits), chain.size)
        visits = visits + lattice.largest_near(ends) if held.lanes.reaches_target.any() else visits
        plan, edge = reflected, weigh_edge(lattice, reflected.values, reflected.values, visits, touches, face)
        if edge.touches.sum() > tolerance / 50:
            held.end_at_edge(payoffs)
            plan = solve_chain(chain, tolerance / 20, np.where(alive, reflected.values, 0), alive)
            edge = weigh_edge(lattice, reflected.values, plan.values, visits, touches, face)
        return plan, edge


def _toll(coarser: Level, lattice: Lattice) -> np.ndarray:
    """What interpolating at each node adds to a convex value, going by the coarser level.

    Without this charge the chain would gamble, taking short holds for the sake of their spread.
    """
    coarse, values = coarser.lattice, coarser.values
    added = (coarse.cells / lattice.cells)[:, 0] ** 2 @ coarse.bends(values).clip(0) / 8
    above_neighbours = np.where(values > -np.inf, values, 0) + coarse.largest_near(
        np.where(values > -np.inf, -values, values)
    )
    return coarse.resample(np.minimum(added, above_neighbours).clip(0), lattice)
