"""The states at which a solution is tested, and the range against which its gaps are measured."""

from typing import Any, NamedTuple

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.model import Model
from hjbkit.model.probing import describe, in_region, tabulate
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.verification.earnings import GROUP, Outcome, Trial

STATES = 2048
FLAT = 1e-3
"""A value whose range is below this share of its size is measured against that share."""


class Sample(NamedTuple):
    starts: State  # evenly spread where the value is finite, with its two extremes
    value: np.ndarray
    spread: float
    doomed: State  # as many at which it is infinite for no obstacle, or none
    doomed_share: float

    @classmethod
    def of(cls, model: Model, found: Any) -> Sample:
        regimes = np.random.default_rng(0).permutation(STATES) % model.space.regimes
        state = State.of(model.space.sample(STATES), 0.0, regimes)
        value = found.value(state)
        count = GROUP if model.traits.random else 4 * GROUP
        free = ~in_region(model, state, "obstacle")
        for lane in np.flatnonzero(~(value < np.inf) & free)[:1]:
            raise ProblemError(f"The value is {float(model.sign) * value[lane]} at {describe(model, state, lane)}.")
        finite, doomed = (np.flatnonzero(free & part) for part in (value > -np.inf, value == -np.inf))
        if not finite.size:
            raise ProblemError("The value is infinite all over the window, so there is nothing to verify.")
        chosen = np.append(np.resize(finite, count - 2), finite[np.argsort(value[finite])[[0, -1]]])
        return cls(
            state.take(chosen),
            value[chosen],
            _at_least_flat(np.ptp(value[finite]), value[finite]),
            state.take(np.resize(doomed, count * bool(doomed.size))),
            doomed.size / free.sum(),
        )

    def credible_spread(self, trial: Trial, outcome: Outcome) -> float:
        """No more than the payments explain. A false spike must not hide the gaps behind the range that it adds."""
        lumps = tabulate(trial.model, ["exit", "stop", "final"], self.starts).values()
        sums = np.hstack([*lumps, outcome.turnover.ravel()])
        largest = np.abs(sums[np.isfinite(sums)]).max() + scales(trial.model).payoff_size * trial.tempo.time_scale
        earned = max(2 * np.ptp(outcome.earned.mean(axis=1)), 1.5 * np.ptp(np.quantile(self.value, [0.03, 0.97])))
        return min(self.spread, _at_least_flat(earned, np.median(self.value)), 4 * largest or np.inf)


def _at_least_flat(spread: float, values: np.ndarray) -> float:
    return max(spread, FLAT * np.abs(values).max()) or 1e-9
