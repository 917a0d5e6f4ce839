"""A long step of a closed loop: Heun's method, with the policy asked at both of its stages.

It is of second order in the step for additive noise, where a held control is of first, and it slides
along a switching surface instead of chattering. Without boundaries it is differentiable in the state.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.dynamics.chance import bridge, next_regime, normal_draws
from hjbkit.dynamics.events import (
    Arc,
    Event,
    Transition,
    along,
    at_horizon,
    conclude,
    event_at,
    first_event,
    is_blocked,
    sampled_mean,
)
from hjbkit.dynamics.hamiltonian import constraint_at, violation
from hjbkit.dynamics.integrators.runge_kutta import annuity
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Reals, States, select

PRESSING = 1e-3
"""The violation of a constraint, in window widths per time scale, that breaks it."""


class HeunStep(NamedTuple):
    transition: Transition
    running: Reals  # at its start
    discount_rate: Reals  # likewise
    reward_error: Reals  # if the running payoff jumps on the way
    late_u: Controls  # that of the second stage
    draws: Array  # (noises, lanes): standard normal
    noise_increment: States  # the move that they cause


def heun_step(
    model: Model, state: State, u: Controls, steer: Callable[[State], Controls], dt: Reals, key: Array
) -> HeunStep:
    """From `state` under `u`, and under `steer` at the predicted end."""
    model = model.at(state)
    y = state.y
    draw_key, bridge_key, regime_key = jax.random.split(key, 3)
    draws = normal_draws(model, y, draw_key)
    kick = model.noise_increment(y, u, draws * jnp.sqrt(dt))
    regime = next_regime(model, y, u, dt, regime_key) if model.traits.switching else state.regime

    drift = model.drift(y, u)
    running = model.running(y, u)
    first_rate = model.discount(y, u) + 0 * dt
    guess = y + dt * drift + kick
    ahead = State(model.space.confine(guess), state.t + dt, regime)
    late = model.at(ahead)
    late_u = steer(ahead)
    end = y + dt / 2 * (drift + late.drift(guess, late_u)) + kick
    rate = (first_rate + late.discount(guess, late_u)) / 2
    fade = jnp.exp(-rate * dt)
    change = fade * (late.running(guess, late_u) - running) / (1 + fade)

    event = jnp.zeros(len(dt), int)
    if model.traits.has_boundaries:
        # Past a boundary the second stage means nothing, and Euler's step stands in.
        plain = (event_at(late, guess) > 0) | is_blocked(event_at(late, end))
        end, change, rate = select(plain, (guess, 0, first_rate), (end, change, rate))
    arc = Arc(end, dt, 0 * dt, rate * dt)
    if model.traits.has_boundaries:
        arc, event = first_event(y, arc, along(model), precision=0.1)
    if model.traits.noisy:
        arc, event = select(event > 0, (arc, event), bridge(model, y, u, arc, bridge_key))
    if (constraint := constraint_at(model, y, dt)) is not None:
        # Reaching a constraint only cuts the step short. Pressing on from there breaks it.
        pace = jnp.abs(dt * drift / model.space.width).max(axis=0)
        pressing = violation(model, y, u, constraint) > PRESSING * pace + 1e-9
        event = jnp.where(is_blocked(event) & ~pressing & (event_at(model, y) == 0), 0, event)
        arc = arc._replace(end=jnp.where(event == 0, _out_of_obstacle(model, arc.end), arc.end))

    arc = arc._replace(reward=jnp.where(arc.duration > 0, annuity(rate, arc.duration) * (running + change), 0))
    moved = conclude(model, arc, at_horizon(model, arc, event), regime, sampled_mean)
    defined = jnp.isfinite(moved.reward) & jnp.isfinite(moved.state.y).all(axis=0)
    moved = moved._replace(event=jnp.where(defined, moved.event, Event.UNDEFINED.value))
    return HeunStep(moved, running, first_rate, jnp.abs(change) * arc.duration, late_u, draws, kick)


def _out_of_obstacle(model: Model, y: States) -> Array:
    """Newton steps to just off the obstacle's edge, from where a tangent makes some headway."""
    if not model.traits.obstacle:
        return y
    for _ in range(2):
        level, pull_back = jax.vjp(model.obstacle_level, y)
        slope = pull_back(jnp.ones_like(level))[0] * model.space.width
        steepness = jnp.linalg.norm(slope, axis=0)
        short = 5e-4 - level / steepness
        y = y + jnp.where(short > 0, short * model.space.width * slope / steepness, 0)
    return y
