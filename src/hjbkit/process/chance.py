"""What chance adds to a step: Brownian motion, the boundaries that it meets unseen, and regime switches."""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, select
from hjbkit.problem.model import Model
from hjbkit.process.step import Arc, Event


def push(noise: Array, dt: Array, key: Array) -> Array:
    """A step's Brownian increment, as a velocity that is held through the step."""
    draws = jax.random.normal(key, (len(noise), 1, noise.shape[-1]))
    return sum(noise * draws) * jnp.where(dt > 0, jax.lax.rsqrt(dt), 0)


def bridge(model: Model, y: Array, noise: Array, arc: Arc, key: Array) -> tuple[Arc, Array]:
    """Account for the walls, exits and target that a path from `y` touches between the ends of `arc`.

    The least distance of a Brownian bridge from a flat boundary has a closed-form law, and is drawn.
    """
    space, end = model.space, arc.end
    faces = np.argwhere(space.faces("exit") | space.faces("reflect"))[:, :2]
    depths = jax.random.exponential(key, (len(faces) + 1, y.shape[-1]))

    def least(first: Array, last: Array, across: Array, depth: Array) -> Array:
        return (first + last - jnp.sqrt((last - first) ** 2 + 2 * sum(across**2) * arc.duration * depth)) / 2

    event, contact = jnp.zeros(y.shape[-1], int), (y + end) / 2
    for (side, axis), depth in zip(faces, depths, strict=False):
        face, inward = space.window[side, axis], 1 - 2 * side
        gap = least(inward * (y[axis] - face), inward * (arc.end[axis] - face), noise[:, axis], depth)
        if space.ends[axis][side] == "reflect":
            end = end.at[axis].add(inward * jnp.maximum(-gap, 0))
        else:
            crossed = (gap < 0) & (event == 0)
            event = jnp.where(crossed, Event.EXIT.value, event)
            contact = contact.at[axis].set(jnp.where(crossed, face, contact[axis]))
    if model.has("target"):
        level, pull_back = jax.vjp(lambda y: model.level("target", y), y)
        (slope,) = pull_back(jnp.ones_like(level))
        across = (noise * slope).sum(axis=1)
        crossed = least(level, model.later(arc.duration).level("target", arc.end), across, depths[-1]) < 0
        event, touch = jnp.where(crossed, Event.TARGET.value, event), y
        for _ in range(3):  # Newton steps that overshoot, as the payoff need only be defined inside
            level, pull_back = jax.vjp(lambda y: model.level("target", y), touch)
            across = (noise * pull_back(jnp.ones_like(level))[0]).sum(axis=1)
            way = sum(noise * across[:, None]) / sum(across**2)  # the likeliest way there
            touch = touch - jnp.where(level > 0, 1.05 * level * way, 0)
        contact = jnp.where(crossed, touch, contact)
    cut = Arc(contact, arc.duration / 2, arc.reward / 2, arc.margin)
    return select(event > 0, cut, arc._replace(end=end)), event


def next_regime(model: Model, y: Array, u: Array, dt: Array, key: Array) -> Array:
    """The regime after `dt`. The chances are exact for two regimes, and of first order for more."""
    rates, generator = model.switching(y, u), model.call("regimes", y, u)
    leaving = -jnp.stack([generator[k, k] for k in range(len(rates))])
    both = sum(rates) + leaving
    chances = jnp.where(both > 0, -rates * jnp.expm1(-both * dt) / both, 0)
    passed = jnp.sum(jax.random.uniform(key, dt.shape) >= jnp.cumsum(chances, axis=0), axis=0)
    return jnp.where(passed < len(rates), passed, model.regime)
