"""Steps under a guide: a value function with its policy. The value also cancels most of chance."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.chance import switch_chances
from hjbkit.dynamics.events import Transition
from hjbkit.dynamics.integrators.heun import HeunStep, heun_step
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Reals, States, total

HASTE = 3.0
"""How many times the typical pace a lane may have before its steps are shortened."""


class Guide(Protocol):
    def value(self, state: State) -> Array: ...

    def gradient(self, state: State) -> Array: ...

    def control(self, state: State) -> Array: ...


class Tempo(NamedTuple):
    time_scale: Array  # the typical time to cross half the window, or less if something else is faster
    share: Array  # of it that a step takes


class Leg(NamedTuple):
    step: HeunStep
    transition: Transition  # the step's, with the control variate taken off its reward
    control_variate: Array
    u: Controls
    dt: Reals
    pace: Array
    tilt: States  # what the noise increment adds to the value's gradient


def paces(model: Model, y: States, u: Controls) -> Array:
    """How fast drift and noise cross half the window along each axis, (d, lanes)."""
    half = model.space.width / 2
    return jnp.abs(model.drift(y, u)) / half + model.variance(y, u) / half**2


def pace(model: Model, y: States, u: Controls) -> Array:
    """The fastest rate of change: along any axis, of the regime, of the discount or of the time left."""
    rates = total(model.switching(y, u)) / 2, jnp.abs(model.discount(y, u)), 1 / model.horizon
    return jnp.maximum(jnp.maximum(paces(model, y, u).max(axis=0), rates[0]), jnp.maximum(*rates[1:]))


def typical_time(rates: np.ndarray, otherwise: float) -> float:
    """The time scale that goes with a sample of paces. A few wild ones do not count."""
    rates = rates[np.isfinite(rates)]
    typical = np.sqrt(np.mean(np.minimum(rates, np.quantile(rates, 0.9)) ** 2)) if rates.size else 0
    return 1 / typical if typical > 0 else otherwise


def advance(model: Model, guide: Guide, steer: Callable[[State], Array], state: State, tempo: Tempo, key: Array) -> Leg:
    """One step under `steer`. What is taken off its reward has mean zero, however wrong the guide is."""
    now = model.at(state)
    u = steer(state)
    speed = pace(now, state.y, u)
    dt = tempo.share * jnp.minimum(tempo.time_scale, HASTE / speed)
    dt = jnp.clip(model.horizon - state.t, 0, dt)
    step = heun_step(model, state, u, steer, dt, key)
    control_variate = jnp.zeros_like(dt)
    tilt = jnp.zeros_like(state.y)
    if model.traits.noisy:
        slope, tilt = jax.jvp(lambda y: guide.gradient(state._replace(y=y)), [state.y], [step.noise_increment])
        # The draws' length is independent of their direction, so its square may be swapped for its mean.
        surplus = 1 - len(step.draws) / total(step.draws**2)
        control_variate += total(step.noise_increment * (slope + surplus * tilt / 2))
    if model.traits.switching:
        regimes = np.arange(model.space.regimes)
        gains = jax.vmap(lambda k: guide.value(state._replace(regime=0 * state.regime + k)))(regimes)
        gains -= total(jnp.where(regimes[:, None] == state.regime, gains, 0))
        surprise = (regimes[:, None] == step.transition.state.regime) - switch_chances(now, state.y, u, dt)
        control_variate += total(surprise * gains)
    control_variate = jnp.exp(-step.discount_rate * dt) * jnp.where(jnp.isfinite(control_variate), control_variate, 0)
    moved = step.transition._replace(reward=step.transition.reward - control_variate)
    return Leg(step, moved, control_variate, u, dt, speed, tilt)
