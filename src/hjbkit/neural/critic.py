"""A network as a value function, and the policy that is greedy for it."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.guided import paces
from hjbkit.dynamics.rollout.cliffs import clear_of_cliffs
from hjbkit.dynamics.rollout.endgame import has_endgame, with_endgame
from hjbkit.errors import ProblemError
from hjbkit.model.model import Model
from hjbkit.model.space import Space, State
from hjbkit.neural.inputs import count_inputs, network_inputs
from hjbkit.neural.skeleton import Skeleton
from hjbkit.neural.units import Units
from hjbkit.runtime.arrays import Array, Controls, total
from hjbkit.runtime.settings import float64
from hjbkit.solution.residual import Jet, going_on, greedy
from hjbkit.solution.smooth import Smooth, query

PATIENCE = 0.05
"""The share of the time scale over which waiting is weighed against stopping."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Critic(Smooth):
    weights: list[Array]
    units: Units
    space: Space
    horizon: Array
    optional_model: Model | None
    skeleton: Skeleton = field(metadata={"static": True})
    timed: bool = field(metadata={"static": True})

    @property
    def model(self) -> Model:
        if self.optional_model is None:
            raise ProblemError(
                "A network's policy and stopping rule need the model's code: hk.load(path, problem). A policy that "
                "was given to `evaluate` is not saved with it."
            )
        return self.optional_model

    @property
    def knows_policy(self) -> bool:
        return self.optional_model is not None

    @property
    def has_free_level(self) -> bool:
        """Whether only the discount, or rest, ties down a constant added to the value."""
        return bool(self.model.traits.endless and not self.model.traits.varying_discount and self.units.bend < 1)

    @query
    def value(self, state: State) -> Array:
        return self.smooth_value(state)

    def smooth_value(self, state: State) -> Array:
        units = self.units
        output = self.skeleton.apply(self.weights, self._inputs(state))
        return units.shift + units.scale * jnp.sinh(jnp.clip(units.bend * output, -30, 30)) / units.bend

    def local_scale(self, value: Array) -> Array:
        """The size of an error that matters where the value is this."""
        return jnp.hypot(self.units.scale, jnp.maximum(self.units.bend, 1 / 3) * (value - self.units.shift))

    @query
    def control(self, state: State) -> Array:
        model = self.model
        units = self.units
        u = clear_of_cliffs(
            model, self.smooth_value, state, self.greedy(state), 0.15 * units.foresight * units.time_scale
        )
        if not has_endgame(model):
            return u
        reach = units.foresight * units.time_scale
        return with_endgame(model, state, u, self.smooth_value(state), reach, units.time_scale, units.scale)

    def greedy(self, state: State) -> Array:
        model = self.model.at(state)
        limit = self.units.pace_limit
        jet = Jet.for_choosing(model, self, state)
        stiffness = self.local_scale(jet.value) * limit

        def drag(u: Controls) -> Array:
            """Where the network is wrong, the Hamiltonian need not have a maximum."""
            return stiffness * total(jnp.maximum(paces(model, state.y, u) / limit - 1, 0) ** 2)

        return greedy(model, state, jet, self.units.time_scale, drag if not model.controls.bounded else None)

    @query
    def stops(self, state: State) -> Array:
        """Of the two sides of the variational inequality, the one nearer zero holds.

        Comparing the value with the payoff alone would leave the decision to the network's error.
        """
        model = self.model.at(state)
        if model.traits.stop_rule:
            return model.is_stopped(state.y)
        if not model.traits.stopping:
            return state.t < 0
        jet = Jet.of(model, self, state)
        waiting = going_on(model, state.y, self.control(state), jet, self.rate(state))
        return model.stop_payoff(state.y) - jet.value >= PATIENCE * self.units.time_scale * waiting

    @float64
    def signature(self) -> np.ndarray:
        """The network's outputs on fixed inputs, which tell it from another."""
        inputs = np.cos(np.arange(4.0 * count_inputs(self.space, self.timed)) ** 2).reshape(-1, 4)
        return np.asarray(jax.jit(Skeleton.apply, static_argnums=0)(self.skeleton, self.weights, inputs))

    def _inputs(self, state: State) -> Array:
        horizon = self.horizon if self.timed else None
        units = self.units
        return network_inputs(self.space, horizon, state, units.centre, units.half_width)
