"""What the network should have said: the λ-returns of short paths under its own policy, and their gradients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import has_failed
from hjbkit.dynamics.guided import Leg, Tempo, advance
from hjbkit.dynamics.integrators.heun import heun_step
from hjbkit.dynamics.rollout.probes import probe_returns, rival_controls
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.neural.critic import Critic
from hjbkit.neural.starts import fresh_starts, next_starts
from hjbkit.runtime.arrays import Array, Reals, States, select, total
from hjbkit.runtime.compilation import hot_loop
from hjbkit.runtime.devices import spread

STEPS = 16
LAMBDA = 0.9
MEAN_STEPS = sum(1 - LAMBDA**k for k in range(1, STEPS + 1)) / (1 - LAMBDA) / STEPS
"""How far a target looks ahead."""
PROBED = np.array([0, STEPS // 2 - 1, STEPS - 1])
"""The steps from which probes start. The steps before them inherit what they find."""
RIPPLE = 0.01
"""A gain, in scales, that may be no more than the network's error."""
RUIN = 3.0
"""Breaking a constraint is valued at this many scales below the mean value."""


class TrainingTargets(NamedTuple):
    """The last axis of each field runs over states."""

    state: State
    believed: Array  # the critic's value
    value: Array
    gradient: Array  # (d, states), NaN where it is unknown; None if the model allows no such targets
    usable: Array
    impatience: Array  # what standing still would take off the target
    pace: Array
    effort: Array  # the size of the control


class _Row(NamedTuple):
    state: State
    value: Array
    gradient: Array
    leg: Leg
    key: Array


@functools.partial(hot_loop, static_argnums=1)
def gather(
    critic: Critic, with_gradients: bool, starts: State, tempo: Tempo, idle_payoff: Array, key: Array
) -> tuple[TrainingTargets, State]:
    """One round of targets, and where the next starts. A running payoff below `idle_payoff` counts as none."""
    model = critic.model
    lanes = len(starts.t)
    starts = spread(starts)
    start_key, probe_key, path_key = jax.random.split(key, 3)

    def forward(state: State, key: Array) -> tuple[State, _Row]:
        step_key, fresh_key = jax.random.split(key)
        leg = advance(model, critic, critic.greedy, state, tempo, step_key)
        row = _Row(state, critic.value(state), critic.gradient(state) if with_gradients else None, leg, step_key)
        return select(leg.transition.event == 0, leg.transition.state, fresh_starts(model, lanes, fresh_key)), row

    def backward(ahead: tuple[Array, Array], inputs: tuple[_Row, Array]) -> tuple[tuple, tuple]:
        row, probed = inputs
        value, gradient = _one_step_back(critic, row, *ahead, tempo, idle_payoff)
        if probed is not None:
            unknown = None if gradient is None else jnp.nan
            value, gradient = select(probed > value, (probed, unknown), (value, gradient))
        believed = _within(possible, row.value, row.gradient)
        mixed = jax.tree.map(
            lambda old, new: jnp.where(jnp.isnan(new), old, old + LAMBDA * (new - old)), believed, (value, gradient)
        )
        return mixed, (value, gradient)

    ends, rows = jax.lax.scan(forward, starts, jax.random.split(path_key, STEPS))
    probed = _probe(critic, rows, tempo, probe_key) if model.traits.steered and not model.traits.random else None
    lowest, highest = _possible_values(model, rows)
    slack = 0.1 * critic.units.scale  # or errors about a value at the bound would be cut on one side only
    possible = lowest - slack, highest + slack
    last = _within(possible, critic.value(ends), critic.gradient(ends) if with_gradients else None)
    value, gradient = jax.lax.scan(backward, last, (rows, probed), reverse=True)[1]
    in_obstacle = jax.vmap(lambda state: model.at(state).obstacle_level(state.y) <= 0)(rows.state)
    targets = TrainingTargets(
        rows.state,
        rows.value,
        value,
        gradient,
        jnp.isfinite(value) & ~in_obstacle,
        MEAN_STEPS * rows.leg.dt * jnp.abs(rows.leg.step.discount_rate * rows.value - rows.leg.step.running),
        rows.leg.pace,
        jnp.abs(rows.leg.u).max(axis=1, initial=0),
    )
    return jax.tree.map(_side_by_side, targets), next_starts(model, starts, ends, tempo, STEPS, start_key)


def _possible_values(model: Model, rows: _Row) -> tuple[Array, Array]:
    """Loose bounds on every value, from the payoffs that the paths have met.

    A greedy policy heads for wherever the network errs upwards, and without these the error feeds on itself.
    """
    if model.traits.varying_discount:  # no lifetime is known
        return -jnp.inf, jnp.inf
    state = jax.tree.map(_side_by_side, rows.state)
    lowest, highest = jnp.zeros(2)
    now = model.at(state)
    running = _side_by_side(rows.leg.step.running)
    lifetime = jnp.minimum(1 / model.discount_rate, model.horizon)
    lumps = list(now.lumps(state.y, nodes=4).values())
    lumps.append(_side_by_side(jnp.where(rows.leg.transition.event > 0, rows.leg.transition.reward, 0)))
    for payoffs, weight in ((running, lifetime), (jnp.concatenate(lumps), 1.0)):
        known = jnp.where(jnp.isfinite(payoffs), payoffs, 0)
        lowest += jnp.where(known.min() < 0, weight * known.min(), 0)
        highest += jnp.where(known.max() > 0, weight * known.max(), 0)
    return 2 * lowest, 2 * highest


def _within(possible: tuple[Array, Array], value: Array, gradient: Array) -> tuple[Array, Array]:
    clipped = jnp.clip(value, *possible)
    return clipped, None if gradient is None else jnp.where(clipped == value, gradient, 0)


def _one_step_back(
    critic: Critic, row: _Row, ahead: Array, slope_ahead: Array, tempo: Tempo, idle_payoff: Array
) -> tuple[Array, Array]:
    model = critic.model.at(row.state)
    state = row.state
    moved = row.leg.transition
    value = moved.reward + jnp.where(moved.event == 0, moved.discount * ahead, 0)
    value = jnp.where(has_failed(moved.event), critic.units.shift - RUIN * critic.units.scale, value)
    gradient = None if slope_ahead is None else _costate(model, row, ahead, slope_ahead)

    def settled(where: Array, payoff: Array, slope: States) -> tuple[Array, Array]:
        return select(where, (payoff, None if gradient is None else slope), (value, gradient))

    if not model.traits.timed:  # without a discount, only rest ties the value down
        idle = (jnp.abs(moved.reward) <= idle_payoff * moved.duration) & (moved.event == 0)
        value, gradient = settled((row.leg.step.discount_rate == 0) & _is_still(model, row, tempo) & idle, 0.0, jnp.nan)
    if model.traits.stopping:
        payoff, pull_back = jax.vjp(model.stop_payoff, state.y)
        stops = critic.stops(state) if model.traits.stop_rule else payoff > value
        value, gradient = settled(stops & (moved.duration > 0), payoff, pull_back(jnp.ones_like(payoff))[0])
    return value, gradient


def _costate(model: Model, row: _Row, ahead: Reals, slope_ahead: Array) -> Array:
    """The return's gradient. The controls are held fixed, since at their best they add nothing to it."""
    leg = row.leg
    fade = jnp.exp(-row.leg.step.discount_rate * row.leg.dt)

    def outcome(y: States) -> Array:
        step = heun_step(model, row.state._replace(y=y), leg.u, lambda _: leg.step.late_u, leg.dt, row.key)
        moved = step.transition
        onward = moved.onward * (ahead + total(slope_ahead * (moved.state.y - leg.transition.state.y)))
        return jnp.sum(moved.reward + onward - fade * total(row.gradient * step.noise_increment))

    return jax.grad(outcome)(row.state.y) - fade * leg.tilt


def _is_still(model: Model, row: _Row, tempo: Tempo) -> Array:
    moved = row.leg.transition
    near = jnp.abs((moved.state.y - row.state.y) / model.space.width).max(axis=0) < 0.01 * tempo.share
    return near & (moved.event == 0) & (not model.traits.timed)


def _probe(critic: Critic, rows: _Row, tempo: Tempo, key: Array) -> Array:
    """The best probe from the state of each step, (steps, lanes); -inf where none is known."""
    model = critic.model
    states = rows.state
    lanes = rows.state.t.shape[-1]
    chosen = jax.tree.map(lambda field: _side_by_side(field[PROBED]), states)
    controls = rival_controls(model, critic, chosen, tempo.time_scale, key)
    returns = jax.lax.map(lambda u: probe_returns(model, critic, chosen, u, tempo.time_scale, key), controls)
    best = jnp.full((STEPS, lanes), -jnp.inf).at[PROBED].set(returns.max(axis=(0, 1)).reshape(-1, lanes))

    def share(later: Array, step: tuple[_Row, Array]) -> tuple[Array, Array]:
        """A stalled path could have taken the probe at once. Charging it for the wait would keep up the trap."""
        trapped = _is_still(model, step[0], tempo) & (later > step[0].value + RIPPLE * critic.units.scale)
        found = jnp.where(trapped, jnp.maximum(step[1], later), step[1])
        return found, found

    return jax.lax.scan(share, best[-1], (rows, best), reverse=True)[1]


def _side_by_side(by_step: Array) -> Array:
    return jnp.moveaxis(by_step, 0, -2).reshape(*by_step.shape[1:-1], by_step.shape[0] * by_step.shape[-1])
