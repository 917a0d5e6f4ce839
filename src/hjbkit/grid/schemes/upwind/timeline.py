"""Where the time steps of a finite horizon go."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from hjbkit.model.model import Model
from hjbkit.model.probing import probe

SAMPLES = 4096
"""An event shorter than this share of the horizon may be missed."""
MOST_JUMPS = 32


@dataclass(frozen=True)
class Timeline:
    """Periods between jumps of the model in time, the latest first.

    Each is a table of falling times and of progress. Equal steps of progress start short, as the
    value may have kinks after a jump, and crowd where the model changes fast.
    """

    periods: list[tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, model: Model) -> Timeline:
        horizon = float(model.horizon)
        samples = np.linspace(0, horizon, SAMPLES + 1)
        changes = np.zeros(SAMPLES)
        jumps = []
        if model.traits.time_varying:
            changes = _changes(model, samples)
            around = np.maximum(np.append(changes[1:], 0), np.append(0, changes[:-1]))
            abrupt = np.flatnonzero(changes > 1e-4 + 3 * around)
            for k in abrupt[np.argsort(-changes[abrupt])[:MOST_JUMPS]]:
                closer = np.linspace(samples[k], samples[k + 1], 513)
                jumps.append(closer[_changes(model, closer).argmax() + 1])
            changes[abrupt] = 0
        varied = np.append(0, np.cumsum(changes)) / max(changes.sum(), 2)
        edges = sorted({0.0, horizon, *(jump for jump in jumps if jump < horizon * (1 - 1e-6))}, reverse=True)
        share = np.linspace(0, 1, SAMPLES)
        periods = []
        for late, early in itertools.pairwise(edges):
            times = early + (late - early) * (1 - 1.25 * share**2 / (share + 0.25)).clip(0)
            weight = max((late - early) / horizon, 0.3 / math.sqrt(len(edges)))
            periods.append(
                (times, weight * share + np.interp(late, samples, varied) - np.interp(times, samples, varied))
            )
        return cls(periods)

    def count(self, steps: int) -> int:
        return sum(math.ceil(steps * progress[-1]) for _, progress in self.periods)

    def times(self, steps: int) -> list[np.ndarray]:
        """The times of each period, given the number of `steps` for a model that does not depend on time."""
        return [
            np.interp(np.linspace(0, progress[-1], math.ceil(steps * progress[-1]) + 1), progress, times)
            for times, progress in self.periods
        ]


def _changes(model: Model, times: np.ndarray) -> np.ndarray:
    """The most that any function changes from each time to the next at a few states, relative to its size."""
    states = model.space.in_all_regimes(model.space.sample(3))
    everywhen = states.take(np.tile(np.arange(len(states.t)), len(times)))._replace(t=np.repeat(times, len(states.t)))
    changes = np.zeros(len(times) - 1)
    for output in probe(model, everywhen).values():
        series = np.nan_to_num(output, posinf=0, neginf=0).reshape(-1, len(times), len(states.t))
        if series.any():
            changes = np.maximum(changes, np.abs(np.diff(series, axis=1)).max(axis=(0, 2)) / np.abs(series).max())
    return changes
