"""The natural sizes of a model, which stand in for settings that the user never gives."""

import bisect
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hjbkit.control.sets import FEW_CONTROLS, BoxSet
from hjbkit.model.model import Model
from hjbkit.model.probing import landmarks, probe, scattered
from hjbkit.model.space import State
from hjbkit.runtime.settings import float64

HARDLY_DISCOUNTED = 0.05
"""A discount per window crossing below which the cost of going round in circles adds up."""
UNITS = 2.0 ** np.arange(-64, 65, 2)
"""The sizes that an unbounded control may turn out to have: from 5e-20 to 2e19."""
IDLE = 2.0**-512
"""A size at which no control does anything, even through a root."""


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
    least_discount: float
    """The lowest discount rate in the window."""
    discounted: bool
    """Whether the rate is positive wherever the state can go, beyond what sampling could miss."""


@float64
def scales(model: Model) -> Scales:
    state = scattered(model, model.space.sample(256))
    outputs = moving = probe(model, state)
    if not model.controls.bounded and _own_rate(model):  # then motion without the control is enough to go by
        moving = _in_unit(model, state, IDLE)
    paces = _paces(model, state, moving).max(axis=1)
    idle = _own_rate(model) or 1.0
    fastest = _median(paces.max(axis=0)) or idle
    slowest = min(filter(None, map(_median, paces)), default=idle)

    def centred(name: str, origin: float) -> np.ndarray:
        payoffs = outputs.get(name, np.zeros(0))
        return float(model.sign) * payoffs[np.isfinite(payoffs)] - origin

    rate = float(model.discount_rate)
    origin = float(model.origin)
    running = centred("running", rate * origin)
    lumps = np.hstack([centred(name, origin) for name in ["exit"] * model.traits.can_exit + ["stop", "final"]])
    return Scales(
        crossing_time=1 / fastest,
        longest_crossing=1 / slowest,
        payoff_size=float(np.abs(running).max(initial=0) + rate * np.abs(lumps).max(initial=0)),
        running_range=float(np.ptp(running)) if running.size else 0.0,
        switching_rate=float(np.nanmax(np.abs(moving.get("regimes", 0)))),
        least_discount=float(np.nanmin(outputs.get("discount_rate", rate))),
        discounted=_is_always_positive(model) if model.traits.varying_discount else rate > 0,
    )


def _is_always_positive(model: Model) -> bool:
    """A zero between the samples shows as a least rate that is small against the rate's range."""
    near = landmarks(model)
    rates = probe(model, near)["discount_rate"]
    far = [near._replace(y=model.space.magnified(near.y, factor)) for factor in (3, 30)]
    beyond = [probe(model, state)["discount_rate"] for state in far]
    return bool(np.nanmin(rates) > (np.nanmax(rates) - np.nanmin(rates)) / 20 and not np.any(np.less_equal(beyond, 0)))


def in_own_units(model: Model) -> Model:
    """With the typical size of a discount rate that varies, and with the unit of each unbounded control."""
    state = scattered(model, model.space.sample(256))
    if model.traits.varying_discount:
        model = replace(model, discount_rate=np.float64(_median(np.abs(probe(model, state)["discount_rate"]))))
    controls = model.controls
    if not isinstance(controls, BoxSet) or controls.bounded:
        return model
    idle = _in_unit(model, state, IDLE)
    unbounded = np.broadcast_to(~np.isfinite(idle["high"] - idle["low"]).all(axis=(1, 2)), controls.size)
    unit = np.ones((controls.size, 1))
    groups = np.eye(controls.size, dtype=bool) if controls.size <= FEW_CONTROLS else np.ones((1, controls.size), bool)
    for group in groups & unbounded:
        if group.any():
            unit[group] = _unit_of(group, model, state, idle)
    return replace(model, controls=replace(controls, unit=unit))


def _unit_of(group: np.ndarray, model: Model, state: State, idle: dict[str, np.ndarray]) -> float:
    """The least size at which these controls move the state as fast as the model's own rates do.

    With no discount and no horizon, it is the size at which they cost about as much as the state does.
    """
    rate = _own_rate(model) and max(_own_rate(model), _median(_paces(model, state, idle).max(axis=(0, 1))))

    def matters(size: float) -> bool:
        tried = _in_unit(model, state, np.where(group[:, None], size, IDLE))
        with np.errstate(invalid="ignore", over="ignore"):
            change = {name: tried[name] - idle[name] for name in tried}
            if not rate:
                return not np.nanmedian(np.abs(change["running"]).mean(axis=1)) < np.abs(idle["running"]).mean() / 3
            others = np.abs(change.get("regimes", 0) + change.get("discount_rate", 0))
            return not np.median(_paces(model, state, change).max(axis=(0, 1))) + np.median(others) < rate

    found = bisect.bisect_left(UNITS, True, key=matters)
    return UNITS[found] if 0 < found < len(UNITS) else 1.0


def _in_unit(model: Model, state: State, unit: np.ndarray | float) -> dict[str, np.ndarray]:
    assert isinstance(model.controls, BoxSet)
    controls = replace(model.controls, unit=unit * np.ones((model.controls.size, 1)))
    return probe(replace(model, controls=controls), state)


def _own_rate(model: Model) -> float:
    return float(model.discount_rate) or 1 / float(model.horizon)


def _paces(model: Model, state: State, outputs: dict[str, np.ndarray]) -> np.ndarray:
    """How often drift and noise cross the window, (d, controls, lanes)."""
    width = (model.space.stretch(state.y) * np.asarray(model.space.width))[:, None]
    paces = np.abs(outputs["drift"]) / width
    if model.traits.noisy:
        columns = outputs["diffusion"].reshape(model.space.dim, -1, *paces.shape[1:])
        paces = paces + 4 * np.sum(columns**2, axis=1) / width**2
    return paces


def _median(rates: np.ndarray) -> float:
    """Of those that are not zero, or as good as zero since only an idle control makes them."""
    moving = rates[np.isfinite(rates) & (rates > 1e-25)]
    return float(np.median(moving)) if moving.size else 0.0
