"""The law in many dimensions: a network for its spread, and for the shape of its standardised quantiles."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.space import Space, State
from hjbkit.neural.inputs import count_inputs, network_inputs
from hjbkit.returns.cells import layout
from hjbkit.returns.table import LocalLaws
from hjbkit.runtime.arrays import Array, Reals, static
from hjbkit.solution.representation import Variables
from hjbkit.solution.smooth import query

WIDTH, MODES = 64, 9
"""The shape is smooth across the levels: the logarithms of its gaps are drawn through this many knots."""


class Spread(NamedTuple):
    log_variance: Reals
    shape: Array  # (lanes, cells), with mean zero and variance one


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantileNetwork:
    weights: list[Array]  # of the spread's three layers and of the shape's two, each with its bias last
    log_variance: Array  # the typical one
    error: Array  # in standard deviations
    space: Space
    horizon: Array
    timed: bool = static()
    cells: int = static()

    kind = "network"
    bounds = np.array([-np.inf, np.inf])

    @classmethod
    def new(cls, space: Space, horizon: float, cells: int, log_variance: float) -> QuantileNetwork:
        random = np.random.default_rng(0)
        features = 2 * count_inputs(space, horizon < np.inf)
        shapes = [(WIDTH, features), (WIDTH, WIDTH), (1, features + WIDTH), (8, features + 1), (MODES, 8)]
        weights = [
            random.normal(0, gain / n**0.5, (m, n + 1)) for gain, (m, n) in zip((1, 1, 0, 0.3, 0), shapes, strict=True)
        ]
        numbers = np.float64(log_variance), np.float64(0), space, np.float64(horizon)
        return cls([np.float32(weight) for weight in weights], *numbers, horizon < np.inf, cells)

    @property
    def resolution(self) -> np.ndarray:
        return np.asarray(self.space.width) / 20

    def spread(self, state: State) -> Spread:
        space = self.space
        cells = layout(self.cells)
        inputs = network_inputs(
            space, self.horizon if self.timed else None, state, space.window.mean(axis=0), space.width / 2
        )
        inputs = (3 * jnp.tanh(inputs.T / 3)).astype(jnp.float32)  # far outside the window, nothing is known
        seen = jnp.hstack([inputs, inputs**2 - 1 / 3])

        def layer(k: int, *parts: Array) -> Array:
            return jnp.hstack(parts) @ self.weights[k][:, :-1].T + self.weights[k][:, -1]

        log_variance = layer(2, seen, jax.nn.silu(layer(1, jax.nn.silu(layer(0, seen)))))
        knots = layer(4, jnp.tanh(layer(3, seen / 4, jax.lax.stop_gradient(log_variance))))
        places = np.linspace(0, MODES - 1, self.cells - 1)
        tents = np.maximum(1 - np.abs(places - np.arange(MODES)[:, None]), 0)
        # Every gap is positive, so quantiles cannot cross.
        gaps = np.float32(cells.gaps) * jnp.exp(jnp.clip(knots @ np.float32(tents), -12, 12))
        shape = gaps @ np.tri(self.cells, self.cells - 1, -1, np.float32).T
        masses = np.float32(cells.masses)
        shape -= (shape @ masses)[:, None]
        log_variance = self.log_variance + jnp.clip(log_variance[:, 0], -30, 30)
        if self.timed:  # it starts from nothing at the horizon
            log_variance += jnp.log(jnp.maximum(1 - state.t / self.horizon, 1e-30))
        return Spread(log_variance, shape / jnp.sqrt(shape**2 @ masses)[:, None])

    def at(self, state: State) -> LocalLaws:
        rows = self._rows(state)
        return LocalLaws(rows[1:].T * rows[:1].T, rows[0] ** 2, rows[0] * self.error)

    @query
    def _rows(self, state: State) -> Array:
        found = self.spread(state)
        return jnp.vstack([jnp.exp(found.log_variance / 2), found.shape.T])

    def variables(self) -> Variables:
        arrays = {f"returns_weight{k}": np.asarray(weight) for k, weight in enumerate(self.weights)}
        arrays["returns_numbers"] = np.array([self.log_variance, self.error, self.horizon, self.cells])
        return {name: (tuple(f"{name}_{k}" for k in range(array.ndim)), array) for name, array in arrays.items()}

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], space: Space) -> QuantileNetwork:
        log_variance, error, horizon, cells = stored["returns_numbers"]
        weights = [stored[f"returns_weight{k}"] for k in range(5)]
        return cls(weights, log_variance, error, space, horizon, bool(horizon < np.inf), int(cells))
