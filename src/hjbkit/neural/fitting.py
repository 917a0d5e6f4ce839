"""Fitting the network to a round of targets."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.neural.critic import Critic
from hjbkit.neural.soap import soap
from hjbkit.neural.targets import TrainingTargets
from hjbkit.runtime.arrays import Array, total
from hjbkit.runtime.compilation import hot_loop
from hjbkit.runtime.devices import spread

BATCHES = 16
OPTIMISER = soap(refresh_every=2 * BATCHES)
GRADIENT_WEIGHT = 0.3
NOISY_OUTLIER, EXACT_OUTLIER = 0.5, 0.01
"""The error, in local scales, past which the loss grows only linearly.

Noisy targets must be averaged. Exact ones need not be, and a near-linear loss keeps the network from ringing
beside a jump, where probes would take each ripple for a gain. But it must stay quadratic over the loss that
a stalled path shows, or a few such paths drag down all around them.
"""


def loss(critic: Critic, targets: TrainingTargets) -> Array:
    outlier: Array = NOISY_OUTLIER
    if not critic.model.traits.random:
        impatience = jnp.where(jnp.isfinite(targets.impatience), targets.impatience, 0) / critic.local_scale(
            targets.believed
        )
        outlier = jnp.clip(impatience.mean(), EXACT_OUTLIER, NOISY_OUTLIER)

    def robust(square: Array) -> Array:
        return 2 * outlier**2 * (jnp.sqrt(1 + square / outlier**2) - 1)

    def misfit(found: Array, wanted: Array) -> Array:
        known = targets.usable & jnp.isfinite(wanted)
        return jnp.where(known, found - jnp.where(known, wanted, 0), 0) / critic.local_scale(targets.believed)

    state = targets.state
    value, pull_back = jax.vjp(lambda y: critic.smooth_value(state._replace(y=y)), state.y)
    losses = robust(misfit(value, targets.value) ** 2)
    if targets.gradient is not None:
        slopes = misfit(pull_back(jnp.ones_like(value))[0], targets.gradient) * critic.units.half_width
        losses += GRADIENT_WEIGHT * robust(total(slopes**2))
    return losses.mean()


class Learner(NamedTuple):
    """The weights as the optimiser holds them. The critic's are their running mean, which jitters less."""

    weights: list[Array]
    moments: Any

    @classmethod
    def of(cls, weights: list[Array]) -> Learner:
        return cls(weights, jax.jit(OPTIMISER.init)(weights))


@hot_loop
def fit(
    critic: Critic, learner: Learner, targets: TrainingTargets, rate: Array, span: Array, key: Array
) -> tuple[list[Array], Learner, Array]:
    """One pass over the targets. Gives the weights' mean over about `span` passes, the learner, and the loss."""

    def moved(weights: list[Array], step: Array, ways: Any) -> list[Array]:
        return [weight + step.astype(weight.dtype) * way for weight, way in zip(weights, ways, strict=True)]

    def descend(carry: tuple[list[Array], Learner], batch: Array) -> tuple[tuple[list[Array], Learner], Array]:
        mean, (weights, moments) = carry
        taken = spread(jax.tree.map(lambda field: field[batch].T, by_state))
        value, gradients = jax.value_and_grad(lambda w: loss(replace(critic, weights=w), taken))(weights)
        directions, moments = OPTIMISER.update(gradients, moments)
        weights = moved(weights, -rate, directions)
        return (
            moved(mean, 1 / (BATCHES * span), map(jnp.subtract, weights, mean, strict=True)),
            Learner(weights, moments),
        ), value

    by_state = jax.tree.map(jnp.transpose, targets)
    batches = jax.random.permutation(key, len(targets.value)).reshape(BATCHES, -1)
    (mean, learner), losses = jax.lax.scan(descend, (critic.weights, learner), batches)
    return mean, learner, losses.mean()
