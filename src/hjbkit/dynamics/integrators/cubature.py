"""One step of a closed loop as a few branches with chances, which is of weak second order.

Half a step of drift, a kick and a switch of regime, then the other half. The step is cut until no kick
overshoots an end of the process.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.chance import switch_chances
from hjbkit.dynamics.events import Arc, Event, Margins, Transition, at_horizon, conclude, first_event, margins
from hjbkit.dynamics.integrators.runge_kutta import flow
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, States, select, total
from hjbkit.runtime.compilation import compiled

NEARLY = 1.03
"""A branch ends if it would by going this many times as far."""
AT_ONCE = 1e-3
"""An end within this share of a step counts as reached."""


class _Branches(NamedTuple):
    """The last two axes of each field are (branches, lanes)."""

    probability: Array
    arc: Arc
    regime: Array
    event: Array
    share: Array  # of the arc at which the event lies; infinite without one


class Stepping(NamedTuple):
    share: Array  # of the time scale that a step takes
    least_pace: Array
    until: Array  # the latest time at which a step ends


@functools.cache
def cubature(noises: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (count, noises) and weights with the first five moments of up to three standard normal numbers."""
    if not noises:
        return np.zeros((1, 0)), np.ones(1)
    angles = np.pi / 3 * np.arange(6) + np.pi / 12
    golden = (1 + np.sqrt(5)) / 2
    corners = [np.roll([0, a, b], k) for a, b, k in itertools.product((-1, 1), (-golden, golden), range(3))]
    ways = [np.array([[-1.0], [1.0]]), np.column_stack([np.cos(angles), np.sin(angles)]), np.array(corners)][noises - 1]
    ways *= np.sqrt(noises + 2) / np.linalg.norm(ways[0])
    centre = 2 / (noises + 2)
    return np.vstack([np.zeros(noises), ways]), np.append(centre, np.full(len(ways), (1 - centre) / len(ways)))


@functools.partial(compiled, static_argnums=1)
def branch(model: Model, noises: tuple[int, ...], stepping: Stepping, state: State, widths: States) -> Transition:
    """The last two axes of each field are (branches, lanes). A random exit payoff is left for the caller to draw.

    `noises` are the Brownian motions that matter, and `widths` the lengths that count as large.
    """
    now = model.at(state)
    y = state.y
    u = now.feedback(y)
    pace = jnp.maximum(2 * jnp.abs(now.drift(y, u)) / widths, 48 * now.variance(y, u) / widths**2).max(axis=0)
    pace = jnp.maximum(jnp.maximum(pace, 3 * total(now.switching(y, u))), jnp.abs(now.discount(y, u)))
    dt = jnp.clip(stepping.until - state.t, 0, stepping.share / jnp.maximum(pace, stepping.least_pace))

    def attempt(dt: Reals) -> tuple[Reals, tuple[_Branches, Reals]]:
        branches = _cut_short(model, state, _unbounded(model, noises, state, u, dt))
        nearest = jnp.where(branches.regime == state.regime, branches.share, jnp.inf).min(axis=0)
        return dt * jnp.clip(nearest, AT_ONCE, 1) ** 2, (branches, nearest)

    if model.traits.can_exit or model.traits.stop_rule:
        tried, nearest = jax.lax.scan(lambda dt, _: attempt(dt), dt, length=3)[1]
        branches = _settled(jax.tree.map(lambda field: field[-1], tried), state, nearest[0] < AT_ONCE, tried.event[0])
    else:
        branches = _unbounded(model, noises, state, u, dt)

    def exit_payoff(end: Model, y: States) -> Reals:
        return 0.0 if model.traits.random_exit else end.exit_payoff(y)

    def concluded(arc: Arc, event: Array, regime: Array) -> Transition:
        return conclude(now, arc, at_horizon(now, arc, event), regime, exit_payoff)

    moved = jax.vmap(concluded, -2, -2)(branches.arc, branches.event, branches.regime)
    return moved._replace(probability=branches.probability)


def _unbounded(model: Model, noises: tuple[int, ...], state: State, u: Controls, dt: Reals) -> _Branches:
    """As if the process never ended."""
    space = model.space
    regimes = model.space.regimes
    points, weights = cubature(len(noises))
    first = flow(model.at(state), state.y, u, dt / 2).arc
    walled = ~space.faces("exit")
    middle = jnp.clip(first.end, *jnp.where(walled, space.walls, np.array([-np.inf, np.inf])[:, None, None]))
    halfway = model.at(state).later(dt / 2)

    def kick(point: Array) -> Array:
        """Looking a third of the way ahead gives the skew and the variance that changing noise adds."""
        plain = jnp.sqrt(dt) * jnp.einsum("k,kdl->dl", point, _columns(halfway, middle, noises))
        ahead = jnp.sqrt(dt) * jnp.einsum("k,kdl->dl", point, _columns(halfway, middle + plain / 3, noises))
        return 1.5 * ahead - 0.5 * plain

    kicks = jax.vmap(kick)(points) if noises else jnp.zeros((1, *middle.shape))
    kicked = middle + kicks - jnp.tensordot(weights, kicks, 1)
    mirrors = jnp.where(space.faces("reflect"), space.window, np.array([-np.inf, np.inf])[:, None, None])
    kicked = 2 * jnp.clip(kicked, *mirrors) - kicked

    switches = jnp.ones((1, len(dt)))
    if model.traits.switching:
        switches = switch_chances(halfway, middle, halfway.feedback(middle), dt)
        switches += (np.arange(regimes)[:, None] == state.regime) * (1 - total(switches))

    def second_half(y: States, regime: Array) -> Arc:
        return first.then(flow(model.at(State(y, state.t + dt / 2, regime)), y, u, dt / 2).arc)

    regime = np.arange(regimes).repeat(len(weights))[:, None] + 0 * state.regime
    arcs = jax.vmap(second_half, out_axes=-2)(jnp.tile(kicked, (regimes, 1, 1)), regime)
    probability = (switches[:, None] * weights[:, None]).reshape(-1, len(dt))
    return _Branches(probability, arcs, regime, 0 * regime, jnp.inf + probability)


def _columns(model: Model, y: States, noises: tuple[int, ...]) -> Array:
    """Of more Brownian motions than states, the covariance's square root takes the place."""
    columns = model.noise(y, model.feedback(y))
    if len(columns) > len(y):
        sizes, ways = jnp.linalg.eigh(jnp.einsum("kil,kjl->lij", columns, columns))
        columns = jnp.einsum("lik,lk,ljk->ijl", ways, jnp.sqrt(sizes.clip(0)), ways)
    return columns[np.array(noises)]


def _cut_short(model: Model, state: State, branches: _Branches) -> _Branches:
    """With the event that each branch meets on its straight way, and where."""
    count = len(branches.regime)
    start = jax.tree.map(lambda field: jnp.tile(field, count), state)
    whole = jax.tree.map(lambda field: field.reshape(*field.shape[:-2], -1), branches.arc)

    def gauge(arc: Arc) -> Margins:
        share = arc.duration
        regime = jnp.where(share > 0, branches.regime.reshape(-1), start.regime)
        now = model.at(State(arc.end, start.t + jnp.minimum(share, 1) * whole.duration, regime))
        found = {event: level for event, level in margins(now, arc.end).items() if event in (Event.EXIT, Event.TARGET)}
        return found | ({Event.STOP: jnp.where(now.is_stopped(arc.end), -1.0, 1.0)} if now.traits.stop_rule else {})

    # The arc's duration stands for its share, which so is known even of a step that takes no time.
    way = whole._replace(duration=jnp.ones_like(whole.duration)).part(start.y, NEARLY)
    cut, event = first_event(start.y, way, gauge, precision=AT_ONCE / 4)
    end = jnp.where(event > 0, cut.end, whole.end).reshape(branches.arc.end.shape)
    share = jnp.where(event > 0, cut.duration, jnp.inf).reshape(count, -1)
    return branches._replace(arc=branches.arc._replace(end=end), event=event.reshape(count, -1), share=share)


def _settled(branches: _Branches, state: State, over: Flags, first_events: Array) -> _Branches:
    """Each arc lasts until its event. Where the process is `over` at the start, one branch says so."""
    share = jnp.where(branches.regime == state.regime, branches.share, branches.share.clip(0.5))
    arc = branches.arc.part(state.y[:, None], share.clip(max=1))._replace(end=branches.arc.end)
    event = jnp.where(branches.regime == state.regime, first_events, 0)
    event = jnp.where(event > 0, event, Event.STOP.value).min(axis=0)
    only = np.arange(len(share))[:, None] == 0
    at_once = _Branches(only, Arc(state.y[:, None], 0.0, 0.0, 0.0), state.regime, event, share)
    return select(over, at_once, branches._replace(arc=arc))
