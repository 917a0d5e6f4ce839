"""Whether the gradient of a path's return is a fair sample of the value's gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.model import Model
from hjbkit.model.probing import scattered
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, States, total
from hjbkit.runtime.compilation import compiled

SEGMENTS = 1024


def has_pathwise_gradients(model: Model) -> bool:
    """It is not if a small shift of the start can change the return by a jump, or change what is allowed."""
    space = model.space
    if model.traits.closed_loop or model.traits.moving_bounds or model.traits.has_boundaries:
        return False
    if model.functions.regimes and model.functions.regimes.uses:
        return False
    state = scattered(model, space.sample(SEGMENTS))
    return not _jumps(model, state, 0.02 * space.width * np.random.default_rng(0).uniform(-1, 1, state.y.shape))


@compiled
def _jumps(model: Model, state: State, moves: Array) -> Array:
    """Whether some function changes along a short segment by far more than any of its slopes explains."""
    model = model.at(state)
    u = model.trials(state.y)[-1]

    def outputs(y: States) -> Array:
        lumps = [payoff for name, payoff in model.lumps(y).items() if name != "exit"]
        rate = model.discount(y, u) + jnp.zeros(y.shape[-1])
        return jnp.vstack([model.drift(y, u), total(model.variance(y, u)), model.running(y, u), rate, *lumps])

    ends = jnp.stack([state.y, state.y + moves])
    values, slopes = jax.vmap(lambda y: jax.jvp(outputs, [y], [moves]))(ends)
    explained = jnp.abs(slopes).max(axis=0) + jnp.abs(slopes[0]).mean(axis=1, keepdims=True)
    unexplained = jnp.abs(values[1] - values[0] - slopes.mean(axis=0))
    return ~jnp.all(unexplained <= 1.5 * explained + 1e-9 * jnp.abs(values[0]))
