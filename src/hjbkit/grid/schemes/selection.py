"""Which scheme takes which problem."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from hjbkit.grid.schemes.semi_lagrangian.scheme import SemiLagrangian
from hjbkit.grid.schemes.upwind.scheme import UpwindScheme
from hjbkit.model.model import Model
from hjbkit.model.probing import probe
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import spread_points

type Scheme = SemiLagrangian | UpwindScheme


def scheme_for(model: Model) -> Scheme:
    """Held controls resolve jumps and the reach of constraints far better than upwinding does."""
    if any(map(model.has, ("diffusion", "regimes", "final", "stop rule"))):
        return UpwindScheme(model, scales(model))
    if not model.continuous:
        return SemiLagrangian(model, scales(model))
    space, size = model.space, len(model.choices)
    if size > 3 or not np.isfinite(probe(model, State.of(space.sample(1)))["controls.high"]).all():
        return UpwindScheme(model, scales(model))
    inside = space.sample(128)
    state = State.of(np.hstack([inside, space.magnified(inside, 9)]))
    # So many controls are tried that no hill which the maximiser would find is missed.
    dense = replace(model, choices=0.005 + 0.99 * spread_points(size, 96))
    tried = probe(dense, state)
    box = np.array(
        [np.broadcast_to(tried[f"controls.{side}"][:, 0], (size, 256)) for side in ("low", "high")]
    )
    if np.isfinite(box).all() and not np.ptp(box, axis=2).any():
        corners = _control_grid(model, box[..., 0], 2)
        if model.control_set not in ("polar", "ball") and _corners_suffice(dense, state, tried, corners):
            finite = model.with_choices(np.hstack([corners, corners.mean(axis=1, keepdims=True)]))
            return SemiLagrangian(finite, scales(finite))
        if _must_brake(model, state, _control_grid(model, box[..., 0], 9)):
            return SemiLagrangian(
                model, scales(model), functools.partial(_control_grid_for, model, box[..., 0])
            )
    return UpwindScheme(model, scales(model))


def _control_grid(model: Model, box: np.ndarray, count: int) -> np.ndarray:
    """Controls (m, many) on `count` points a side. A ball gets more directions and fewer lengths."""
    lines = list(np.linspace(box[0], box[1], count).T)
    if model.polar:
        angles = np.tan(np.linspace(-np.pi, np.pi, 4 * (count // 2 + 1), endpoint=False) / 4)
        lines = [*[angles] * (len(lines) - 1), np.linspace(0, box[1, -1], count // 3 + 2)]
    points = np.array(list(itertools.product(*lines))).T
    return np.unique(np.asarray(model.from_box(points)).round(14), axis=1) if model.polar else points


def _control_grid_for(model: Model, box: np.ndarray, cells: int) -> np.ndarray:
    """A mesh that is refined with the grid, so that the error estimate covers it."""
    return _control_grid(model, box, 2 * max(1, round(0.75 * cells ** (1 / (1 + len(box.T))))) + 1)


def _corners_suffice(model: Model, state: State, tried: dict[str, np.ndarray], corners: np.ndarray) -> bool:
    """They do if the drift is affine in the control and the running payoff convex, as mixtures count."""
    at_corners = probe(model.with_choices(corners), state)
    shares, high = np.asarray(model.choices)[:, :, None], corners > corners[:, :1]
    mixtures = np.where(high[:, None], shares, 1 - shares).prod(axis=0)  # (trials, corners)
    mixtures /= mixtures.sum(axis=1, keepdims=True)
    defined = np.isfinite(tried["drift"]).all(axis=(0, 1)) & np.isfinite(tried["running"]).all(axis=(0, 1))

    def excess(name: str) -> np.ndarray:
        """Of each trial control over the mixture of corners that has the same mean."""
        with np.errstate(invalid="ignore"):
            size = np.abs(at_corners[name]).max(axis=1, keepdims=True) + 1e-300
            return ((tried[name] - mixtures @ at_corners[name]) / size)[..., defined]

    return bool(
        np.all(np.abs(excess("drift")) < 1e-9) and np.all(float(model.sign) * excess("running") < 1e-9)
    )


def _must_brake(model: Model, state: State, controls: np.ndarray) -> bool:
    """Whether the state can be carried towards a constraint whatever the control, as by inertia."""
    space = model.space
    drift = probe(model.with_choices(controls), state)["drift"][..., : len(state.t) // 2]
    carried = np.stack([(drift < 0).all(axis=1), (drift > 0).all(axis=1)])
    y = state.y[:, : len(state.t) // 2]
    near = np.abs(y - np.asarray(space.window)) < 0.15 * np.asarray(space.width)
    return space.dim > 1 and bool(
        np.any(carried & ((space.faces("constrain") & near) | model.has("obstacle")))
    )
