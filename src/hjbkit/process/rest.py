"""States that some mixture of controls holds still at no running payoff."""

import jax
import jax.numpy as jnp

from hjbkit.arrays import Array
from hjbkit.problem.model import Model


def rates_by_choice(model: Model, y: Array, cell: Array) -> Array:
    """The drift and, in the last row, the running payoff of every choice: (d + 1, choices, lanes).

    A closed loop can mix the controls that its policy gives half a cell to either side.
    """
    dim, lanes = y.shape
    if model.has("policy"):
        around = jnp.hstack(
            [y + side * cell * unit[:, None] for unit in jnp.eye(dim) for side in (-0.5, 0.5)]
        )
        u = model.control(around, jnp.tile(model.choices, 2 * dim * lanes))
    else:
        u = jnp.repeat(model.choices, lanes, axis=1)
    y = jnp.tile(y, u.shape[1] // lanes)
    return jnp.vstack([model.drift(y, u), model.running(y, u)]).reshape(dim + 1, -1, lanes)


@jax.jit
def seek_rest(model: Model, typical: Array, y: Array, cell: Array) -> tuple[Array, Array]:
    """Gauss-Newton from each state on the state and the mixture: where it ends, and if that is at rest.

    `typical` holds the usual sizes of the d + 1 rates, and `cell` the usual size of a move.
    """
    dim = len(y)
    count = 2 * dim if model.has("policy") else model.choices.shape[1]

    def imbalance(unknowns: Array, origin: Array, cell: Array) -> Array:
        mixture = unknowns[dim:] ** 2 / jnp.sum(unknowns[dim:] ** 2)
        state = origin + cell * unknowns[:dim]
        return rates_by_choice(model, state[:, None], cell[:, None])[..., 0] @ mixture / typical

    def seek(origin: Array, cell: Array) -> tuple[Array, Array]:
        def improve(_: int, unknowns: Array) -> Array:
            slopes = jnp.nan_to_num(jax.jacfwd(imbalance)(unknowns, origin, cell), posinf=0, neginf=0)
            sizes = jnp.linalg.norm(slopes, axis=1) + 1e-100
            slopes, excess = slopes / sizes[:, None], imbalance(unknowns, origin, cell) / sizes
            move = slopes.T @ jnp.linalg.solve(slopes @ slopes.T + 1e-10 * jnp.eye(dim + 1), excess)
            return unknowns - move / jnp.maximum(1, jnp.abs(move).max())

        start = jnp.concatenate([jnp.zeros(dim), jnp.ones(count)])
        unknowns = jax.lax.fori_loop(0, 50, improve, start)
        at_rest = jnp.abs(imbalance(unknowns, origin, cell)).max() < 1e-10
        return origin + cell * unknowns[:dim], at_rest

    return jax.vmap(seek, in_axes=-1, out_axes=-1)(y, cell)
