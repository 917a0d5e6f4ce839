"""From a solved chain to the control of each node, and the nodes at which a table is not enough."""

import functools
import math
from dataclasses import replace

import numpy as np

from hjbkit.grid.mesh.differences import second_differences
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.level import PolicyTable
from hjbkit.grid.schemes.semi_lagrangian.assembly import HeldChain
from hjbkit.grid.schemes.semi_lagrangian.chain import STOP, Chain, DiscretePolicy
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import solve_chain
from hjbkit.grid.schemes.semi_lagrangian.kernels import regrets

TIE = 1e-6
"""A regret below this share of the value's range is lost in its single precision."""
FINE_ENOUGH = 32
"""On fewer cells, looking ahead would chase the ripples of interpolation."""


def commitment(cells: int) -> float:
    """The share of a window crossing for which the policy expects its control to be held.

    It outlasts the default step of `simulate`, or a path that waits beside a cliff would fall off.
    """
    return float(np.clip(2.5 / cells, 1 / 500, 1 / 400))


def tabulate_choices(
    held: HeldChain, policy: DiscretePolicy, choices: np.ndarray, stopping: np.ndarray | None
) -> PolicyTable:
    chain = held.chain
    mesh = held.chain.mesh
    holds = len(held.lengths)
    stops = None if stopping is None else stopping & (policy.choices == STOP)
    if choices.shape[1] == 1:
        return PolicyTable(np.repeat(choices, chain.size, axis=1), None, stops, False)
    scale = window_spread(mesh, policy.values)[1]
    by_hold = _regrets(chain, policy.values, scale)
    regret = preference = _by_control(by_hold, holds)
    if not chain.discounted and np.mean(np.sum(regret <= TIE, axis=0) > 1) > 0.1:
        preference = _by_control(_detours(held, policy, tied=by_hold <= TIE), holds)
    del by_hold
    best = _break_ties(mesh, preference)

    cells = int(mesh.cells.max())
    radius = math.ceil(2 * commitment(cells) * cells)
    worst = np.array([mesh.largest_near(row, radius) for row in regret])
    # Far more regret nearby than a wrong control usually brings means a cliff or a ridge.
    usual = max(1 / cells, np.median(mesh.in_window(regret.max(axis=0))))
    nodes = np.arange(chain.size)
    delicate = mesh.largest_near(worst[best, nodes] > min(4 * usual, 5), radius)
    sharp = np.abs(second_differences(mesh, policy.values)).sum(axis=0) > 4 * usual * scale
    delicate |= mesh.largest_near(sharp) & mesh.largest_near(delicate, radius)
    delicate &= cells >= FINE_ENOUGH
    delicate |= mesh.largest_near(policy.values == -np.inf, radius)
    worst[best, nodes] = np.inf
    rival = np.where(delicate, (worst + 1e-3 * regret).argmin(axis=0), best)
    return PolicyTable(choices[:, best], choices[:, rival] if delicate.any() else None, stops, False)


def _regrets(chain: Chain, values: np.ndarray, scale: float) -> np.ndarray:
    regret = np.empty(chain.reward.shape, np.float32)
    regrets(chain.reward, chain.successor, chain.weight, np.append(values, 0), scale, regret)
    return regret


def _by_control(regret: np.ndarray, holds: int) -> np.ndarray:
    """(controls, nodes). A node without a move, as in the target, regrets nothing."""
    least = functools.reduce(np.minimum, regret.reshape(len(regret), -1, holds).T).copy()
    return least - least.min(axis=0)


def _break_ties(mesh: TensorMesh, regret: np.ndarray) -> np.ndarray:
    """The choice of least regret. Ties go to what the next nodes prefer, then to what a wider area does.

    So a path heads for the middle of a plateau, where it is safe however seldom it asks.
    """
    cells = int(mesh.cells.max())
    scores = []
    for row in regret:
        near, wide = (mesh.mean_near(row.clip(max=4 / cells), radius) for radius in (1, cells // 8))
        scores.append(np.where(row > TIE, np.inf, np.where(near > TIE, near, 0) + 1e-3 * wide))
    return np.argmin(scores, axis=0)


def _detours(held: HeldChain, policy: DiscretePolicy, tied: np.ndarray) -> np.ndarray:
    """Where waiting is free, all controls may tie. Then regret is the detour on the way to the end."""
    length = np.where(tied, -np.resize(held.lengths, tied.shape[1]), -np.inf)
    shortest = replace(held.chain, reward=length, stopping_value=np.where(policy.choices == STOP, 0, -np.inf))
    direct = solve_chain(shortest, 1e-3, policy.values, policy.values > -np.inf)
    return _regrets(shortest, direct.values, float(held.chain.mesh.cells.max()))
