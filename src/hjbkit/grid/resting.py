"""Where an undiscounted chain may stay for ever at no payoff, and so may quit with nothing."""

import functools
from dataclasses import replace

import jax
import numpy as np

from hjbkit.arrays import map_lanes
from hjbkit.grid.chain import Chain
from hjbkit.grid.fixed_point import survivors
from hjbkit.problem.model import Model
from hjbkit.process.rest import rates_by_choice, seek_rest

_rates = jax.jit(rates_by_choice)


def allow_resting(model: Model, chain: Chain, free: np.ndarray) -> None:
    """Let the chain quit where it can idle. `free` marks the nodes outside the target and the obstacle."""
    lattice = chain.lattice
    y = lattice.nodes()
    cell = np.broadcast_to(lattice.cell(y), y.shape)
    rates = np.nan_to_num(map_lanes(functools.partial(_rates, model), y, cell, lanes=2048))
    in_window = np.abs(rates).reshape(*rates.shape[:2], *lattice.shape)[(..., *lattice.window)]
    typical = np.array([np.median(row[row > 0]) if row.any() else 1.0 for row in in_window])

    resting = np.zeros(chain.size, bool)
    costless = (np.abs(rates[-1]) <= 1e-13 * typical[-1]).any(axis=0)
    if costless.any():
        negligible = 1e-13 * np.median(np.abs(chain.reward[::7, 0]).clip(max=1e300))
        idle = np.where(np.abs(chain.reward) <= negligible, 0, -np.inf)
        resting = survivors(replace(chain, reward=idle, quit=np.full(chain.size, -np.inf)), free & costless)

    # A point of rest between nodes would be circled at a small cost for ever.
    seeds = np.flatnonzero(_near_zero(rates, lattice.shape) & free & ~resting)
    if seeds.size:
        seek = functools.partial(seek_rest, model, typical)
        y, at_rest = map_lanes(seek, y[:, seeds], cell[:, seeds], lanes=64)
        y = lattice.space.confine(y[:, at_rest])
        resting[lattice.nearest(y)] = True
        _stop_circling(chain, np.unique(lattice.nearest(y)), rates[-1])
    np.maximum(chain.quit, 0, out=chain.quit, where=resting & free)


def _near_zero(rates: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Nodes at which each rate is no further from zero than it varies to the next nodes."""
    near = np.ones(shape, bool)
    for rate in rates[::-1].clip(-1e150, 1e150):
        distance = np.maximum(rate.min(axis=0), -rate.max(axis=0)).clip(min=0).reshape(shape)
        near &= distance <= sum(
            np.abs(np.roll(distance, s, k) - distance) for k in range(len(shape)) for s in (-1, 1)
        )
        if not near.any():
            break
    return near.reshape(-1)


def _stop_circling(chain: Chain, nodes: np.ndarray, running: np.ndarray) -> None:
    """Forbid the moves of a point of rest that only hop to the next nodes, if those seem to pay.

    Such a loop gains a little on every turn, though the true path has come to a halt.
    """
    successor = np.where(chain.weight[nodes] > 0, chain.successor[nodes], nodes[:, None, None])
    lattice = chain.lattice
    hops = lattice.unravel(successor.reshape(-1)) - lattice.unravel(np.repeat(nodes, successor[0:1].size))
    local = (np.abs(hops).max(axis=0, initial=0) <= 1).reshape(successor.shape).all(axis=2)
    paying = (running.max(axis=0)[successor] > 0).any(axis=2) & (chain.weight[nodes].sum(axis=2) > 0)
    chain.reward[nodes] = np.where(local & paying, -np.inf, chain.reward[nodes])
    chain.reward[nodes] = np.where(chain.reward[nodes] == np.inf, -np.inf, chain.reward[nodes])
