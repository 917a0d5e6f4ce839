"""Steering near a cliff: a jump in the running payoff, which the Hamiltonian cannot see coming.

On a plateau all controls are about equally good, and a greedy policy may chatter at its edge, or just outside.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.control.sets import FEW_CONTROLS
from hjbkit.dynamics.events import event_at
from hjbkit.dynamics.integrators.runge_kutta import annuity
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Reals, first_largest

SHARES = np.linspace(0, 1, 9)
"""Where along a hold the payoff is read. A cliff is placed to an eighth of it."""


def clear_of_cliffs(model: Model, value: Callable[[State], Array], state: State, greedy: Controls, dt: Reals) -> Array:
    """`greedy`, unless a cliff lies within `dt` and another control is clearly better to hold."""
    smooth = model.traits.noisy or not model.functions.running.uses
    if smooth or not model.traits.steered or model.controls.size > FEW_CONTROLS:
        return greedy
    model, y, dt = model.at(state), state.y, jnp.clip(model.horizon - state.t, 0, dt)

    def along(u: Controls) -> tuple[Array, Array]:
        way = y + SHARES[:, None, None] * dt * model.drift(y, u)
        return way, jax.vmap(model.running, (0, None))(way, u)

    def worth(u: Controls) -> Array:
        way, running = along(u)
        end = State(model.space.confine(way[-1]), state.t + dt, state.regime)
        rate = model.discount(way[len(way) // 2], u)
        held = annuity(rate, dt) * jnp.trapezoid(running, SHARES, axis=0) + jnp.exp(-rate * dt) * value(end)
        free = (jax.vmap(event_at, (None, 0))(model, way) == 0).all(axis=0)
        return jnp.where(free & ~jnp.isnan(held), held, -jnp.inf)

    controls = jnp.concatenate([greedy[None], model.trials(y)])
    changes = jnp.abs(jnp.diff(jax.vmap(along)(controls)[1], axis=1))
    height = jnp.where(changes > 0.8 * changes.sum(axis=1, keepdims=True), changes, 0).max(axis=(0, 1))

    def decide() -> Array:
        # The benefit of the doubt about where the cliff lies goes to the greedy control.
        worths = jax.vmap(worth)(controls).at[0].add(height * dt * SHARES[1])
        best = jnp.take_along_axis(controls, first_largest(worths)[None, None], axis=0)[0]
        return jnp.where((height > 0) & (worths[0] > -jnp.inf), best, greedy)

    return jax.lax.cond(jnp.any(height > 0), decide, lambda: greedy)
