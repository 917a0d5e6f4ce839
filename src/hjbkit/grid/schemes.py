"""Which scheme takes which problem."""

import itertools
from typing import TypeAlias

import jax
import numpy as np

from hjbkit.arrays import Array
from hjbkit.grid.deterministic import SemiLagrangian
from hjbkit.grid.stochastic import UpwindScheme
from hjbkit.problem.model import Model
from hjbkit.problem.probing import probe
from hjbkit.process.scales import scales

Scheme: TypeAlias = SemiLagrangian | UpwindScheme


def scheme_for(model: Model) -> Scheme:
    """Held controls resolve the kinks and jumps of bang-bang motion far better than upwinding does."""
    if not any(map(model.has, ("diffusion", "regimes", "final", "stop rule"))):
        finite = _corner_model(model) if model.continuous else model
        if finite is not None:
            return SemiLagrangian(finite, scales(finite))
    return UpwindScheme(model, scales(model))


def _corner_model(model: Model) -> Model | None:
    """The model with its box's corners and centre as choices, if mixing those does as well as any control.

    That is so if the box is fixed, the drift is affine in the control, and the running payoff convex.
    """
    space, size = model.space, len(model.choices)
    inside = space.sample(128)
    state = space.in_all_regimes(
        np.hstack([inside, space.confine(9 * inside - 4 * space.window.sum(axis=0))])
    )
    tried = probe(model, state)
    low, high = (
        np.broadcast_to(tried[f"controls.{side}"][:, 0], (size, len(state.t))) for side in ("low", "high")
    )
    if model.polar or size > 3 or not np.isfinite([low, high]).all() or np.ptp([low, high], axis=2).any():
        return None
    sides = np.array(list(itertools.product((0, 1), repeat=size))).T
    corners = np.where(sides, high[:, :1], low[:, :1])
    at_corners = probe(model.with_choices(corners), state)
    shares = np.asarray(model.choices)[:, :, None]
    mixtures = np.where(sides[:, None], shares, 1 - shares).prod(axis=0)  # (trials, corners)

    def excess(name: str) -> Array:
        """Of each trial control over the mixture of corners that has the same mean."""
        with np.errstate(invalid="ignore"):
            size = np.abs(at_corners[name]).max(axis=1, keepdims=True) + 1e-300
            return (tried[name] - mixtures @ at_corners[name]) / size

    defined = np.isfinite(tried["drift"]).all(axis=(0, 1)) & np.isfinite(tried["running"]).all(axis=(0, 1))
    if not (
        np.all(np.abs(excess("drift")[..., defined]) < 1e-9)
        and np.all(float(model.sign) * excess("running")[..., defined] < 1e-9)
    ):
        return None
    return model.with_choices(jax.device_put(np.hstack([corners, corners.mean(axis=1, keepdims=True)])))
