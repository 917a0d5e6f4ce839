"""Holding a control for a series of ever longer arcs, with lengths measured in grid cells."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import SLACK, Arc, Event, Transition, conclude, has_exited, is_blocked
from hjbkit.dynamics.integrators.runge_kutta import flow, flow_to_event
from hjbkit.model.model import Model
from hjbkit.model.scales import Scales
from hjbkit.runtime.arrays import Array, Controls, Reals, States, select

MAX_HOLDS = 8
"""They double, so the longest spans 128 cells."""
ROUGHNESS = 0.1
"""The largest error bound of an accepted step, in cells."""


class HoldSchedule(NamedTuple):
    """Hold k goes on from hold k - 1 for `steps[k]` steps of `strides[k]` cells."""

    strides: Array  # (holds,)
    steps: Array  # (holds,)
    first_dt: Array  # the longest time that the first step may take
    running_range: Array

    @classmethod
    def of(cls, cells: int, scales: Scales) -> HoldSchedule:
        """Holds of 1, 2, 4, ... cells, up to a quarter of the window.

        The stride grows like the root of the cell count. So the work per node is bounded, steps
        still shrink to nothing, and the longest hold spans ever more cells.
        """
        widest = max(1.5, np.sqrt(cells) / 3)
        strides = np.ones(MAX_HOLDS)
        steps = np.zeros(MAX_HOLDS, int)
        length = 0.0
        for k in range(MAX_HOLDS):
            leg = max(length, 1)
            steps[k] = min(np.ceil(leg / widest), 12)
            strides[k] = min(leg / steps[k], widest)
            length += strides[k] * steps[k]
            if length >= cells / 4 and k >= 2:
                break
        return cls(strides, steps, np.float64(8 * scales.crossing_time / cells), np.float64(scales.running_range))


class Holds(NamedTuple):
    """Where each hold leads. Every field has the shape (holds, ..., lanes)."""

    transition: Transition
    velocity: Array
    edge_face: Array  # side * d + axis of the wall past an open face that stopped the path, else -1


class _March(NamedTuple):
    arc: Arc
    velocity: States
    dt_limit: Reals
    event_within: Array  # positive once an event lies within this time from `y`
    edge_face: Array


def hold(
    model: Model, y: States, u: Controls, cell: Callable[[Array], Array], schedule: HoldSchedule, going: Array
) -> Holds:
    """Follow the control `u` from `y` in the lanes that are `going`; `cell(y)` gives the grid's spacing."""
    zero = jnp.zeros(y.shape[-1])
    velocity = model.drift(y, model.control(y, u))
    start = _March(Arc.at(y), velocity, zero + schedule.first_dt, zero, zero - 1)

    def extend(march: _March, leg: tuple[Array, Array]) -> tuple[_March, _March]:
        stride, steps = leg

        def is_going(march: _March, taken: Array) -> Array:
            return going & (march.event_within == 0) & (march.edge_face < 0) & (taken < steps)

        def attempt(state: tuple[_March, Array, Array]) -> tuple[_March, Array, Array]:
            march, taken, attempts = state
            now = is_going(march, taken) & ((attempts <= steps) | (march.arc.duration == 0))
            march, accepted = _try_step(model, march, u, cell(march.arc.end), stride, schedule.running_range, now)
            return march, taken + accepted, attempts + 1

        def unfinished(state: tuple[_March, Array, Array]) -> Array:
            march, taken, attempts = state
            # A path that has not yet moved keeps trying: it has no shorter hold to fall back on.
            patient = (attempts <= steps) | ((march.arc.duration == 0) & (attempts < 40))
            return jnp.any(is_going(march, taken) & patient)

        march, _, _ = jax.lax.while_loop(unfinished, attempt, (march, zero, 0))
        return march, march

    last, legs = jax.lax.scan(extend, start, (schedule.strides, schedule.steps))
    zero_events = jnp.zeros(legs.event_within.shape, int)
    moves = jax.vmap(lambda arc, event: conclude(model, arc, event, 0, lambda *_: 0.0))(legs.arc, zero_events)
    if model.traits.has_boundaries:  # paths wait just before their event, so that all are located in one go
        arc, event = flow_to_event(model, last.arc.end, u, last.event_within, precision=1e-2)
        ending = conclude(model, last.arc.then(arc), event, 0, Model.exit_payoff)
        moves = jax.vmap(lambda waiting, moved: select(waiting > 0, ending, moved))(legs.event_within, moves)
    return Holds(moves, legs.velocity, legs.edge_face)


def worth(moves: Transition, y: States, cell: States) -> tuple[Array, Array]:
    """Each hold's reward, -inf if it is not allowed, and the discount on the value at its foot."""
    exited = has_exited(moves.event)
    moved = jax.vmap(_longest)((moves.state.y - y) / cell) > 1e-2
    forbidden = (moves.event == Event.OBSTACLE.value) | (is_blocked(moves.event) & ~moved)
    forbidden |= (moves.duration == 0) & ~exited
    return jnp.where(forbidden, -jnp.inf, moves.reward), jnp.where(forbidden | exited, 0, moves.discount)


def _try_step(
    model: Model, march: _March, u: Controls, cell: States, stride: Array, running_range: Array, going: Array
) -> tuple[_March, Array]:
    """One step of about `stride` cells, if it proves accurate; else the next try is shorter."""
    space = model.space
    barrier = jax.lax.optimization_barrier
    dt = jnp.minimum(stride / _longest(march.velocity / cell), march.dt_limit)
    dt = barrier(jnp.minimum(dt, 1 / model.discount_rate))
    step = barrier(flow(model, march.arc.end, u, dt))
    arc = step.arc
    length = _longest((arc.end - march.arc.end) / cell)
    jump = step.payoff_bend / (running_range + step.payoff_size)
    roughness = jnp.maximum(_longest(step.roughness / cell), jnp.where(jump > 0, 0.25 * jump * length, 0))
    excess = jnp.maximum(roughness / ROUGHNESS, (length / (2 * stride)) ** 3)
    accurate = going & (excess <= 1) & ~jnp.isnan(arc.reward)
    excess, accurate, event_within = barrier((excess, accurate, dt * step.share_past_event(model, march.arc.end)))

    edge_face = march.edge_face
    for side, axis, _ in np.argwhere(space.faces("open")):
        past = (2 * side - 1) * (arc.end[axis] - space.walls[side, axis]) > SLACK * space.width[axis]
        edge_face = jnp.where(past, float(side * space.dim + axis), edge_face)
    moved = _March(
        arc=march.arc.then(arc._replace(end=space.confine(arc.end))),
        velocity=step.velocity,
        dt_limit=dt * jnp.where(excess < 0.15, 2.5, jnp.where(excess < 0.6, 1.2, 1)),
        event_within=march.event_within,
        edge_face=edge_face,
    )
    stayed = march._replace(
        dt_limit=jnp.where(going, dt * jnp.where(excess < 4, 0.6, 0.25), march.dt_limit),
        event_within=jnp.where(accurate, event_within, march.event_within),
    )
    return select(accurate & (event_within == 0), moved, stayed), accurate


def _longest(vectors: Array) -> Array:
    return functools.reduce(jnp.maximum, jnp.abs(vectors))
