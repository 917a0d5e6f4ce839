"""Steps of a closed loop, with the control held through each."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.dynamics.chance import bridge, next_regime, normal_draws
from hjbkit.dynamics.events import (
    Arc,
    Event,
    event_at,
    flow,
    has_boundaries,
    has_ended,
    is_blocked,
    locate,
    time_past_event,
)
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, compiled, select

BLOCK = 64
"""Steps per compiled call."""


class Clock(NamedTuple):
    start: Array
    dt: Array
    end: Array


class Walk(NamedTuple):
    state: State
    u: Array
    total: Array  # discounted to the clock's start
    event: Array
    quantile: Array  # of the exit payoff, drawn in advance


@compiled
def advance(model: Model, walk: Walk, clock: Clock, first: Array, key: Array) -> tuple[Walk, Array]:
    """`BLOCK` steps, and for each the rows y, u and regime as they were at its start."""

    def one_step(walk: Walk, k: Array) -> tuple[Walk, Array]:
        now, y, going = model.at(walk.state), walk.state.y, walk.event == 0
        # Finished lanes ask with NaN, on which a solution's policy spends no time.
        u = jnp.where(going, now.feedback(jnp.where(going, y, jnp.nan)), walk.u)
        stops = now.has("stop rule") and now.call("stop rule", y).reshape(-1) > 0
        free = replace(now, functions={name: f for name, f in now.functions.items() if name != "policy"})
        moved = held_step(free, walk, u, stops, clock, k, jax.random.fold_in(key, k))
        return moved, jnp.vstack([walk.state.y, moved.u, walk.state.regime])

    return jax.lax.scan(one_step, walk, first + jnp.arange(BLOCK))


def held_step(model: Model, walk: Walk, u: Array, stops: Array, clock: Clock, k: Array, key: Array) -> Walk:
    """The clock's step number `k`."""
    y, going = walk.state.y, walk.event == 0
    # A path that was halted at a constraint makes up the time in its next steps.
    dt = jnp.clip(jnp.minimum(clock.start + (k + 1) * clock.dt, clock.end) - walk.state.t, 0, 2 * clock.dt)
    push_key, bridge_key, regime_key = jax.random.split(key, 3)

    event = event_at(model, y)
    event = jnp.where((event == 0) & stops, Event.STOP.value, event)
    if model.has("final"):
        event = jnp.where((event == 0) & (model.t >= model.horizon), Event.HORIZON.value, event)
    dt = jnp.where(going & (event == 0), dt, 0)
    arc, met = _move(model, y, u, dt, push_key, bridge_key)
    event, after = jnp.where(event == 0, met, event), model.later(arc.duration)

    payoff = jnp.where(has_ended(event), after.drawn_exit(arc.end, walk.quantile), 0)
    payoff = jnp.where(event == Event.STOP.value, model.payoff("stop", y), payoff)
    payoff = jnp.where(event == Event.HORIZON.value, model.payoff("final", y), payoff)
    gain = arc.reward + jnp.exp(-model.discount_rate * arc.duration) * payoff
    total = walk.total + jnp.exp(-model.discount_rate * (model.t - clock.start)) * gain
    total = jnp.where(is_blocked(event) | (walk.total == -jnp.inf), -jnp.inf, total)

    regime = next_regime(model, y, u, arc.duration, regime_key) if model.has("regimes") else model.regime
    t = model.t + arc.duration
    t = jnp.where(t > clock.end - 1e-9 * clock.dt, clock.end, t)
    moved = Walk(State(model.space.confine(arc.end), t, regime), u, total, event, walk.quantile)
    defined = jnp.isfinite(arc.end).all(axis=0) & jnp.isfinite(u).all(axis=0) & (total < jnp.inf)
    moved = select(defined & ~jnp.isnan(arc.margin), moved, walk._replace(u=u, event=Event.UNDEFINED.value))
    return select(going, moved, walk)


def _move(
    model: Model, y: Array, u: Array, dt: Array, push_key: Array, bridge_key: Array
) -> tuple[Arc, Array]:
    """The arc over `dt`, or to the first event on the way, and that event."""
    noisy, push = model.has("diffusion"), 0.0
    if noisy:  # the Brownian increment, as a velocity that is held through the step
        push = model.noise_increment(y, u, normal_draws(model, y, push_key)) * jnp.where(
            dt > 0, jax.lax.rsqrt(dt), 0
        )
    arc, shape = flow(model, y, u, dt, push)
    bound = jnp.where(dt > 0, time_past_event(model, y, arc, shape), 0)
    event = jnp.zeros(len(dt), int)
    if noisy:
        arc, event = bridge(model, y, u, arc, bridge_key)

    def cut_short() -> tuple[Arc, Array]:
        located, found = locate(model, y, u, bound, 0.05 if noisy else 1e-9, push)
        # On reaching a constraint the policy is asked again; it is at fault if it presses on.
        reached = is_blocked(found) & (jnp.abs(located.end - y) > 1e-7 * model.space.width).any(axis=0)
        return select(bound > 0, (located, jnp.where(reached, 0, found)), (arc, event))

    if has_boundaries(model):
        arc, event = jax.lax.cond(jnp.any(bound > 0), cut_short, lambda: (arc, event))
    return select(dt > 0, (arc, event), (Arc(y, 0.0, 0.0, 0.0), 0))
