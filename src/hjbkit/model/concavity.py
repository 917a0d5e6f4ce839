"""Spotting the models whose best control Newton's method finds, at a fraction of a global search's cost."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.model import Model
from hjbkit.model.probing import scattered
from hjbkit.model.space import State
from hjbkit.problem.controls import FEW_CONTROLS
from hjbkit.runtime.arrays import Array, compiled


def with_fastest_search(model: Model) -> Model:
    """Marks a model whose drift is affine in the control, and whose running payoff is smooth and concave in it."""
    steered = {name for name, function in model.functions.items() if "u" in function.uses}
    if not model.continuous or len(model.choices) > FEW_CONTROLS or steered - {"drift", "running"}:
        return model
    state = scattered(model, model.space.sample(32))
    for size in 10.0 ** np.arange(-6, 7, 1.5) if model.unbounded else np.ones(1):
        rows = np.asarray(_along_segments(replace(model, trial_size=size), state))
        if not np.isfinite(rows).all():
            return model
        bends, rounding = np.diff(rows, 2, axis=0), 1e-11 * np.abs(rows).max(axis=0)
        bends = np.where(np.abs(bends) > rounding, bends, 0)
        drift, running = bends[:, :, :-1], bends[:, :, -1]
        kinked = -running[2:-2] > -4 * (running[:-4] + running[4:]) + 10 * rounding[:, -1]
        if drift.any() or (running > 0).any() or kinked.any():
            return model
    return replace(model, concave=True, control_set="ball" if model.polar else model.control_set)


@compiled
def _along_segments(model: Model, state: State) -> Array:
    """The drift and the running payoff between pairs of trial controls, (points, pairs, d + 1, lanes)."""
    model, y = model.at(state), state.y
    ends = model.trials(y)
    between = jnp.linspace(ends, jnp.roll(ends, 1, axis=0), 41)
    return jax.vmap(jax.vmap(lambda u: jnp.vstack([model.drift(y, u), model.running(y, u)])))(between)
