"""All that a log tells, put together as the functions of a `Problem`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.learning.coverage import Coverage
from hjbkit.learning.endings import FAR, Endings, find_endings
from hjbkit.learning.frame import Frame, within_reach
from hjbkit.learning.logs import Log
from hjbkit.learning.motion import Motion, fit_motion, forecast
from hjbkit.learning.payoffs import Payoffs, fit_payoffs
from hjbkit.model.space import Space
from hjbkit.problem.axis import Axis
from hjbkit.problem.objective import Maximize
from hjbkit.problem.problem import Problem
from hjbkit.runtime.arrays import Array, first_largest, least, static

LEAST_ROWS = 30
PATIENCE = 0.05
"""The discount per window crossing that stands in for none."""
HAZARD = 3.0, 20.0
LEASH = 0.1
"""Past the box of the data, a made-up drift turns paths back within about twice this many window widths."""


class Attitude(NamedTuple):
    """What is assumed where the log is silent.

    There the process may at any moment fall into a fate, and earn its rate for ever. A `Problem` has no such
    hazard, but a clock that runs slower while that rate is paid gives the same HJB equation.
    """

    hazard: Array  # in units of the discount rate
    fate: Array  # (2,): in the window, and past it
    exit: Array  # (ends,), added to the payoff


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimate:
    frame: Frame
    motion: Motion
    endings: Endings
    payoffs: Payoffs
    coverage: Coverage
    attitude: Attitude | None
    logs: tuple[bool, ...] = static()

    @classmethod
    def of(cls, space: Space, controls: Any, log: Log, like: Estimate | None = None) -> Estimate:
        """An earlier estimate that it is to be `like` lends it the sizes of its arrays."""
        frame = Frame.of(space, controls, log)
        endings = find_endings(space, log, len(like.endings.radii) if like else 0)
        motion, payoffs = _coefficients(frame, endings, log, like)
        # A step tells of the model along its expected path, and not of wherever its noise took it.
        coverage = Coverage.of(frame, log._replace(move=forecast(frame, motion.drift, log).move))
        return cls(frame, motion, endings, payoffs, coverage, None, space.logs)

    def refitted(self, log: Log) -> Estimate:
        """With the coefficients of another log, but the same ends and coverage."""
        motion, payoffs = _coefficients(self.frame, self.endings, log, self)
        return dataclasses.replace(self, motion=motion, payoffs=payoffs)

    def cautious(self, discount_rate: float) -> Estimate:
        """The unknown is as bad as the worst that was seen."""
        worst, best, spread, hazard = self._stakes(discount_rate)
        fate = min(self.motion.running.bounds[0, 0], discount_rate * worst)
        if not discount_rate:  # then only a cost makes slow motion bad
            fate -= PATIENCE * spread / self.motion.crossing_time(self.frame)
        unseen = np.where(self.payoffs.counts > 0, 0, worst - spread / 10)
        # The best path grazes a bad region, whose edge is known only to about a step.
        balls = slice(2 * self.frame.dim, None)
        endings = self.endings
        bad = (self.payoffs.mean.bounds[1, balls] < (worst + best) / 2) & (endings.radii < FAR)
        endings = dataclasses.replace(endings, radii=endings.radii + bad * endings.blur)
        return dataclasses.replace(self, endings=endings, attitude=Attitude(hazard, np.full(2, fate), unseen))

    def hopeful(self, discount_rate: float, daring: float) -> Estimate:
        """The unknown is better than all that was seen, and each end pays the top of its confidence interval."""
        worst, best, spread, hazard = self._stakes(discount_rate)
        counts = self.payoffs.counts
        doubt = 2 * self.payoffs.spreads / np.sqrt(counts.clip(1)) + 3 * spread / (1 + counts) ** 2
        fate = discount_rate * np.array([best + spread, worst])
        attitude = Attitude(daring * hazard, fate, np.where(counts > 0, doubt, best + spread))
        return dataclasses.replace(self, attitude=attitude, payoffs=dataclasses.replace(self.payoffs, luck=None))

    def _stakes(self, discount_rate: float) -> tuple[float, float, float, float]:
        """Bounds on the value, a size for it, and a hazard that strikes within part of a window crossing."""
        crossing = self.motion.crossing_time(self.frame)
        rate = discount_rate or PATIENCE / crossing
        seen = self.payoffs.counts > 0
        values = np.append(self.motion.running.bounds / rate, self.payoffs.mean.bounds[:, seen])
        spread = np.ptp(values) + self.payoffs.spreads.max()
        spread = spread if spread > 1e-3 * np.abs(values).max() else np.abs(values).max() or 1.0
        return values.min(), values.max(), spread, np.clip(2 / (crossing * rate), *HAZARD)

    def problem(self, states: Sequence[Axis], controls: Any, discount_rate: float) -> Problem:
        can_exit = len(self.endings.radii) or any("exit" in axis.faces for axis in states)
        return Problem(
            states=states,
            controls=controls,
            drift=drift,
            diffusion=None if self.motion.variance is None else diffusion,
            target=target if len(self.endings.radii) else None,
            objective=Maximize(
                running=running,
                exit=(exit_payoff if self.payoffs.luck is None else exit_lottery) if can_exit else None,
                discount_rate=discount_rate,
            ),
            params=self,
        )

    def coordinates(self, x: Array) -> tuple[Array, Array]:
        """One traced state in the solvers' coordinates, and dx/dy."""
        if not any(self.logs):
            return x, 1.0
        stretch = jnp.where(np.array(self.logs), x, 1)
        return jnp.where(np.array(self.logs), jnp.log(stretch), x), stretch


def usable(space: Space, log: Log) -> Log:
    near = log.take(within_reach(space, log.y))
    _require_rows(int(np.sum(~near.ended)), LEAST_ROWS)
    return near.joined(space)


def _coefficients(frame: Frame, endings: Endings, log: Log, like: Estimate | None) -> tuple[Motion, Payoffs]:
    free = log.take(~log.ended & ~log.walled(frame.span))
    _require_rows(len(free.dt), 5)
    motion = fit_motion(frame, free, endings.clearance, like.motion if like else None)
    return motion, fit_payoffs(frame, endings, motion, log.take(log.ended), like.payoffs if like else None)


def _require_rows(count: int, fewest: int) -> None:
    if count < fewest:
        raise ProblemError(
            f"Only {count} transitions start in or near the window of `states` and go on freely, and "
            f"{LEAST_ROWS} are the least that can be fitted. Give more, or check the axes' bounds and order."
        )


def _at(x: Array, u: Array, params: Estimate) -> tuple[Array, Array, Array, Array]:
    """The state in the solvers' coordinates, dx/dy, the position in the frame, and the pace of the clock."""
    y, stretch = params.coordinates(x)
    frame = params.frame
    attitude = params.attitude
    assert attitude is not None
    pace = 1 / (1 + attitude.hazard * params.coverage.thinness(frame, y, frame.coded(u)))
    return y, stretch, frame.place(y, frame.coded(u)), pace


def drift(x: Array, u: Array, params: Estimate) -> Array:
    y, stretch, shares, pace = _at(x, u, params)
    motion = params.motion
    velocity = motion.drift(shares)
    past = params.frame.overshoot(y) / LEASH
    velocity -= jnp.clip(past - jnp.clip(past, -1, 1), -2, 2) * (jnp.abs(velocity) + motion.speed)
    if motion.variance is not None and any(params.logs):  # Ito's term
        velocity += np.array(params.logs) * motion.variance(shares) / 2
    return pace * stretch * velocity


def diffusion(x: Array, u: Array, params: Estimate) -> Array:
    _, stretch, shares, pace = _at(x, u, params)
    motion = params.motion
    assert motion.variance is not None
    variance = pace * motion.variance(shares)
    size = stretch * jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
    return size if motion.mixing is None else size[:, None] * motion.mixing


def running(x: Array, u: Array, params: Estimate) -> Array:
    y, _, shares, pace = _at(x, u, params)
    frame = params.frame
    assert params.attitude is not None
    inside = least(0.55 * frame.span - jnp.abs(y - frame.window[0] - frame.span / 2)) >= 0
    return pace * params.motion.running(shares)[0] + (1 - pace) * jnp.where(inside, *params.attitude.fate)


def target(x: Array, params: Estimate) -> Array:
    return least(params.endings.levels(params.coordinates(x)[0]))


def exit_payoff(x: Array, params: Estimate) -> Array:
    assert params.attitude is not None
    means = params.payoffs.mean(params.frame.place(params.coordinates(x)[0]))
    return (means + params.attitude.exit)[_end_at(x, params)]


def exit_lottery(x: Array, quantile: Array, params: Estimate) -> Array:
    return exit_payoff(x, params) + params.payoffs.lucky(_end_at(x, params), quantile)


def _end_at(x: Array, params: Estimate) -> Array:
    return first_largest(-params.endings.depths(params.coordinates(x)[0]))
