"""The directions along which a model's payoffs bend, which its value tends to inherit.

Gradient descent needs of the order of d^3 states to find a ridge in d dimensions; four Hessians show it.
"""

import jax
import numpy as np

from hjbkit.model.model import Model
from hjbkit.runtime.arrays import Array, States, total
from hjbkit.runtime.compilation import compiled


def ridge_directions(model: Model, random: np.random.Generator) -> np.ndarray:
    """Unit vectors (count, d), in half widths of the window. None unless the payoffs are a sum of ridges.

    Differences of their Hessians are then A' D A with diagonal D, and the quotient of two has the rows of A
    as its eigenvectors.
    """
    space = model.space
    none = np.zeros((0, model.space.dim))
    if space.dim < 5 or model.traits.closed_loop:
        return none
    half = np.asarray(space.width) / 2
    y = np.asarray(space.window[0]) + half * random.uniform(0, 2, (space.dim, 4))
    hessians = np.asarray(_hessians(model, y)) * half * half.T
    first, second = hessians[:2] - hessians[2:]
    if not np.isfinite(hessians).all():
        return none
    basis, sizes, _ = np.linalg.svd(second)
    basis = basis[:, sizes > 1e-9 * np.abs(hessians).max()]
    ratios, vectors = np.linalg.eig(np.linalg.solve(basis.T @ second @ basis, basis.T @ first @ basis).T)
    return none if np.iscomplexobj(ratios) else (basis @ vectors).T


@compiled
def _hessians(model: Model, y: States) -> Array:
    u = model.trials(y[:, :1])[0]

    def payoffs(y: States) -> Array:
        return total([model.running(y[:, None], u), *model.lumps(y[:, None], nodes=4).values()])[0]

    return jax.vmap(jax.hessian(payoffs))(y.T)
