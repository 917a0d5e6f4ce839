"""Which scheme takes which problem."""

import functools
import itertools

import jax
import numpy as np

from hjbkit.control.sets import BallSet, BoxSet
from hjbkit.dynamics.turnpikes import turnpikes
from hjbkit.errors import ProblemError
from hjbkit.grid.schemes.semi_lagrangian.scheme import SemiLagrangian
from hjbkit.grid.schemes.upwind.scheme import UpwindScheme
from hjbkit.model.model import Model
from hjbkit.model.probing import probe
from hjbkit.model.scales import Scales, scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import TINY, spread_points

type Scheme = SemiLagrangian | UpwindScheme

SCHEMES = ("semi-lagrangian", "upwind")
MOST_GRIDDED = 3
"""Continuous controls that a grid of choices can stand for."""


def scheme_for(model: Model, wanted: str | None = None) -> Scheme:
    """Held controls resolve jumps and the reach of constraints far better than upwinding does."""
    sizes = scales(model)
    obstacle = _against_holding(model, sizes)
    if wanted == "semi-lagrangian" and obstacle:
        raise ProblemError(f"The semi-Lagrangian scheme does not take {obstacle}. Leave `scheme` out.")
    if wanted != "upwind" and not obstacle:
        if not model.traits.continuous_controls:
            return SemiLagrangian(model, sizes, turnpikes(model, sizes))
        box = _fixed_box(model)
        corners = _control_grid(model, box, 2)
        if isinstance(model.controls, BoxSet) and _corners_suffice(model, corners):
            finite = model.with_choices(np.hstack([corners, corners.mean(axis=1, keepdims=True)]))
            return SemiLagrangian(finite, scales(finite), turnpikes(finite, sizes))
        if wanted or _is_carried_along(model.with_choices(_control_grid(model, box, 9))):
            return SemiLagrangian(
                model, sizes, turnpikes(model, sizes), functools.partial(_control_grid_for, model, box)
            )
    return UpwindScheme(model, sizes, turnpikes(model, sizes))


def _against_holding(model: Model, sizes: Scales) -> str:
    """What in the model rules the semi-Lagrangian scheme out, if anything does."""
    traits = model.traits
    reasons = {
        "noise": traits.noisy,
        "regimes": traits.switching,
        "a horizon": traits.timed,
        "a given stopping rule": traits.stop_rule,
        "a discount rate that varies and may not always be positive": traits.varying_discount and not sizes.discounted,
        f"more than {MOST_GRIDDED} continuous controls": traits.continuous_controls
        and model.controls.size > MOST_GRIDDED,
        "bounds that move or are infinite": traits.continuous_controls
        and (traits.moving_bounds or not np.isfinite(_fixed_box(model)).all()),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _fixed_box(model: Model) -> np.ndarray:
    """The low and the high corner, (2, m)."""
    if isinstance(model.controls, BallSet):
        return np.outer([-1, 1], jax.device_get(model.controls).polar_corner())
    outputs = probe(model, State.of(model.space.sample(1)))
    return np.array([np.broadcast_to(outputs[side][:, 0, 0], model.controls.size) for side in ("low", "high")])


def _control_grid(model: Model, box: np.ndarray, count: int) -> np.ndarray:
    """Controls (m, many) on `count` points a side. A ball gets more directions and fewer lengths."""
    lines = list(np.linspace(box[0], box[1], count).T)
    if not isinstance(model.controls, BallSet):
        return np.array(list(itertools.product(*lines))).T
    angles = np.tan(np.linspace(-np.pi, np.pi, 4 * (count // 2 + 1), endpoint=False) / 4)
    points = itertools.product(*[angles] * (len(lines) - 1), np.linspace(0, 1, count // 3 + 2))
    return box[1, -1] * np.unique(model.controls.control_at(np.array(list(points)).T).round(14), axis=1)


def _control_grid_for(model: Model, box: np.ndarray, cells: int) -> np.ndarray:
    """One that is refined with the mesh, so that the error estimate covers it."""
    return _control_grid(model, box, 2 * max(1, round(0.75 * cells ** (1 / (1 + len(box.T))))) + 1)


def _corners_suffice(model: Model, corners: np.ndarray) -> bool:
    """They do if the drift is affine in the control and the running payoff convex, as mixtures count.

    The traced functions mostly prove that. Where they do not, so many controls are tried that no hill which the
    maximiser would find is missed.
    """
    if model.is_steering("discount_rate"):
        return False
    if model.traits.affine_drift and model.functions.running.degree <= 1:
        return True
    inside = model.space.sample(128)
    state = State.of(np.hstack([inside, model.space.magnified(inside, 9)]))
    shares = 0.005 + 0.99 * spread_points(len(corners), 96)
    tried = probe(model.with_choices(corners[:, :1] + shares * np.ptp(corners, axis=1, keepdims=True)), state)
    at_corners = probe(model.with_choices(corners), state)
    is_high = corners > corners[:, :1]
    mixtures = np.where(is_high[:, None], shares[..., None], 1 - shares[..., None]).prod(axis=0)  # (trials, corners)
    mixtures /= mixtures.sum(axis=1, keepdims=True)
    defined = np.isfinite(tried["drift"]).all(axis=(0, 1)) & np.isfinite(tried["running"]).all(axis=(0, 1))

    def excess(name: str) -> np.ndarray:
        """Of each trial control over the mixture of corners that has the same mean, in units of the rounding."""
        with np.errstate(invalid="ignore"):
            rounding = 1e-13 * np.abs(at_corners[name]).max(axis=1, keepdims=True) + TINY
            rounding += 1e-9 * np.ptp(tried[name], axis=1, keepdims=True)
            return ((tried[name] - mixtures @ at_corners[name]) / rounding)[..., defined]

    return bool(np.all(np.abs(excess("drift")) < 1) and np.all(float(model.sign) * excess("running") < 1))


def _is_carried_along(model: Model) -> bool:
    """Whether the state moves on whatever the control, as by inertia or a current, where that can make it fail.

    It fails by breaking a constraint or, with no discount, by missing the target for ever.
    """
    space = model.space
    y = space.sample(128)
    drift = probe(model, State.of(y))["drift"]
    carried = np.stack([(drift < 0).all(axis=1), (drift > 0).all(axis=1)])
    near = np.abs(y - np.asarray(space.window)) < 0.15 * np.asarray(space.width)
    anywhere = model.traits.obstacle or (model.traits.target and not model.discount_rate)
    return space.dim > 1 and bool(np.any(carried & ((space.faces("constrain") & near) | anywhere)))
