"""A value function that the user wrote down."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hjbkit.arrays import Array, map_lanes
from hjbkit.errors import ProblemError
from hjbkit.problem.functions import ModelFunction
from hjbkit.problem.model import Model
from hjbkit.process.hamiltonian import best_control
from hjbkit.solution.representation import Variables


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidate:
    model: Model
    function: ModelFunction

    kind = "function"

    def value(self, y: Array) -> Array:
        return map_lanes(functools.partial(_value, self), y)

    def gradient(self, y: Array) -> Array:
        return map_lanes(functools.partial(_gradient, self), y)

    def error(self, y: Array) -> Array:
        return 0 * y[0] + np.inf

    def control(self, y: Array) -> Array:
        return map_lanes(functools.partial(_control, self), y)

    tabulated_control = control

    @property
    def law(self) -> Any:
        return jax.tree_util.Partial(_control, self)

    def nodes(self) -> list[np.ndarray]:
        low, high = np.asarray(self.model.space.window)[..., 0]
        return list(np.linspace(low, high, min(201, round(1e5 ** (1 / len(low))))).T)

    def variables(self, sign: float) -> Variables:
        raise ProblemError(
            "A solution from a function cannot be saved, as files hold no code. Use `to_xarray()`."
        )


@jax.jit
def _value(candidate: Candidate, y: Array) -> Array:
    model = candidate.model
    return model.sign * model.with_function("value", candidate.function).call("value", y, confined=False)


@jax.jit
def _gradient(candidate: Candidate, y: Array) -> Array:
    return jax.grad(lambda y: _value(candidate, y).sum())(y)


@jax.jit
def _control(candidate: Candidate, y: Array) -> Array:
    return best_control(candidate.model, y, _gradient(candidate, y))[0]
