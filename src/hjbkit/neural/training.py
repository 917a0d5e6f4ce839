"""The training loop of `Neural`: gather targets, fit them, and now and then take stock."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from hjbkit.dynamics.guided import Tempo
from hjbkit.model.scales import Scales
from hjbkit.model.space import State
from hjbkit.neural.best_iterate import BestIterate
from hjbkit.neural.critic import Critic
from hjbkit.neural.fitting import Learner, fit
from hjbkit.neural.schedule import ABRUPT, BLOCK, GENTLE, STAGES, Curriculum, Schedule
from hjbkit.neural.smoothness import has_pathwise_gradients
from hjbkit.neural.symptoms import Survey, require_convergence
from hjbkit.neural.targets import MEAN_STEPS, TrainingTargets, gather
from hjbkit.neural.units import Units
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.compilation import compiled
from hjbkit.runtime.devices import collected
from hjbkit.runtime.progress import log

LANES = 256
FIRST_RATE = 7e-3
LAST_RATE = 7e-5


class Progress(NamedTuple):
    """All that changes in training, and so all that a checkpoint holds."""

    weights: list[Array]
    units: Units
    learner: Learner
    ends: State
    schedule: Schedule
    best: BestIterate


@dataclass(frozen=True)
class Training:
    blank: Critic
    seed: int
    with_gradients: bool
    idle_payoff: float
    watched: State

    @classmethod
    def of(cls, blank: Critic, sizes: Scales, seed: int) -> Training:
        watched = blank.space.in_all_regimes(blank.space.sample(LANES // blank.space.regimes + 1))
        return cls(blank, seed, has_pathwise_gradients(blank.model), 1e-4 * sizes.payoff_size, watched)

    @property
    def is_abrupt(self) -> bool:
        model = self.blank.model
        return (
            not self.with_gradients
            or model.traits.stopping
            or (model.traits.steered and not model.traits.continuous_controls)
        )

    @property
    def curriculum(self) -> Curriculum:
        curriculum = ABRUPT if self.is_abrupt else GENTLE
        dim = self.blank.space.dim
        return curriculum._replace(fewest_blocks=max(curriculum.fewest_blocks, round(2.3 * np.log10(dim))))

    def start(self) -> Progress:
        weights = self.blank.weights
        schedule = Schedule.start(len(self.watched.t))
        return Progress(
            weights,
            self.blank.units,
            Learner.of(weights),
            self.watched.take(slice(LANES)),
            schedule,
            BestIterate(weights, -np.inf),
        )

    def critic(self, progress: Progress) -> Critic:
        return replace(self.blank, weights=progress.weights, units=progress.units)

    def run(self, progress: Progress, seconds: float, keep: Callable[[Progress], None]) -> Progress:
        """Until the schedule is over. `keep` sees the progress after each block of rounds."""
        jax.block_until_ready(self._round(progress))  # which compiles, and so is not on the clock
        deadline = time.perf_counter() + seconds
        while not progress.schedule.is_over:
            losses: list[float] = []
            times = [time.perf_counter()]
            while len(losses) < BLOCK and not (losses and times[-1] > deadline):
                progress, targets, loss = self._round(progress)
                losses.append(float(loss))
                times.append(time.perf_counter())
            blocks_left = max(0, deadline - times[-1]) / (BLOCK * np.median(np.diff(times)))
            progress = self._take_stock(progress, targets, float(np.mean(losses)), blocks_left)
            keep(progress)
        return progress._replace(weights=progress.best.weights)

    def _round(self, progress: Progress) -> tuple[Progress, TrainingTargets, Array]:
        schedule = progress.schedule
        model = self.blank.model
        rounds = schedule.rounds
        key, *fit_keys = _keys(self.seed, schedule.rounds)
        critic = self.critic(progress)
        tempo = self._tempo(progress)
        targets, ends = collected(gather(critic, self.with_gradients, progress.ends, tempo, self.idle_payoff, key))

        passes = 1
        if schedule.stage < 3 and (rounds % BLOCK == 0 or rounds in (1, 2, 4, 8)):
            values, paces = Survey.of(model.space, targets)
            paced = progress.units.paced(paces) if rounds >= 4 else progress.units
            units = paced.sized(values, any(model.space.logs), anew=rounds == 0)
            progress = progress._replace(units=units)
            passes = 1 if units is paced else len(fit_keys)
        # More weights jitter more, and a greedy policy takes jitter for gain.
        rate = schedule.between(FIRST_RATE, LAST_RATE, self.curriculum.lateness)
        rate *= min(1, (10 / model.space.dim) ** 0.7) * min(1, (rounds + 1) / 4)
        for key in fit_keys[:passes]:
            span = schedule.between(0.5, 2) / passes
            weights, learner, loss = collected(fit(self.critic(progress), progress.learner, targets, rate, span, key))
            progress = progress._replace(weights=weights, learner=learner)
        return progress._replace(ends=ends, schedule=schedule._replace(rounds=rounds + 1)), targets, loss

    def _take_stock(self, progress: Progress, targets: TrainingTargets, loss: float, blocks_left: float) -> Progress:
        model = self.blank.model
        before = progress.schedule
        after = before.after_block(self.curriculum, loss, self.critic(progress).value(self.watched), blocks_left)
        require_convergence(after)
        if after.is_over and not model.controls.bounded and not after.hurried:
            Survey.of(model.space, targets).require_a_maximum(progress.units)
        log.info("stage %d of %d, round %d, loss %.1e", before.stage + 1, STAGES, after.rounds, loss)
        best = BestIterate(progress.weights, -np.inf)
        late = before.stage >= STAGES / 2
        if late and self.is_abrupt and model.traits.steered and not (model.traits.random or after.hurried):
            best = progress.best.challenged_by(self.critic(progress))
        progress = progress._replace(schedule=after, best=best)
        return progress if late or after.rounds <= 2 * BLOCK else self._leap(progress)

    def _leap(self, progress: Progress) -> Progress:
        """Under a weak discount the value's level creeps to its limit at a known rate, so go most of the way."""
        units = progress.units
        schedule = progress.schedule
        model = self.blank.model
        closed = BLOCK * MEAN_STEPS * float(model.discount_rate) * self._tempo(progress).share * units.time_scale
        if not (self.critic(progress).has_free_level and 0 < closed < 0.5):
            return progress
        leap = 0.7 * schedule.change.mean() * (1 / closed - 1)
        return progress._replace(
            units=units._replace(shift=units.shift + leap), schedule=schedule._replace(watched=schedule.watched + leap)
        )

    def _tempo(self, progress: Progress) -> Tempo:
        return Tempo(
            progress.units.time_scale,
            progress.schedule.between(self.curriculum.first_share, self.curriculum.last_share),
        )


@compiled
def _keys(seed: int, rounds: int) -> list[Array]:
    return list(jax.random.split(jax.random.fold_in(jax.random.key(seed), rounds), 5))
