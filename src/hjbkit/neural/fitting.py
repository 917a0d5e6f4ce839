"""Fitting the network to a round of lessons."""

import os
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from hjbkit.arrays import Array, hot_loop, total
from hjbkit.neural.critic import Critic
from hjbkit.neural.soap import soap
from hjbkit.neural.targets import Lessons

BATCHES = int(os.environ.get("BATCHES", 16))
OPTIMISER = soap(refresh_every=int(os.environ.get("REFRESH", 32)))
GRADIENT_WEIGHT = float(os.environ.get("GW", 0.3))
OUTLIER = float(os.environ.get("OUTLIER", 0.3))
"""The error, in local scales, past which the loss grows only linearly."""


def loss(critic: Critic, lessons: Lessons) -> Array:
    def robust(square: Array) -> Array:
        return 2 * OUTLIER**2 * (jnp.sqrt(1 + square / OUTLIER**2) - 1)

    def misfit(found: Array, wanted: Array) -> Array:
        known = lessons.usable & jnp.isfinite(wanted)
        return jnp.where(known, found - jnp.where(known, wanted, 0), 0) / critic.local_scale(lessons.believed)

    state = lessons.state
    value, pull_back = jax.vjp(lambda y: critic.smooth_value(state._replace(y=y)), state.y)
    losses = robust(misfit(value, lessons.value) ** 2)
    if lessons.gradient is not None:
        slopes = misfit(pull_back(jnp.ones_like(value))[0], lessons.gradient) * critic.units.half_width
        losses += GRADIENT_WEIGHT * robust(total(slopes**2))
    return losses.mean()


@hot_loop
def fit(critic: Critic, moments: Any, lessons: Lessons, rate: Array, key: Array) -> tuple[list[Array], Any, Array]:
    """One pass over the lessons. Gives the weights, the optimiser's state and the mean loss."""

    def descend(carry: tuple[list[Array], Any], batch: Array) -> tuple[tuple[list[Array], Any], Array]:
        weights, moments = carry
        taken = jax.tree.map(lambda field: field[batch].T, by_state)
        value, gradients = jax.value_and_grad(lambda w: loss(replace(critic, weights=w), taken))(weights)
        directions, moments = OPTIMISER.update(gradients, moments)
        return ([w - rate.astype(w.dtype) * d for w, d in zip(weights, directions, strict=True)], moments), value

    by_state = jax.tree.map(jnp.transpose, lessons)
    batches = jax.random.permutation(key, len(lessons.value)).reshape(BATCHES, -1)
    (weights, moments), losses = jax.lax.scan(descend, (critic.weights, moments), batches)
    return weights, moments, losses.mean()
