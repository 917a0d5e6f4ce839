"""What a network sees of a state."""

import jax.numpy as jnp
import numpy as np

from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array


def count_inputs(space: Space, timed: bool) -> int:
    return space.dim + int(space.faces("periodic")[0].sum()) + timed + space.regimes * (space.regimes > 1)


def network_inputs(space: Space, horizon: Array | None, state: State, centre: Array, half_width: Array) -> Array:
    """(inputs, lanes)"""
    periodic = space.faces("periodic")[0]
    inputs = [(state.y - centre) / half_width]
    if periodic.any():
        angles = 2 * np.pi * (state.y - space.window[0]) / space.width
        inputs = [jnp.where(periodic, jnp.cos(angles), inputs[0]), jnp.sin(angles)[periodic[:, 0]]]
    if horizon is not None:  # a value changes fastest just before it
        inputs.append(2 * jnp.sqrt(1.02 - state.t / horizon) - 1.15)
    if space.regimes > 1:
        inputs.append(np.arange(space.regimes)[:, None] == state.regime)
    return jnp.vstack(inputs)
