"""The statistical HJB residual of Wiltzer, Meger and Bellemare (2022)."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.model import Model
from hjbkit.model.program import reusing_code
from hjbkit.model.space import State
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.problem.reading import as_numbers, read
from hjbkit.returns.imputations import Imputation
from hjbkit.runtime.arrays import Array, is_traced
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled
from hjbkit.runtime.settings import own_settings


class StatisticalResidual(NamedTuple):
    total: Array
    spatial: Array
    """The part of `total` from the curvature of the statistics across the states: tr(σ' Kˣ σ) / 2."""
    statistical: Array
    """The part from the curvature of the CDF in the statistics: tr(σ' Kˢ σ) / 2."""


class ClosedLoopMotion(NamedTuple):
    """The closed loop in the user's coordinates and sign. The last axis runs over states."""

    drift: Array  # (d,)
    noise: Array  # (noises, d)
    running: Array
    switching: Array  # (regimes,)
    discount_rate: Array


class StatisticsJet(NamedTuple):
    """How the statistics (n,) move at one state."""

    statistics: Array
    drifted: Array  # per unit time
    shaken: Array  # (noises, n)
    bent: Array  # the second derivatives along the noises, summed
    switched: Array  # (regimes, n)


def statistical_residual(
    problem: Problem,
    policy: Any,
    statistics: Callable[..., Any],
    imputation: Imputation,
    x: Any,
    z: Any,
    t: Any = 0.0,
    regime: Any = 0,
) -> StatisticalResidual:
    """What is left of the distributional HJB equation for the CDF `imputation(statistics(x), z)`.

    `statistics` takes one state, and may name `t`, `regime` and `params`. The returns `z` broadcast against the
    batch of states. It can be differentiated with respect to whatever the two functions read.
    """
    for name, function in (("statistics", statistics), ("imputation", imputation)):
        if not callable(function):
            raise ProblemError(f"`{name}` must be a function, not {function!r:.80}.")
    named = inspect.signature(statistics).parameters.keys() & {"t", "regime", "params"}
    space = require_problem(problem).space
    z = as_numbers("`z`", z)

    def statistics_at(x: Array, t: Array, regime: Array) -> Array:
        given = {"t": t, "regime": regime, "params": jax.tree.map(jnp.asarray, problem.params)}
        return jnp.ravel(jnp.asarray(statistics(x, **{name: given[name] for name in named}), x.dtype))

    example = _example(statistics_at, imputation, space.to_user(np.mean(space.window, axis=0))[:, 0])
    with own_settings(), jax.ensure_compile_time_eval():
        model = problem.closed_loop(policy)
        state, batch, inside = read(space, float(problem.model.horizon), x, t, regime, past_open=True)
        if 0 in (shape := broadcast(batch, z)):
            return StatisticalResidual(*np.zeros((3, *shape)))
        motion = motion_at(model, state)
        local = space.to_user(state.y), state.t, state.regime, motion
    rows = state_numbers(batch, shape)

    def jet(x: Array, t: Array, regime: Array, motion: ClosedLoopMotion) -> StatisticsJet:
        def here(x: Array) -> Array:
            return statistics_at(x, t, regime)

        def along(way: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda x: jax.jvp(here, [x], [way])[1], [x], [way])

        now, drifted = jax.jvp(lambda x, t: statistics_at(x, t, regime), [x, t], [motion.drift, jnp.ones_like(t)])
        shaken, bent = jax.vmap(along)(motion.noise)
        switched = jax.vmap(lambda other: statistics_at(x, t, other))(jnp.arange(space.regimes))
        return StatisticsJet(now, drifted, shaken, bent.sum(axis=0), switched)

    def compute(local: tuple[Array, Array, Array, ClosedLoopMotion], z: Array) -> StatisticalResidual:
        jets, motions = jax.tree.map(lambda field: field[..., rows], (jax.vmap(jet, -1, -1)(*local), local[-1]))
        return jax.vmap(functools.partial(residual, imputation), -1)(jets, motions, z)

    # What is being traced keeps its own precision, in which its gradient will be taken.
    traced = is_traced(example, z, *state)
    with contextlib.nullcontext() if traced else own_settings():
        cast = jax.tree.map(lambda a: jnp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), (local, z))
        found = (jax.jit if traced else reusing_code)(compute)(cast[0], jnp.broadcast_to(cast[1], shape).reshape(-1))
        if traced:
            return jax.tree.map(lambda part: jnp.where(inside[rows], part, jnp.nan).reshape(shape), found)
    for element in np.flatnonzero(np.isnan(np.asarray(found.total)))[:1]:
        where = f"{space.describe(state.y[:, rows[element]])}, z={np.broadcast_to(z, shape).flat[element]:g}"
        raise ProblemError(
            f"The residual is NaN at {where}. Both `statistics` and `imputation` must be twice differentiable there."
        )
    return jax.tree.map(lambda part: np.array(part).reshape(shape), found)


def residual(imputation: Imputation, jet: StatisticsJet, motion: ClosedLoopMotion, z: Array) -> StatisticalResidual:
    """At one state and one return."""

    def cdf(statistics: Array) -> Array:
        return jnp.reshape(imputation(statistics, z), ())

    now, (slope, density) = jax.value_and_grad(lambda *at: jnp.reshape(imputation(*at), ()), (0, 1))(jet.statistics, z)
    bends = jax.vmap(lambda way: way @ jax.jvp(jax.grad(cdf), [jet.statistics], [way])[1])(jet.shaken)
    spatial = slope @ jet.bent / 2
    statistical = bends.sum() / 2
    transport = slope @ jet.drifted - (motion.running - motion.discount_rate * z) * density
    switches = motion.switching @ (jax.vmap(cdf)(jet.switched) - now)
    return StatisticalResidual(transport + spatial + statistical + switches, spatial, statistical)


def motion_at(model: Model, state: State) -> ClosedLoopMotion:
    return map_lanes(functools.partial(_motion, model), state, lanes=256)


@compiled
def _motion(model: Model, state: State) -> ClosedLoopMotion:
    now = model.at(state)
    y = state.y
    u = now.feedback(y)
    noise = now.noise(y, u) * model.space.stretch(y)
    running = now.call(now.functions.running, y, u)
    return ClosedLoopMotion(
        now.call(now.functions.drift, y, u), noise, running, now.switching(y, u), now.discount(y, u) + 0 * state.t
    )


def broadcast(batch: tuple[int, ...], given: Array) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(batch, np.shape(given))
    except ValueError:
        raise ProblemError(
            f"A batch of states {batch} and levels or returns {np.shape(given)} do not broadcast. For every pair, "
            "give the latter a first axis of their own, as in level[:, None]."
        ) from None


def state_numbers(batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """For each element of the broadcast `shape`, flattened, the state of the batch that it belongs to."""
    return np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), shape).reshape(-1)


def _example(statistics_at: Callable[..., Array], imputation: Imputation, x: np.ndarray) -> Array:
    try:
        return jnp.reshape(
            imputation(statistics_at(jnp.asarray(x), jnp.zeros(()), jnp.zeros((), int)), jnp.zeros(())), ()
        )
    except ProblemError:
        raise
    except Exception as error:
        raise ProblemError(
            f"`imputation(statistics(x), z)` must give one number for a state of shape {x.shape}, but it failed with "
            f"{type(error).__name__}: {error}"
        ) from error
