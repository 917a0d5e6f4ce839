"""Spotting the models whose best control Newton's method finds, at a fraction of a global search's cost."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.control.sets import FEW_CONTROLS, BoxSet, FiniteSet
from hjbkit.model.model import Model
from hjbkit.model.probing import scattered
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.compilation import compiled


def with_fastest_search(model: Model) -> Model:
    """Marks a model whose drift is affine in the control, and whose running payoff is smooth and concave in it."""
    controls = model.controls
    steered = set(filter(model.is_steering, model.functions.present()))
    if isinstance(controls, FiniteSet) or controls.size > FEW_CONTROLS or steered - {"drift", "running"}:
        return model
    state = scattered(model, model.space.sample(32))
    sized = [controls]
    if isinstance(controls, BoxSet) and not controls.bounded:
        sized = [replace(controls, unit=size * controls.unit) for size in 10.0 ** np.arange(-6, 7, 1.5)]
    if all(_is_concave(np.asarray(_along_segments(replace(model, controls=each), state))) for each in sized):
        return replace(model, controls=replace(controls, concave=True))
    return model


def _is_concave(rows: np.ndarray) -> bool:
    if not np.isfinite(rows).all():
        return False
    bends = np.diff(rows, 2, axis=0)
    rounding = 1e-11 * np.abs(rows).max(axis=0)
    bends = np.where(np.abs(bends) > rounding, bends, 0)
    drift = bends[:, :, :-1]
    running = bends[:, :, -1]
    kinked = -running[2:-2] > -4 * (running[:-4] + running[4:]) + 10 * rounding[:, -1]
    return not (drift.any() or (running > 0).any() or kinked.any())


@compiled
def _along_segments(model: Model, state: State) -> Array:
    """The drift and the running payoff between pairs of trial controls, (points, pairs, d + 1, lanes)."""
    model = model.at(state)
    y = state.y
    ends = model.trials(y)
    between = jnp.linspace(ends, jnp.roll(ends, 1, axis=0), 41)
    return jax.vmap(jax.vmap(lambda u: jnp.vstack([model.drift(y, u), model.running(y, u)])))(between)
