"""Where episodes end: on faces of the window, and in balls that hold no state from which one went on."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from hjbkit.learning.logs import Log
from hjbkit.model.space import Space
from hjbkit.runtime.arrays import Array, namespace, static, total

MOST_BALLS = 24
MOST_ENDS = 400
MOST_LIVE = 50_000
FAR = 10.0
"""A threshold on one axis is a ball of this radius that ignores the other axes."""
NEAR = 0.005


class EndRegion(NamedTuple):
    centre: np.ndarray
    axes: np.ndarray  # one for the axes that count
    radius: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Endings:
    """The ends are numbered: low faces, high faces, then balls. Distances are in window widths."""

    window: Array  # (2, d)
    centres: Array  # (balls, d)
    axes: Array
    radii: Array
    blur: Array  # how far the edge of a ball may be off
    ends: tuple[tuple[str, str], ...] = static()

    def depths(self, y: Array) -> Array:
        """From states (..., d) to (..., ends): negative inside an end, and huge for a face that is none."""
        xp = namespace(y)
        share = self._share(y)
        faces = xp.concatenate([share, 1 - share], axis=-1) + 1e3 * (np.array(self.ends).T.ravel() != "exit")
        return xp.concatenate([faces, self.levels(y)], axis=-1)

    def levels(self, y: Array) -> Array:
        wraps = np.array(self.ends)[:, 0] == "periodic"
        return _distance(self._share(y)[..., None, :], self.centres, self.axes, wraps) - self.radii

    def clearance(self, y: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """The distance of states (d, rows) from the nearest end or wall, in units of `reach`."""
        share = self._share(y.T).T
        reach = reach / np.ptp(self.window, axis=0)[:, None]
        room = np.full(y.shape[1], np.inf)
        for axis, side in np.argwhere(~np.isin(self.ends, ["open", "periodic"])):
            room = np.minimum(room, np.abs(share[axis] - side) / reach[axis])
        if len(self.radii):
            room = np.minimum(room, np.min(self.levels(y.T) / (reach.T @ self.axes.T + 1e-100), axis=1))
        return room

    def _share(self, y: Array) -> Array:
        return (y - self.window[0]) / (self.window[1] - self.window[0])


def find_endings(space: Space, log: Log, room: int = 0) -> Endings:
    """Faces that the log shows to be exits or walls become so. There is `room` for at least that many balls."""
    start, stop = (((y - space.window[0]) / space.width).T for y in (log.y, log.next_y))
    live = np.vstack([start, stop[~log.ended]])
    final = stop[log.ended]
    wraps = space.faces("periodic")[0, :, 0]
    faces = np.array(space.ends, dtype=object)
    edges = np.array([live.min(axis=0), live.max(axis=0)])
    for axis, side in np.argwhere(faces == "open"):
        if abs(edges[side, axis] - side) < 1e-6 and np.sum(np.abs(stop[:, axis] - side) < 1e-6) > 2:
            faces[axis, side] = "reflect"

    beyond = np.array([final < edges[0], final > edges[1]]).swapaxes(1, 2) & ~wraps[:, None]
    balls: list[EndRegion] = []
    search = None
    left = np.ones(len(final), bool)
    if not beyond.any(axis=(0, 1)).all():
        search = _BallSearch(live, final, final - start[log.ended], wraps)
    while left.any() and len(balls) < MOST_BALLS:
        # An end that lies on a face is that face's, whatever else it is the furthest in.
        on_face = np.abs(final.T - np.arange(2)[:, None, None]) < 1e-6
        counts = np.sum(beyond * left * (1 + on_face), axis=2) * (1 + 0.1 * (faces.T == "exit"))
        side, axis = np.unravel_index(counts.argmax(), counts.shape)
        explained = beyond[side, axis] & left
        if search and counts.max() < 0.5 * left.sum():
            ball, inside = search.best(left)
            if inside.sum() > 2 * counts.max():
                balls = [*balls, ball]
                left = left & ~inside
                continue
        if not explained.any():
            break
        outward = 2 * side - 1
        last = outward * edges[side, axis]
        first = np.min(outward * final[explained, axis])
        if first <= side + NEAR or last - NEAR <= side <= first:
            faces[axis, side] = "exit"
        if not last - NEAR <= side <= first + NEAR:
            exact = np.sum(outward * final[explained, axis] < first + 1e-6) > 1
            unit = np.eye(space.dim)[axis]
            balls.append(EndRegion(unit * outward * ((first if exact else (first + last) / 2) + FAR), unit, FAR))
        left &= ~explained

    count = max(room, 2 * math.ceil(len(balls) / 2))
    balls += [EndRegion(np.zeros(space.dim), np.zeros(space.dim), -1e3)] * (count - len(balls))
    centres, axes = (np.reshape([ball[k] for ball in balls], (-1, space.dim)) for k in (0, 1))
    radii = np.array([ball.radius for ball in balls], float)
    blur = 2 * NEAR + np.median(np.linalg.norm(stop - start, axis=1))
    return Endings(space.window[..., 0], centres, axes, radii, blur, tuple(map(tuple, faces)))


def _distance(one: Array, other: Array, axes: Array, wraps: np.ndarray) -> Array:
    xp = namespace(one, other)
    offset = one - other
    if wraps.any():
        offset = offset - wraps * xp.round(offset)
    return xp.sqrt(total(xp.moveaxis(axes * offset**2, -1, 0)) + 1e-30)


class _BallSearch:
    """Balls in all axes, or in one or two of them, that reach up to the nearest state that went on."""

    def __init__(self, live: np.ndarray, final: np.ndarray, heading: np.ndarray, wraps: np.ndarray) -> None:
        self.final = final
        self.heading = heading
        self.wraps = wraps
        self.random = np.random.default_rng(0)
        dim = len(wraps)
        live = np.vstack([live[:: 1 + len(live) // MOST_LIVE], final - heading])
        subsets = {*itertools.combinations(range(dim), 1), *itertools.combinations(range(dim), 2)}
        self.period = np.where(wraps, 1.0, 1e3)
        self.trees = [
            (axes, KDTree(self._in_period(live * axes), boxsize=self.period, balanced_tree=False))
            for axes in (np.isin(range(dim), s) * 1.0 for s in sorted({*subsets, tuple(range(dim))}, key=len))
        ]

    def best(self, left: np.ndarray) -> tuple[EndRegion, np.ndarray]:
        """The ball that holds most of the ends that are `left`, and which those are."""
        rows = self.random.permutation(np.flatnonzero(left))[:MOST_ENDS]
        found = [self._best_in(axes, tree, rows) for axes, tree in self.trees]
        ball = max(found, key=lambda pair: pair[0] * 0.9 ** pair[1].axes.sum())[1]
        distance = _distance(self.final, ball.centre, ball.axes, self.wraps)
        inside = left & (distance <= _with_slack(ball.radius)) & (ball.radius > 2 * NEAR)
        snug = (ball.radius + distance[inside].max(initial=0)) / 2
        return ball._replace(radius=min(ball.radius, snug)), inside

    def _best_in(self, axes: np.ndarray, tree: KDTree, rows: np.ndarray) -> tuple[float, EndRegion]:
        ways = self.heading[rows[:24]] * axes
        ways /= np.linalg.norm(ways, axis=1, keepdims=True) + 1e-300
        centres = np.vstack([self.final[rows[:24]] + far * ways for far in 0.01 * 2.0 ** np.arange(7)])
        for spread in 0.4 * 0.7 ** np.arange(10):
            radii = tree.query(self._in_period(centres * axes), eps=0.01)[0]
            distance = _distance(self.final[rows], centres[:, None], axes, self.wraps)
            excess = (distance - radii[:, None]).clip(0) / (_with_slack(radii) - radii)[:, None]
            scores = np.exp(-2 * excess**2).sum(axis=1) * (radii > 2 * NEAR) - 0.3 * np.abs(radii - 0.1)
            best = scores.argmax()
            ball = EndRegion(centres[best], axes, radii[best])
            centres = ball.centre + spread * ball.radius * self.random.normal(size=(24, len(axes))) * axes
            centres[0] = ball.centre
        return max(scores[best], 0), ball

    def _in_period(self, points: np.ndarray) -> np.ndarray:
        return points % self.period % self.period  # a tiny negative number rounds to the period itself


def _with_slack(radius: Array) -> Array:
    return 1.05 * radius + NEAR
