"""How well an estimate fits transitions that it has not seen, and where the log is thin."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hjbkit.learning.estimate import Estimate
from hjbkit.learning.logs import Log
from hjbkit.learning.motion import expected_reward, forecast, has_ordinary_reward, is_ordinary
from hjbkit.learning.payoffs import nearest_end
from hjbkit.model.space import Space
from hjbkit.problem.reading import read

MOST_SCORED = 50_000


@dataclass(frozen=True)
class FitReport:
    transitions: int
    duration: float
    """The time that they span."""
    held_out: int
    """How many were kept from a first fit, on which the next five fields are measured."""
    step_error: dict[str, float]
    """By axis, the root mean square error of the forecast move, divided by that of the move. Noise counts."""
    noise_ratio: dict[str, float]
    """For each axis with noise, that error divided by the one that the noise explains. One is right."""
    reward_error: float
    """The root mean square error of the reward rate, divided by its standard deviation, or its size if flat."""
    jumps: float
    """The share of steps that were left out of those errors, as walls, impacts and faulty readings are from the fit."""
    missed_endings: float
    """The share of endings that lie in no end that was found."""
    endings: int
    thin_share: float
    """The share of the window in which no control is backed by data."""
    thin_ranges: dict[str, tuple[float, float]]
    """The smallest box that holds those states; empty if there are none."""
    untried_share: float
    """Elsewhere, the share of the controls that are not backed by data."""
    _estimate: Estimate = field(repr=False, compare=False)
    _space: Space = field(repr=False, compare=False)

    def is_thin(self, x: Any) -> np.ndarray:
        """Whether no control is backed by data at the states `x`, whose values are then no estimates."""
        state, shape, _ = read(self._space, np.inf, x, 0.0, 0, past_open=True)
        return np.reshape(_untried(self._estimate, state.y).all(axis=0), shape)

    def __str__(self) -> str:
        def listed(numbers: dict[str, float], form: str) -> str:
            return ", ".join(f"{name} {number:{form}}" for name, number in numbers.items())

        where = ", ".join(f"{name} {low:.3g} to {high:.3g}" for name, (low, high) in self.thin_ranges.items())
        rows = {
            "transitions": f"{self.transitions:,} over a time of {self.duration:.4g}, with {self.endings:,} endings",
            "held out": f"{self.held_out:,}, which give the errors below",
            "step error": listed(self.step_error, ".1e"),
            "noise ratio": listed(self.noise_ratio, ".2f") or "no noise was found",
            "reward error": f"{self.reward_error:.1e}",
            "jumps left out": f"{self.jumps:.1%}",
            "missed endings": f"{self.missed_endings:.0%}",
            "thin data": f"on {self.thin_share:.0%} of the window" + f", within {where}" * bool(where),
            "untried controls": f"{self.untried_share:.0%} elsewhere",
        }
        return "\n".join(f"{name:<17}{text}" for name, text in rows.items())


def report_on(space: Space, log: Log, estimate: Estimate, first: Estimate, unseen: Log) -> FitReport:
    """`first` was fitted without the transitions `unseen`, and `estimate` to the whole `log`."""
    frame = first.frame
    motion = first.motion
    going = unseen.take(~unseen.ended)
    going = going.take(slice(None, None, 1 + len(going.dt) // MOST_SCORED))
    ordinary = is_ordinary(frame, going, going.move - forecast(frame, motion.drift, going).move)
    ordinary &= ~going.walled(frame.span) & has_ordinary_reward(frame, going)
    going = going.take(ordinary)
    expected = forecast(frame, motion.drift, going)
    misses = np.sum((going.move - expected.move) ** 2 / going.dt, axis=1)
    step_error = np.sqrt(misses / (np.sum(going.move**2 / going.dt, axis=1) + 1e-300))
    explained = 0 * misses if motion.variance is None else motion.variance(frame.place(going.y, going.u)).sum(axis=1)
    rate = going.reward / going.dt
    reward_miss = np.sqrt(np.mean((rate - expected_reward(frame, motion.running, going, expected)) ** 2))
    size = np.abs(rate).max()

    y = space.sample(4096)
    untried = _untried(estimate, y)
    thin = untried.all(axis=0)
    ranges = [(float(row.min()), float(row.max())) for row in space.to_user(y[:, thin]) if row.size]
    strays = nearest_end(first.endings, unseen.next_y[:, unseen.ended]) < 0
    return FitReport(
        transitions=len(log.dt),
        duration=float(log.dt.sum()),
        held_out=round(len(log.dt) * unseen.dt.sum() / log.dt.sum()),
        step_error=dict(zip(space.names, step_error.tolist(), strict=True)),
        noise_ratio={
            name: float(np.sqrt(miss / noise))
            for name, miss, noise in zip(space.names, misses, explained, strict=True)
            if noise > 0
        },
        reward_error=float(reward_miss / (rate.std() if rate.std() > 1e-6 * size else size or 1)),
        jumps=float(1 - ordinary.mean()),
        missed_endings=float(strays.sum() / max(len(strays), 1)),
        endings=int(log.ended.sum()),
        thin_share=float(thin.mean()),
        thin_ranges=dict(zip(space.names, ranges, strict=False)),
        untried_share=float(untried[:, ~thin].sum() / max(untried[:, ~thin].size, 1)),
        _estimate=estimate,
        _space=space,
    )


def _untried(estimate: Estimate, y: np.ndarray) -> np.ndarray:
    """(controls, states). Inside an end nothing needs to be tried."""
    frame = estimate.frame
    if frame.choices is None:
        low = frame.low[frame.dim :]
        width = frame.width[frame.dim :]
        shares = np.linspace(0, 1, 5 if len(low) < 3 else 3)
        controls = np.array([low + width * np.array(each) for each in itertools.product(shares, repeat=len(low))])
    else:
        controls = np.arange(len(frame.choices))[:, None]
    thinness = [estimate.coverage.thinness(frame, y, u[:, None] + 0 * y[0]) for u in controls]
    return (np.array(thinness) > 0) & (estimate.endings.depths(y.T).min(axis=1) >= 0)
