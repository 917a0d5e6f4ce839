"""Maximising a function over a box, for many lanes at once, whatever its units.

Two scans along each coordinate find the two best hills: a geometric one, which spans 1e-12 to 1e12 where a
bound is infinite, and a linear one. On each, a quadratic is fitted to a shrinking stencil. Its Newton
step settles a smooth peak in a few rounds, and the stencil itself closes in on a kink or a bound.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.runtime.arrays import Array, Controls, first_largest, select

SCAN = 25
"""One point for each power of ten of a half line. It is odd, so that a side's middle is among them."""
PRECISION = 1e-11
"""A gain below this share of the score ends the climb. The control is then known to its root, 3e-6."""

_LINEAR = np.linspace(0, 1, SCAN)
_NEAR_ENDS = np.concatenate([[0], np.geomspace(1e-9, 0.5, SCAN // 2)])
_SHARES = np.concatenate([_NEAR_ENDS, 1 - _NEAR_ENDS[-2::-1]])
_HALF_LINE = np.concatenate([[0], np.geomspace(1e-12, 1e12, SCAN - 1)])
_LINE = np.concatenate([-np.geomspace(1e8, 1e-7, SCAN // 2), [0], np.geomspace(1e-7, 1e8, SCAN // 2)])


Evaluate = Callable[[Array], tuple[Array, Array]]


class _Hill(NamedTuple):
    point: Controls
    value: Array
    radius: Controls


def search_box(
    function: Callable[[Array], Array], low: Array, high: Array, extremity: Array, project: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The best point (m, lanes), and the lanes in which the function rises without end.

    The function is -inf where a point is not allowed. `project` takes each point to the nearest that is,
    so the search slides along constraints. The geometric scan reaches further by `extremity` powers of ten.
    """

    @jax.vmap
    def evaluate(point: Array) -> tuple[Array, Array]:
        allowed = project(point)
        return allowed, function(allowed)

    runaway = 10 ** (16 + 1.5 * extremity)
    bounded = jnp.isfinite(high - low)
    anchor = jnp.where(jnp.isfinite(low), low, jnp.where(jnp.isfinite(high), high, 0))
    inward = jnp.where(jnp.isfinite(low), 1, jnp.where(jnp.isfinite(high), -1, 0))
    start = jnp.where(bounded, low + 0.75 * (high - low), anchor + inward)

    def scan(turn: Array, found: tuple[_Hill, _Hill]) -> tuple[_Hill, _Hill]:
        search, rival = found
        sweep, axis = jnp.divmod(turn, len(low))
        lowest = low[axis]
        highest = high[axis]
        origin = anchor[axis]
        here = search.point[axis]
        unbounded = origin + _stretched(
            jnp.where(inward[axis] == 0, _LINE[:, None], inward[axis] * _HALF_LINE[:, None]), extremity
        )
        geometric = jnp.where(bounded[axis], _between(lowest, highest, _SHARES), unbounded)
        span = jnp.where(bounded[axis], jnp.inf, 5 * jnp.abs(here - origin) + 1 / runaway)
        linear = _between(jnp.maximum(lowest, here - span), jnp.minimum(highest, here + span), _LINEAR)
        search, second = _scan(evaluate, search, axis, jnp.where(sweep == 0, geometric, linear))
        return search, select((sweep > 0) & (second.value > rival.value), second, rival)

    search = _Hill(project(start), jnp.full(low.shape[-1], -jnp.inf), jnp.ones_like(start))
    hills = jax.lax.fori_loop(0, 2 * len(low), scan, (search, search))
    low = jnp.maximum(low, anchor - runaway)
    high = jnp.minimum(high, anchor + runaway)

    def refine(state: tuple[_Hill, Array, Array]) -> tuple[_Hill, Array, Array]:
        search, going, round_ = state
        improved, still = _refine(evaluate, search, low, high)
        return select(going, improved, search), going & still, round_ + 1

    def climb(search: _Hill) -> _Hill:
        state = search, search.value > -jnp.inf, jnp.zeros((), jnp.int32)
        return jax.lax.while_loop(lambda state: state[1].any() & (state[2] < 40), refine, state)[0]

    tops = jax.lax.map(climb, jax.tree.map(lambda *both: jnp.stack(both), *hills))
    search = jax.tree.map(lambda both: jnp.where(tops.value[1] > tops.value[0], both[1], both[0]), tops)
    return search.point, (~bounded & (jnp.abs(search.point - anchor) > 0.1 * runaway)).any(axis=0)


def _stretched(line: Array, extremity: Array) -> Array:
    def stretch() -> Array:
        return jnp.sign(line) * jnp.exp(jnp.log(jnp.abs(line)) * (1 + extremity / 8))

    return jax.lax.cond(jnp.any(extremity > 0), stretch, lambda: line)


def _between(low: Array, high: Array, shares: np.ndarray) -> Array:
    return jnp.clip((1 - shares[:, None]) * low + shares[:, None] * high, low, high)


def _pick(rows: Array, index: Array) -> Array:
    return jnp.take_along_axis(rows, jnp.broadcast_to(index, (1, *rows.shape[1:])), axis=0)[0]


def _scan(evaluate: Evaluate, search: _Hill, axis: Array, line: Array) -> tuple[_Hill, _Hill]:
    """Try the points `line` (SCAN, lanes) for one coordinate. Gives the best hill so far, and the next best."""
    along = (np.arange(len(search.point)) == axis)[:, None]
    points, values = evaluate(jnp.where(along, line[:, None], search.point))
    # Hills are ranked by the top of a parabola through three points, if it is near the middle one.
    before = values[:-2]
    middle = values[1:-1]
    after = values[2:]
    left = line[1:-1] - line[:-2]
    right = line[2:] - line[1:-1]
    even = (middle > before) & (middle > after) & (jnp.abs(left - right) < 0.01 * jnp.abs(left))
    rise = jnp.where(even & (before + after > -jnp.inf), (after - before) ** 2 / (8 * (2 * middle - before - after)), 0)
    ranks = values + jnp.pad(rise, ((1, 1), (0, 0)))

    def hill(index: Array) -> _Hill:
        point = _pick(points, index)
        gap = jnp.abs(_pick(line, jnp.minimum(index + 1, SCAN - 1)) - _pick(line, jnp.maximum(index - 1, 0))) / 3
        gap = jnp.where(point[axis] == _pick(line, index), gap, jnp.minimum(gap, jnp.abs(point[axis]) + 1e-6 * gap))
        return _Hill(point, _pick(values, index), jnp.where(along, gap, search.radius))

    best = hill(first_largest(ranks))
    kept = search._replace(radius=jnp.minimum(search.radius, best.radius))
    best = select(ranks.max(axis=0) > search.value, best, kept)
    walled = jnp.pad(values, ((1, 1), (0, 0)), constant_values=-jnp.inf)
    higher = values - 1e-9 * jnp.abs(values) > jnp.maximum(walled[:-2], walled[2:])
    others = jnp.where(higher & (jnp.abs(line - best.point[axis]) > 1.5 * jnp.abs(line[1] - line[0])), ranks, -jnp.inf)
    second = hill(first_largest(others))
    return best, second._replace(value=jnp.where(others.max(axis=0) > -jnp.inf, second.value, -jnp.inf))


def _refine(evaluate: Evaluate, search: _Hill, low: Array, high: Array) -> tuple[_Hill, Array]:
    """One round of the local search, and whether another is worth it."""
    point, value, radius = search
    size = len(point)
    up = jnp.minimum(radius, high - point)
    down = jnp.minimum(radius, point - low)
    units = np.eye(size)[..., None]
    pairs = list(itertools.combinations(range(size), 2))
    moves = jnp.stack([*(units * up), *(-units * down), *((units[i] + units[j]) * up for i, j in pairs)])
    points, values = evaluate(jnp.clip(point + moves, low, high))
    rises = values - value
    rise_up = rises[:size]
    rise_down = rises[size : 2 * size]

    curvature = 2 * (rise_up / up + rise_down / down) / (up + down)
    free = (curvature < 0) & (rise_up + rise_down > -jnp.inf)
    slope = jnp.where(free, rise_up / up - curvature * up / 2, 0)
    hessian = [[jnp.where(free[i], curvature[i], -1) * (i == j) for j in range(size)] for i in range(size)]
    for (i, j), rise in zip(pairs, rises[2 * size :], strict=True):
        mixed = (rise - rise_up[i] - rise_up[j]) / (up[i] * up[j])
        limit = 0.9999 * jnp.sqrt(hessian[i][i] * hessian[j][j])
        hessian[i][j] = hessian[j][i] = jnp.where(free[i] & free[j], jnp.clip(mixed, -limit, limit), 0)
    step = jnp.nan_to_num(-_solve(hessian, list(slope)))
    step = (
        jnp.clip(point + step / jnp.maximum(1, jnp.max(jnp.abs(step) / (8 * radius + 1e-300), axis=0)), low, high)
        - point
    )
    newton, newton_value = evaluate(jnp.clip(point + step, low, high)[None])

    points = jnp.concatenate([newton, points])
    values = jnp.concatenate([newton_value, values])
    best = first_largest(values)
    gain = _pick(values, best) - value
    moved = jnp.where(gain > 0, _pick(points, best), point)
    move = moved - point
    by_stencil = jnp.where(move != 0, 3 * radius, jnp.where(gain > 0, radius, radius / 4))
    radius = jnp.where((best == 0) & (gain > 0), jnp.maximum(jnp.abs(move) / 2, radius / 8), by_stencil)
    # It is over once neither the quadratic nor the stencil promises a gain. At a bound, a hill may
    # hide within the stencil, so that must have become small.
    negligible = PRECISION * jnp.abs(value)
    hidden = jnp.where(free, 0, jnp.abs(rise_up) + jnp.abs(rise_down)).sum(axis=0) * 1e-6
    still = (gain > negligible) | (jnp.abs(sum(slope * step)) > negligible) | (hidden > negligible)
    still &= (radius > 1e-9 * jnp.abs(point)).any(axis=0)
    return _Hill(moved, jnp.where(gain > 0, _pick(values, best), value), radius), still


def _solve(matrix: list[list[Array]], right: list[Array]) -> Array:
    """Gauss-Jordan elimination, written out so that it vectorises over the lanes."""
    rows = [[*row, entry] for row, entry in zip(matrix, right, strict=True)]
    for i, pivot in enumerate(rows):
        pivot[:] = [entry / pivot[i] for entry in pivot]
        for row in rows[:i] + rows[i + 1 :]:
            row[:] = [entry - row[i] * other for entry, other in zip(row, pivot, strict=True)]
    return jnp.stack([row[-1] for row in rows])
