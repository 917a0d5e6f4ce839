"""What is left of the HJB equation when a representation is put into it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.arrays import Array, map_lanes, namespace
from hjbkit.problem.model import Model
from hjbkit.problem.space import State
from hjbkit.process.hamiltonian import Local, best_control, fence_at, hamiltonian, local_at
from hjbkit.solution.representation import Representation


class Jet(NamedTuple):
    """The value and its derivatives."""

    value: Array
    gradient: Array
    curvature: Array
    by_regime: Array

    @classmethod
    def of(cls, model: Model, found: Representation, state: State) -> "Jet":
        xp, value = namespace(*state), found.value(state)
        curvature = found.curvature(state) if model.has("diffusion") else 0 * value[None, None]
        regimes = range(model.space.regimes)
        by_regime = [
            found.value(state._replace(regime=0 * state.regime + k)) for k in regimes if len(regimes) > 1
        ]
        return cls(value, found.gradient(state), curvature, xp.stack(by_regime or [value]))

    def local(self, model: Model, y: Array) -> Local:
        switched = jnp.maximum(self.by_regime, -1e100) - jnp.maximum(self.value, -1e100)
        return local_at(model, y, self.gradient, self.curvature, switched)


def greedy(model: Model, state: State, jet: Jet, crossing_time: Array) -> Array:
    model = model.at(state)
    return best_control(model, state.y, jet.local(model, state.y), fence_at(model, state.y, crossing_time))[0]


def residual(
    model: Model, found: Representation, state: State, crossing_time: float, given_policy: bool
) -> Array:
    given = (found.tabulated_control(state), found.stops(state)) if given_policy else None
    compute = functools.partial(_residual, model, crossing_time)
    return map_lanes(compute, state, Jet.of(model, found, state), found.rate(state), given)


@jax.jit
def _residual(
    model: Model, crossing_time: Array, state: State, jet: Jet, rate: Array, given: tuple[Array, Array] | None
) -> Array:
    u = given[0] if given else greedy(model, state, jet, crossing_time)
    model, y = model.at(state), state.y
    going_on = hamiltonian(model, y, u, jet.local(model, y)) + rate - model.discount_rate * jet.value
    stopping = model.payoff("stop", y) - jet.value
    left = jnp.where(given[1], stopping, going_on) if given else jnp.maximum(going_on, stopping)
    return jnp.where((model.level("target", y) <= 0) | (jet.value == -jnp.inf), 0, left)
