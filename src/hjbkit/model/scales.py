"""The natural sizes of a model, which stand in for settings that the user never gives."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.space import State
from hjbkit.runtime.arrays import float64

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
    outputs = _probe_in_own_units(model, state)
    width = (space.stretch(state.y) * np.asarray(space.width))[:, None]
    pace = np.abs(outputs["drift"]) / width
    if model.has("diffusion"):
        columns = outputs["diffusion"].reshape(space.dim, -1, *pace.shape[1:])
        pace = pace + 4 * np.sum(columns**2, axis=1) / width**2
    pace, idle = pace.max(axis=1), float(model.discount_rate) or 1 / float(model.horizon) or 1.0
    fastest = _median(pace.max(axis=0)) or idle
    slowest = min(filter(None, map(_median, pace)), default=idle)
    running, *lumps = (
        outputs[n][np.isfinite(outputs[n])] for n in ("running", "exit", "stop", "final") if n in outputs
    )
    size = np.abs(running).max(initial=0) + float(model.discount_rate) * np.abs(np.hstack(lumps)).max(
        initial=0
    )
    switching = float(np.nanmax(np.abs(outputs.get("regimes", 0))))
    return Scales(
        1 / fastest, 1 / slowest, float(size), float(np.ptp(running)) if running.size else 0.0, switching
    )


def _probe_in_own_units(model: Model, state: State) -> dict[str, np.ndarray]:
    """An unbounded control has no size of its own, and its units must not matter."""
    outputs = probe(model, state)
    if not model.continuous or all(
        np.isfinite(outputs[f"controls.{side}"]).all() for side in ("low", "high")
    ):
        return outputs

    def sized(size: float) -> dict[str, np.ndarray]:
        return probe(replace(model, trial_size=np.float64(size)), state)

    idle = sized(1e-40)
    if model.discount_rate or model.has("final"):  # then motion without the control is enough to go by
        return idle | {"running": outputs["running"]}
    for size in 10.0 ** np.arange(-12, 13):  # the control is worth as much effort as the state costs
        tried = sized(size)
        if np.abs(tried["running"] - idle["running"]).mean() >= np.abs(idle["running"]).mean() / 3 > 0:
            return tried
    return outputs


def _median(pace: np.ndarray) -> float:
    moving = pace[np.isfinite(pace) & (pace > 1e-25)]
    return float(np.median(moving)) if moving.size else 0.0
