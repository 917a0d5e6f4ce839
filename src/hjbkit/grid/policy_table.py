"""From a solved chain to the control of each node, and the nodes at which a table is not enough."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hjbkit.grid import kernels
from hjbkit.grid.chain import QUIT, Plan
from hjbkit.grid.fixed_point import solve_chain
from hjbkit.grid.lattice import Lattice
from hjbkit.grid.level import window_spread
from hjbkit.grid.semi_lagrangian import HeldChain

TIE = 1e-6


def commitment(cells: int) -> float:
    """The share of a window crossing for which the policy expects its control to be held."""
    return min(1 / 400, 2.5 / cells)


class PolicyTable(NamedTuple):
    best: np.ndarray  # per node, the number of a choice
    rival: np.ndarray  # the choice to weigh against it by looking ahead; `best` where that is needless


def tabulate(held: HeldChain, plan: Plan) -> PolicyTable:
    chain, lattice, holds = held.chain, held.chain.lattice, len(held.lengths)
    if chain.reward.shape[1] == holds:
        return PolicyTable(*np.zeros((2, chain.size), np.int32))
    scale = window_spread(lattice, plan.values)[1]
    regret = np.empty(chain.reward.shape, np.float32)
    kernels.regrets(chain.reward, chain.successor, chain.weight, np.append(plan.values, 0), scale, regret)
    direct = None if chain.discounted else _most_direct(held, plan, regret)

    regret = functools.reduce(np.minimum, regret.reshape(chain.size, -1, holds).T).copy()
    regret -= regret.min(axis=0)  # a node without a move, as in the target, regrets nothing
    best = _break_ties(lattice, regret)
    if direct is not None:
        best = np.where(direct == QUIT, best, direct // holds)

    cells = int(lattice.cells.max())
    radius = math.ceil(2 * commitment(cells) * cells)
    worst = np.array([lattice.largest_near(row, radius) for row in regret])
    # Far more regret nearby than a wrong control usually brings means a cliff or a ridge.
    usual = max(1 / cells, np.median(regret.max(axis=0).reshape(lattice.shape)[lattice.window]))
    nodes = np.arange(chain.size)
    delicate = lattice.largest_near(worst[best, nodes] > min(4 * usual, 5), radius)
    sharp = np.abs(lattice.bends(plan.values)).sum(axis=0) > 4 * usual * scale
    delicate |= lattice.largest_near(sharp) & lattice.largest_near(delicate, radius)
    worst[best, nodes] = np.inf
    rival = np.where(delicate, (worst + 1e-3 * regret).argmin(axis=0), best)
    return PolicyTable(best.astype(np.int32), rival.astype(np.int32))


def _break_ties(lattice: Lattice, regret: np.ndarray) -> np.ndarray:
    """The choice of least regret. Ties go to what the next nodes prefer, then to what a wider area does.

    So a path heads for the middle of a plateau, where it is safe however seldom it asks.
    """
    cells = int(lattice.cells.max())
    modes = ["wrap" if periodic else "nearest" for periodic in lattice.periodic[:, 0]]
    scores = []
    for row in regret:
        wide = ndimage.uniform_filter(
            row.clip(max=1 / cells).reshape(lattice.shape), cells // 8 * 2 + 1, mode=modes
        )
        near = lattice.largest_near(row)
        scores.append(np.where(row > TIE, np.inf, np.where(near > TIE, near, 0) + 1e-3 * wide.reshape(-1)))
    return np.argmin(scores, axis=0)


def _most_direct(held: HeldChain, plan: Plan, regret: np.ndarray) -> np.ndarray | None:
    """Where waiting is free, all controls may tie. Among ties, take the shortest way to the end."""
    chain, tied = held.chain, regret <= 1e-9
    if not np.any(tied & (chain.reward == 0) & (chain.weight[..., 0] + chain.weight[..., -1] > 0)):
        return None
    tied[np.arange(chain.size), plan.choices] |= plan.choices != QUIT
    length = np.where(tied, -np.resize(held.lengths, tied.shape[1]), -np.inf)
    shortest = replace(chain, reward=length, quit=np.where(plan.choices == QUIT, 0, -np.inf))
    direct = solve_chain(shortest, 1e-3, plan.values, plan.values > -np.inf)
    return np.where(direct.values > -np.inf, direct.choices, plan.choices)
