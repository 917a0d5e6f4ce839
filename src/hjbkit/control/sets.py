"""The sets that controls are chosen from. Each can sample itself, project onto itself, and maximise over itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy from jaxtyping import Float

from hjbkit.control.ascent import ascend
from hjbkit.control.search import search_box
from hjbkit.runtime.arrays import Array, Controls, Flags, Reals, first_largest, namespace, spread_points, total

FEW_CONTROLS = 4
"""Up to this many continuous controls are searched globally, and more by Newton's method."""
FEASIBLE = 1e-7
"""A violation below this is rounding: it is the precision of a policy in float32."""
RUNAWAY = 1e30
"""In its own unit, a control that Newton's method has taken this far has no best value."""

type Score = Callable[[Controls], Reals]
type Samples = Float[Array, "count m lanes"]


class Maximum(NamedTuple):
    control: Controls
    value: Reals  # -inf where no control is feasible
    feasible: Flags
    bounded: Flags  # false where the score rises without end


def _ranking(score: Score, violation: Score | None) -> Score:
    """Controls that break a constraint, or whose score is NaN, rank below all others."""

    def rank(u: Controls) -> Reals:
        value = score(u)
        allowed = ~jnp.isnan(value) & (True if violation is None else violation(u) <= FEASIBLE)
        return jnp.where(allowed, value, -jnp.inf)

    return rank


def judged(u: Controls, score: Score, violation: Score | None, bounded: Flags = True) -> Maximum:
    """A given control, as if it were the best."""
    everywhere = jnp.ones(u.shape[-1], bool)
    feasible = everywhere if violation is None else ~(violation(u) > FEASIBLE)
    return Maximum(u, _ranking(score, violation)(u), feasible, bounded & everywhere)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FiniteSet:
    choices: Float[Array, "m count"]  # m is zero without controls

    continuous = False
    bounded = True

    @property
    def size(self) -> int:
        return len(self.choices)

    @property
    def count(self) -> int:
        return self.choices.shape[1]

    def sample(self, lanes: int) -> Samples:
        return jnp.broadcast_to(self.choices.T[..., None], (self.count, self.size, lanes))

    def project(self, u: Controls, violation: Score | None = None) -> Controls:
        """The nearest choice, among the feasible ones if there are any. NaN stays NaN."""
        nearest = self.maximise(
            lambda choice: -total((choice - u) ** 2) + jnp.zeros(u.shape[-1]), u.shape[-1], violation
        )
        return jnp.where(jnp.isfinite(u) & nearest.feasible, nearest.control, u)

    def maximise(self, score: Score, lanes: int, violation: Score | None = None, reach: Reals = 0.0) -> Maximum:
        """Where no choice is feasible, the one that comes nearest to it wins."""
        trials = self.sample(lanes)
        rank = _ranking(score, violation)
        u = trials[0]
        if self.count > 1:
            ranks = jax.vmap(rank)(trials)
            if violation is not None:
                excess = jax.vmap(violation)(trials)
                ranks = jnp.where((excess > FEASIBLE).all(axis=0), -excess, ranks)
            u = jnp.take_along_axis(trials, first_largest(ranks)[None, None], axis=0)[0]
        return judged(u, score, violation)


def usual_shares(size: int) -> Float[np.ndarray, "m count"]:
    """Where in each side of a box the sample controls lie: in its middle, near its ends, and spread about."""
    return np.hstack([np.tile([0.5, 0.1, 0.9], (size, 1)), 0.05 + 0.9 * spread_points(size, 4)])


@dataclass(frozen=True)
class _ContinuousSet:
    """It is searched through the points of a box, which `box` gives and `control_at` turns into controls."""

    shares: Float[Array, "m count"]  # of the box's sides, at which the samples lie
    concave: bool = field(metadata={"static": True})  # whether every score is, so that Newton's method finds its top

    continuous = True

    @property
    def size(self) -> int:
        return len(self.shares)

    @property
    def by_newton(self) -> bool:
        return self.concave or self.size > FEW_CONTROLS

    @property
    def is_round(self) -> bool:
        """Whether only the ball that is inscribed in the box counts."""
        return False

    def box(self, lanes: int) -> tuple[Controls, Controls]:
        raise NotImplementedError

    def control_at(self, point: Controls) -> Controls:
        raise NotImplementedError

    def point_of(self, u: Controls) -> Controls:
        raise NotImplementedError

    def nearest(self, u: Controls) -> Controls:
        raise NotImplementedError

    def sample(self, lanes: int) -> Samples:
        shares = jnp.broadcast_to(self.shares.T[..., None], (*self.shares.T.shape, lanes))
        low, high = self.box(lanes)
        if self.is_round:
            return jax.vmap(self.nearest)(high * (2 * shares - 1))
        odds = shares / (1 - shares)
        open_below = jnp.where(jnp.isfinite(high), high - odds, jnp.log(odds))
        open_above = jnp.where(jnp.isfinite(high), low + shares * (high - low), low + odds)
        return jax.vmap(self.control_at)(jnp.where(jnp.isfinite(low), open_above, open_below))

    def project(self, u: Controls, violation: Score | None = None) -> Controls:
        """The nearest control of the set, moved on until it violates nothing."""
        u = self.nearest(u)
        if violation is None:
            return u
        return self.nearest(self.control_at(self._feasible_point(self.point_of(u), violation)))

    def maximise(self, score: Score, lanes: int, violation: Score | None = None, reach: Reals = 0.0) -> Maximum:
        """Where a bound is infinite, the search goes further than usual by `reach` powers of ten."""
        rank = _ranking(score, violation)

        def rank_at(point: Controls) -> Reals:
            return rank(self.control_at(point))

        def feasible(point: Controls) -> Controls:
            return point if violation is None else self._feasible_point(point, violation)

        if self.by_newton:
            point = ascend(rank_at, *self.box(lanes), self.is_round, feasible)
            runaway = (jnp.abs(point) > RUNAWAY).any(axis=0)
        else:
            point, runaway = search_box(rank_at, *self.box(lanes), reach + jnp.zeros(lanes), feasible)
        return judged(self.control_at(point), score, violation, ~runaway)

    def _feasible_point(self, point: Controls, violation: Score) -> Controls:
        """By a few Newton steps on the violation."""
        low, high = self.box(point.shape[-1])
        reach = jnp.where(jnp.isfinite(high - low), high - low, jnp.abs(point) + 1e-12)
        if self.is_round:  # the caller scales the point back, which keeps its direction
            low = low - jnp.inf
            high = high + jnp.inf

        def excess(point: Controls) -> Reals:
            return violation(self.control_at(point))

        def newton(state: tuple[Controls, Reals, Array]) -> tuple[Controls, Reals, Array]:
            point, left, round_ = state
            slope = jax.grad(lambda point: excess(point).sum())(point)
            stuck = ((point <= low) & (slope > 0)) | ((point >= high) & (slope < 0)) | ~jnp.isfinite(slope)
            slope = jnp.where(stuck, 0, slope)
            steepness = total((reach * slope) ** 2)
            point = jnp.clip(point - jnp.where(steepness > 0, left / steepness, 0) * reach**2 * slope, low, high)
            return point, jnp.where(steepness > 0, excess(point), 0), round_ + 1

        start = point, excess(point), jnp.zeros((), jnp.int32)
        return jax.lax.while_loop(lambda s: jnp.any(s[1] > 1e-3 * FEASIBLE) & (s[2] < 8), newton, start)[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoxSet(_ContinuousSet):
    """Its bounds may depend on the state, so they are None until `Model.control_set` fills them in."""

    unit: Float[Array, "m 1"]  # the natural size of each unbounded control: a power of two, which rounds nothing
    bounded: bool = field(metadata={"static": True})  # known to be, whatever the state
    low: Controls | None = None
    high: Controls | None = None

    def box(self, lanes: int) -> tuple[Controls, Controls]:
        shape = self.size, lanes
        return jnp.broadcast_to(self.low / self.unit, shape), jnp.broadcast_to(self.high / self.unit, shape)

    def control_at(self, point: Controls) -> Controls:
        return point * self.unit

    def point_of(self, u: Controls) -> Controls:
        return u / self.unit

    def nearest(self, u: Controls) -> Controls:
        return jnp.clip(u, self.low, self.high)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BallSet(_ContinuousSet):
    """The global search sees it in polar coordinates, in which its edge is a side of a box."""

    radius: Array

    bounded = True

    @property
    def is_round(self) -> bool:
        return self.by_newton

    def polar_corner(self) -> Float[Array, " m"]:
        """The bounds of tan(angle / 4), with room to pass the seam at 1, and of the signed radius."""
        return namespace(self.radius).append(np.full(self.size - 1, 1.2), self.radius)

    def box(self, lanes: int) -> tuple[Controls, Controls]:
        high = jnp.broadcast_to(self.radius if self.is_round else self.polar_corner()[:, None], (self.size, lanes))
        return -high, high

    def control_at(self, point: Controls) -> Controls:
        if self.is_round:
            return point
        *tangents, length = point
        components = []
        for tangent in tangents:  # of a quarter of each angle, which spares the slow sine and cosine
            cos = (1 - tangent**2) / (1 + tangent**2)
            sin = 2 * tangent / (1 + tangent**2)
            components.append(length * (cos**2 - sin**2))
            length = length * 2 * sin * cos
        return namespace(point).stack([*components, length])

    def point_of(self, u: Controls) -> Controls:
        if self.is_round:
            return u
        tails = [jnp.sqrt(sum(u[k:] ** 2)) for k in range(len(u) - 1)] + [u[-1]]
        return jnp.stack([*jnp.tan(jnp.arctan2(jnp.stack(tails[1:]), u[:-1]) / 4), tails[0]])

    def nearest(self, u: Controls) -> Controls:
        u = u / jnp.maximum(jnp.abs(u).max(axis=0) / self.radius, 1)  # so that no square overflows
        return u / jnp.sqrt(jnp.maximum(total(u**2) / self.radius**2, 1))


type ControlSet = FiniteSet | BoxSet | BallSet
