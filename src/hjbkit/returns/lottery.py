"""Random exit payoffs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.model import Model
from hjbkit.model.probing import describe, in_region, landmarks
from hjbkit.model.space import State
from hjbkit.returns.cells import layout
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled

POINTS = 32
"""In each cell."""
CHUNK = 128
TAILS = np.array([1e-12, 1e-6, 0.25, 0.75, 1 - 1e-6, 1 - 1e-12])


def exit_laws(model: Model, state: State, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The payoff's cell means (lanes, count), its variance, and its extremes (2, lanes)."""
    fine = layout(POINTS * count)
    masses = layout(count).masses
    levels = np.append(fine.levels[:-1] + fine.masses / 2, TAILS)
    if len(state.t) > CHUNK:
        parts = [exit_laws(model, state.take(slice(k, k + CHUNK)), count) for k in range(0, len(state.t), CHUNK)]
        means, variances, extremes = zip(*parts, strict=True)
        return np.vstack(means), np.hstack(variances), np.hstack(extremes)
    drawn = map_lanes(functools.partial(_drawn, model, levels), state, lanes=CHUNK)
    payoffs = np.sort(drawn[: -len(TAILS)].T, kind="stable")
    tails = np.sort(drawn[-len(TAILS) :], axis=0)
    for lane in np.flatnonzero(~np.isfinite(drawn).all(axis=0) | _is_heavy(tails, 1))[:1]:
        raise ProblemError(
            f"The return has no finite mean: at {describe(model, state, lane)} the tails of the `exit` payoff are "
            "too heavy, or it is undefined there. Truncate its quantile function."
        )
    variance = (payoffs - (payoffs @ fine.masses)[:, None]) ** 2 @ fine.masses
    means = (payoffs * fine.masses).reshape(-1, count, POINTS).sum(axis=2) / masses
    return means, np.where(_is_heavy(tails, 2), np.inf, variance), tails[[0, -1]]


def require_finite_mean(model: Model) -> None:
    """Tries the payoff on the exit faces and in the target."""
    state = landmarks(model)
    space = model.space
    on_exit = ((state.y == np.asarray(space.window)) & space.faces("exit")).any(axis=(0, 1))
    paid = on_exit | in_region(model, state, "target")
    if paid.any():
        exit_laws(model, state.take(paid), 3)


def _is_heavy(tails: np.ndarray, power: int) -> np.ndarray:
    """Whether the far tail adds as much to this moment as the near one."""
    with np.errstate(invalid="ignore"):
        far, near = (np.abs(tails[ends] - tails[[2, 3]]) ** power for ends in ([0, 5], [1, 4]))
        return ((1e-6 * far > 0.5 * near) & (near > 0)).any(axis=0)


@compiled
def _drawn(model: Model, levels: Array, state: State) -> Array:
    return jax.vmap(lambda level: model.at(state).drawn_exit(state.y, jnp.full(len(state.t), level)))(levels)
