"""The last moments before an exit, which the model decides better than the network can.

There a value often has a sharp ridge. If the network puts it slightly off, the greedy policy arrives too fast,
or hovers just short of the goal for ever.
"""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.control.sets import BoxSet, FiniteSet
from hjbkit.dynamics.events import conclude, has_exited, sampled_mean
from hjbkit.dynamics.integrators.runge_kutta import flow, flow_to_event
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Reals, first_largest

IMMINENT = 0.1
"""In time scales, how near an end must be to be worth a small loss."""
SMALL_LOSS = 0.2
"""In standard deviations of the value."""


def has_endgame(model: Model) -> bool:
    simple = isinstance(model.controls, FiniteSet | BoxSet) and model.controls.bounded
    return model.traits.can_exit and model.traits.steered and simple and not model.traits.random


def with_endgame(
    model: Model, state: State, greedy: Controls, value: Reals, reach: Array, time_scale: Array, value_scale: Array
) -> Controls:
    """The control that ends the process best if it is held for the time `reach`, where that matches the value."""
    model = model.at(state)
    y = state.y
    lanes = np.arange(len(value))
    allowed = model.control_set(y)
    controls = model.trials(y)
    if isinstance(allowed, BoxSet):
        controls = jnp.stack([greedy, *map(allowed.control_at, allowed.box(len(value)))])
    count = len(controls)
    u = jnp.hstack(controls)
    starts = jax.tree.map(lambda field: jnp.tile(field, count), state)
    tiled = model.at(starts)
    reach = jnp.minimum(reach, model.horizon - starts.t)
    time = reach * flow(tiled, starts.y, u, reach).share_past_event(tiled, starts.y)

    def decide() -> Controls:
        ending = conclude(tiled, *flow_to_event(tiled, starts.y, u, time, precision=1e-3), starts.regime, sampled_mean)
        worth = jnp.where(has_exited(ending.event) & ~jnp.isnan(ending.reward), ending.reward, -jnp.inf)
        worth = worth.reshape(count, -1)
        best = first_largest(worth)
        # Only where waiting costs something can hovering do harm.
        hurried = ending.duration.reshape(count, -1)[best, lanes] < IMMINENT * time_scale
        hurried &= model.discount(y, greedy) * value > model.running(y, greedy)
        good = worth[best, lanes] >= value - SMALL_LOSS * value_scale * hurried
        return jnp.where(good, controls[best, :, lanes].T, greedy)

    return jax.lax.cond(jnp.any(time > 0), decide, lambda: greedy)
