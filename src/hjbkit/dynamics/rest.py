"""States that some control, or some mixture of choices, holds still at no running payoff."""

import jax
import jax.numpy as jnp

from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, compiled


def rates(model: Model, y: Array, u: Array) -> Array:
    """All that must vanish at rest, (rows, lanes). The last row is the running payoff."""
    noise = jnp.abs(model.noise(y, u)).sum(axis=0)[: len(y) * model.has("diffusion")]
    return jnp.vstack([model.drift(y, u), noise, sum(model.switching(y, u)), model.running(y, u)])


def rates_by_choice(model: Model, state: State, cell: Array) -> Array:
    """`rates` under each trial control, (rows, controls, lanes).

    A closed loop can mix the controls that its policy gives half a cell to either side.
    """
    model, y = model.at(state), state.y
    if model.has("policy"):
        units = jnp.eye(len(y))[..., None]
        controls = jax.lax.map(model.feedback, y + cell / 2 * jnp.concatenate([units, -units]))
    else:
        controls = model.trials(y)
    return jax.vmap(lambda u: rates(model, y, u), out_axes=1)(controls)


@compiled
def seek_rest(model: Model, typical: Array, state: State, cell: Array) -> tuple[Array, Array]:
    """Gauss-Newton from each state on the state and the control: where it ends, and if that is at rest.

    `typical` holds the usual sizes of the rates, and `cell` the usual size of a move.
    """
    dim = len(cell)

    def seek(state: State, cell: Array) -> tuple[Array, Array]:
        state, cell = jax.tree.map(lambda field: field[..., None], (state, cell))
        if model.continuous:
            low, high = model.at(state).bounds(state.y)
            control = jnp.clip(0, low, high)[:, 0]
        else:
            control = jnp.ones(2 * dim if model.has("policy") else model.choices.shape[1])

        def imbalance(unknowns: Array) -> Array:
            moved, control = state._replace(y=state.y + cell * unknowns[:dim, None]), unknowns[dim:]
            if model.continuous:
                u = model.from_box(
                    jnp.where(
                        control[:, None] < low,
                        low,
                        jnp.where(control[:, None] > high, high, control[:, None]),
                    )
                )
                return rates(model.at(moved), moved.y, u)[:, 0] / typical
            return rates_by_choice(model, moved, cell)[..., 0] @ (control**2 / jnp.sum(control**2)) / typical

        def improve(_: int, unknowns: Array) -> Array:
            slopes = jnp.nan_to_num(jax.jacfwd(imbalance)(unknowns), posinf=0, neginf=0)
            sizes = jnp.linalg.norm(slopes, axis=1) + 1e-100
            slopes, excess = slopes / sizes[:, None], imbalance(unknowns) / sizes
            move = slopes.T @ jnp.linalg.solve(slopes @ slopes.T + 1e-10 * jnp.eye(len(typical)), excess)
            return unknowns - move / jnp.maximum(1, jnp.abs(move[: dim if model.continuous else None]).max())

        unknowns = jax.lax.fori_loop(0, 50, improve, jnp.concatenate([jnp.zeros(dim), control]))
        return state.y[:, 0] + cell[:, 0] * unknowns[:dim], jnp.abs(imbalance(unknowns)).max() < 1e-10

    return jax.vmap(seek, in_axes=-1, out_axes=-1)(state, cell)
