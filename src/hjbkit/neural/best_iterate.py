"""Choosing among late networks by what their policies earn.

Without noise, a slight error can leave a greedy policy hovering just short of its goal. Training mends that,
forgets it and mends it again, so the last network need not be the best.
"""

from typing import NamedTuple

import jax
import numpy as np

from hjbkit.dynamics.events import has_failed
from hjbkit.model.probing import scattered
from hjbkit.neural.critic import Critic
from hjbkit.runtime.arrays import Array
from hjbkit.verification.earnings import GROUP, Trial

TIE = 1e-3
"""A later network wins if its score is within this share of the value's range of the best."""


class BestIterate(NamedTuple):
    weights: list[Array]
    best_score: float  # the mean return, less half the mean gap between it and the value

    def challenged_by(self, critic: Critic) -> BestIterate:
        starts = scattered(critic.model, critic.space.sample(4 * GROUP)[:, -GROUP:])
        value = critic.value(starts)
        trial = Trial(critic.model, critic, critic.units.time_scale, haste=2)
        spread = float(np.ptp(value))
        outcome = trial.earn(starts, spread, jax.random.key(0), hopeless=self.best_score - 0.03 * spread)
        earned = outcome.earned - spread * has_failed(outcome.event)
        score = float(np.mean(earned - np.abs(value - earned) / 2))
        return (
            self if score < self.best_score - TIE * spread else BestIterate(critic.weights, max(score, self.best_score))
        )
