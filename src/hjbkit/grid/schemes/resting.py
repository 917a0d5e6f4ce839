"""Where the process may stay for ever at no payoff, and so may quit with nothing."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hjbkit.dynamics.rest import rates, rates_by_choice, seek_rest
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.semi_lagrangian.chain import Chain
from hjbkit.grid.schemes.semi_lagrangian.fixed_point import survivors
from hjbkit.grid.schemes.upwind.generator import Coefficients
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import compiled, map_lanes

_by_choice = compiled(rates_by_choice)
_under = compiled(lambda model, state, u: rates(model.at(state), state.y, u)[:, None])


def allow_resting(model: Model, chain: Chain, free: np.ndarray, crossing_time: float) -> None:
    """Let the chain quit where it can idle. `free` marks the nodes outside the target and the obstacle."""
    mesh = chain.mesh
    found = _rates(model, mesh, mesh.states())
    typical = _typical(mesh, found)
    resting = np.zeros(chain.size, bool)
    costless = (np.abs(found[-1]) <= 1e-13 * typical[-1]).any(axis=0)
    if costless.any() and not chain.discounted:
        negligible = 1e-13 * np.median(np.abs(chain.reward[::7, 0]).clip(max=1e300))
        idle = np.where(np.abs(chain.reward) <= negligible, 0, -np.inf)
        resting = survivors(
            replace(chain, reward=idle, stopping_value=np.full(chain.size, -np.inf)), free & costless
        )
    points = _seek(model, mesh, found, free & ~resting)
    if points.y.size:
        nodes = mesh.nearest(points.y)
        resting[nodes] = True
        idle_controls = _rates(model, mesh, points)[-1] <= 1e-9 * typical[-1]
        _stop_circling(chain, nodes, found[-1], idle_controls[: model.choices.shape[1]].T)
        # Interpolation can trap a slow spiral on a ring of nodes, so those may quit too, at a generous cost.
        ring = mesh.largest_near(np.isin(np.arange(chain.size), nodes), 3) & free
        cost = 10 * crossing_time * mesh.largest_near(np.abs(found[-1]).max(axis=0))
        np.maximum(chain.stopping_value, -cost, out=chain.stopping_value, where=ring)
    np.maximum(chain.stopping_value, 0, out=chain.stopping_value, where=resting & free)


def rest_points(
    model: Model, mesh: TensorMesh, free: np.ndarray, stillest: Callable[[], Coefficients]
) -> np.ndarray:
    """The nodes nearest to a state of rest. One between nodes would be circled at a small cost for ever."""
    states = mesh.states()
    if model.continuous:
        found = np.nan_to_num(
            map_lanes(functools.partial(_under, model), states, stillest().control, lanes=2048)
        )
    else:
        found = _rates(model, mesh, states)
    points, resting = _seek(model, mesh, found, free), np.zeros(len(free), bool)
    resting[mesh.nearest(points.y, points.regime)] = True
    return resting & free


def _cells(mesh: TensorMesh, state: State) -> np.ndarray:
    return np.broadcast_to(mesh.cell(state.y), state.y.shape)


def _rates(model: Model, mesh: TensorMesh, state: State) -> np.ndarray:
    return np.nan_to_num(
        map_lanes(functools.partial(_by_choice, model), state, _cells(mesh, state), lanes=2048)
    )


def _typical(mesh: TensorMesh, found: np.ndarray) -> np.ndarray:
    sizes = [mesh.in_window(np.abs(rate)) for rate in found]
    return np.array([np.median(size[size > 1e-9 * size.max()]) if size.any() else 1.0 for size in sizes])


def _seek(model: Model, mesh: TensorMesh, found: np.ndarray, seeds: np.ndarray) -> State:
    """The states of rest near nodes at which each rate is no further from zero than it varies."""
    typical = _typical(mesh, found)
    if model.continuous:  # the stillest control may leave no drift at all to compare with
        typical[:-1] = np.maximum(typical[:-1], _typical(mesh, _rates(model, mesh, mesh.states()))[:-1])
    for rate, size in zip(found[::-1].clip(-1e150, 1e150), typical[::-1], strict=True):
        gap = np.maximum(rate.min(axis=0), -rate.max(axis=0)).clip(min=0)
        around = [side for axis in range(len(mesh.shape)) for side in mesh.neighbours(gap, axis)]
        seeds = seeds & (gap <= np.nansum(np.abs(around - gap), axis=0) + 1e-7 * size)
    seeds &= mesh.largest_near(np.abs(found[-1]).max(axis=0)) > 0  # else there is no cost to circle at
    state = mesh.states().take(seeds)
    if not seeds.any():
        return state
    y, at_rest = map_lanes(functools.partial(seek_rest, model, typical), state, _cells(mesh, state), lanes=64)
    return state._replace(y=mesh.space.confine(y)).take(at_rest)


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
