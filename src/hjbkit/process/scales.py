"""The natural sizes of a model, which stand in for settings that the user never gives."""

from typing import NamedTuple

import numpy as np

from hjbkit.arrays import float64
from hjbkit.problem.model import Model
from hjbkit.problem.probing import probe


class Scales(NamedTuple):
    crossing_time: float
    """How long the state typically takes to cross the window along its fastest axis."""
    running_range: float
    """How much the running payoff varies in the window."""


@float64
def scales(model: Model) -> Scales:
    space = model.space
    y = space.sample(256)
    outputs = probe(model, y)
    speed = np.abs(outputs["drift"]).max(axis=1) / (space.stretch(y) * np.asarray(space.width))
    speed = speed.max(axis=0)
    moving = speed[np.isfinite(speed) & (speed > 0)]
    pace = np.median(moving) if moving.size else float(model.discount_rate) or 1.0
    running = outputs["running"][np.isfinite(outputs["running"])]
    return Scales(float(1 / pace), float(np.ptp(running)) if running.size else 0.0)
