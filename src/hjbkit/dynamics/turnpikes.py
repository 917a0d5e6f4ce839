"""Turnpikes: the steady states that pay more than those around them.

Optimal paths may stay at one for most of the time. A scheme that misses it by the distance d then errs by the
payoff's change over d, divided by the discount rate, and meshes that share the nearest node all err alike.
"""

import functools
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from hjbkit.dynamics.rest import seek_steady_state
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.scales import Scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Reals, States, spread_points
from hjbkit.runtime.batching import map_lanes

MOST, CLOUD = 4, 64
"""Turnpikes, and states that are tried around each at a time."""
LOCATED = 1e-11
"""In window widths."""
FAINT = 0.01
"""Noise that makes less than this share of the motion may hide between two nodes."""


class Turnpikes(NamedTuple):
    y: States  # the best first
    running: Reals


def turnpikes(model: Model, sizes: Scales) -> Turnpikes:
    space = model.space
    width = np.asarray(space.width)
    if not _may_have_any(model, sizes):
        return Turnpikes(np.zeros((space.dim, 0)), np.zeros(0))
    speed = width[:, 0] / sizes.crossing_time

    def steady(y: States, radius: float) -> tuple[States, Reals]:
        seek = functools.partial(seek_steady_state, model, speed)
        return map_lanes(seek, State.of(y), radius * width + 0 * y, lanes=MOST * CLOUD)

    inside = space.sample(MOST * CLOUD)
    radius = 6 / (MOST * CLOUD) ** (1 / space.dim) / space.dim  # two gaps of the wider sample, if that has room
    y, running = steady(np.hstack([inside, space.magnified(inside, 3)]), radius)
    peaks = _peaks(y / width, running, radius)
    y = y[:, peaks]
    running = running[peaks]
    offsets = width * (2 * spread_points(space.dim, CLOUD) - 1)
    while peaks and radius > LOCATED:
        around = (y[..., None] + radius * offsets[:, None]).reshape(space.dim, -1)
        y, running = _best_of(y, running, *steady(around, radius))
        radius /= max(2, CLOUD ** (1 / space.dim) / 8)
    if peaks:  # a smooth peak is only known to the root of the precision, so a round place gets the doubt
        low = np.asarray(space.window[0])
        round_y, round_running = steady(low + width * np.round((y - low) / width * 1024) / 1024, LOCATED)
        slack = 4 * np.finfo(float).eps * (np.abs(running) + sizes.running_range)
        y = np.where(round_running >= running - slack, round_y, y)
    return Turnpikes(y, running)


def _may_have_any(model: Model, sizes: Scales) -> bool:
    """Not if the state does not pay, if it pays most on a whole plateau, or if it cannot stay put."""
    if "x" not in model.functions.running.uses or model.traits.time_varying or model.traits.closed_loop:
        return False
    state = scattered(model, model.space.sample(MOST * CLOUD))
    outputs = probe(model, state)
    best = np.fmax.reduce(float(model.sign) * outputs["running"][0], axis=0)
    if np.mean(best == np.fmax.reduce(best)) > 1 / CLOUD:
        return False
    if not model.traits.noisy:
        return True
    width = model.space.stretch(state.y) * np.asarray(model.space.width)
    shakes = outputs["diffusion"].reshape(model.space.dim, -1, len(state.t)) / width[:, None]
    return bool(4 * np.median(np.abs(shakes).max(axis=(0, 1))) ** 2 * sizes.crossing_time < FAINT)


def _peaks(y: States, running: Reals, radius: float) -> list[int]:
    """The best few states that have no better one within the radius."""
    order = np.argsort(-running, kind="stable")[: np.sum(running > -np.inf)]
    pairs = KDTree(y.T[order]).query_pairs(radius, p=np.inf, output_type="ndarray")
    return np.delete(order, pairs.max(axis=1))[:MOST].tolist()


def _best_of(y: States, running: Reals, tried: States, payoffs: Reals) -> tuple[States, Reals]:
    payoffs = payoffs.reshape(len(running), CLOUD)
    best = payoffs.argmax(axis=1) + CLOUD * np.arange(len(running))
    better = payoffs.flat[best] > running
    return np.where(better, tried[:, best], y), np.where(better, payoffs.flat[best], running)
