"""A value function that the user wrote down."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, first_largest
from hjbkit.errors import ProblemError
from hjbkit.problem.model import Model
from hjbkit.problem.space import Space, State
from hjbkit.process import step
from hjbkit.process.hamiltonian import FEASIBLE, fence_at, hamiltonian, violation
from hjbkit.solution.representation import Variables
from hjbkit.solution.residual import Jet, greedy
from hjbkit.solution.smooth import Smooth, query

FORESIGHT = 0.03
"""For how many crossings of the window tied choices are held."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidate(Smooth):
    model: Model  # with a function "value"
    space: Space
    horizon: Array
    crossing_time: Array

    kind = "function"
    knows_policy = True

    @query
    def value(self, state: State) -> Array:
        return self.model.sign * self.model.at(state).call("value", state.y, confined=False)

    def error(self, state: State) -> Array:
        return 0 * state.y[0] + np.inf

    @query
    def control(self, state: State) -> Array:
        jet = Jet.for_choosing(self.model, self, state)
        u = greedy(self.model, state, jet, self.crossing_time)
        return u if self.model.continuous or self.model.has("diffusion") else self._untied(state, jet, u)

    def _untied(self, state: State, jet: Jet, best: Array) -> Array:
        """Of equally good choices, the best to hold. On a plateau, any other may chatter at its edge."""
        model, y = self.model.at(state), state.y
        dt = jnp.clip(model.horizon - state.t, 0, FORESIGHT * self.crossing_time)
        local, fence = jet.local(model, y), fence_at(model, y, self.crossing_time)

        def worth(u: Array) -> Array:
            arc = step.flow(model, y, u, dt)[0]
            end = State(self.space.confine(arc.end), state.t + dt, state.regime)
            held = arc.reward + jnp.exp(-model.discount_rate * dt) * self.value(end)
            tied = hamiltonian(model, y, u, local) == hamiltonian(model, y, best, local)
            allowed = True if fence is None else violation(model, y, u, fence) <= FEASIBLE
            return jnp.where(tied & allowed & ~jnp.isnan(held), held, -jnp.inf)

        choices = jnp.concatenate([best[None], model.trials(y)])
        return jnp.take_along_axis(choices, first_largest(jax.vmap(worth)(choices))[None, None], axis=0)[0]

    @query
    def stops(self, state: State) -> Array:
        value = self.value(state)
        return self.model.at(state).payoff("stop", state.y) >= value - 1e-9 * jnp.abs(value)

    def variables(self, sign: float) -> Variables:
        raise ProblemError(
            "A solution from a function cannot be saved, as files hold no code. Use `to_xarray()`."
        )
