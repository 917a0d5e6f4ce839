"""States that some control, or some mixture of choices, holds still."""

import jax
import jax.numpy as jnp

from hjbkit.control.sets import FiniteSet
from hjbkit.dynamics.events import event_at
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, States
from hjbkit.runtime.compilation import compiled

BALANCED = 1e-10
"""A rate below this share of its usual size is rounding."""


def rates(model: Model, y: States, u: Controls) -> Array:
    """All that must vanish at rest, (rows, lanes). The last row is the running payoff."""
    noise = jnp.abs(model.noise(y, u)).sum(axis=0)[: len(y) * model.traits.noisy]
    return jnp.vstack([model.drift(y, u), noise, sum(model.switching(y, u)), model.running(y, u)])


def rates_by_choice(model: Model, state: State, cell: States) -> Array:
    """`rates` under each trial control, (rows, controls, lanes).

    A closed loop can mix the controls that its policy gives half a cell to either side.
    """
    model = model.at(state)
    y = state.y
    if model.traits.closed_loop:
        units = jnp.eye(len(y))[..., None]
        controls = jax.lax.map(model.feedback, y + cell / 2 * jnp.concatenate([units, -units]))
    else:
        controls = model.trials(y)
    return jax.vmap(lambda u: rates(model, y, u), out_axes=1)(controls)


@compiled
def seek_rest(model: Model, typical: Array, state: State, cell: States) -> tuple[States, Flags]:
    """A state near each at which all `rates` vanish, and whether one was found.

    `typical` holds the usual sizes of the rates, and `cell` the usual size of a move.
    """
    y, _, found = _balance(model, typical, state, cell)
    return y, found


@compiled
def seek_steady_state(model: Model, speed: Array, state: State, cell: States) -> tuple[States, Reals]:
    """A state near each at which the drift can vanish, and the running payoff there; -inf if there is none."""
    y, payoff, found = _balance(model, speed, state, cell)
    y = model.space.confine(y)
    if model.traits.varying_discount and not (model.is_steering("discount_rate") or model.traits.timed):
        rate = model.at(state).discount(y, model.at(state).trials(y)[0])
        payoff *= jnp.where(rate > 0, model.discount_rate / rate, jnp.nan)  # what is worth as much at the typical rate
    return y, jnp.where(found & (event_at(model.at(state), y) == 0) & jnp.isfinite(payoff), payoff, -jnp.inf)


def _balance(model: Model, typical: Array, state: State, cell: States) -> tuple[States, Reals, Flags]:
    """Gauss-Newton on the state and the control, until as many `rates` vanish as `typical` has sizes for."""
    dim = len(cell)
    continuous = model.traits.continuous_controls

    def seek(state: State, cell: States) -> tuple[Array, Array, Array]:
        state, cell = jax.tree.map(lambda field: field[..., None], (state, cell))
        controls = model.at(state).control_set(state.y)
        if isinstance(controls, FiniteSet):  # the squares of these are the weights of a mixture
            start = jnp.ones(2 * dim if model.traits.closed_loop else controls.count)
        else:
            low, high = controls.box(1)
            reach = jnp.where(jnp.isfinite(high - low), high - low, 1)
            start = (jnp.clip(0, low, high) / reach)[:, 0]

        def all_rates(unknowns: Array) -> Array:
            moved = state._replace(y=state.y + cell * unknowns[:dim, None])
            control = unknowns[dim:]
            if isinstance(controls, FiniteSet):
                return rates_by_choice(model, moved, cell)[..., 0] @ (control**2 / jnp.sum(control**2))
            point = reach * control[:, None]
            point = jnp.where(point < low, low, jnp.where(point > high, high, point))  # a clip's slope is halved there
            return rates(model.at(moved), moved.y, controls.control_at(point))[:, 0]

        def imbalance(unknowns: Array) -> Array:
            return all_rates(unknowns)[: len(typical)] / typical

        def improve(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            unknowns, excess, round_ = search
            slopes = jnp.nan_to_num(jax.jacfwd(imbalance)(unknowns), posinf=0, neginf=0)
            sizes = jnp.linalg.norm(slopes, axis=1) + 1e-100
            slopes = slopes / sizes[:, None]
            move = slopes.T @ jnp.linalg.solve(slopes @ slopes.T + 1e-10 * jnp.eye(len(typical)), excess / sizes)
            unknowns = unknowns - move / jnp.maximum(1, jnp.abs(move[: dim if continuous else None]).max())
            return unknowns, imbalance(unknowns), round_ + 1

        def is_going(search: tuple[Array, Array, Array]) -> Array:
            return (jnp.abs(search[1]).max() > BALANCED**1.5) & (search[2] < 50)

        first = jnp.concatenate([jnp.zeros(dim), start])
        unknowns, excess, _ = jax.lax.while_loop(is_going, improve, (first, imbalance(first), 0))
        return (state.y[:, 0] + cell[:, 0] * unknowns[:dim], all_rates(unknowns)[-1], jnp.abs(excess).max() < BALANCED)

    return jax.vmap(seek, in_axes=-1, out_axes=-1)(state, cell)
