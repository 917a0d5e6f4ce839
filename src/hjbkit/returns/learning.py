"""Training a `QuantileNetwork` on paths of the solution's policy.

The return less the value is a sum of surprises, one for each step. Their squares teach the variance with little
noise, and quantile regression on the sums teaches the shape.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import has_exited, has_failed, sampled_mean
from hjbkit.dynamics.guided import Tempo, advance
from hjbkit.errors import ConvergenceError
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.neural.soap import soap
from hjbkit.neural.starts import fresh_starts, next_starts
from hjbkit.returns.cells import layout
from hjbkit.returns.network import QuantileNetwork
from hjbkit.runtime.arrays import Array, select
from hjbkit.runtime.compilation import hot_loop
from hjbkit.runtime.progress import log
from hjbkit.verification.earnings import compiled_for, time_scale_of

LANES = 256
STEPS = 32
BATCHES = 8
ROUNDS = 160
DRAWS = 4
"""Of what follows the last step, for each path."""
OPTIMISER = soap(refresh_every=4 * BATCHES)


class Surprises(NamedTuple):
    """By step and lane: what happens from each state until the path ends or the round does."""

    state: State
    surprise: Array
    square: Array  # the sum of the squared surprises
    discount: Array  # zero if the path has ended


def learn(model: Model, found: Any, cells: int) -> QuantileNetwork:
    gather = compiled_for(found, _gather)
    horizon = float(model.horizon)
    abrupt = model.traits.stopping or model.traits.has_boundaries
    tempo = Tempo(np.float64(time_scale_of(model, found)), np.float64(0.04 if abrupt else 0.08))
    starts = State.of(model.space.sample(LANES))
    paths = gather(model, starts, tempo, 0)[0]
    variance = np.mean(paths.square) / max(1 - np.mean(paths.discount**2), 1e-2)
    network = QuantileNetwork.new(model.space, horizon, cells, np.log(variance + 1e-200))
    moments = jax.jit(OPTIMISER.init)(network.weights)
    kept = []
    misfits = []
    for round_ in range(ROUNDS):
        paths, ends, starts = gather(model, starts, tempo, round_ + 1)
        rate = np.float32(1e-2 * 0.02 ** (round_ / ROUNDS) * min(1, (round_ + 1) / 4))
        network, moments, misfit = _fit(network, moments, paths, ends, rate, round_)
        kept.append(network.weights)
        misfits.append(np.asarray(misfit))
        if not np.isfinite(misfit).all():
            raise ConvergenceError(
                "The return's spread does not settle. Its variance may be infinite: use hk.simulate."
            )
        log.info("the return, round %d of %d", round_ + 1, ROUNDS)
    earlier, final = (
        replace(network, weights=jax.tree.map(lambda *weights: np.mean(weights, axis=0), *kept[part]))
        for part in (slice(ROUNDS // 2, 5 * ROUNDS // 8), slice(3 * ROUNDS // 4, None))
    )
    return replace(final, error=np.float64(_error(earlier, final, np.mean(misfits[3 * ROUNDS // 4 :], axis=0), paths)))


def _error(earlier: QuantileNetwork, final: QuantileNetwork, misfit: np.ndarray, paths: Surprises) -> float:
    """How far late training still moved the law, how far fresh targets were from it, and the steps' own bias."""
    state = State.of(final.space.sample(LANES))
    masses = layout(final.cells).masses
    before = earlier.at(state)
    after = final.at(state)
    moved = np.mean(np.abs(after.means - before.means) @ masses) / np.sqrt(after.variance).mean()
    # Each target holds only the share of the variance that its own steps make.
    share = max(1 - float(np.mean(paths.discount**2)), 0.05)
    return float(moved + 0.4 * np.sqrt(np.mean(misfit**2)) / share + 0.01)


def _gather(found: Any, model: Model, starts: State, tempo: Tempo, round_: Array) -> tuple[Surprises, State, State]:
    """The paths, their last states, and the next starts."""
    path_key, start_key = jax.random.split(jax.random.fold_in(jax.random.key(1), round_))

    def forward(state: State, key: Array) -> tuple[State, Any]:
        step_key, exit_key, fresh_key = jax.random.split(key, 3)
        _, moved, control_variate, *_ = advance(model, found, found.control, state, tempo, step_key)
        onward = jnp.where(moved.event == 0, moved.discount * found.value(moved.state), 0)
        surprise = moved.reward + control_variate + onward - found.value(state)
        if model.traits.random_exit:
            now = model.at(moved.state)
            y = moved.state.y
            lottery = now.drawn_exit(y, jax.random.uniform(exit_key, state.t.shape)) - sampled_mean(now, y)
            surprise += jnp.where(has_exited(moved.event), moved.discount * lottery, 0)
        over = has_failed(moved.event) | ~jnp.isfinite(surprise)
        if model.traits.stopping:
            over |= found.stops(state) > 0
        surprise, discount = select(over, (0, 0), (surprise, moved.onward))
        return select(discount > 0, moved.state, fresh_starts(model, LANES, fresh_key)), (state, surprise, discount)

    def backward(later: tuple[Array, ...], step_: tuple[Array, Array]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        surprise, discount = step_
        sums = surprise + discount * later[0], surprise**2 + discount**2 * later[1], discount * later[2]
        return sums, sums

    ends, steps = jax.lax.scan(forward, starts, jax.random.split(path_key, STEPS))
    states, surprises, discounts = steps
    sums = jax.lax.scan(backward, (0 * ends.t, 0 * ends.t, 1 + 0 * ends.t), (surprises, discounts), reverse=True)[1]
    # The last steps have too little ahead of them to teach much, and the first are spread over the window.
    used = np.array([0, 1, 2, 4, 7, 11, 16, 22])
    paths = jax.tree.map(lambda field: field[used], Surprises(states, *sums))
    return paths, ends, next_starts(model, starts, ends, tempo, STEPS, start_key)


@hot_loop
def _fit(
    network: QuantileNetwork, moments: Any, paths: Surprises, ends: State, rate: Array, round_: Array
) -> tuple[QuantileNetwork, Any, Array]:
    """One pass. Also gives how the variance's targets missed on the whole, and along each axis."""
    cells = layout(network.cells)
    key = jax.random.fold_in(jax.random.key(2), round_)
    middles = np.float32(cells.levels[:-1] + cells.masses / 2)
    last = network.spread(ends)
    levels = (jax.random.uniform(key, (LANES, 1)) + np.arange(DRAWS)) / DRAWS
    rests = jnp.exp(last.log_variance / 2)[:, None] * jax.vmap(jnp.interp, (0, None, 0))(levels, middles, last.shape)
    variances = paths.square + paths.discount**2 * jnp.exp(last.log_variance)
    returns = paths.surprise[..., None] + paths.discount[..., None] * rests

    def loss(weights: list[Array], state: State, variance: Array, drawn: Array) -> tuple[Array, Array]:
        found = replace(network, weights=weights).spread(state)
        floor = 1e-4 * jnp.exp(network.log_variance)  # or states without risk would take all the attention
        believed = jnp.exp(found.log_variance) + floor
        ratio = (variance + floor) / believed
        fixed = jax.lax.stop_gradient(believed)
        misses = (drawn / jnp.sqrt(fixed)[:, None]).astype(jnp.float32)[..., None] - found.shape[:, None]
        pinball = jnp.maximum(middles * misses, (middles - 1) * misses).mean(axis=(1, 2))
        inputs = jnp.vstack(
            [jnp.ones_like(ratio), jnp.tanh(2 * (state.y - network.space.window.mean(axis=0)) / network.space.width)]
        )
        weight = jnp.sqrt(fixed / jnp.exp(network.log_variance)).clip(max=2)
        return jnp.mean(weight * (ratio + jnp.log(believed) + pinball)), inputs @ (weight * (ratio - 1)) / weight.sum()

    def descend(carry: tuple[list[Array], Any], batch: tuple[State, Array, Array]) -> tuple[tuple, Array]:
        gradients, misfit = jax.grad(loss, has_aux=True)(carry[0], *batch)
        ways, moments = OPTIMISER.update(gradients, carry[1])
        return ([weight - rate * way for weight, way in zip(carry[0], ways, strict=True)], moments), misfit

    # Each batch has its own paths, at all their steps.
    state = jax.tree.map(lambda field: jnp.moveaxis(_batched(jnp.moveaxis(field, -1, 1)), 1, -1), paths.state)
    (weights, moments), misfits = jax.lax.scan(
        descend, (network.weights, moments), (state, _batched(variances), _batched(returns))
    )
    return replace(network, weights=weights), moments, misfits.mean(axis=0)


def _batched(field: Array) -> Array:
    """From (steps, lanes, ...) to (batches, states, ...)."""
    return field.swapaxes(0, 1).reshape(BATCHES, -1, *field.shape[2:])
