"""The normal form of a problem, which is all that solvers see.

It always maximises, works in the coordinates of `Space`, and takes batches: states (d, lanes) and
controls (m, lanes). Its numbers are pytree leaves, so changing them compiles nothing again.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from hjbkit.arrays import Array
from hjbkit.problem.functions import ModelFunction
from hjbkit.problem.space import Space


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    space: Space
    choices: Array  # (m, count); m = 0 without controls
    discount_rate: Array
    sign: Array
    functions: dict[str, ModelFunction]

    def has(self, name: str) -> bool:
        return name in self.functions

    def call(self, name: str, y: Array, u: Array = None, confined: bool = True) -> Array:
        """The user's function as it was written, at the state that `y` stands for."""
        u = jnp.zeros((len(self.choices), y.shape[-1])) if u is None else u
        return self.functions[name](self.space.to_user(self.space.confine(y) if confined else y), u)

    def drift(self, y: Array, u: Array) -> Array:
        return self.call("drift", y, u) / self.space.stretch(self.space.confine(y))

    def running(self, y: Array, u: Array) -> Array:
        return self.sign * self.call("running", y, u)

    def exit(self, y: Array) -> Array:
        return self.sign * self.call("exit", y)

    def level(self, region: str, y: Array) -> Array:
        """At most zero inside the target or the obstacle."""
        return self.call(region, y) if self.has(region) else jnp.full(y.shape[-1], jnp.inf)

    def control(self, y: Array, u: Array) -> Array:
        """The control that is applied: `u`, or what the policy under evaluation says."""
        return self.feedback(y) if self.has("policy") else u

    def feedback(self, y: Array) -> Array:
        return self.call("policy", y).reshape(len(self.choices), y.shape[-1])

    def with_function(self, name: str, function: ModelFunction) -> "Model":
        return replace(self, functions={**self.functions, name: function})

    def following(self, policy: ModelFunction) -> "Model":
        """The closed loop, in which nothing is left to choose."""
        return replace(self.with_function("policy", policy), choices=self.choices[:, :1])

    def within(self, walls: Array) -> "Model":
        """The model with walls set past its open faces."""
        return replace(self, space=replace(self.space, walls=walls))
