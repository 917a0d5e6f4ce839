"""The last moments before an exit, which the model decides better than the network can.

There a value often has a sharp ridge. If the network puts it slightly off, the greedy policy arrives too fast,
or hovers just short of the goal for ever.
"""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import flow, has_ended, locate, time_past_event
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.neural.units import Units
from hjbkit.runtime.arrays import Array, first_largest

IMMINENT = 0.1
"""In time scales, how near an end must be to be worth a small loss."""
SMALL_LOSS = 0.2
"""In standard deviations of the value."""


def has_endgame(model: Model) -> bool:
    return (
        model.can_exit and model.is_steered and model.control_set in ("choices", "box") and not model.random
    )


def with_endgame(model: Model, state: State, greedy: Array, value: Array, units: Units) -> Array:
    """The control that ends the process best if it is held, where that matches the value; else `greedy`."""
    model, y, lanes = model.at(state), state.y, np.arange(len(value))
    controls = jnp.stack([greedy, *model.bounds(y)]) if model.continuous else model.trials(y)
    count, u = len(controls), jnp.hstack(controls)
    starts = jax.tree.map(lambda field: jnp.tile(field, count), state)
    tiled, reach = model.at(starts), jnp.minimum(units.foresight * units.time_scale, model.horizon - starts.t)
    bound = time_past_event(tiled, starts.y, *flow(tiled, starts.y, u, reach))

    def decide() -> Array:
        arc, event = locate(tiled, starts.y, u, bound, precision=1e-3)
        payoff = tiled.later(arc.duration).payoff("exit", arc.end, nodes=32)
        worth = jnp.where(
            has_ended(event),
            arc.reward + jnp.exp(-model.discount_rate * arc.duration) * payoff,
            -jnp.inf,
        )
        worth, durations = (
            jnp.nan_to_num(worth, nan=-jnp.inf).reshape(count, -1),
            arc.duration.reshape(count, -1),
        )
        best = first_largest(worth)
        # Only where waiting costs something can hovering do harm.
        hurried = (durations[best, lanes] < IMMINENT * units.time_scale) & (
            model.discount_rate * value > model.running(y, greedy)
        )
        good = worth[best, lanes] >= value - SMALL_LOSS * units.scale * hurried
        return jnp.where(good, controls[best, :, lanes].T, greedy)

    return jax.lax.cond(jnp.any(bound > 0), decide, lambda: greedy)
