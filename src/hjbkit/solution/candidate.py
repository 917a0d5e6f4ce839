"""A value function that the user wrote down."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.dynamics.rollout.cliffs import clear_of_cliffs
from hjbkit.errors import ProblemError
from hjbkit.model.functions import ModelFunction
from hjbkit.model.model import Model
from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array
from hjbkit.solution.representation import Variables
from hjbkit.solution.residual import Jet, greedy
from hjbkit.solution.smooth import Smooth, query


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidate(Smooth):
    model: Model
    function: ModelFunction
    space: Space
    horizon: Array
    crossing_time: Array

    kind = "function"
    knows_policy = True

    @query
    def value(self, state: State) -> Array:
        return self.model.sign * self.model.at(state).call(self.function, state.y, confined=False)

    def error(self, state: State) -> Array:
        return 0 * state.y[0] + np.inf

    @query
    def control(self, state: State) -> Array:
        u = greedy(self.model, state, Jet.for_choosing(self.model, self, state), self.crossing_time)
        return clear_of_cliffs(self.model, self.value, state, u, 0.03 * self.crossing_time)

    @query
    def stops(self, state: State) -> Array:
        value = self.value(state)
        return self.model.at(state).stop_payoff(state.y) >= value - 1e-9 * jnp.abs(value)

    def variables(self, sign: float) -> Variables:
        raise ProblemError("A solution from a function cannot be saved, as files hold no code. Use `to_xarray()`.")
