"""A long step of a closed loop: Heun's method, with the policy asked at both of its stages.

It is of second order in the step for additive noise, where a held control is of first, and it slides
along a switching surface instead of chattering. Without boundaries it is differentiable in the state.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.chance import bridge, next_regime, normal_draws
from hjbkit.dynamics.events import (
    Arc,
    Event,
    annuity,
    depths,
    event_at,
    has_boundaries,
    has_ended,
    is_blocked,
    kink_share,
)
from hjbkit.dynamics.hamiltonian import constraint_at, violation
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, select

PRESSING = 1e-3
"""The violation of a constraint, in window widths per time scale, that breaks it."""


class Stride(NamedTuple):
    state: State  # where it ends
    duration: Array
    reward: Array  # discounted to its start, with the payoff if the process has ended
    running: Array  # at its start
    reward_error: Array  # about the reward, if the running payoff jumps on the way
    discount: Array  # zero after an event
    event: Array
    late_u: Array  # the control of the second stage
    draws: Array  # (noises, lanes): standard normal
    noise_increment: Array  # (d, lanes): the move that they cause


def stride(
    model: Model, state: State, u: Array, steer: Callable[[State], Array], dt: Array, key: Array
) -> Stride:
    """From `state` under `u`, and under `steer` at the predicted end."""
    model, y, space = model.at(state), state.y, model.space
    draw_key, bridge_key, regime_key = jax.random.split(key, 3)
    draws = normal_draws(model, y, draw_key)
    noise_increment = model.noise_increment(y, u, draws * jnp.sqrt(dt))
    regime = next_regime(model, y, u, dt, regime_key) if model.has("regimes") else state.regime

    drift, running = model.drift(y, u), model.running(y, u)
    guess = y + dt * drift + noise_increment
    ahead = State(space.confine(guess), state.t + dt, regime)
    late, late_u = model.at(ahead), steer(ahead)
    end = y + dt / 2 * (drift + late.drift(guess, late_u)) + noise_increment
    fade = jnp.exp(-model.discount_rate * dt)
    change = fade * (late.running(guess, late_u) - running) / (1 + fade)

    share, event = jnp.ones_like(dt), jnp.zeros(len(dt), int)
    if has_boundaries(model):
        # Past a boundary the second stage means nothing, and Euler's step stands in.
        plain = (event_at(late, guess) > 0) | is_blocked(event_at(late, end))
        end, change = select(plain, (guess, 0), (end, change))
        share, event = _first_crossing(model, late, y, end)
    arc = Arc(y + share * (end - y), share * dt, 0 * dt, 0 * dt)
    if model.has("diffusion"):
        arc, event = select(event > 0, (arc, event), bridge(model, y, u, arc, bridge_key))
    if (constraint := constraint_at(model, y, dt)) is not None:
        # Reaching a constraint only cuts the step short. Pressing on from there breaks it.
        pressing = (
            violation(model, y, u, constraint)
            > PRESSING * jnp.abs(dt * drift / space.width).max(axis=0) + 1e-9
        )
        event = jnp.where(is_blocked(event) & ~pressing & (share > 0), 0, event)
        arc = arc._replace(end=jnp.where(event == 0, _out_of_obstacle(model, arc.end), arc.end))

    t = state.t + arc.duration
    if model.has("final"):
        event = jnp.where((event == 0) & (t >= model.horizon * (1 - 1e-9)), Event.HORIZON.value, event)
    moved = State(space.confine(arc.end), t, regime)
    discount = jnp.exp(-model.discount_rate * arc.duration)
    reward = jnp.where(arc.duration > 0, annuity(model, arc.duration) * (running + change), 0)
    reward += discount * _payoff(model.at(moved), moved.y, event)
    event = jnp.where(jnp.isfinite(reward) & jnp.isfinite(moved.y).all(axis=0), event, Event.UNDEFINED.value)
    reward_error, discount = jnp.abs(change) * arc.duration, jnp.where(event == 0, discount, 0)
    return Stride(
        moved, arc.duration, reward, running, reward_error, discount, event, late_u, draws, noise_increment
    )


def has_failed(event: Array) -> Array:
    return is_blocked(event) | (event == Event.UNDEFINED.value)


def _first_crossing(model: Model, late: Model, y: Array, end: Array) -> tuple[Array, Array]:
    """The share of the straight way to `end` that lies before an event, and that event."""

    def level_at(kind: Event, part: Array) -> Array:
        return depths(late, y + part * (end - y))[kind][0]

    share, event = jnp.ones(y.shape[-1]), event_at(model, y)
    share, after = jnp.where(event > 0, 0, share), depths(late, end)
    for kind, before in depths(model, y).items():
        if kind in (Event.TARGET, Event.OBSTACLE):
            crossing = _entry(
                functools.partial(level_at, kind), before[0], after[kind][0], kind == Event.TARGET
            )
        else:
            crossing = jnp.where(after[kind] < 0, before / (before - after[kind]), jnp.inf).min(axis=0)
        share, event = select((crossing <= share) & (share > 0), (crossing, kind.value), (share, event))
    return share, event


def _entry(level_at: Callable[[Array], Array], first: Array, last: Array, inside: bool) -> Array:
    """The share of the way at which a region begins, even a thin one; infinite if it is missed.

    A target's payoff need only be defined `inside` it.
    """
    middle = level_at(0.5)
    tip = kink_share(first, middle, last)
    reach, level = select(middle < 0, (0.5, middle), (1.0, last))
    reach, level = select((at_tip := level_at(tip)) < jnp.minimum(level, 0), (tip, at_tip), (reach, level))
    share = reach * first / (first - level)
    if inside:
        tries = share + np.array([[0], [0.02], [0.2]]) * (reach - share)
        share = jnp.where(jax.vmap(level_at)(tries) < 0, tries, reach).min(axis=0)
    return jnp.where(level < 0, share, jnp.inf)


def _out_of_obstacle(model: Model, y: Array) -> Array:
    """Newton steps to just off the obstacle's edge, from where a tangent makes some headway."""
    if not model.has("obstacle"):
        return y
    for _ in range(2):
        level, pull_back = jax.vjp(lambda y: model.level("obstacle", y), y)
        slope = pull_back(jnp.ones_like(level))[0] * model.space.width
        steepness = jnp.linalg.norm(slope, axis=0)
        short = 5e-4 - level / steepness
        y = y + jnp.where(short > 0, short * model.space.width * slope / steepness, 0)
    return y


def _payoff(model: Model, y: Array, event: Array) -> Array:
    payoff = jnp.zeros(len(event))
    if model.can_exit:
        payoff = jnp.where(has_ended(event), model.payoff("exit", y, nodes=32), 0)
    if model.has("final"):
        payoff = jnp.where(event == Event.HORIZON.value, model.payoff("final", y), payoff)
    return payoff
