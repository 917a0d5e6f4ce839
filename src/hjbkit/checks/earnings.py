"""What a solution's policy earns, and what other controls would."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, hot_loop, select
from hjbkit.problem.model import Model
from hjbkit.problem.probing import scattered
from hjbkit.problem.space import State
from hjbkit.process import step
from hjbkit.process.guided import Tempo, advance, pace, typical_time
from hjbkit.process.probes import probe_returns, rival_controls
from hjbkit.process.stride import has_failed
from hjbkit.solution.smooth import Smooth

LANES, BLOCK = 128, 16
MOST_STEPS = 30_000
REMAINDER = 0.01
"""The share of the value's range that may be taken on trust at the end of the paths."""
BUBBLE = 30
"""How many times over the discounted value of what is left may grow."""
PATIENCE = 10
"""After how many time scales a lull in undiscounted payments counts as their end."""


class Outcome(NamedTuple):
    state: State
    earned: Array
    turnover: Array  # all that was really paid, of either sign
    weight: Array  # the discount so far; zero once the path has ended
    event: Array


class Trial:
    """The compiled experiments on one solution."""

    def __init__(self, model: Model, found: Any, time_scale: float, haste: float = 1.0) -> None:
        self.model, self.found = model, found
        abrupt = model.has("stop") or step.has_boundaries(model)
        share = (0.02 if abrupt else 0.05) if model.random else 0.01
        self.tempo = Tempo(np.float64(time_scale), np.float64(haste * share))
        # A network's weights are arguments, so that its code is compiled once. A grid's tables are constants.
        self._follow, self._probe = (
            functools.partial(compiled, found)
            if isinstance(found, Smooth)
            else hot_loop(functools.partial(plain, found))
            for plain, compiled in _EXPERIMENTS
        )

    def earn(self, starts: State, spread: float, key: Array, hopeless: float = -np.inf) -> Outcome:
        """Follow the policy until what is left is small against the value's `spread`, or the mean is `hopeless`."""
        zero, rate = np.zeros(len(starts.t)), float(self.model.discount_rate)
        outcome = Outcome(starts, zero, zero, zero + 1, zero.astype(int))
        most_rest = np.inf
        for block in itertools.count(1):
            before = outcome.earned
            outcome, rest = jax.device_get(self._follow(self.model, self.tempo, outcome, key, block))
            pending, promised = block * np.abs(outcome.earned - before).mean(), np.abs(rest).mean()
            ceased = not rate and pending < 0.1 * REMAINDER * spread
            faded = ceased or outcome.weight.mean() < REMAINDER
            if ceased and self.model.is_endless:  # a small offset would pass for what is left
                if block * BLOCK * self.tempo.share > PATIENCE:
                    return outcome
                continue
            if faded and promised <= REMAINDER * spread and not self.model.has("final"):
                break
            # A value that outgrows the discount is a bubble, which no path ever pays.
            most_rest = most_rest if block > 1 else BUBBLE * (promised + spread)
            is_bubble = promised > most_rest and not self.model.has("final")
            if is_bubble or outcome.weight.max() < 1e-9 or (block * BLOCK >= MOST_STEPS and not rate):
                return outcome
            if block * BLOCK >= MOST_STEPS or np.mean(outcome.earned + rest) < hopeless:
                break
        return outcome._replace(earned=outcome.earned + rest)

    def probe(self, starts: State, key: Array) -> np.ndarray:
        """The returns of other plans, (plans, starts, paths)."""
        paths = np.zeros(16 if self.model.random else 1)
        return np.asarray(self._probe(self.model, self.tempo, starts, paths, key))


def _follow(
    found: Any, model: Model, tempo: Tempo, outcome: Outcome, key: Array, block: Array
) -> tuple[Outcome, Array]:
    """A block of steps, and what the value says is left after it."""

    def one_step(k: Array, outcome: Outcome) -> Outcome:
        (state, earned, turnover, weight, _), step_key = outcome, jax.random.fold_in(key, block * BLOCK + k)
        moved, luck, *_ = advance(model, found, found.control, state, tempo, step_key)

        def paid(gain: Array, luck: Array) -> tuple[Array, Array]:
            return earned + weight * gain, turnover + weight * jnp.abs(gain + luck)

        end, gains = select(has_failed(moved.event), (state, (0, 0)), (moved.state, (moved.reward, luck)))
        after = Outcome(end, *paid(*gains), weight * moved.discount, moved.event)
        if model.has("stop"):
            stopped = Outcome(state, *paid(_stop_payoff(model, state), 0), 0.0, step.Event.STOP.value)
            after = select((found.stops(state) > 0) & (stopped.earned > -jnp.inf), stopped, after)
        return select(weight > 0, after, outcome)

    outcome = jax.lax.fori_loop(0, BLOCK, one_step, outcome)
    return outcome, jnp.nan_to_num(outcome.weight * found.value(outcome.state), neginf=0)


def _probe(found: Any, model: Model, tempo: Tempo, starts: State, paths: Array, key: Array) -> Array:
    time_scale = tempo.time_scale / 2
    controls = rival_controls(model, found, starts, time_scale, key)
    lanes, controls = jax.tree.map(lambda field: field.repeat(len(paths), axis=-1), (starts, controls))
    returns = jax.lax.map(lambda u: probe_returns(model, found, lanes, u, time_scale, key), controls)
    return jnp.vstack([*returns, _stop_payoff(model, lanes)]).reshape(-1, len(starts.t), len(paths))


def _stop_payoff(model: Model, state: State) -> Array:
    """It cannot be had once the process is over."""
    model = model.at(state)
    over = (step.event_at(model, state.y) > 0) | (state.t >= model.horizon)
    return jnp.where(over, -jnp.inf, model.payoff("stop", state.y))


_EXPERIMENTS = [(plain, hot_loop(plain)) for plain in (_follow, _probe)]


def time_scale_of(model: Model, found: Any) -> float:
    """How long the policy typically takes to move the state."""
    starts = scattered(model, model.space.sample(LANES))
    return typical_time(np.asarray(_pace(model, starts, found.control(starts))), 1.0)


@jax.jit
def _pace(model: Model, state: State, u: Array) -> Array:
    return pace(model.at(state), state.y, u)
