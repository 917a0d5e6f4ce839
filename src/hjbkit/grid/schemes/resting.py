"""Without a discount: where the process may stay for ever at no payoff, and so may end with nothing."""

import functools
from collections.abc import Callable

import numpy as np

from hjbkit.dynamics.rest import rates, rates_by_choice, seek_rest
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Controls
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled

_by_choice = compiled(rates_by_choice)
_under = compiled(lambda model, state, u: rates(model.at(state), state.y, u)[:, None])


def rest_points(model: Model, mesh: TensorMesh, free: np.ndarray, stillest: Callable[[], Controls]) -> np.ndarray:
    """The nodes nearest to a state of rest. One between nodes would be circled at a small cost for ever."""
    states = mesh.states()
    if model.traits.continuous_controls:
        found = _known(map_lanes(functools.partial(_under, model), states, stillest(), lanes=2048))
    else:
        found = trial_rates(model, mesh, states)
    points = states_of_rest(model, mesh, found, free)
    resting = np.zeros(len(free), bool)
    resting[mesh.nearest(points.y, points.regime)] = True
    return resting & free


def _known(rates: np.ndarray) -> np.ndarray:
    """An infinite or undefined rate counts as the largest that there is, which is no rest."""
    finite = np.isfinite(rates)
    return np.where(finite, rates, np.abs(rates).max(where=finite, initial=1) * np.where(rates > 0, 1, -1))


def _cells(mesh: TensorMesh, state: State) -> np.ndarray:
    return np.broadcast_to(mesh.cell(state.y), state.y.shape)


def trial_rates(model: Model, mesh: TensorMesh, state: State) -> np.ndarray:
    return _known(map_lanes(functools.partial(_by_choice, model), state, _cells(mesh, state), lanes=2048))


def typical_sizes(mesh: TensorMesh, found: np.ndarray) -> np.ndarray:
    sizes = [mesh.in_window(np.abs(rate)) for rate in found]
    return np.array([np.median(size[size > 1e-9 * size.max()]) if size.any() else 1.0 for size in sizes])


def states_of_rest(model: Model, mesh: TensorMesh, found: np.ndarray, seeds: np.ndarray) -> State:
    """The states of rest near nodes at which each rate is no further from zero than it varies."""
    typical = typical_sizes(mesh, found)
    if model.traits.continuous_controls:  # the stillest control may leave no drift at all to compare with
        typical[:-1] = np.maximum(typical[:-1], typical_sizes(mesh, trial_rates(model, mesh, mesh.states()))[:-1])
    for rate, size in zip(found[::-1], typical[::-1], strict=True):
        gap = np.maximum(rate.min(axis=0), -rate.max(axis=0)).clip(min=0)
        around = [side for axis in range(len(mesh.shape)) for side in mesh.neighbours(gap, axis)]
        seeds = seeds & (gap <= np.nansum(np.abs(around - gap), axis=0) + 1e-7 * size)
    seeds &= mesh.largest_near(np.abs(found[-1]).max(axis=0)) > 0  # else there is no cost to circle at
    state = mesh.states().take(seeds)
    if not seeds.any():
        return state
    y, at_rest = map_lanes(functools.partial(seek_rest, model, typical), state, _cells(mesh, state), lanes=64)
    return state._replace(y=mesh.space.confine(y)).take(at_rest)
