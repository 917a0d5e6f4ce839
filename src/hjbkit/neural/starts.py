"""Where training paths start."""

import jax
import jax.numpy as jnp

from hjbkit.dynamics.guided import Tempo
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, select

ON_FACES = 0.15
GOING_ON = 0.25
LEASH = 20
"""How many window widths away a path is still followed."""


def fresh_starts(model: Model, lanes: int, key: Array) -> State:
    """States of the window: most of them uniform, some on its faces, and some at every distance from its centre."""
    space = model.space
    inside_key, rest_key = jax.random.split(key)
    inside = jax.random.uniform(inside_key, (space.dim, lanes), jnp.float32, -1, 1).astype(float)
    kind, axis, reach, time, regime = jax.random.uniform(rest_key, (5, lanes))
    on_face = jnp.where(jnp.arange(space.dim)[:, None] == (axis * space.dim).astype(int), jnp.sign(inside), inside)
    # In many dimensions, uniform points all lie near the faces.
    inner = kind > 1 - min(0.4, 0.05 * (space.dim - 1))
    spot = jnp.where(kind < ON_FACES, on_face, jnp.where(inner, reach * on_face, inside))
    y = jnp.where(spot == 1, space.window[1], space.window[0] + space.width * (spot + 1) / 2)
    t = model.horizon * (1 - jnp.minimum(1.15 * time, 1) ** 1.5) if model.traits.timed else 0 * time
    return State(y, t, (regime * space.regimes).astype(int))


def next_starts(model: Model, starts: State, ends: State, tempo: Tempo, steps: int, key: Array) -> State:
    """Some paths go on, above all those that have left the window, so that the network is right where they go."""
    space = model.space
    lanes = len(ends.t)
    fresh_key, draw_key = jax.random.split(key)
    elapsed = steps * tempo.share * tempo.time_scale
    place = jnp.arange(lanes) / lanes
    near = (jnp.abs(ends.y - space.window[0]) < LEASH * space.width).all(axis=0)
    counts = jax.random.uniform(draw_key, (lanes,)) < jnp.exp(-model.discount_rate * elapsed / 2) * 0.97
    goes_on = near & counts & ((place < GOING_ON) | ((place < 0.5) & ~space.holds(ends.y)))
    if not (model.traits.random or model.traits.timed):  # paths that pile up at one state would outvote all around it
        goes_on &= jnp.abs((ends.y - starts.y) / space.width).max(axis=0) > 0.05 * steps * tempo.share
    return select(goes_on, ends, fresh_starts(model, lanes, fresh_key))
