"""What is left of the HJB equation when a representation is put into it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from hjbkit.dynamics.hamiltonian import ValueDerivatives, best_control, constraint_at, derivatives_at, hamiltonian
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, States, namespace
from hjbkit.runtime.batching import lanes_for, map_lanes
from hjbkit.runtime.compilation import compiled
from hjbkit.solution.representation import Representation


class Jet(NamedTuple):
    """The value and its derivatives."""

    value: Array
    gradient: Array
    curvature: Array
    by_regime: Array

    @classmethod
    def of(cls, model: Model, found: Any, state: State, curved: bool = True, switched: bool = True) -> Jet:
        curvature = found.curvature(state) if curved and model.traits.noisy else None
        regimes = range(model.space.regimes if switched and model.traits.switching else 0)
        by_regime = [found.value(state._replace(regime=0 * state.regime + k)) for k in regimes]
        stacked = namespace(*state).stack(by_regime) if by_regime else None
        return cls(found.value(state), found.gradient(state), curvature, stacked)

    @classmethod
    def for_choosing(cls, model: Model, found: Any, state: State) -> Jet:
        """Without the terms that no control can change."""
        curved = model.is_steering("diffusion") and not model.traits.closed_loop
        return cls.of(model, found, state, curved, model.is_steering("regimes"))

    def derivatives(self, model: Model, y: States) -> ValueDerivatives:
        switched = None
        if self.by_regime is not None:
            switched = jnp.where(self.value > -jnp.inf, self.by_regime - self.value, 0)
        return derivatives_at(model, y, self.value, self.gradient, self.curvature, switched)


def greedy(
    model: Model, state: State, jet: Jet, crossing_time: Array, drag: Callable[[Array], Array] | None = None
) -> Array:
    model = model.at(state)
    y = state.y
    return best_control(model, y, jet.derivatives(model, y), constraint_at(model, y, crossing_time), drag).control


def going_on(model: Model, y: States, u: Controls, jet: Jet, rate: Array) -> Array:
    """The HJB equation's left side under `u`, stopping aside."""
    return hamiltonian(model, y, u, jet.derivatives(model, y)) + rate - model.discount(y, u) * jet.value


def residual(model: Model, found: Representation, state: State, crossing_time: float, given_policy: bool) -> Array:
    given = (found.tabulated_control(state), found.stops(state)) if given_policy else None
    compute = functools.partial(_residual, model, crossing_time)
    return map_lanes(compute, state, Jet.of(model, found, state), found.rate(state), given, lanes=lanes_for(state.y))


@compiled
def _residual(
    model: Model, crossing_time: Array, state: State, jet: Jet, rate: Array, given: tuple[Array, Array] | None
) -> Array:
    u = given[0] if given else greedy(model, state, jet, crossing_time)
    model = model.at(state)
    y = state.y
    waiting = going_on(model, y, u, jet, rate)
    stopping = model.stop_payoff(y) - jet.value
    left = jnp.where(given[1], stopping, waiting) if given else jnp.maximum(waiting, stopping)
    return jnp.where((model.target_level(y) <= 0) | (jet.value == -jnp.inf), 0, left)
