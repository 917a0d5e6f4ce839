"""A value function that the user wrote down."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, map_lanes
from hjbkit.errors import ProblemError
from hjbkit.problem.model import Model
from hjbkit.problem.space import State
from hjbkit.solution.representation import Variables
from hjbkit.solution.residual import Jet, greedy


def _query(method: Callable[["Candidate", State], Array]) -> Callable[["Candidate", State], Array]:
    compiled = jax.jit(method)
    return functools.wraps(method)(lambda self, state: map_lanes(functools.partial(compiled, self), state))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidate:
    model: Model  # with a function "value"
    crossing_time: Array

    kind = "function"

    @_query
    def value(self, state: State) -> Array:
        return self.model.sign * self.model.at(state).call("value", state.y, confined=False)

    @_query
    def gradient(self, state: State) -> Array:
        return jax.grad(lambda y: self.value(state._replace(y=y)).sum())(state.y)

    @_query
    def curvature(self, state: State) -> Array:
        def along(unit: Array) -> Array:
            return jax.jvp(
                lambda y: self.gradient(state._replace(y=y)), [state.y], [unit[:, None] + 0 * state.y]
            )[1]

        return jax.vmap(along)(jnp.eye(len(state.y)))

    @_query
    def rate(self, state: State) -> Array:
        return jax.grad(lambda t: self.value(state._replace(t=t)).sum())(state.t)

    def error(self, state: State) -> Array:
        return 0 * state.y[0] + np.inf

    @_query
    def control(self, state: State) -> Array:
        return greedy(self.model, state, Jet.of(self.model, self, state), self.crossing_time)

    def tabulated_control(self, state: State) -> Array:
        return self.control(state)

    @_query
    def stops(self, state: State) -> Array:
        value = self.value(state)
        return self.model.at(state).payoff("stop", state.y) >= value - 1e-9 * jnp.abs(value)

    @property
    def law(self) -> Any:
        return jax.tree_util.Partial(Candidate.control, self)

    @property
    def stop_law(self) -> Any:
        return jax.tree_util.Partial(Candidate.stops, self)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, float(self.model.horizon), 21) if self.model.has("final") else np.zeros(1)

    def nodes(self) -> list[np.ndarray]:
        low, high = np.asarray(self.model.space.window)[..., 0]
        return list(np.linspace(low, high, min(201, round(1e5 ** (1 / len(low))))).T)

    def variables(self, sign: float) -> Variables:
        raise ProblemError(
            "A solution from a function cannot be saved, as files hold no code. Use `to_xarray()`."
        )
