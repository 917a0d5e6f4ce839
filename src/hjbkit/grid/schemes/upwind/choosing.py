"""The best control at many nodes, and the process that it makes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.control.sets import FEASIBLE
from hjbkit.dynamics.hamiltonian import StateConstraint, ValueDerivatives, best_control, covariance
from hjbkit.grid.schemes.upwind.generator import Coefficients
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, total
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled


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
        dim, count = state.y.shape
        regimes = model.space.regimes
        shapes = (2, dim), (dim, dim), (regimes,), (2, dim), ()
        derivatives = ValueDerivatives(*(np.zeros((*shape, count)) for shape in shapes))
        incumbent = np.full((model.controls.size, count), np.nan)
        return cls(state, derivatives, np.zeros((2, dim, count), bool), np.zeros(count), incumbent)

    def take(self, nodes: np.ndarray) -> HamiltonianInputs:
        return jax.tree.map(lambda field: field.take(nodes, -1), self)


def choose(
    model: Model, crossing_time: float, constrained: bool, inputs: HamiltonianInputs
) -> tuple[Coefficients, np.ndarray]:
    """Also gives where the control runs off to infinity. `constrained` is false if nothing is ever blocked."""
    answer_to = functools.partial(_choose, model, np.float64(crossing_time), constrained)
    lanes = 128 if model.space.dim == 1 else 1024
    if len(inputs.friction) <= lanes or not (model.traits.continuous_controls and inputs.blocked.any()):
        return map_lanes(answer_to, inputs, lanes=lanes)
    # Keeping a constraint slows a whole chunk, so the constrained nodes are taken together.
    order = np.argsort(inputs.blocked.any(axis=(0, 1)), kind="stable")
    answer = map_lanes(answer_to, inputs.take(order), lanes=lanes)
    back = np.argsort(order)
    return jax.tree.map(lambda field: field.take(back, -1), answer)


@functools.partial(compiled, static_argnums=2)
def _choose(
    model: Model, crossing_time: Array, constrained: bool, inputs: HamiltonianInputs
) -> tuple[Coefficients, Array]:
    model, y, width = model.at(inputs.state), inputs.state.y, model.space.width
    outward = np.array([-1.0, 1.0])[:, None, None, None] * np.eye(len(y))[..., None] / width
    normals = (outward * inputs.blocked[:, :, None]).reshape(-1, *y.shape)
    constraint = StateConstraint(normals, crossing_time) if constrained else None

    def drag(u: Controls) -> Array:
        spreading = sum(model.noise(y, u) ** 2) / width**2
        return inputs.friction * sum((model.drift(y, u) / width) ** 2 + spreading**2)

    u, _, feasible, bounded = best_control(model, y, inputs.derivatives, constraint, drag, inputs.incumbent)
    payoff = model.running(y, u)
    running: Reals = jnp.where(feasible | jnp.isnan(payoff), payoff, -jnp.inf)
    rate = model.discount(y, u) + jnp.zeros_like(running)
    return Coefficients(u, running, model.drift(y, u), covariance(model, y, u), model.switching(y, u), rate), ~bounded


def can_leave(model: Model, crossing_time: float, outward: np.ndarray, state: State) -> np.ndarray:
    """Whether some control crosses the face with this normal, (d, 1), at each state on it."""
    leaves = functools.partial(_can_leave, model, np.float64(crossing_time), outward)
    found = map_lanes(functools.partial(leaves, False), state, lanes=128)
    if model.traits.continuous_controls and not found.all():  # the search takes long to compile
        found |= map_lanes(functools.partial(leaves, True), state, lanes=128)
    return found


@functools.partial(compiled, static_argnums=3)
def _can_leave(model: Model, crossing_time: Array, outward: Array, search: bool, state: State) -> Flags:
    model = model.at(state)
    y = state.y
    normal = outward / model.space.width

    def crossing(u: Controls) -> Reals:
        """In window widths per crossing time. An inward drift counts against it, which shows the search the way."""
        speed = total(normal * model.drift(y, u)) * crossing_time
        variance = total(normal**2 * model.variance(y, u)) * crossing_time
        return jnp.where(variance > FEASIBLE**2, 1 + variance, speed)

    if search:
        return model.control_set(y).maximise(crossing, len(state.t)).value > FEASIBLE
    return (jax.vmap(crossing)(model.trials(y)) > FEASIBLE).any(axis=0)
