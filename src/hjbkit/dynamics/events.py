"""One step of the controlled process: flow, discounting, and the first event on the way."""

from collections.abc import Container
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.model import Model
from hjbkit.runtime.arrays import FEW_ROWS, Array, least, namespace, select

SLACK = 1e-12
"""Share of the window by which a state may pass a face, so that rounding ends no path along it."""
CONSTRAINT_SLACK = 1e-8
"""The same for constraints, along which a policy in float32 must be able to slide."""


class Event(IntEnum):
    NONE = 0
    TARGET = 1
    EXIT = 2
    OBSTACLE = 3
    CONSTRAINT = 4
    STOP = 5
    HORIZON = 6
    UNDEFINED = 7


class Arc(NamedTuple):
    """A piece of path, one per lane."""

    end: Array  # (d, lanes), neither wrapped nor held back by walls
    duration: Array
    reward: Array  # discounted to the arc's start
    margin: Array  # negative if an event has happened by the end


class Shape(NamedTuple):
    """What a step-size control needs to know of an arc."""

    midpoint: Array  # (d, lanes)
    velocity: Array  # (d, lanes), at the end
    roughness: Array  # (d, lanes), a bound on the error of `end`
    payoff_bend: Array  # the second difference of the running payoff, which shows a jump
    payoff_size: Array


def has_boundaries(model: Model) -> bool:
    return model.can_exit or model.is_constrained


def depths(model: Model, y: Array) -> dict[Event, Array]:
    """How far the state is from each boundary, (boundaries, lanes), by event: negative once it has happened."""
    space, found = model.space, {}
    for event, region in ((Event.TARGET, "target"), (Event.OBSTACLE, "obstacle")):
        if model.has(region):
            level = model.level(region, y)
            found[event] = jnp.where(level == 0, -1e-300, level)[None]  # the regions are closed
    for event, kind, slack in (
        (Event.EXIT, "exit", SLACK),
        (Event.CONSTRAINT, "constrain", CONSTRAINT_SLACK),
    ):
        sides, axes, _ = space.faces(kind).nonzero()
        if len(axes):
            along = jnp.stack([y[axis] for axis in axes]) if len(axes) <= FEW_ROWS else y[axes]
            found[event] = (1 - 2 * sides[:, None]) * (along - space.window[sides, axes]) / space.width[
                axes
            ] + slack
    return found


def margins(model: Model, y: Array) -> dict[Event, Array]:
    return {event: least(rows) for event, rows in depths(model, y).items()}


def margin(model: Model, y: Array, events: Container[Event] = tuple(Event)) -> Array:
    """The least margin among these events."""
    found = [distance for event, distance in margins(model, y).items() if event in events]
    return least([jnp.full(y.shape[-1], 1e300), *found])


def event_at(model: Model, y: Array) -> Array:
    """The event that has happened at `y`. An obstacle outranks a target; an end outranks a constraint."""
    event, found = jnp.zeros(y.shape[-1], dtype=int), margins(model, y)
    for kind in (Event.CONSTRAINT, Event.EXIT, Event.TARGET, Event.OBSTACLE):
        if kind in found:
            event = jnp.where(found[kind] < 0, kind.value, event)
    return event


def has_ended(event: Array) -> Array:
    return (event == Event.TARGET.value) | (event == Event.EXIT.value)


def is_blocked(event: Array) -> Array:
    return (event == Event.OBSTACLE.value) | (event == Event.CONSTRAINT.value)


def annuity(model: Model, dt: Array) -> Array:
    """What a running payoff of one is worth over `dt`."""
    rate = model.discount_rate
    return jnp.where(rate > 0, -jnp.expm1(-rate * dt) / jnp.where(rate > 0, rate, 1), dt)


def flow(model: Model, y: Array, u: Array, dt: Array, push: Array = 0.0) -> tuple[Arc, Shape]:
    """A classical Runge-Kutta step of the state and of its discounted reward, with `u` held.

    `push` is added to the drift.
    """

    def stage(previous: Array, share: Array) -> tuple[Array, tuple[Array, Array]]:
        point, now = (y, model) if share is None else (y + share * dt * previous, model.later(share * dt))
        control = now.control(point, u)
        velocity = now.drift(point, control) + push
        return velocity, (velocity, now.running(point, control))

    if model.is_large:  # a loop, which is compiled once
        _, ((v1, v2, v3, v4), (r1, r2, r3, r4)) = jax.lax.scan(stage, 0 * y, jnp.array([0, 0.5, 0.5, 1]))
    else:
        _, (v1, r1) = stage(None, None)
        _, (v2, r2) = stage(v1, 0.5)
        _, (v3, r3) = stage(v2, 0.5)
        _, (v4, r4) = stage(v3, 1.0)
    end = y + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    midpoint = (y + end) / 2 + dt / 8 * (v1 - v4)

    # The weights are normalised, so that a constant reward is integrated exactly over any step.
    half = jnp.exp(-model.discount_rate * dt / 2)
    mean = (r1 + 2 * half * (r2 + r3) + half**2 * r4) / (1 + 4 * half + half**2)
    arc = Arc(end, dt, jnp.where(dt > 0, annuity(model, dt) * mean, 0), margin(model.later(dt), end))
    return arc, Shape(midpoint, v4, dt * jnp.abs(v1 - v2 - v3 + v4), jnp.abs(r1 - r2 - r3 + r4), jnp.abs(r2))


def time_past_event(model: Model, y: Array, arc: Arc, shape: Shape) -> Array:
    """A time within the arc from `y` by which an event has happened; zero if none is seen.

    It looks at the end, at the middle, and where a parabola or a V through the margins is lowest. That
    catches a path that only grazes a boundary, or passes through a thin region.
    """
    bulge, duration = 4 * (shape.midpoint - (y + arc.end) / 2), arc.duration

    def margins_at(share: Array) -> dict[Event, Array]:
        return margins(model.later(share * duration), y + share * (arc.end - y + (1 - share) * bulge))

    seen = (
        margins(model, y),
        margins(model.later(duration / 2), shape.midpoint),
        margins(model.later(duration), arc.end),
    )
    found = jnp.where(arc.margin < 0, 1.0, jnp.inf)
    for event in seen[0]:
        first, middle, last = (at[event] for at in seen)
        bend = first - 2 * middle + last
        shares: list[Array] = [jnp.where(bend > 0, jnp.clip(0.5 + (first - last) / (4 * bend), 0, 1), 0.5)]
        shares += [kink_share(first, middle, last)] * (event in (Event.TARGET, Event.OBSTACLE))
        for share, lowest in [
            (0.5 + 0 * middle, middle),
            *((share, margins_at(share)[event]) for share in shares),
        ]:
            found = jnp.where(lowest < 0, jnp.minimum(found, share), found)
    return jnp.where(found <= 1, found * duration, 0)


def kink_share(first: Array, middle: Array, last: Array) -> Array:
    """Where in [0, 1] the tip of a symmetric V lies that has these values at 0, 1/2 and 1."""
    xp = namespace(first, middle, last)
    slope = 2 * (xp.maximum(first, last) - middle)
    return xp.clip(0.5 + (first - last) / (2 * xp.where(slope > 0, slope, np.inf)), 0, 1)


def locate(
    model: Model, y: Array, u: Array, bound: Array, precision: float, push: Array = 0.0
) -> tuple[Arc, Array]:
    """The arc from `y` to the first event within the time `bound`, and that event.

    The bracket shrinks by false position, nudged towards its middle so that both ends move, with a
    bisection every fourth round for margins that jump. Lanes whose `bound` is zero stay where they are.
    """

    def unsettled(state: tuple[Array, Arc, Arc]) -> Array:
        round_, before, after = state
        return (round_ == 0) | (jnp.any(after.duration - before.duration > precision * bound) & (round_ < 99))

    def narrow(state: tuple[Array, Arc, Arc]) -> tuple[Array, Arc, Arc]:
        round_, before, after = state
        width, share = after.duration - before.duration, _crossing(before, after)
        nudge = jnp.minimum(jnp.maximum(0.1 * width / bound, 1e-3), jnp.abs(0.5 - share))
        share = jnp.where(round_ % 4 == 3, 0.5, share + jnp.sign(0.5 - share) * nudge)
        time = jnp.where((round_ == 0) | (bound == 0), bound, before.duration + share * width)
        trial, _ = flow(model, y, u, time, push)
        happened = trial.margin < 0
        return round_ + 1, select(happened, before, trial), select(happened | (round_ == 0), trial, after)

    zero = jnp.zeros_like(bound)
    start = Arc(y, zero, zero, margin(model, y))
    _, before, after = jax.lax.while_loop(unsettled, narrow, (0, start, start))
    event = jnp.where(bound > 0, event_at(model.later(after.duration), after.end), Event.NONE.value)
    # A path stops short of an obstacle, whose edge is forbidden, and exactly on any other boundary.
    share = jnp.where(event == Event.OBSTACLE.value, 0, _crossing(before, after))
    share = jnp.where(event == Event.NONE.value, 1, share)  # a graze that the exact arc does not confirm
    arc = jax.tree.map(lambda a, b: jnp.where(share > 0, a + share * (b - a), a), before, after)
    if model.has("target"):  # its payoff need only be defined inside it
        outside = (event == Event.TARGET.value) & (model.later(arc.duration).level("target", arc.end) > 0)
        arc = arc._replace(end=jnp.where(outside, after.end, arc.end))
    return arc._replace(reward=jnp.where(jnp.isinf(before.reward), before.reward, arc.reward)), event


def _crossing(before: Arc, after: Arc) -> Array:
    drop = before.margin - after.margin
    return jnp.where(drop > 0, jnp.clip(before.margin / drop, 0, 1), 0)
