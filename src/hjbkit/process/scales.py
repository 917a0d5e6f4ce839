"""The natural sizes of a model, which stand in for settings that the user never gives."""

from typing import NamedTuple

import numpy as np

from hjbkit.arrays import float64
from hjbkit.problem.model import Model
from hjbkit.problem.probing import probe, scattered

HARDLY_DISCOUNTED = 0.05
"""A discount per window crossing below which the cost of going round in circles adds up."""


class Scales(NamedTuple):
    crossing_time: float
    """How long the state typically takes to cross the window along its fastest axis."""
    longest_crossing: float
    """The same along the slowest axis that moves."""
    payoff_size: float
    """The size of the running payoff in the window, or of other payoffs spread over 1 / discount_rate."""
    running_range: float
    """How much the running payoff varies in the window."""
    switching_rate: float


@float64
def scales(model: Model) -> Scales:
    space = model.space
    state = scattered(model, space.sample(256))
    outputs, width = probe(model, state), (space.stretch(state.y) * np.asarray(space.width))[:, None]
    pace = np.abs(outputs["drift"]) / width
    if model.has("diffusion"):
        columns = outputs["diffusion"].reshape(space.dim, -1, *pace.shape[1:])
        pace = pace + 4 * np.sum(columns**2, axis=1) / width**2
    pace, idle = pace.max(axis=1), float(model.discount_rate or 1 / model.horizon) or 1.0
    fastest = _median(pace.max(axis=0)) or idle
    slowest = min(filter(None, map(_median, pace)), default=idle)
    running, *lumps = (
        outputs[n][np.isfinite(outputs[n])] for n in ("running", "exit", "stop") if n in outputs
    )
    size = np.abs(running).max(initial=0) + float(model.discount_rate) * np.abs(np.hstack(lumps)).max(
        initial=0
    )
    switching = float(np.nanmax(np.abs(outputs.get("regimes", 0))))
    return Scales(
        1 / fastest, 1 / slowest, float(size), float(np.ptp(running)) if running.size else 0.0, switching
    )


def _median(pace: np.ndarray) -> float:
    moving = pace[np.isfinite(pace) & (pace > 0)]
    return float(np.median(moving)) if moving.size else 0.0
