"""From a solved chain to the control of each node, and the nodes at which a table is not enough."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hjbkit.grid import kernels
from hjbkit.grid.chain import QUIT, Chain, Plan
from hjbkit.grid.fixed_point import solve_chain
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import window_spread
from hjbkit.grid.semi_lagrangian import HeldChain

TIE = 1e-6
FINE_ENOUGH = 32
"""On fewer cells, looking ahead would chase the ripples of interpolation."""


def commitment(cells: int) -> float:
    """The share of a window crossing for which the policy expects its control to be held.

    It outlasts the default step of `simulate`, or a path that waits beside a cliff would fall off.
    """
    return float(np.clip(2.5 / cells, 1 / 500, 1 / 400))


class PolicyTable(NamedTuple):
    controls: np.ndarray  # (m, nodes)
    rivals: np.ndarray | None  # what to weigh each against by looking ahead; itself where that is needless
    stops: np.ndarray | None
    interpolated: bool


def tabulate_choices(
    held: HeldChain, plan: Plan, choices: np.ndarray, stopping: np.ndarray | None
) -> PolicyTable:
    chain, lattice, holds = held.chain, held.chain.lattice, len(held.lengths)
    stops = None if stopping is None else stopping & (plan.choices == QUIT)
    if choices.shape[1] == 1:
        return PolicyTable(np.repeat(choices, chain.size, axis=1), None, stops, False)
    scale = window_spread(lattice, plan.values)[1]
    by_hold = _regrets(chain, plan.values, scale)
    regret = preference = _by_control(by_hold, holds)
    if not chain.discounted and np.mean(np.sum(regret <= TIE, axis=0) > 1) > 0.1:
        preference = _by_control(_detours(held, plan, tied=by_hold <= TIE), holds)
    del by_hold
    best = _break_ties(lattice, preference)

    cells = int(lattice.cells.max())
    radius = math.ceil(2 * commitment(cells) * cells)
    worst = np.array([lattice.largest_near(row, radius) for row in regret])
    # Far more regret nearby than a wrong control usually brings means a cliff or a ridge.
    usual = max(1 / cells, np.median(lattice.in_window(regret.max(axis=0))))
    nodes = np.arange(chain.size)
    delicate = lattice.largest_near(worst[best, nodes] > min(4 * usual, 5), radius)
    sharp = np.abs(lattice.bends(plan.values)).sum(axis=0) > 4 * usual * scale
    delicate |= lattice.largest_near(sharp) & lattice.largest_near(delicate, radius)
    delicate &= cells >= FINE_ENOUGH
    delicate |= lattice.largest_near(plan.values == -np.inf, radius)
    worst[best, nodes] = np.inf
    rival = np.where(delicate, (worst + 1e-3 * regret).argmin(axis=0), best)
    return PolicyTable(choices[:, best], choices[:, rival] if delicate.any() else None, stops, False)


def _regrets(chain: Chain, values: np.ndarray, scale: float) -> np.ndarray:
    regret = np.empty(chain.reward.shape, np.float32)
    kernels.regrets(chain.reward, chain.successor, chain.weight, np.append(values, 0), scale, regret)
    return regret


def _by_control(regret: np.ndarray, holds: int) -> np.ndarray:
    """(controls, nodes). A node without a move, as in the target, regrets nothing."""
    least = functools.reduce(np.minimum, regret.reshape(len(regret), -1, holds).T).copy()
    return least - least.min(axis=0)


def _break_ties(lattice: Lattice, regret: np.ndarray) -> np.ndarray:
    """The choice of least regret. Ties go to what the next nodes prefer, then to what a wider area does.

    So a path heads for the middle of a plateau, where it is safe however seldom it asks.
    """
    cells = int(lattice.cells.max())
    scores = []
    for row in regret:
        near, wide = (lattice.mean_near(row.clip(max=4 / cells), radius) for radius in (1, cells // 8))
        scores.append(np.where(row > TIE, np.inf, np.where(near > TIE, near, 0) + 1e-3 * wide))
    return np.argmin(scores, axis=0)


def _detours(held: HeldChain, plan: Plan, tied: np.ndarray) -> np.ndarray:
    """Where waiting is free, all controls may tie. Then regret is the detour on the way to the end."""
    length = np.where(tied, -np.resize(held.lengths, tied.shape[1]), -np.inf)
    shortest = replace(held.chain, reward=length, quit=np.where(plan.choices == QUIT, 0, -np.inf))
    direct = solve_chain(shortest, 1e-3, plan.values, plan.values > -np.inf)
    return _regrets(shortest, direct.values, float(held.chain.lattice.cells.max()))
