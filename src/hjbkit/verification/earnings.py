"""What a solution's policy earns, and what other controls would."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import Event, event_at, has_failed
from hjbkit.dynamics.guided import Tempo, advance, pace, typical_time
from hjbkit.dynamics.rollout.probes import probe_returns, rival_controls
from hjbkit.model.model import Model
from hjbkit.model.probing import scattered
from hjbkit.model.program import reusing_code
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, select
from hjbkit.runtime.compilation import compiled, hot_loop
from hjbkit.solution.smooth import Smooth

GROUP = 128
STEPS_PER_CALL = 16
MOST_STEPS = 30_000
REMAINDER = 0.01
"""The share of the value's range that may be taken on trust at the end of the paths."""
BUBBLE = 30
"""How many times over the discounted value of what is left may grow."""
LULL, SETTLED = 10, 40
"""In time scales: when a lull in undiscounted payments counts as their end, and when paths have settled."""


class Outcome(NamedTuple):
    state: State
    earned: Array
    turnover: Array  # all that was really paid, of either sign
    weight: Array  # the discount so far; zero once the path has ended
    event: Array

    @classmethod
    def at(cls, starts: State) -> Outcome:
        zero = np.zeros(len(starts.t))
        return cls(starts, zero, zero, zero + 1, zero.astype(int))


class _Means(NamedTuple):
    total: float
    weight: float
    promised: float


class Trial:
    """The compiled experiments on one solution."""

    def __init__(self, model: Model, found: Any, time_scale: float, haste: float = 1.0) -> None:
        self.model = model
        self.found = found
        abrupt = model.traits.stopping or model.traits.has_boundaries
        share = (0.02 if abrupt else 0.05) if model.traits.random else 0.01
        fading = float(model.discount_rate) * time_scale
        if fading and model.traits.endless:  # under a weak discount, the bias of the steps adds up for long
            share = np.clip(0.25 * np.sqrt(fading), 0.004, share)
        self.tempo = Tempo(np.float64(time_scale), np.float64(haste * share))
        self._follow = compiled_for(found, _follow)
        self._probe = compiled_for(found, _probe)

    def earn(self, starts: State, spread: float, key: Array, hopeless: float = -np.inf) -> Outcome:
        """Follow the policy until what is left is small against the value's `spread`, or the mean is `hopeless`."""
        model = self.model
        rate = float(self.model.discount_rate)
        outcome = Outcome.at(starts)
        history = []
        for call in itertools.count(1):
            before = outcome.earned
            outcome, rest = jax.device_get(self._follow(model, self.tempo, outcome, key, call))
            total = outcome.earned + rest
            weight = outcome.weight
            promised = np.abs(rest).mean()
            history.append(now := _Means(total.mean(), weight.mean(), promised))
            spent = call * STEPS_PER_CALL >= MOST_STEPS
            elapsed = outcome.state.t.max() / self.tempo.time_scale
            ceased = not rate and call * np.abs(outcome.earned - before).mean() < 0.1 * REMAINDER * spread
            if weight.max() < 1e-9:
                return outcome
            if now.total < hopeless or (spent and rate):
                break
            if model.traits.timed and not spent:
                continue
            # No path ever pays a value that outgrows the discount, or one that is left when payments have ceased.
            halfway = history[call // 2]
            is_bubble = promised > BUBBLE * (history[0].promised + spread)
            stuck = (
                not model.traits.random
                and now.weight == halfway.weight
                and promised > 0.9 * halfway.promised
                and elapsed > 2 * self.settled
            )
            if is_bubble or spent or stuck or (ceased and model.traits.endless and elapsed > LULL):
                return outcome
            if promised <= REMAINDER * spread and (now.weight < REMAINDER or (ceased and not model.traits.endless)):
                break
            if (
                elapsed > self.settled
                and now.weight < (1 if rate else 0.8) * halfway.weight
                and promised <= halfway.promised
            ):
                # The value goes on being as wrong as it has been of late, for as long as anything counts.
                total += weight * (now.total - halfway.total) / (halfway.weight - now.weight)
                break
        return outcome._replace(earned=total)

    @functools.cached_property
    def settled(self) -> float:
        """In time scales."""
        return max(SETTLED, 4 * scales(self.model).longest_crossing / self.tempo.time_scale)

    def probe(self, starts: State, key: Array) -> np.ndarray:
        """The returns of other plans, (plans, starts, paths)."""
        paths = np.zeros(16 if self.model.traits.random else 1)
        return np.asarray(self._probe(self.model, self.tempo, starts, paths, key))


def _follow(found: Any, model: Model, tempo: Tempo, outcome: Outcome, key: Array, call: Array) -> tuple[Outcome, Array]:
    """A block of steps, and what the value says is left after it."""

    def one_step(k: Array, outcome: Outcome) -> Outcome:
        state, earned, turnover, weight, _ = outcome
        step_key = jax.random.fold_in(key, call * STEPS_PER_CALL + k)
        _, moved, control_variate, *_ = advance(model, found, found.control, state, tempo, step_key)

        def paid(gain: Array, control_variate: Array) -> tuple[Array, Array]:
            return earned + weight * gain, turnover + weight * jnp.abs(gain + control_variate)

        end, gains = select(has_failed(moved.event), (state, (0, 0)), (moved.state, (moved.reward, control_variate)))
        after = Outcome(end, *paid(*gains), weight * moved.onward, moved.event)
        if model.traits.stopping:
            stopped = Outcome(state, *paid(_stop_payoff(model, state), 0), 0.0, Event.STOP.value)
            after = select((found.stops(state) > 0) & (stopped.earned > -jnp.inf), stopped, after)
        return select(weight > 0, after, outcome)

    outcome = jax.lax.fori_loop(0, STEPS_PER_CALL, one_step, outcome)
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
    over = (event_at(model, state.y) > 0) | (state.t >= model.horizon)
    return jnp.where(over, -jnp.inf, model.stop_payoff(state.y))


_compiled = functools.cache(hot_loop)


def compiled_for(found: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A network is a pytree, which spares tracing it again. A grid's tables are not."""
    if isinstance(found, Smooth):
        return functools.partial(_compiled(function), found)
    return reusing_code(functools.partial(function, found))


def time_scale_of(model: Model, found: Any) -> float:
    """How long the policy typically takes to move the state."""
    starts = scattered(model, model.space.sample(GROUP))
    return typical_time(np.asarray(_pace(model, starts, found.control(starts))), 1.0)


@compiled
def _pace(model: Model, state: State, u: Controls) -> Array:
    return pace(model.at(state), state.y, u)
