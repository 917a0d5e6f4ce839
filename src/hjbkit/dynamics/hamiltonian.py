"""The generator of the process, and the control that maximises it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.control.ascent import ascend
from hjbkit.control.search import maximise
from hjbkit.model.model import Model
from hjbkit.problem.controls import FEW_CONTROLS
from hjbkit.runtime.arrays import FEW_ROWS, Array, first_largest, total

FEASIBLE = 1e-7
"""A violation below this is rounding."""


class ValueDerivatives(NamedTuple):
    """The value around each state. `curvature` and `switched` may be None, which leaves their terms out."""

    slopes: Array  # (2, d, lanes): towards the low side and towards the high side
    curvature: Array  # (d, d, lanes)
    switched: Array  # (regimes, lanes): what it gains by each switch
    numerical_diffusion: Array = (
        None  # (2, d, lanes): the length over which each slope was taken, if that is of first order
    )


class StateConstraint(NamedTuple):
    """Where the state must not go next."""

    normals: Array  # (count, d, lanes): outward, per window width; zero where there is no fence
    crossing_time: Array


def hamiltonian(model: Model, y: Array, u: Array, derivatives: ValueDerivatives) -> Array:
    """The running payoff plus the generator applied to the value, with the slope that the drift faces."""
    drift = model.drift(y, u)
    rate = model.running(y, u) + total(
        drift * jnp.where(drift > 0, derivatives.slopes[1], derivatives.slopes[0])
    )
    if model.has("diffusion") and derivatives.curvature is not None:
        spread = covariance(model, y, u)
        rate += total(total(spread * derivatives.curvature)) / 2
        for k in range(
            len(y) if derivatives.numerical_diffusion is not None else 0
        ):  # such a slope holds some of the curvature
            smeared = jnp.maximum(
                -drift[k] * derivatives.numerical_diffusion[0, k],
                drift[k] * derivatives.numerical_diffusion[1, k],
            )
            rate -= jnp.minimum(smeared, spread[k, k]) * derivatives.curvature[k, k] / 2
    if model.has("regimes") and derivatives.switched is not None:
        rate += total(model.switching(y, u) * derivatives.switched)
    return rate


def covariance(model: Model, y: Array, u: Array) -> Array:
    noise = model.noise(y, u)
    if len(noise) > FEW_ROWS:
        return jnp.einsum("kil,kjl->ijl", noise, noise)
    return sum(column[:, None] * column for column in noise)


def violation(model: Model, y: Array, u: Array, constraint: StateConstraint) -> Array:
    """The outward drift and the noise across the fence, in window widths per crossing time."""
    drift, noise = model.drift(y, u), model.noise(y, u)

    def across(normal: Array) -> Array:
        excess = jnp.maximum(total(normal * drift), 0) * constraint.crossing_time
        if model.has("diffusion"):
            parts = total((normal * noise).swapaxes(0, 1))
            excess += total(parts * jnp.sign(parts)) * jnp.sqrt(constraint.crossing_time)
        return excess

    return (
        sum(map(across, constraint.normals))
        if len(constraint.normals) <= FEW_ROWS
        else total(jax.vmap(across)(constraint.normals))
    )


def keep_inside(model: Model, y: Array, point: Array, constraint: StateConstraint) -> Array:
    """Move a point of the control box to where it violates nothing, by a few Newton steps."""
    low, high = model.bounds(y)
    reach = jnp.where(jnp.isfinite(high - low), high - low, jnp.abs(point) + 1e-12)
    if model.control_set == "ball":  # the caller scales the point back, which keeps its direction
        low, high = low - jnp.inf, high + jnp.inf

    def excess(point: Array) -> Array:
        return violation(model, y, model.from_box(point), constraint)

    def project(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, left, round_ = state
        slope = jax.grad(lambda point: excess(point).sum())(point)
        stuck = ((point <= low) & (slope > 0)) | ((point >= high) & (slope < 0)) | ~jnp.isfinite(slope)
        slope = jnp.where(stuck, 0, slope)
        steepness = total((reach * slope) ** 2)
        point = jnp.clip(point - jnp.where(steepness > 0, left / steepness, 0) * reach**2 * slope, low, high)
        return point, jnp.where(steepness > 0, excess(point), 0), round_ + 1

    start = point, excess(point), jnp.zeros((), jnp.int32)
    return jax.lax.while_loop(lambda s: jnp.any(s[1] > 1e-3 * FEASIBLE) & (s[2] < 8), project, start)[0]


def best_control(
    model: Model,
    y: Array,
    derivatives: ValueDerivatives,
    constraint: StateConstraint | None,
    drag: Callable[[Array], Array] | None = None,
    incumbent: Array = None,
) -> tuple[Array, Array]:
    """The control that maximises the Hamiltonian less `drag` inside the fence, and whether it ran off to infinity."""

    def score(u: Array) -> Array:
        """Controls that cross the fence rank below all others, and NaN last."""
        rate = hamiltonian(model, y, u, derivatives) - (drag(u) if drag else 0)
        if constraint is not None:
            excess = violation(model, y, u, constraint)
            rate = jnp.where(excess > FEASIBLE, -1e200 * (1 + jnp.log1p(excess)), rate)
        return jnp.where(jnp.isnan(rate), -jnp.inf, rate)

    if not model.continuous:
        trials = model.trials(y)
        if len(trials) == 1:
            return trials[0], y[0] > jnp.inf
        best = first_largest(jax.vmap(score)(trials))
        return jnp.take_along_axis(trials, best[None, None], axis=0)[0], best < 0

    def project(point: Array) -> Array:
        return point if constraint is None else keep_inside(model, y, point, constraint)

    if model.concave or len(model.choices) > FEW_CONTROLS:
        u = ascend(score, *model.bounds(y), model.control_set == "ball", project)
        runaway = (jnp.abs(u) > 1e30).any(axis=0)
    else:
        point, runaway = maximise(
            lambda point: score(model.from_box(point)), *model.bounds(y), _extremity(model, y), project
        )
        u = model.from_box(point)
    if incumbent is not None:  # never a step back, or policy iteration might not end
        new, old = jax.vmap(score)(jnp.stack([u, incumbent]))
        u = jnp.where((old > new) & ~jnp.isnan(incumbent[0]), incumbent, u)
    return u, runaway


def _extremity(model: Model, y: Array) -> Array:
    """Far out in the padding, controls grow or shrink with the state: by up to this many more powers of ten."""
    space = model.space
    past = jnp.abs(y - jnp.clip(y, *space.window))
    decades = jnp.where(jnp.array(space.logs)[:, None], past, jnp.log1p(past / space.width)) / jnp.log(10)
    return jnp.maximum(total(decades) - 3, 0)


def constraint_at(model: Model, y: Array, crossing_time: Array) -> StateConstraint | None:
    """The constraints that the states `y` touch; None if the model has none."""
    space, normals = model.space, []
    for side, axis, _ in zip(*space.faces("constrain").nonzero(), strict=True):
        outward = (2 * side - 1) / space.width[axis]
        touching = outward * (y[axis] - space.window[side, axis]) > -1e-9
        normals.append(jnp.eye(space.dim)[:, [axis]] * jnp.where(touching, outward, 0))
    if model.has("obstacle"):
        slope = jax.grad(lambda y: model.level("obstacle", y).sum())(y)
        steepness = jnp.sqrt(total((slope * space.width) ** 2))
        normals.append(jnp.where(model.level("obstacle", y) < 1e-3 * steepness, -slope / steepness, 0))
    return StateConstraint(jnp.nan_to_num(jnp.stack(normals)), crossing_time) if normals else None


def derivatives_at(
    model: Model, y: Array, gradient: Array, curvature: Array, switched: Array
) -> ValueDerivatives:
    """From a smooth value. Motion into a reflecting wall is dropped."""
    space = model.space
    walled = jnp.stack([y <= space.window[0], y >= space.window[1]]) & space.faces("reflect")
    return ValueDerivatives(jnp.where(walled, 0, gradient), curvature, switched)
