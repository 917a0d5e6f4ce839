"""The generator of the process, and the control that maximises it."""

import jax
import jax.numpy as jnp

from hjbkit.arrays import Array, first_largest
from hjbkit.problem.model import Model


def hamiltonian(model: Model, y: Array, u: Array, gradient: Array) -> Array:
    """running + gradient . drift, with the rules of the faces that `y` lies on."""
    space, velocity = model.space, model.drift(y, u)
    outward = jnp.stack([(y <= space.window[0]) & (velocity < 0), (y >= space.window[1]) & (velocity > 0)])
    velocity = jnp.where((outward & space.faces("reflect")).any(axis=0), 0, velocity)
    total = model.running(y, u) + jnp.sum(gradient * velocity, axis=0)
    return jnp.where((outward & space.faces("constrain")).any(axis=(0, 1)), -jnp.inf, total)


def best_control(model: Model, y: Array, gradient: Array) -> tuple[Array, Array]:
    """The maximising control and the maximum."""
    count, lanes = model.choices.shape[1], y.shape[1]
    u = jnp.repeat(model.choices, lanes, axis=1)
    totals = hamiltonian(model, jnp.tile(y, count), u, jnp.tile(gradient, count)).reshape(count, lanes)
    return model.choices[:, first_largest(totals)], totals.max(axis=0)


@jax.jit
def residual(model: Model, y: Array, value: Array, gradient: Array, u: Array | None) -> Array:
    """The Hamiltonian under `u`, or under the best control, less the discount on the value."""
    best = best_control(model, y, gradient)[1] if u is None else hamiltonian(model, y, u, gradient)
    return jnp.where(model.level("target", y) <= 0, 0, best - model.discount_rate * value)
