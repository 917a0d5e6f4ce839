"""The statistical residual of a `ReturnDistribution`, with its own statistics differentiated across its cells."""

import functools
from typing import Any

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.probing import in_region
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_array
from hjbkit.problem.reading import read
from hjbkit.returns.answers import LawAnswers
from hjbkit.returns.cells import layout
from hjbkit.returns.imputations import categorical_imputation, quantile_imputation
from hjbkit.returns.representations import Categorical, Quantiles
from hjbkit.returns.statistical import StatisticsJet, broadcast, motion_at, residual, state_numbers
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled
from hjbkit.runtime.settings import float64

DECILES = np.arange(1, 10) / 10


@float64
def own_residual(returns: LawAnswers, x: Any, z: Any, t: Any, regime: Any) -> np.ndarray:
    """Zero where the return is certain or infinite, and in the target."""
    solution = returns.solution
    form = returns.representation
    model = solution.require_problem("residual").closed_loop(solution.policy)
    space = solution.outline.space
    horizon = solution.outline.horizon
    state, batch, _ = read(space, horizon, x, t, regime)
    if 0 in broadcast(batch, z):
        return np.zeros(broadcast(batch, z))
    laws = returns.laws(state)
    steps = returns.law.resolution + 1e-3 * space.width
    if z is None:
        shape = (*batch, len(DECILES))
        z = laws.exact.quantile(laws.exact.rows, DECILES)[0].ravel()
        rows = np.arange(len(state.t)).repeat(len(DECILES))
        given = False
    else:
        shape = broadcast(batch, z := as_array("`z`", z))
        given = True
        if not np.isfinite(z).all():
            raise ProblemError("`z` must be finite. Give the return to ask about.")
        rows = state_numbers(batch, shape)
        z = np.broadcast_to(z, shape).ravel()
    motion = motion_at(model, state)
    periodic = space.faces("periodic")[0]

    def statistics(y: np.ndarray, t: np.ndarray = state.t, regime: Any = state.regime) -> np.ndarray:
        cells = returns.laws(State(space.confine(y), t, regime + 0 * state.regime)).cells
        return (cells.mass if isinstance(form, Categorical) else cells.mean).T

    def along(way: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and second derivative, from a parabola that fits in the window."""
        length = 1 / np.maximum(np.abs(way / steps).max(axis=0), 1e-100)
        reach = np.abs(length * way)
        centre = np.where(periodic, state.y, np.clip(state.y, space.window[0] + reach, space.window[1] - reach))
        before, middle, after = (statistics(centre + side * length * way) for side in (-1, 0, 1))
        bend = (before - 2 * middle + after) / length**2
        offset = (
            np.sum((state.y - centre) * way / steps**2, axis=0)
            * length**2
            / np.sum((length * way / steps) ** 2, axis=0).clip(1e-100)
        )
        return (after - before) / (2 * length) + offset * bend, bend

    stretch = space.stretch(state.y)
    logs = np.array(space.logs)[:, None]
    shaken, bent = np.array([along(column / stretch) for column in motion.noise]).swapaxes(0, 1)
    # On a log axis, a straight line in x is bent.
    bent = bent.sum(axis=0) + along(-1.0 * logs * np.sum((motion.noise / stretch) ** 2, axis=0))[0]
    drifted = along(motion.drift / stretch)[0]
    if horizon < np.inf:
        early = np.clip(state.t - horizon / 50, 0, horizon * 0.96)
        drifted += (statistics(state.y, early + horizon / 25) - statistics(state.y, early)) / (horizon / 25)
    switched = np.array([statistics(state.y, regime=k) for k in range(space.regimes)])
    parts = jax.tree.map(
        lambda field: field[..., rows], (StatisticsJet(statistics(state.y), drifted, shaken, bent, switched), motion)
    )
    going = laws.finite & (laws.exact.variance > 1e-20 * laws.exact.average**2) & ~in_region(model, state, "target")
    found = np.where(going[rows], map_lanes(functools.partial(_total, form), *parts, z, lanes=512), 0).reshape(shape)
    return found if given else np.sqrt(np.mean(found**2, axis=-1))


@functools.partial(compiled, static_argnums=0)
def _total(form: Quantiles | Categorical, *parts: Any) -> Any:
    if isinstance(form, Categorical):
        imputation = categorical_imputation(form.atoms)
    else:
        imputation = quantile_imputation(masses=layout(len(parts[0].statistics)).masses)
    return jax.vmap(functools.partial(residual, imputation), -1)(*parts).total
