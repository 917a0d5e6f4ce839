"""What a solution's policy earns, and what other controls would."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, hot_loop, select
from hjbkit.problem.model import Model
from hjbkit.problem.space import State
from hjbkit.process import step
from hjbkit.process.guided import Tempo, advance, pace, typical_time
from hjbkit.process.probes import probe_returns, rival_controls
from hjbkit.process.scales import scales
from hjbkit.process.stride import has_failed
from hjbkit.solution.representation import Representation

BLOCK = 16
MOST_STEPS = 30_000
REMAINDER = 0.01
"""The share of the value's range that may be taken on trust at the end of the paths."""


class Outcome(NamedTuple):
    state: State
    earned: Array
    weight: Array  # the discount so far; zero once the path has ended
    event: Array


class Trial:
    """The compiled experiments on one solution."""

    def __init__(self, model: Model, found: Representation, starts: State) -> None:
        self.model, self.found = model, found
        rates = _pace(model, starts, found.control(starts))
        time_scale = typical_time(np.asarray(rates), scales(model).crossing_time / 2)
        abrupt = model.has("stop") or step.has_boundaries(model)
        share = (0.02 if abrupt else 0.05) if model.random else 0.01
        self.tempo = Tempo(np.float64(time_scale), np.float64(share))
        self._follow, self.probe = hot_loop(self._block), hot_loop(self._probe)

    def earn(self, starts: State, spread: float, key: Array) -> Outcome:
        """Follow the policy until what is left is small against the value's `spread`."""
        zero, rate = np.zeros(len(starts.t)), float(self.model.discount_rate)
        outcome = Outcome(starts, zero, zero + 1, zero.astype(int))
        for block in itertools.count(1):
            before, (outcome, rest) = outcome.earned, jax.device_get(self._follow(outcome, key, block))
            pending = block * np.abs(outcome.earned - before).mean()
            faded = outcome.weight.mean() < REMAINDER or (not rate and pending < 0.1 * REMAINDER * spread)
            if faded and np.abs(rest).mean() <= REMAINDER * spread and not self.model.has("final"):
                break
            # A value that outgrows the discount is a bubble, which no path ever pays.
            if outcome.weight.max() < 1e-9 or (block * BLOCK >= MOST_STEPS and not rate):
                return outcome
            if block * BLOCK >= MOST_STEPS:
                break
        return outcome._replace(earned=outcome.earned + rest)

    def _block(self, outcome: Outcome, key: Array, block: Array) -> tuple[Outcome, Array]:
        model, found = self.model, self.found

        def one_step(k: Array, outcome: Outcome) -> Outcome:
            state, earned, weight, _ = outcome
            moved = advance(model, found, found.control, state, self.tempo, jax.random.fold_in(key, k)).stride
            gain = jnp.where(has_failed(moved.event), 0, moved.reward)
            after = Outcome(moved.state, earned + weight * gain, weight * moved.discount, moved.event)
            after = after._replace(state=select(has_failed(moved.event), state, moved.state))
            if model.has("stop"):
                now = model.at(state)
                stopped = Outcome(state, earned + weight * now.payoff("stop", state.y), 0.0, step.Event.STOP.value)
                after = select((found.stops(state) > 0) & (step.event_at(now, state.y) == 0), stopped, after)
            return select(weight > 0, after, outcome)

        outcome = jax.lax.fori_loop(0, BLOCK, lambda k, carry: one_step(block * BLOCK + k, carry), outcome)
        return outcome, jnp.nan_to_num(outcome.weight * found.value(outcome.state), neginf=0)

    def _probe(self, starts: State, paths: Array, key: Array) -> Array:
        """The returns (probes, starts, paths) of other plans. Only the length of `paths` matters."""
        model, found, time_scale = self.model, self.found, self.tempo.time_scale / 2
        controls = rival_controls(model, found, starts, time_scale, key)
        lanes, controls = jax.tree.map(lambda field: field.repeat(len(paths), axis=-1), (starts, controls))
        returns = jax.lax.map(lambda u: probe_returns(model, found, lanes, u, time_scale, key), controls)
        now = model.at(lanes)
        stopping = jnp.where(step.event_at(now, lanes.y) == 0, now.payoff("stop", lanes.y), -jnp.inf)
        return jnp.vstack([*returns, stopping]).reshape(-1, len(starts.t), len(paths))


@jax.jit
def _pace(model: Model, state: State, u: Array) -> Array:
    return pace(model.at(state), state.y, u)
