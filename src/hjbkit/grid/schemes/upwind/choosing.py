"""The best control at many nodes, and the process that it makes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.hamiltonian import (
    FEASIBLE,
    StateConstraint,
    ValueDerivatives,
    best_control,
    covariance,
    violation,
)
from hjbkit.grid.schemes.upwind.generator import Coefficients
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, compiled, map_lanes


class HamiltonianInputs(NamedTuple):
    """All that the choice at a node depends on. The last axis of each field runs over nodes."""

    state: State
    derivatives: ValueDerivatives
    blocked: Array  # (2, d, nodes): the sides that must not be crossed
    friction: Array  # a charge on the square of the speed
    incumbent: Array  # the control to beat, or NaN

    @classmethod
    def blank(cls, model: Model, state: State) -> HamiltonianInputs:
        """With a flat value, and nothing in the way."""
        (dim, count), regimes = state.y.shape, model.space.regimes
        derivatives = ValueDerivatives(
            *(np.zeros((*shape, count)) for shape in ((2, dim), (dim, dim), (regimes,), (2, dim)))
        )
        incumbent = np.full((len(model.choices), count), np.nan)
        return cls(state, derivatives, np.zeros((2, dim, count), bool), np.zeros(count), incumbent)

    def take(self, nodes: np.ndarray) -> HamiltonianInputs:
        return jax.tree.map(lambda field: field.take(nodes, -1), self)


def choose(
    model: Model, crossing_time: float, constrained: bool, inputs: HamiltonianInputs
) -> tuple[Coefficients, np.ndarray]:
    """Also gives where the control runs off to infinity. `constrained` is false if nothing is ever blocked."""
    answer_to = functools.partial(_choose, model, np.float64(crossing_time), constrained)
    lanes = 128 if model.space.dim == 1 else 1024
    if len(inputs.friction) <= lanes or not (model.continuous and inputs.blocked.any()):
        return map_lanes(answer_to, inputs, lanes=lanes)
    # Keeping to a fence slows a whole chunk, so the fenced nodes are taken together.
    order = np.argsort(inputs.blocked.any(axis=(0, 1)), kind="stable")
    answer, back = map_lanes(answer_to, inputs.take(order), lanes=lanes), np.argsort(order)
    return jax.tree.map(lambda field: field.take(back, -1), answer)


@functools.partial(compiled, static_argnums=2)
def _choose(
    model: Model, crossing_time: Array, constrained: bool, inputs: HamiltonianInputs
) -> tuple[Coefficients, Array]:
    model, y, width = model.at(inputs.state), inputs.state.y, model.space.width
    outward = np.array([-1.0, 1.0])[:, None, None, None] * np.eye(len(y))[..., None] / width
    normals = (outward * inputs.blocked[:, :, None]).reshape(-1, *y.shape)
    constraint = StateConstraint(normals, crossing_time) if constrained else None

    def drag(u: Array) -> Array:
        spreading = sum(model.noise(y, u) ** 2) / width**2
        return inputs.friction * sum((model.drift(y, u) / width) ** 2 + spreading**2)

    u, runaway = best_control(model, y, inputs.derivatives, constraint, drag, inputs.incumbent)
    running = model.running(y, u)
    if constraint is not None:
        running = jnp.where(
            (violation(model, y, u, constraint) > FEASIBLE) & ~jnp.isnan(running), -jnp.inf, running
        )
    return Coefficients(
        u, running, model.drift(y, u), covariance(model, y, u), model.switching(y, u)
    ), runaway
