"""Paths that follow a clock, with what they have earned so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.dynamics.events import Event, is_blocked
from hjbkit.dynamics.integrators.held import held_step
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, select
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


@compiled
def walk_on(model: Model, walk: Walk, clock: Clock, first: Array, key: Array) -> tuple[Walk, Array]:
    """`BLOCK` steps of a closed loop, and for each the rows y, u and regime as they were at its start."""

    def one_step(walk: Walk, k: Array) -> tuple[Walk, Array]:
        now = model.at(walk.state)
        y = walk.state.y
        going = walk.event == 0
        # Finished lanes ask with NaN, on which a solution's policy spends no time.
        u = jnp.where(going, now.feedback(jnp.where(going, y, jnp.nan)), walk.u)
        moved = tick(now.with_functions(policy=None), walk, u, now.is_stopped(y), clock, k, jax.random.fold_in(key, k))
        return moved, jnp.vstack([y, moved.u, walk.state.regime])

    return jax.lax.scan(one_step, walk, first + jnp.arange(BLOCK))


def tick(model: Model, walk: Walk, u: Controls, stops: Flags, clock: Clock, k: Array, key: Array) -> Walk:
    """The clock's step number `k`."""
    going = walk.event == 0
    # A path that was halted at a constraint makes up the time in its next steps.
    dt = jnp.clip(jnp.minimum(clock.start + (k + 1) * clock.dt, clock.end) - walk.state.t, 0, 2 * clock.dt)
    moved = held_step(model, walk.state.y, u, jnp.where(going, dt, 0), stops, walk.quantile, key)
    total = walk.total + walk.discount * moved.reward
    total = jnp.where(is_blocked(moved.event) | (walk.total == -jnp.inf), -jnp.inf, total)
    t = jnp.where(moved.state.t > clock.end - 1e-9 * clock.dt, clock.end, moved.state.t)
    after = Walk(moved.state._replace(t=t), u, total, walk.discount * moved.discount, moved.event, walk.quantile)
    defined = (moved.event != Event.UNDEFINED.value) & (total < jnp.inf)
    return select(going, select(defined, after, walk._replace(u=u, event=Event.UNDEFINED.value)), walk)
