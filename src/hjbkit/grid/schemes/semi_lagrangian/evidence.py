"""Evidence that a node is infeasible.

The scheme calls a node infeasible if any corner of each move is, which errs on the safe side, and may do so
without limit. Here the same chain gets every benefit of the doubt, and only what still fails counts.
"""

import numpy as np

from hjbkit.grid.schemes.semi_lagrangian.assembly import HeldChain
from hjbkit.grid.schemes.semi_lagrangian.kernels import update_hopes
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate

SLIM = 1e-3
"""The chance that interpolation's spread carries a path three standard deviations off its way."""
MOST_PASSES = 64
"""Stopping sooner only leaves fewer nodes proven."""


def hopeless_nodes(model: Model, held: HeldChain) -> np.ndarray:
    """Those that hardly ever keep the constraints or, with no discount, that have no way at all to an end."""
    chain = held.chain
    mesh = chain.mesh
    settled = chain.stopping_value > -np.inf
    for level in tabulate(model, ["target", "obstacle"], mesh.states()).values():
        # A target or a gap between obstacles may hide wherever the level is within its own variation of zero.
        with np.errstate(invalid="ignore"):
            variation = np.maximum(mesh.largest_near(level) - level, level + mesh.largest_near(-level))
        settled |= ~(np.abs(level) > variation)
    meets_edge = held.lanes.edge_face >= 0
    last_hold = chain.reward.reshape(*meets_edge.shape, -1)[..., -1]
    settled |= (meets_edge & (last_hold == -np.inf) & (held.lanes.edge_reward > -np.inf)).any(axis=1)  # stuck there
    arrays = chain.reward, chain.successor, chain.weight, settled

    survival = np.ones(chain.size)  # each pass from above leaves an upper bound
    for turn in range(MOST_PASSES):
        if update_hopes(*arrays, survival, True, turn % 2 == 1) < SLIM / MOST_PASSES:
            break
    hopeless = survival < SLIM
    if not chain.discounted:
        settled |= meets_edge.any(axis=1)  # an end may lie past the padding
        reachable = 1.0 * settled
        backwards = False
        while update_hopes(*arrays, reachable, False, backwards):
            backwards = not backwards
        hopeless |= reachable == 0
    return hopeless
