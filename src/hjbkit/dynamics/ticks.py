"""One path that is given its actions from outside, one tick of a clock at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.control.sets import FiniteSet
from hjbkit.dynamics.walk import Clock, Walk, tick
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, States
from hjbkit.runtime.compilation import quick_call

AHEAD = 64
"""The most ticks in one call."""


class Ticker:
    """A row holds the user's state, the time, the regime, the tick's reward and its event."""

    def __init__(self, model: Model, dt: float, parts: int) -> None:
        self._call = quick_call(_ticks, (model, np.float64(dt), np.int64(parts)))

    def __call__(
        self, row: np.ndarray, action: tuple[float, ...], chance: tuple[float, float], first: int, count: int
    ) -> np.ndarray:
        """The rows after each of `count` ticks. `chance` is the path's seed and the quantile of its exit payoff."""
        return self._call(np.array([*row.tolist(), *action, *chance, first, count]))


def _control(model: Model, y: States, action: Array) -> tuple[Controls, Array]:
    """The allowed control nearest to an action, and whether the action stops."""
    controls = model.control_set(y)
    if isinstance(controls, FiniteSet):
        number = action[0].astype(int)
        return controls.choices[:, jnp.minimum(number, controls.count - 1)][:, None], number >= controls.count
    return controls.project(action[: controls.size, None]), action[-1] > 0


def _ticks(settings: tuple[Model, Array, Array], numbers: Array) -> Array:
    model, dt, parts = settings
    space = model.space
    size = model.space.dim + 4
    t, regime = numbers[size - 4 : size - 2]
    action = numbers[size:-4]
    seed, quantile, first, count = numbers[-4:]
    key, rounds = jax.random.key(seed.astype(int)), parts + model.traits.timed  # one more to meet the horizon

    def one_tick(k: Array, carry: tuple[Walk, Array]) -> tuple[Walk, Array]:
        walk, rows = carry
        clock = Clock(walk.state.t[0], dt / parts, jnp.minimum(walk.state.t[0] + dt, model.horizon))
        clock = clock._replace(end=jnp.where(clock.end > model.horizon - 1e-6 * dt, model.horizon, clock.end))

        def part(j: Array, walk: Walk) -> Walk:
            now = model.at(walk.state)
            u, stops = _control(now, walk.state.y, action)
            number = (first.astype(int) + k) * rounds + j
            return tick(now, walk, u, stops & model.traits.stopping, clock, j, jax.random.fold_in(key, number))

        walk = jax.lax.fori_loop(0, rounds, part, walk._replace(total=jnp.zeros(1)))
        x = jnp.clip(space.to_user(walk.state.y), *jnp.where(space.faces("open"), space.walls, space.bounds))
        return walk, rows.at[k].set(jnp.hstack([x[:, 0], *walk.state[1:], walk.total, walk.event]))

    state = State(space.confine(space.from_user(numbers[: space.dim, None])), t[None], regime[None].astype(int))
    walk = Walk(
        state, jnp.zeros((model.controls.size, 1)), jnp.zeros(1), jnp.ones(1), jnp.zeros(1, int), quantile[None]
    )
    return jax.lax.fori_loop(0, count.astype(int), one_tick, (walk, jnp.zeros((AHEAD, size))))[1]
