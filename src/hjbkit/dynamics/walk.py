"""Paths that follow a clock, with what they have earned so far."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.dynamics.chance import regime_blend
from hjbkit.dynamics.events import Event, is_blocked
from hjbkit.dynamics.integrators.held import held_step
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, States, select
from hjbkit.runtime.compilation import compiled

BLOCK = 64
"""Steps per compiled call."""


class Clock(NamedTuple):
    start: Array
    dt: Reals
    end: Array


class Walk(NamedTuple):
    state: State
    u: Controls
    total: Reals  # discounted to the clock's start
    discount: Reals
    event: Array
    quantile: Reals  # of the exit payoff, drawn in advance


@functools.partial(compiled, static_argnums=1)
def walk_on(model: Model, fast_regimes: bool, walk: Walk, clock: Clock, first: Array, key: Array) -> tuple[Walk, Array]:
    """`BLOCK` steps of a closed loop, and for each the rows y, u and regime as they were at its start."""

    def one_step(walk: Walk, k: Array) -> tuple[Walk, Array]:
        now = model.at(walk.state)
        y = walk.state.y
        going = walk.event == 0
        # Finished lanes ask with NaN, on which a solution's policy spends no time.
        u = jnp.where(going, now.feedback(jnp.where(going, y, jnp.nan)), walk.u)
        extra = _from_other_regimes(now, y, u, clock.dt) if fast_regimes else (0.0, 0.0)
        free = now.with_functions(policy=None)
        moved = tick(free, walk, u, now.is_stopped(y), clock, k, jax.random.fold_in(key, k), extra)
        return moved, jnp.vstack([y, moved.u, walk.state.regime])

    return jax.lax.scan(one_step, walk, first + jnp.arange(BLOCK))


def _from_other_regimes(model: Model, y: States, u: Controls, dt: Array) -> tuple[States, Reals]:
    """What the regimes that come and go within a step add to the drift and to the running payoff."""

    def rates(now: Model, u: Controls) -> Array:
        return jnp.vstack([now.drift(y, u), now.running(y, u)])

    def in_regime(regime: Array) -> Array:
        other = replace(model, regime=0 * model.regime + regime)
        return rates(other, other.feedback(y))

    weights = regime_blend(model, y, u, dt)[:, None]
    changes = jax.vmap(in_regime)(jnp.arange(model.space.regimes)) - rates(model, u)
    added = jnp.where((weights > 0) & jnp.isfinite(changes), weights * changes, 0).sum(axis=0)
    return added[:-1], added[-1]


def tick(
    model: Model,
    walk: Walk,
    u: Controls,
    stops: Flags,
    clock: Clock,
    k: Array,
    key: Array,
    extra: tuple[States, Reals] = (0.0, 0.0),
) -> Walk:
    """The clock's step number `k`."""
    going = walk.event == 0
    # A path that was halted at a constraint makes up the time in its next steps.
    dt = jnp.clip(jnp.minimum(clock.start + (k + 1) * clock.dt, clock.end) - walk.state.t, 0, 2 * clock.dt)
    moved = held_step(model, walk.state.y, u, jnp.where(going, dt, 0), stops, walk.quantile, key, extra)
    total = walk.total + walk.discount * moved.reward
    total = jnp.where(is_blocked(moved.event) | (walk.total == -jnp.inf), -jnp.inf, total)
    t = jnp.where(moved.state.t > clock.end - 1e-9 * clock.dt, clock.end, moved.state.t)
    after = Walk(moved.state._replace(t=t), u, total, walk.discount * moved.discount, moved.event, walk.quantile)
    defined = (moved.event != Event.UNDEFINED.value) & (total < jnp.inf)
    return select(going, select(defined, after, walk._replace(u=u, event=Event.UNDEFINED.value)), walk)
