"""Maximising over many controls at once, by projected Newton steps. It finds the hill that it starts on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.runtime.arrays import Array, Controls, States, first_largest, select

MOST_ROUNDS = 60
"""Far from its top Newton's method only doubles its way, and this many doublings cover 1e18."""
SIZES = 10.0 ** np.arange(-12, 13)
"""In the control's own unit."""
PRECISION = 1e-8
"""The gain still in prospect at which to stop, as a share of the gain so far."""


class _Climb(NamedTuple):
    point: Controls
    value: Array
    slope: Controls
    damping: Array
    gained: Array
    going: Array


def ascend(
    function: Callable[[Array], Array], low: Array, high: Array, in_ball: bool, project: Callable[[Array], Array]
) -> Array:
    """The best point (m, lanes) of the box, or of the ball inscribed in it."""

    def evaluate(point: Array) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(function, point)
        return value, pull_back(jnp.ones_like(value))[0]

    def pressed(point: Array, slope: States) -> Array:
        on_sphere = jnp.sum((point / high) ** 2, axis=0) > 1 - 1e-9
        return jnp.where(on_sphere, jnp.maximum(jnp.sum(slope * point, axis=0), 0), 0) / high**2

    def unblocked(point: Array, slope: States) -> tuple[Array, Array]:
        """The slope less what presses on the set's edge, and the curvature that the edge adds: infinite at a bound."""
        if in_ball:
            pressure = pressed(point, slope)
            return slope - pressure * point, pressure + 1e-4 * jnp.linalg.norm(slope, axis=0) / high
        pinned = ((point <= low) & (slope <= 0)) | ((point >= high) & (slope >= 0))
        reach = jnp.where(jnp.isfinite(high - low), high - low, 1e6 * (jnp.abs(point) + 1))
        return jnp.where(pinned, 0, slope), jnp.where(pinned, jnp.inf, 1e-3 * jnp.abs(slope) / reach)

    def allowed(point: Array) -> Array:
        if in_ball:
            point = project(point)
            return point / jnp.maximum(jnp.linalg.norm(point / high, axis=0), 1)
        return project(jnp.clip(point, low, high))

    def newton(state: tuple[Array, _Climb]) -> tuple[Array, _Climb]:
        round_, climb = state
        pull, edge = unblocked(climb.point, climb.slope)
        pulls = jnp.stack([pull, pressed(climb.point, climb.slope) * climb.point] if in_ball else [pull])
        (move, *others), stiffness = _newton_step(lambda point: evaluate(point)[1], climb.point, pulls, edge + 1e-300)
        for outward in others:  # a move along the sphere
            move -= outward * jnp.sum(move * pulls[1], axis=0) / (jnp.sum(outward * pulls[1], axis=0) + 1e-300)
        move *= climb.damping
        point = allowed(climb.point + move)
        value, slope = evaluate(point)
        better = (value > climb.value) & jnp.isfinite(slope).all(axis=0)
        gained = climb.gained + jnp.where(better, value - climb.value, 0)
        new_pull, new_edge = unblocked(point, slope)
        prospect = jnp.where(
            better, jnp.sum(new_pull**2 / (stiffness + new_edge + 1e-300), axis=0), jnp.sum(pull * move, axis=0)
        )
        going = ~(prospect <= PRECISION * gained + 1e-14 * jnp.abs(climb.value)) & (climb.damping > 1e-12)
        moved = _Climb(point, value, slope, jnp.minimum(4 * climb.damping, 1), gained, going)
        stayed = climb._replace(damping=climb.damping / 8, going=going)
        return round_ + 1, select(climb.going, select(better, moved, stayed), climb)

    def of_size(size: Array) -> Array:
        one_sided = jnp.where(jnp.isfinite(low), low + size, jnp.where(jnp.isfinite(high), high - size, 1e-3))
        return jnp.where(jnp.isfinite(high - low), low + 0.52 * (high - low), one_sided)

    def best_size() -> Array:
        """A control with one bound has units of its own, and Newton's method only doubles its way there."""
        return jnp.asarray(SIZES)[first_largest(jax.lax.map(lambda size: function(of_size(size)), SIZES))]

    has_one_bound = jnp.any(jnp.isfinite(low) != jnp.isfinite(high))
    start = allowed(
        of_size(1.0 if in_ball else jax.lax.cond(has_one_bound, best_size, lambda: jnp.ones(low.shape[-1])))
    )
    value, slope = evaluate(start)
    first = _Climb(start, value, slope, jnp.ones_like(value), jnp.zeros_like(value), value > -jnp.inf)
    return jax.lax.while_loop(
        lambda state: state[1].going.any() & (state[0] < MOST_ROUNDS), newton, (jnp.zeros((), jnp.int32), first)
    )[1].point


def _newton_step(slope: Callable[[Array], Array], point: Array, pulls: Array, edge: Array) -> tuple[Array, Array]:
    """The step for each pull, and the size of the Hessian's diagonal. Two products show if that is all of it."""
    size = len(point)
    bend = jax.linearize(slope, point)[1]
    uneven = np.sqrt(np.arange(2.0, size + 2))[:, None]
    rows = bend(jnp.ones_like(point))
    others = bend(uneven * jnp.ones_like(point)) / uneven

    def separately(diagonal: Array) -> tuple[Array, Array]:
        return pulls / (jnp.abs(diagonal) + edge), jnp.abs(diagonal)

    def together() -> tuple[Array, Array]:
        hessian = jax.vmap(lambda unit: bend(unit[:, None] * jnp.ones_like(point)))(jnp.eye(size)).T
        fallback, diagonal = separately(jnp.diagonal(hessian, axis1=1, axis2=2).T)
        free = (edge < jnp.inf).T
        stiffness = np.eye(size) * jnp.where(free, (edge + 1e-9 * diagonal).T, 1)[:, None]
        factor = jnp.linalg.cholesky(stiffness - jnp.where(free[:, None] & free[..., None], hessian, 0))
        move = jax.scipy.linalg.cho_solve((factor, True), pulls.T).T
        return jnp.where(jnp.isfinite(move).all(axis=(0, 1)), move, fallback), diagonal

    return jax.lax.cond(jnp.any(jnp.abs(rows - others) > 1e-6 * jnp.abs(rows)), together, lambda: separately(rows))
