"""Drift, noise and running reward, per unit time, from steps of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from hjbkit.learning.frame import Frame
from hjbkit.learning.logs import Log
from hjbkit.learning.regression import Design
from hjbkit.learning.splines import Fit, Separable, shapes_for
from hjbkit.runtime.arrays import Array

PRECISION = 1e-3
PASSES = 5
SAMPLE = 4000
ENOUGH_FOR_NOISE = 100_000
CLEARANCE = 2.5
"""Steps that start within this many standard deviations of an end are bent by it, or seen only if they miss it."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Motion:
    drift: Separable
    running: Separable
    variance: Separable | None
    mixing: Array  # a root of the noises' correlation matrix, or None if they are independent
    speed: Array  # (d,): the usual size of the drift

    def crossing_time(self, frame: Frame) -> float:
        noise = 0 if self.variance is None else 4 * self.variance.bounds.mean(axis=0) / frame.span**2
        return 1 / max(float(np.max(self.speed / frame.span + noise)), 1e-300)


class Forecast(NamedTuple):
    move: np.ndarray
    middle: np.ndarray  # the state at half time

    def take(self, rows: Any) -> Forecast:
        return Forecast(self.move[:, rows], self.middle[:, rows])


def forecast(frame: Frame, drift: Separable, log: Log) -> Forecast:
    """A Runge-Kutta step under the held control, or Euler's where the steps are too short for it to matter."""

    def velocity(log: Log, ahead: Array) -> np.ndarray:
        return drift(frame.place(log.y + ahead * log.dt, log.u))

    first = velocity(log, 0)
    rows = _some(log)
    few = log.take(rows)
    start = first[:, rows]
    if np.all(_rms(velocity(few, start / 2) - start) <= PRECISION * _rms(start)):
        return Forecast(first * log.dt, log.y + first * log.dt / 2)
    second = velocity(log, first / 2)
    third = velocity(log, second / 2)
    last = velocity(log, third)
    move = (first + 2 * second + 2 * third + last) * log.dt / 6
    return Forecast(move, log.y + move / 2 + (first - last) * log.dt / 8)


def fit_motion(frame: Frame, log: Log, clearance: Callable[..., np.ndarray], like: Motion | None) -> Motion:
    """From steps that did not end. `clearance(y, reach)` is the distance to any end, in units of `reach`.

    The regressors lie on the forecast path and never on the true one, which would tie them to the noise.
    """
    fitter = _Fitter(frame, like)
    middle = log.y
    target = log.move / log.dt
    weights = np.tile(log.dt, (frame.dim, 1))
    fits: list[Fit] = []
    variance = None
    before = 0 * log.move
    for number in range(PASSES):
        design = fitter.design(middle, log.u)
        precision = PRECISION * (1 if number else 10)
        starts = [fit.terms for fit in fits] if number > 1 else [()] * frame.dim
        fits = [design.fit(target[k], weights[k], precision, starts[k]) for k in range(frame.dim)]
        drift = fitter.separable("drift", [_widened(fit, 1) for fit in fits])
        expected = forecast(frame, drift, log)
        miss = log.move - expected.move
        trusted = ordinary = is_ordinary(frame, log, miss)
        if variance is not None:
            trusted = ordinary & _clear_of_ends(log, expected, variance(frame.place(log.y, log.u)), clearance)
        variance, mixing = _noise(fitter, drift, log.take(trusted), expected.take(trusted))
        change = _rms(expected.move - before) - 0.02 * _rms(miss)
        if number > (variance is not None) and np.all(change <= PRECISION * _rms(log.move)):
            break
        middle = expected.middle
        before = expected.move
        weights = np.tile(log.dt * trusted, (frame.dim, 1))
        target = drift(frame.place(middle, log.u)) + miss / log.dt
        if variance is not None:
            local = variance(frame.place(log.y, log.u))
            weights *= _clear_of_ends(log, expected, local, clearance)
            weights /= local + 0.1 * local.mean(axis=1, keepdims=True) + (local == 0)
    ordinary = ordinary & has_ordinary_reward(frame, log)
    running = _running(fitter, log.take(ordinary), expected.take(ordinary))
    return Motion(drift, running, variance, mixing, _rms(expected.move / log.dt))


class _Fitter:
    def __init__(self, frame: Frame, like: Motion | None) -> None:
        self.frame = frame
        self.shapes = shapes_for(frame)
        self.like = like

    def design(self, y: np.ndarray, u: np.ndarray) -> Design:
        return Design(self.shapes, self.frame.kinds, self.frame.place(y, u))

    def separable(self, name: str, fits: list[Fit]) -> Separable:
        earlier = getattr(self.like, name, None)
        return Separable.of(self.shapes, fits, earlier.room if earlier else 0)


def is_ordinary(frame: Frame, log: Log, miss: np.ndarray) -> np.ndarray:
    """False for jumps, such as impacts and faulty readings: misses far beyond most, and beyond their neighbours'."""
    size = np.abs(miss) / np.sqrt(log.dt)
    usual = np.quantile(size[:, _some(log)], 0.95, axis=1) + 10 * PRECISION * _rms(log.move / np.sqrt(log.dt))
    ordinary = (size <= 6 * usual[:, None]).all(axis=0)
    if not ordinary.all():
        local = np.maximum(2 * np.median(size[:, _neighbours(frame, log, ~ordinary)], axis=2), usual[:, None])
        ordinary[~ordinary] = (size[:, ~ordinary] <= 6 * local).all(axis=0)
    return ordinary


def has_ordinary_reward(frame: Frame, log: Log) -> np.ndarray:
    """False for lone wild entries, such as a code for a missing one. A narrow peak has neighbours, and stays."""
    rate = log.reward / log.dt
    size = np.abs(rate - np.median(rate[_some(log)]))
    usual = np.quantile(size[_some(log)], 0.99)
    ordinary = (size <= 20 * usual) | (usual == 0)
    if not ordinary.all():
        second = np.sort(size[_neighbours(frame, log, ~ordinary)], axis=1)[:, -2]
        ordinary[~ordinary] = size[~ordinary] <= 20 * second
    return ordinary


def _neighbours(frame: Frame, log: Log, rows: np.ndarray) -> np.ndarray:
    points = _points(frame, log)
    return KDTree(points, balanced_tree=False).query(points[rows], k=min(12, len(points)), eps=1)[1]


def _points(frame: Frame, log: Log) -> np.ndarray:
    """(rows, inputs), with different choices far apart."""
    return frame.place(log.y, log.u).T * np.where(np.array(frame.kinds) == "label", 100, 1)


def _clear_of_ends(
    log: Log, expected: Forecast, variance: np.ndarray, clearance: Callable[..., np.ndarray]
) -> np.ndarray:
    reach = np.sqrt(variance * log.dt) + 1e-100
    room = np.minimum(clearance(log.y, reach), clearance(log.y + expected.move, reach))
    return room >= min(CLEARANCE, np.quantile(room.clip(max=CLEARANCE), 0.7))


def _noise(fitter: _Fitter, drift: Separable, log: Log, expected: Forecast) -> tuple[Separable | None, Array]:
    log = log.take(rows := _some(log, ENOUGH_FOR_NOISE))
    expected = expected.take(rows)
    frame = fitter.frame
    miss = log.move - expected.move
    noisy = _is_noise(frame, log, miss)
    if not noisy.any():
        return None, None
    # Within a step the drift acts on the noise. Half of that is undone, and the rest has a known variance.
    bent = drift(frame.place(expected.middle + miss, log.u)) - drift(frame.place(expected.middle, log.u))
    kicks = (miss - bent * log.dt / 2) / np.sqrt(log.dt)
    echo = bent**2 * log.dt / 12
    noisy &= np.mean(kicks**2, axis=1) > 2.5 * echo.mean(axis=1)
    if not noisy.any():
        return None, None
    design = fitter.design(expected.middle, log.u)
    fits = []
    for squares in noisy[:, None] * (kicks**2 - echo):
        fit = design.fit(squares, log.dt, 0.02)
        if len(fit.terms) > 1:  # a square's own noise grows with its mean
            local = fitter.separable("variance", [fit])(design.shares)[0].clip(0)
            fit = design.fit(squares, log.dt * (local + 0.05 * squares.mean()) ** -2, 0.02)
        fits.append(fit._replace(low=max(fit.low / 2, 1e-4 * fit.high), high=2 * fit.high - max(fit.low, 0) * 0.5))
    variance = fitter.separable("variance", fits)
    scores = noisy[:, None] * kicks / np.sqrt(variance(design.shares) + 1e-300)
    products = scores @ scores.T + np.diag(~noisy)
    correlation = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    if np.abs(correlation - np.eye(frame.dim)).max() < max(0.02, 4 / np.sqrt(len(log.dt))):
        return variance, None
    return variance, np.linalg.cholesky(correlation + 1e-9 * np.eye(frame.dim))


def _is_noise(frame: Frame, log: Log, miss: np.ndarray) -> np.ndarray:
    """By axis. What the forecast misses may be a fault of the fit, but then it is small and neighbours share it."""
    noisy = _rms(miss) > 3 * PRECISION * _rms(log.move) + 1e-6 * frame.span
    if not noisy.any():
        return noisy
    rows = _some(log, 10 * SAMPLE)
    points = _points(frame, log.take(rows))
    kicks = (miss / np.sqrt(log.dt))[:, rows]
    asked = slice(None, None, 1 + len(points) // SAMPLE)
    neighbour = KDTree(points).query(points[asked], k=2)[1][:, 1]
    own = np.mean((kicks[:, asked] - kicks[:, neighbour]) ** 2, axis=1) > np.mean(kicks[:, asked] ** 2, axis=1)
    return noisy & (own | (_rms(miss) > 0.15 * _rms(log.move)))


def expected_reward(frame: Frame, running: Separable, log: Log, expected: Forecast) -> np.ndarray:
    """The mean rate over each step, given both its ends: Simpson's rule, and what a Brownian bridge adds."""
    half_miss = (log.move - expected.move) / 2
    middle = expected.middle + half_miss
    first, last, up, down = (
        running(frame.place(y, log.u))[0] for y in (log.y, log.next_y, middle + half_miss, expected.middle)
    )
    return (first + last + 2 * up + 2 * down) / 6


def _running(fitter: _Fitter, log: Log, expected: Forecast) -> Separable:
    frame = fitter.frame
    rate = log.reward / log.dt
    design = fitter.design(expected.middle + (log.move - expected.move) / 2, log.u)

    def bounded(fit: Fit) -> Separable:
        """A policy would seek out any overshoot, so the rate stays within what was seen."""
        low, high = np.clip(_widened(fit, 0.5)[2:], rate.min(), rate.max())
        return fitter.separable("running", [fit._replace(low=low, high=high)])

    running = bounded(fit := design.fit(rate, log.dt, PRECISION))
    few = _some(log)
    blur = expected_reward(frame, running, log.take(few), expected.take(few))
    if _rms(blur - running(design.shares[:, few])[0]) <= PRECISION * rate.std():
        return running
    sharpened = rate + running(design.shares)[0] - expected_reward(frame, running, log, expected)
    return bounded(design.fit(sharpened, log.dt, PRECISION, fit.terms))


def _widened(fit: Fit, share: float) -> Fit:
    margin = share * (fit.high - fit.low)
    return fit._replace(low=fit.low - margin, high=fit.high + margin)


def _some(log: Log, count: int = SAMPLE) -> Any:
    """At random, as a stride could keep step with the controls."""
    rows = len(log.dt)
    return slice(None) if rows <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def _rms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(rows**2, axis=-1))
