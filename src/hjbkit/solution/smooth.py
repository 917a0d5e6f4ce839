"""What follows from a value function that JAX can differentiate: its derivatives and its greedy policy."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.batching import lanes_for, map_lanes
from hjbkit.runtime.compilation import compiled

Self = TypeVar("Self")


def query[Self](method: Callable[[Self, State], Array]) -> Callable[[Self, State], Array]:
    """Makes a method of a pytree, written for traced batches, take any batch."""
    ready = compiled(method)

    @functools.wraps(method)
    def on_any_batch(self: Self, state: State) -> Array:
        return map_lanes(functools.partial(ready, self), state, lanes=lanes_for(state.y))

    return on_any_batch


class Smooth:
    """A base for representations that are JAX pytrees."""

    space: Space
    horizon: Array

    def value(self, state: State) -> Array:
        raise NotImplementedError

    def smooth_value(self, state: State) -> Array:
        """The value where it is finite, continued through any obstacle."""
        return self.value(state)

    def control(self, state: State) -> Array:
        raise NotImplementedError

    def stops(self, state: State) -> Array:
        raise NotImplementedError

    @query
    def gradient(self, state: State) -> Array:
        return jax.grad(lambda y: self.smooth_value(state._replace(y=y)).sum())(state.y)

    @query
    def curvature(self, state: State) -> Array:
        bend = jax.linearize(lambda y: self.gradient(state._replace(y=y)), state.y)[1]
        units = jnp.eye(len(state.y))[..., None] + jnp.zeros_like(state.y)
        return jax.vmap(bend)(units) if len(units) <= 16 else jax.lax.map(bend, units)

    @query
    def rate(self, state: State) -> Array:
        return jax.grad(lambda t: self.smooth_value(state._replace(t=t)).sum())(state.t)

    def tabulated_control(self, state: State) -> Array:
        return self.control(state)

    @property
    def feedback(self) -> Any:
        return jax.tree_util.Partial(type(self).control, self)

    @property
    def stop_feedback(self) -> Any:
        return jax.tree_util.Partial(type(self).stops, self)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, float(self.horizon), 21) if self.horizon < np.inf else np.zeros(1)

    def nodes(self) -> list[np.ndarray]:
        low, high = np.asarray(self.space.window)[..., 0]
        return list(np.linspace(low, high, min(201, round(1e5 ** (1 / len(low))))).T)
