"""The step that `simulate` and `make_env` promise: the control is held, and so is the Brownian velocity."""

import jax
import jax.numpy as jnp

from hjbkit.dynamics.chance import bridge, next_regime, normal_draws
from hjbkit.dynamics.events import Arc, Event, Transition, at_horizon, conclude, event_at, is_blocked, margin
from hjbkit.dynamics.integrators.runge_kutta import annuity, flow, flow_to_event
from hjbkit.model.model import Model
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, States, select


def held_step(
    model: Model,
    y: States,
    u: Controls,
    dt: Reals,
    stops: Flags,
    quantile: Reals,
    key: Array,
    extra: tuple[States, Reals] = (0.0, 0.0),
) -> Transition:
    """Over `dt`, or to the first event. `quantile` is that of a random exit payoff.

    `extra` is added to the drift and to the running payoff.
    """
    push_key, bridge_key, regime_key = jax.random.split(key, 3)
    event = event_at(model, y)
    event = at_horizon(model, Arc.at(y), jnp.where((event == 0) & stops, Event.STOP.value, event))
    arc, met = _move(model, y, u, jnp.where(event == 0, dt, 0), extra[0], push_key, bridge_key)
    arc = arc._replace(reward=arc.reward + extra[1] * annuity(arc.decay, 1.0) * arc.duration)
    event = jnp.where(event == 0, met, event)
    defined = ~jnp.isnan(margin(model.later(arc.duration), arc.end))
    moved = conclude(model, arc, event, model.regime, lambda end, y: end.drawn_exit(y, quantile))
    if model.traits.switching:
        moved = moved._replace(state=moved.state._replace(regime=next_regime(model, y, u, arc.duration, regime_key)))
    defined &= jnp.isfinite(arc.end).all(axis=0) & jnp.isfinite(u).all(axis=0)
    return moved._replace(event=jnp.where(defined, event, Event.UNDEFINED.value))


def _move(
    model: Model, y: States, u: Controls, dt: Reals, push: States, push_key: Array, bridge_key: Array
) -> tuple[Arc, Array]:
    noisy = model.traits.noisy
    if noisy:
        push += model.noise_increment(y, u, normal_draws(model, y, push_key)) * jnp.where(dt > 0, jax.lax.rsqrt(dt), 0)
    whole = flow(model, y, u, dt, push)
    time = jnp.where(dt > 0, dt * whole.share_past_event(model, y), 0)
    arc = whole.arc
    event = jnp.zeros(len(dt), int)
    if noisy:
        arc, event = bridge(model, y, u, arc, bridge_key)

    def cut_short() -> tuple[Arc, Array]:
        located, found = flow_to_event(model, y, u, time, 0.05 if noisy else 1e-9, push)
        # On reaching a constraint the policy is asked again; it is at fault if it presses on.
        reached = is_blocked(found) & (jnp.abs(located.end - y) > 1e-7 * model.space.width).any(axis=0)
        return select(time > 0, (located, jnp.where(reached, 0, found)), (arc, event))

    if model.traits.has_boundaries:
        arc, event = jax.lax.cond(jnp.any(time > 0), cut_short, lambda: (arc, event))
    return select(dt > 0, (arc, event), (Arc.at(y), 0))
