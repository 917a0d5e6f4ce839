"""What ends or halts a path, how it is found within a step, and what is paid then."""

from collections.abc import Callable, Container
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.model import SAMPLING_NODES, Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import FEW_ROWS, TINY, Array, Flags, Reals, States, least, select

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

    end: States  # neither wrapped nor held back by walls
    duration: Reals
    reward: Reals  # discounted to the arc's start
    decay: Reals  # the integral of the discount rate

    @classmethod
    def at(cls, y: States) -> Arc:
        """One that has not left `y`."""
        zero = jnp.zeros(y.shape[-1])
        return cls(y, zero, zero, zero)

    def part(self, y: States, share: Reals) -> Arc:
        """As if it ran from `y` in a straight line, at an even pace."""
        reward = jnp.where(share > 0, share * self.reward, 0)
        return Arc((1 - share) * y + share * self.end, share * self.duration, reward, share * self.decay)

    def then(self, later: Arc) -> Arc:
        reward = self.reward + jnp.exp(-self.decay) * later.reward
        return Arc(later.end, self.duration + later.duration, reward, self.decay + later.decay)


class Transition(NamedTuple):
    """What every integrator's step comes to: V(start) = E[reward + onward * V(state)]."""

    state: State
    duration: Reals
    reward: Reals  # discounted to the start, with the payoff if the process has ended
    discount: Reals  # the factor over the duration
    event: Array
    probability: Reals = None  # among the branches of one step

    @property
    def onward(self) -> Reals:
        return jnp.where(self.event == Event.NONE.value, self.discount, 0)


type Margins = dict[Event, Reals]
"""For each event that can happen, a number that is negative once it has."""
type Path = Callable[[Reals], Arc]
"""The arc up to each share of a step."""


def margins(model: Model, y: States) -> Margins:
    """Those of the regions and of the faces."""
    space = model.space
    found = {}
    if model.traits.target:
        found[Event.TARGET] = model.target_level(y)
    if model.traits.obstacle:
        found[Event.OBSTACLE] = model.obstacle_level(y)
    found = {event: jnp.where(level == 0, -TINY, level) for event, level in found.items()}  # regions are closed
    for event, kind, slack in ((Event.EXIT, "exit", SLACK), (Event.CONSTRAINT, "constrain", CONSTRAINT_SLACK)):
        sides, axes, _ = space.faces(kind).nonzero()
        if len(axes):
            along = jnp.stack([y[axis] for axis in axes]) if len(axes) <= FEW_ROWS else y[axes]
            inside = (1 - 2 * sides[:, None]) * (along - space.window[sides, axes]) / space.width[axes]
            found[event] = least(inside) + slack
    return found


def margin(model: Model, y: States, events: Container[Event] = tuple(Event)) -> Reals:
    """The least margin among these events."""
    found = [distance for event, distance in margins(model, y).items() if event in events]
    return least([jnp.full(y.shape[-1], jnp.inf), *found])


def event_at(model: Model, y: States) -> Array:
    return _event_of(margins(model, y), y.shape[-1])


def _event_of(found: Margins, lanes: int) -> Array:
    """An obstacle outranks a target, and an end outranks a constraint."""
    event = jnp.zeros(lanes, int)
    for kind in (Event.STOP, Event.CONSTRAINT, Event.EXIT, Event.TARGET, Event.OBSTACLE):
        if kind in found:
            event = jnp.where(found[kind] < 0, kind.value, event)
    return event


def has_exited(event: Array) -> Flags:
    return (event == Event.TARGET.value) | (event == Event.EXIT.value)


def is_blocked(event: Array) -> Flags:
    return (event == Event.OBSTACLE.value) | (event == Event.CONSTRAINT.value)


def has_failed(event: Array) -> Flags:
    return is_blocked(event) | (event == Event.UNDEFINED.value)


def along(model: Model) -> Callable[[Arc], Margins]:
    """The margins at the end of an arc that starts at the model's time."""
    return lambda arc: margins(model.later(arc.duration), arc.end)


def share_past_event(path: Path, gauge: Callable[[Arc], Margins]) -> Reals:
    """A share of the path by which an event has happened; zero if none is seen.

    It looks at the end, at the middle, and where a parabola or a V through the margins is lowest. That
    catches a path that only grazes a boundary, or passes through a thin region.
    """
    seen = [gauge(path(share)) for share in (0.0, 0.5, 1.0)]
    found = jnp.full(path(1.0).end.shape[-1], jnp.inf)
    for event in seen[0]:
        first, middle, last = (at[event] for at in seen)
        tried: list[tuple[Reals, Reals]] = [(1.0, last), (0.5, middle)]
        if event != Event.STOP:  # a rule only says yes or no
            bend = first - 2 * middle + last
            lowest = [jnp.where(bend > 0, jnp.clip(0.5 + (first - last) / (4 * bend), 0, 1), 0.5)]
            if event in (Event.TARGET, Event.OBSTACLE):
                slope = 2 * (jnp.maximum(first, last) - middle)
                lowest.append(jnp.where(slope > 0, jnp.clip(0.5 + (first - last) / (2 * slope), 0, 1), 0.5))
            tried += [(share, gauge(path(share))[event]) for share in lowest]
        for share, level in tried:
            found = jnp.where(level < 0, jnp.minimum(found, share), found)
    return jnp.where(found <= 1, found, 0)


class _Side(NamedTuple):
    """Of a bracket around an event."""

    share: Reals
    arc: Arc
    margins: Margins


def locate(y: States, path: Path, gauge: Callable[[Arc], Margins], bound: Reals, precision: float) -> tuple[Arc, Array]:
    """The arc from `y` to the first event within the share `bound` of the path, and that event.

    The bracket shrinks by false position, nudged towards its middle so that both ends move, with a
    bisection every fourth round for margins that jump. Lanes whose `bound` is zero stay where they are.
    """
    lanes = len(bound)

    def unsettled(state: tuple[Array, _Side, _Side]) -> Array:
        round_, before, after = state
        most_rounds = 4 * np.ceil(-np.log2(precision))  # enough for the bisections alone
        return (round_ == 0) | (jnp.any(after.share - before.share > precision * bound) & (round_ <= most_rounds))

    def narrow(state: tuple[Array, _Side, _Side]) -> tuple[Array, _Side, _Side]:
        round_, before, after = state
        width = after.share - before.share
        part = _crossing(before, after)
        nudge = jnp.minimum(jnp.maximum(0.1 * width / bound, 1e-3), jnp.abs(0.5 - part))
        part = jnp.where(round_ % 4 == 3, 0.5, part + jnp.sign(0.5 - part) * nudge)
        share = jnp.where((round_ == 0) | (bound == 0), bound, before.share + part * width)
        arc = path(share)
        trial = _Side(share, arc, gauge(arc))
        happened = _event_of(trial.margins, lanes) > 0
        return round_ + 1, select(happened, before, trial), select(happened | (round_ == 0), trial, after)

    start = _Side(jnp.zeros(lanes), Arc.at(y), gauge(Arc.at(y)))
    _, before, after = jax.lax.while_loop(unsettled, narrow, (0, start, start))
    event = jnp.where(bound > 0, _event_of(after.margins, lanes), Event.NONE.value)
    # A path stops short of an obstacle, whose edge is forbidden, and exactly on a face.
    part = jnp.where(event == Event.OBSTACLE.value, 0, _crossing(before, after))
    part = jnp.where((event == Event.NONE.value) | (event == Event.STOP.value), 1, part)
    arc = jax.tree.map(lambda a, b: jnp.where(part > 0, a + part * (b - a), a), before.arc, after.arc)
    if Event.TARGET in start.margins:  # its payoff need only be defined inside it
        outside = (event == Event.TARGET.value) & (gauge(arc)[Event.TARGET] > 0)
        arc = arc._replace(end=jnp.where(outside, after.arc.end, arc.end))
    return arc._replace(reward=jnp.where(jnp.isinf(before.arc.reward), before.arc.reward, arc.reward)), event


def _crossing(before: _Side, after: _Side) -> Reals:
    """The share of the bracket at which the first margin vanishes, if each is linear."""
    shares = [jnp.ones_like(before.share)]
    for event, first in before.margins.items():
        last = after.margins[event]
        linear = jnp.where(jnp.isinf(first - last), 0.5, first / (first - last))
        shares.append(jnp.where(last < 0, jnp.where(first > last, jnp.clip(linear, 0, 1), 0), 1))
    return least(shares)


def first_event(y: States, whole: Arc, gauge: Callable[[Arc], Margins], precision: float) -> tuple[Arc, Array]:
    """The straight arc `whole` from `y`, cut short at its first event, and that event."""

    def path(share: Reals) -> Arc:
        return whole.part(y, share)

    already = _event_of(gauge(Arc.at(y)), y.shape[-1])
    bound = jnp.where(already > 0, 0, share_past_event(path, gauge))
    unharmed = whole, 0 * already
    cut = jax.lax.cond(jnp.any(bound > 0), lambda: locate(y, path, gauge, bound, precision), lambda: unharmed)
    return select(already > 0, (Arc.at(y), already), select(cut[1] > 0, cut, unharmed))


def conclude(
    model: Model, arc: Arc, event: Array, regime: Array, exit_payoff: Callable[[Model, States], Reals]
) -> Transition:
    """The transition of an arc that starts at the model's time, with the payoff for its event."""
    traits = model.traits
    state = State(model.space.confine(arc.end), model.t + arc.duration, regime + jnp.zeros_like(event))
    end = model.at(state._replace(t=jnp.minimum(state.t, model.horizon)))
    payoff = jnp.zeros(len(event))
    if traits.can_exit:
        payoff = jnp.where(has_exited(event), exit_payoff(end, state.y), payoff)
    if traits.stopping:
        payoff = jnp.where(event == Event.STOP.value, end.stop_payoff(state.y), payoff)
    if traits.timed:
        payoff = jnp.where(event == Event.HORIZON.value, end.final_payoff(state.y), payoff)
    discount = jnp.exp(-arc.decay)
    return Transition(state, arc.duration, arc.reward + discount * payoff, discount, event)


def sampled_mean(model: Model, y: States) -> Reals:
    """The exit payoff for paths that are sampled."""
    return model.exit_payoff(y, SAMPLING_NODES)


def at_horizon(model: Model, arc: Arc, event: Array) -> Array:
    """The event, or the horizon if the arc reaches that unharmed, up to the rounding of summed steps."""
    if not model.traits.timed:
        return event
    expired = model.t + arc.duration >= model.horizon * (1 - 1e-9)
    return jnp.where((event == Event.NONE.value) & expired, Event.HORIZON.value, event)
