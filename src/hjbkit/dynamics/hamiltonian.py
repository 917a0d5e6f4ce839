"""The generator of the process, and the control that maximises it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hjbkit.control.sets import Maximum, Score, judged
from hjbkit.model.model import Model
from hjbkit.runtime.arrays import FEW_ROWS, Array, Controls, Reals, States, select, total


class ValueDerivatives(NamedTuple):
    """The value around each state. `curvature` and `switched` may be None, which leaves their terms out."""

    slopes: Array  # (2, d, lanes): towards the low side and towards the high side
    curvature: Array  # (d, d, lanes)
    switched: Array  # (regimes, lanes): what it gains by each switch; -inf if that regime is infeasible
    arms: Array = None  # (2, d, lanes): the length over which each slope was taken, if that is of first order
    value: Reals = None  # needed if the control changes the discount


class StateConstraint(NamedTuple):
    """Where the state must not go next."""

    normals: Array  # (count, d, lanes): outward, per window width; zero where none is touched
    crossing_time: Array


def hamiltonian(model: Model, y: States, u: Controls, derivatives: ValueDerivatives) -> Array:
    """The running payoff plus the generator applied to the value, with the slope that the drift faces."""
    drift = model.drift(y, u)
    rate = model.running(y, u) + total(drift * jnp.where(drift > 0, derivatives.slopes[1], derivatives.slopes[0]))
    if model.traits.noisy and derivatives.curvature is not None:
        spread = covariance(model, y, u)
        rate += total(total(spread * derivatives.curvature)) / 2
        for k in range(len(y) if derivatives.arms is not None else 0):  # such a slope holds some of the curvature
            numerical_diffusion = jnp.maximum(-drift[k] * derivatives.arms[0, k], drift[k] * derivatives.arms[1, k])
            rate -= jnp.minimum(numerical_diffusion, spread[k, k]) * derivatives.curvature[k, k] / 2
    if model.traits.switching and derivatives.switched is not None:
        switching = model.switching(y, u)
        ruinous = derivatives.switched == -jnp.inf
        rate += total(switching * jnp.where(ruinous, 0, derivatives.switched))
        rate = jnp.where((ruinous & (switching > 0)).any(axis=0), -jnp.inf, rate)
    return rate


def covariance(model: Model, y: States, u: Controls) -> Array:
    noise = model.noise(y, u)
    if len(noise) > FEW_ROWS:
        return jnp.einsum("kil,kjl->ijl", noise, noise)
    return sum(column[:, None] * column for column in noise)


def violation(model: Model, y: States, u: Controls, constraint: StateConstraint) -> Array:
    """The outward drift and the noise across the constraint, in window widths per crossing time."""
    drift = model.drift(y, u)
    noise = model.noise(y, u)

    def across(normal: Array) -> Array:
        excess = jnp.maximum(total(normal * drift), 0) * constraint.crossing_time
        if model.traits.noisy:
            parts = total((normal * noise).swapaxes(0, 1))
            excess += total(parts * jnp.sign(parts)) * jnp.sqrt(constraint.crossing_time)
        return excess

    return (
        sum(map(across, constraint.normals))
        if len(constraint.normals) <= FEW_ROWS
        else total(jax.vmap(across)(constraint.normals))
    )


def best_control(
    model: Model,
    y: States,
    derivatives: ValueDerivatives,
    constraint: StateConstraint | None,
    drag: Score | None = None,
    incumbent: Controls = None,
) -> Maximum:
    """Of the Hamiltonian less `drag`, among the controls that keep the constraint."""

    def score(u: Controls) -> Reals:
        rate = hamiltonian(model, y, u, derivatives) - (drag(u) if drag else 0)
        if model.is_steering("discount_rate") and derivatives.value is not None:
            rate -= model.discount(y, u) * derivatives.value
        return rate

    excess = None if constraint is None else functools.partial(violation, model, y, constraint=constraint)
    if model.traits.closed_loop:
        return judged(model.feedback(y), score, excess)
    best = model.control_set(y).maximise(score, y.shape[-1], excess, _extremity(model, y))
    if incumbent is not None and model.traits.continuous_controls:
        old = judged(incumbent, score, excess)  # never a step back, or policy iteration might not end
        best = select((old.value > best.value) & ~jnp.isnan(incumbent[0]), old._replace(bounded=best.bounded), best)
    return best


def _extremity(model: Model, y: States) -> Array:
    """Far out in the padding, controls grow or shrink with the state: by up to this many more powers of ten."""
    space = model.space
    past = jnp.abs(y - jnp.clip(y, *space.window))
    decades = jnp.where(jnp.array(space.logs)[:, None], past, jnp.log1p(past / space.width)) / jnp.log(10)
    return jnp.maximum(total(decades) - 3, 0)


def constraint_at(model: Model, y: States, crossing_time: Array) -> StateConstraint | None:
    """The constraints that the states `y` touch; None if the model has none."""
    space = model.space
    normals = []
    for side, axis, _ in zip(*space.faces("constrain").nonzero(), strict=True):
        outward = (2 * side - 1) / space.width[axis]
        touching = outward * (y[axis] - space.window[side, axis]) > -1e-9
        normals.append(jnp.eye(space.dim)[:, [axis]] * jnp.where(touching, outward, 0))
    if model.traits.obstacle:
        slope = jax.grad(lambda y: model.obstacle_level(y).sum())(y)
        steepness = jnp.sqrt(total((slope * space.width) ** 2))
        normals.append(jnp.where(model.obstacle_level(y) < 1e-3 * steepness, -slope / steepness, 0))
    return StateConstraint(jnp.nan_to_num(jnp.stack(normals)), crossing_time) if normals else None


def derivatives_at(
    model: Model, y: States, value: Reals, gradient: States, curvature: Array, switched: Array
) -> ValueDerivatives:
    """From a smooth value. Motion into a reflecting wall is dropped."""
    space = model.space
    walled = jnp.stack([y <= space.window[0], y >= space.window[1]]) & space.faces("reflect")
    return ValueDerivatives(jnp.where(walled, 0, gradient), curvature, switched, value=value)
