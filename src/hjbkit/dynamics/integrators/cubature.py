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
from hjbkit.dynamics.events import Event, flow, margin
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, compiled, select, total

NEARLY = 1.03
"""A branch ends if it would by going this many times as far."""


class Branches(NamedTuple):
    """The last two axes of each field are (branches, lanes)."""

    chance: Array
    reward: Array  # with the payoff if the branch has ended, unless that is random
    foot: State
    goes_on: Array
    draws_exit: Array


class Stepping(NamedTuple):
    share: Array  # of the time scale that a step takes
    least_pace: Array
    until: Array  # the latest time at which a step ends


@functools.cache
def cubature(noises: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (count, noises) and weights with the first five moments of up to three standard normal numbers."""
    if not noises:
        return np.zeros((1, 0)), np.ones(1)
    angles, golden = np.pi / 3 * np.arange(6) + np.pi / 12, (1 + np.sqrt(5)) / 2
    corners = [np.roll([0, a, b], k) for a, b, k in itertools.product((-1, 1), (-golden, golden), range(3))]
    ways = [np.array([[-1.0], [1.0]]), np.column_stack([np.cos(angles), np.sin(angles)]), np.array(corners)][
        noises - 1
    ]
    ways *= np.sqrt(noises + 2) / np.linalg.norm(ways[0])
    centre = 2 / (noises + 2)
    return np.vstack([np.zeros(noises), ways]), np.append(
        centre, np.full(len(ways), (1 - centre) / len(ways))
    )


@functools.partial(compiled, static_argnums=1)
def branch(
    model: Model, noises: tuple[int, ...], stepping: Stepping, state: State, widths: Array
) -> Branches:
    """`noises` are the Brownian motions that matter, and `widths` (d, lanes) the lengths that count as large."""
    now, y = model.at(state), state.y
    u = now.feedback(y)
    pace = jnp.maximum(2 * jnp.abs(now.drift(y, u)) / widths, 48 * now.variance(y, u) / widths**2).max(axis=0)
    pace = jnp.maximum(jnp.maximum(pace, 3 * total(now.switching(y, u))), stepping.least_pace)
    dt = jnp.clip(stepping.until - state.t, 0, stepping.share / pace)

    def attempt(dt: Array) -> tuple[Array, tuple[Branches, Array, Array]]:
        branches = _unbounded(model, noises, state, u, dt)
        share = (
            _share_before_end(model, state, branches.foot) if _can_end(model) else jnp.inf + branches.chance
        )
        nearest = jnp.where(branches.foot.regime == state.regime, share, jnp.inf).min(axis=0)
        return dt * jnp.clip(nearest, 1e-3, 1) ** 2, (branches, share, nearest)

    if _can_end(model):
        *_, nearest = tried = jax.lax.scan(lambda dt, _: attempt(dt), dt, length=3)[1]
        branches, share, _ = jax.tree.map(lambda field: field[-1], tried)
        share = jnp.where(
            nearest[0] < 1e-3, 0, jnp.where(branches.foot.regime == state.regime, share, share.clip(0.5))
        )
    else:
        branches, share, _ = attempt(dt)[1]
    return _paid(model, state, branches, share)


def _unbounded(model: Model, noises: tuple[int, ...], state: State, u: Array, dt: Array) -> Branches:
    """As if the process never ended."""
    space, regimes, (points, weights) = model.space, model.space.regimes, cubature(len(noises))
    first = flow(model.at(state), state.y, u, dt / 2)[0]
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
    if model.has("regimes"):
        switches = switch_chances(halfway, middle, halfway.feedback(middle), dt)
        switches += (np.arange(regimes)[:, None] == state.regime) * (1 - total(switches))

    def second_half(y: Array, regime: Array) -> tuple[Array, State]:
        start = State(y, state.t + dt / 2, regime + 0 * state.regime)
        second = flow(model.at(start), y, u, dt / 2)[0]
        reward = first.reward + jnp.exp(-model.discount_rate * dt / 2) * second.reward
        return reward, State(second.end, state.t + dt, start.regime)

    reward, foot = jax.vmap(second_half, out_axes=-2)(
        jnp.tile(kicked, (regimes, 1, 1)), np.arange(regimes).repeat(len(weights))
    )
    chances = (switches[:, None] * weights[:, None]).reshape(-1, len(dt))
    return Branches(chances, reward, foot, None, None)


def _columns(model: Model, y: Array, noises: tuple[int, ...]) -> Array:
    """Of more Brownian motions than states, the covariance's square root takes the place."""
    columns = model.noise(y, model.feedback(y))
    if len(columns) > len(y):
        sizes, ways = jnp.linalg.eigh(jnp.einsum("kil,kjl->lij", columns, columns))
        columns = jnp.einsum("lik,lk,ljk->ijl", ways, jnp.sqrt(sizes.clip(0)), ways)
    return columns[np.array(noises)]


def _can_end(model: Model) -> bool:
    return model.can_exit or model.has("stop rule")


def _along(state: State, foot: State, share: Array) -> State:
    """The states (d, branches * lanes) at this share of the way to the feet."""
    y = state.y[:, None] + share * (foot.y - state.y[:, None])
    t = state.t + jnp.minimum(share, 1) * (foot.t - state.t)
    regime = jnp.where(share > 0, foot.regime, state.regime)
    return State(y.reshape(len(y), -1), t.reshape(-1), regime.reshape(-1))


def _ends(model: Model, at: State) -> tuple[Array, Array]:
    """Whether the process has exited, and whether it stops."""
    now = model.at(at)
    stops = now.call("stop rule", at.y).reshape(-1) > 0 if model.has("stop rule") else at.t < 0
    return margin(now, at.y, (Event.EXIT, Event.TARGET)) < 0, stops


def _share_before_end(model: Model, state: State, foot: State) -> Array:
    """The least share of the way at which the process is over: a scan in quarters, then bisection."""

    def narrow(bracket: tuple[Array, Array], scanned: Array) -> tuple[tuple[Array, Array], None]:
        before, after = bracket
        share = jnp.where(after == jnp.inf, scanned, (before + after) / 2)
        over = jnp.logical_or(*_ends(model, _along(state, foot, share))).reshape(share.shape)
        return select(over, (before, share), (share, after)), None

    scanned = NEARLY * np.minimum(np.arange(16) / 4, 1)
    return jax.lax.scan(narrow, (0 * foot.t, jnp.inf + foot.t), scanned)[0][1]


def _paid(model: Model, state: State, branches: Branches, share: Array) -> Branches:
    shape, ended = share.shape, share < jnp.inf
    at = _along(state, branches.foot, jnp.where(ended, share, 1))
    exits, stops = _ends(model, at)
    stops &= ended.reshape(-1) & ~exits
    exits = ended.reshape(-1) & ~stops
    at = at._replace(y=model.space.confine(at.y))
    now, expires = model.at(at), ~ended.reshape(-1) & (at.t >= model.horizon * (1 - 1e-12))
    draws_exit = exits & model.uses("quantile")
    payoff = jnp.where(stops, now.payoff("stop", at.y), jnp.where(expires, now.payoff("final", at.y), 0))
    if not model.uses("quantile"):
        payoff = jnp.where(exits, now.payoff("exit", at.y), payoff)
    foot = jax.tree.map(lambda field: field.reshape(*field.shape[:-1], *shape), at)
    reward = jnp.where(share > 0, branches.reward * jnp.minimum(share, 1), 0)
    reward += jnp.exp(-model.discount_rate * (foot.t - state.t)) * payoff.reshape(shape)
    chances = jnp.where((share > 0).any(axis=0), branches.chance, np.arange(len(share))[:, None] == 0)
    return Branches(chances, reward, foot, ~ended & ~expires.reshape(shape), draws_exit.reshape(shape))
