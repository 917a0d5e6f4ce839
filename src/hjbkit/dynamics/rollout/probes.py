"""Probes: hold some other control for a while, then count on the value. No probe beats a true value.

That is the viscosity inequality in integral form. It sees across kinks and jumps, where a gradient cannot.
"""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.events import Event, has_failed, margin
from hjbkit.dynamics.guided import Guide, Tempo, advance
from hjbkit.dynamics.hamiltonian import ValueDerivatives, best_control, constraint_at
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, select

MOST_CHOICES = 6
STEPS = 4
SHARES = np.array([0.025, 0.075, 0.15, 0.25])
"""Each stage takes `STEPS` steps of this share of the time scale: holds of 0.1, 0.4, 1 and 2 time scales."""


def rival_controls(model: Model, guide: Guide, state: State, time_scale: Array, key: Array) -> Array:
    """Controls worth holding, (count, m, lanes)."""
    model = model.at(state)
    y = state.y
    if not model.traits.continuous_controls:
        trials = model.trials(y)
        return trials if len(trials) <= MOST_CHOICES else jax.random.permutation(key, trials)[:MOST_CHOICES]
    # Each is best for a value of the same steepness that rises in another direction.
    width = model.space.width
    slope = guide.gradient(state)
    axis = jnp.eye(len(y))[:, jax.random.randint(key, state.t.shape, 0, len(y))]
    nearest_end = -jax.grad(lambda y: margin(model, y, (Event.EXIT, Event.TARGET)).sum())(y) * width
    ways = jnp.stack([slope * width, axis, -axis, jnp.nan_to_num(nearest_end)])
    steepness = jnp.linalg.norm(slope * width, axis=0) + 1e-12
    slopes = steepness * ways / (jnp.linalg.norm(ways, axis=1, keepdims=True) + 1e-300) / width
    constraint = constraint_at(model, y, time_scale)
    return jax.lax.map(
        lambda p: best_control(model, y, ValueDerivatives(jnp.stack([p, p]), None, None), constraint).control, slopes
    )


def probe_returns(model: Model, guide: Guide, state: State, u: Controls, time_scale: Array, key: Array) -> Array:
    """The return of holding `u` to the end of each stage, (stages, lanes).

    It errs on the low side, since the best probe counts. One that leaves the window is worth -inf, as the
    value is not vouched for out there.
    """

    def steer(at: State) -> Array:
        return model.at(at).control_set(at.y).project(u) if model.traits.moving_bounds else u

    def stage(carry: tuple[State, Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, Array]:
        share, key = inputs

        def one_step(k: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            at, earned, weight = carry
            leg = advance(model, guide, steer, at, Tempo(time_scale, share), jax.random.fold_in(key, k))
            moved = leg.transition
            gain = jnp.where(has_failed(moved.event), -jnp.inf, weight * (moved.reward - leg.step.reward_error))
            return select(weight > 0, (moved.state, earned + gain, weight * moved.onward), carry)

        at, earned, weight = carry = jax.lax.fori_loop(0, STEPS, one_step, carry)
        rest = jnp.where(model.space.holds(at.y), weight * guide.value(at), -jnp.inf)
        return carry, jnp.where(weight > 0, earned + rest, earned)

    start = state, jnp.zeros_like(state.t), jnp.ones_like(state.t)
    returns = jax.lax.scan(stage, start, (SHARES, jax.random.split(key, len(SHARES))))[1]
    return jnp.where(jnp.isnan(returns), -jnp.inf, returns)
