"""What chance adds to a step: Brownian motion, the boundaries that it meets unseen, and regime switches."""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import Arc, Event
from hjbkit.model.model import Model
from hjbkit.runtime.arrays import Array, Controls, Reals, States, select, total

RARE = 0.1
"""Switches in a step, up to which two of them are left out: their chance is then under 0.5%."""


def normal_draws(model: Model, y: States, key: Array) -> Array:
    """Standard normal numbers, (noises, lanes). Single precision is ample, and three times as fast."""
    return jax.random.normal(key, (model.noises, y.shape[-1]), jnp.float32).astype(y.dtype)


def bridge(model: Model, y: States, u: Controls, arc: Arc, key: Array) -> tuple[Arc, Array]:
    """Account for the walls, exits and target that a path from `y` touches between the ends of `arc`.

    The least distance of a Brownian bridge from a flat boundary has a closed-form law, and is drawn.
    """
    space = model.space
    end = arc.end
    variance = model.variance(y, u)

    def least(first: Array, last: Array, variance: Array, which: int) -> Array:
        depth = jax.random.exponential(jax.random.fold_in(key, which), first.shape)
        return (first + last - jnp.sqrt((last - first) ** 2 + 2 * variance * arc.duration * depth)) / 2

    event = jnp.zeros(y.shape[-1], int)
    contact = (y + end) / 2
    for side, (exits, walls) in enumerate(zip(space.faces("exit"), space.faces("reflect"), strict=True)):
        if (exits | walls).any():
            face = space.window[side]
            inward = 1 - 2 * side
            gap = least(inward * (y - face), inward * (arc.end - face), variance, side)
            end += jnp.where(walls, inward * jnp.maximum(-gap, 0), 0)
            crossed = exits & (gap < 0) & (event == 0)
            event = jnp.where(crossed.any(axis=0), Event.EXIT.value, event) if exits.any() else event
            contact = jnp.where(crossed, face, contact)
    if model.traits.target:
        level, pull_back = jax.vjp(model.target_level, y)
        (slope,) = pull_back(jnp.ones_like(level))
        across = total(model.exposure(y, u, slope) ** 2)
        crossed = least(level, model.later(arc.duration).target_level(arc.end), across, 2) < 0
        event = jnp.where(crossed, Event.TARGET.value, event)
        touch = y
        for _ in range(3):  # Newton steps that overshoot, as the payoff need only be defined inside
            level, pull_back = jax.vjp(model.target_level, touch)
            across = model.exposure(y, u, pull_back(jnp.ones_like(level))[0])
            way = model.noise_increment(y, u, across) / total(across**2)  # the likeliest way there
            touch = touch - jnp.where(level > 0, 1.05 * level * way, 0)
        contact = jnp.where(crossed, touch, contact)
    cut = arc.part(y, 0.5)._replace(end=contact)
    return select(event > 0, cut, arc._replace(end=end)), event


def switch_chances(model: Model, y: States, u: Controls, dt: Reals) -> Array:
    """Of being in each other regime after `dt`, (regimes, lanes), with the rates held."""
    rates = model.switching(y, u)
    generator = model.call(model.functions.regimes, y, u)
    leaving = -jnp.stack([generator[k, k] for k in range(len(rates))])

    def single_switches() -> Array:
        """Exact for two regimes, and of first order for more."""
        both = sum(rates) + leaving
        return jnp.where(both > 0, -rates * jnp.expm1(-both * dt) / both, 0)

    def any_switches() -> Array:
        own = np.arange(len(rates))[:, None] == model.regime
        matrices = _exponential(jax.lax.stop_gradient(generator * dt))
        return jnp.where(own, 0, jnp.sum(matrices * own[:, None], axis=0))

    if len(rates) == 2:
        return single_switches()
    return jax.lax.cond(jnp.any(leaving * dt > RARE), any_switches, single_switches)


def _exponential(generator: Array) -> Array:
    """Of (regimes, regimes, lanes), by scaling and squaring. JAX's own solves a system in each lane, and is slow."""

    def square(matrix: Array) -> Array:
        return jnp.einsum("ikl,kjl->ijl", matrix, matrix)

    halvings = jnp.ceil(jnp.log2(jnp.nanmax(jnp.abs(generator)) / RARE)).clip(0, 64).astype(jnp.int32)
    small = generator / 2.0**halvings
    taylor = np.eye(len(generator))[..., None] + small + square(small) / 2
    return jax.lax.fori_loop(0, halvings, lambda _, matrix: square(matrix), taylor)


def next_regime(model: Model, y: States, u: Controls, dt: Reals, key: Array) -> Array:
    chances = switch_chances(model, y, u, dt)
    passed = jnp.sum(jax.random.uniform(key, dt.shape) >= jnp.cumsum(chances, axis=0), axis=0)
    return jnp.where(passed < len(chances), passed, model.regime)


def regime_blend(model: Model, y: States, u: Controls, dt: Array) -> Array:
    """The weight (regimes, lanes) that each other regime gets in a step that outlasts many switches.

    Holding one regime through a step of z relaxation times multiplies the variance of what it drives by
    (z/2) coth(z/2). These weights shrink its lead over the others by the root of that, and keep the long-run mean.
    """
    generator = model.call(model.functions.regimes, y, u)
    z = -dt * sum(generator[k, k] for k in range(len(generator))) / (len(generator) - 1)
    lead = jnp.sqrt(jnp.tanh(z / 2) / (z / 2))
    return switch_chances(model, y, u, dt + 0 * z) * jnp.where(z > 0, (lead - 1) / jnp.expm1(-z), 0)
