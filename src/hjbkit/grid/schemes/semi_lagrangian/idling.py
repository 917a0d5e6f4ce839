"""Without a discount, the chain may end with nothing wherever it can idle for ever."""

from dataclasses import replace

import numpy as np

from hjbkit.grid.schemes.resting import states_of_rest, trial_rates, typical_sizes
from hjbkit.grid.schemes.semi_lagrangian.chain import Chain
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import survivors
from hjbkit.model.model import Model


def allow_resting(model: Model, chain: Chain, free: np.ndarray, crossing_time: float) -> None:
    """Let the chain end where it can idle. `free` marks the nodes outside the target and the obstacle."""
    mesh = chain.mesh
    found = trial_rates(model, mesh, mesh.states())
    typical = typical_sizes(mesh, found)
    resting = np.zeros(chain.size, bool)
    costless = (np.abs(found[-1]) <= 1e-13 * typical[-1]).any(axis=0)
    if costless.any():
        rewards = np.abs(chain.reward[::7, 0])
        negligible = 1e-13 * np.median(np.where(rewards < np.inf, rewards, 0))
        idle = np.where(np.abs(chain.reward) <= negligible, 0, -np.inf)
        resting = survivors(replace(chain, reward=idle, stopping_value=np.full(chain.size, -np.inf)), free & costless)
    points = states_of_rest(model, mesh, found, free & ~resting)
    if points.y.size:
        nodes = mesh.nearest(points.y)
        resting[nodes] = True
        idle_controls = trial_rates(model, mesh, points)[-1] <= 1e-9 * typical[-1]
        _stop_circling(chain, nodes, found[-1], idle_controls[: model.choices.shape[1]].T)
        # Interpolation can trap a slow spiral on a ring of nodes, so those may end too, at a generous cost.
        ring = mesh.largest_near(np.isin(np.arange(chain.size), nodes), 3) & free
        cost = 10 * crossing_time * mesh.largest_near(np.abs(found[-1]).max(axis=0))
        np.maximum(chain.stopping_value, -cost - float(model.origin), out=chain.stopping_value, where=ring)
    np.maximum(chain.stopping_value, -float(model.origin), out=chain.stopping_value, where=resting & free)


def _stop_circling(chain: Chain, nodes: np.ndarray, running: np.ndarray, idle_controls: np.ndarray) -> None:
    """At a point of rest, forbid hops to the next nodes that seem to pay, under controls that earn nothing there.

    Such a loop gains a little on every turn, though the true path has come to a halt.
    """
    mesh = chain.mesh
    successor = np.where(chain.weight[nodes] > 0, chain.successor[nodes], nodes[:, None, None])
    hops = mesh.unravel(successor.reshape(-1)) - mesh.unravel(np.repeat(nodes, successor[0].size))
    local = (np.abs(hops).max(axis=0) <= 1).reshape(successor.shape).all(axis=2)
    paying = (running.max(axis=0)[successor] > 0).any(axis=2) & (chain.weight[nodes].sum(axis=2) > 0)
    idle = np.repeat(idle_controls, successor.shape[1] // idle_controls.shape[1], axis=1)
    forbidden = idle & ((local & paying) | (chain.reward[nodes] == np.inf))
    chain.reward[nodes] = np.where(forbidden, -np.inf, chain.reward[nodes])
