"""The training loop of `Neural`: gather lessons, fit them, and now and then take stock."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from hjbkit.arrays import Array
from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.neural.champion import Champion
from hjbkit.neural.critic import Critic
from hjbkit.neural.fitting import Learner, fit
from hjbkit.neural.schedule import ABRUPT, BLOCK, GENTLE, STAGES, Plan, Schedule
from hjbkit.neural.smoothness import has_pathwise_gradients
from hjbkit.neural.targets import Lessons, gather
from hjbkit.neural.units import Units
from hjbkit.problem.space import State
from hjbkit.process.guided import Tempo, typical_time
from hjbkit.process.scales import Scales
from hjbkit.progress import log

LANES = 256
FIRST_RATE, LAST_RATE = 7e-3, 7e-5


class Progress(NamedTuple):
    """All that changes in training, and so all that a checkpoint holds."""

    weights: list[Array]
    units: Units
    learner: Learner
    ends: State
    schedule: Schedule
    champion: Champion


@dataclass(frozen=True)
class Training:
    blank: Critic
    seed: int
    with_gradients: bool
    idle_payoff: float
    watched: State

    @classmethod
    def of(cls, blank: Critic, sizes: Scales, seed: int) -> "Training":
        watched = blank.space.in_all_regimes(blank.space.sample(LANES // blank.space.regimes + 1))
        return cls(blank, seed, has_pathwise_gradients(blank.model), 1e-4 * sizes.payoff_size, watched)

    @property
    def plan(self) -> Plan:
        model = self.blank.model
        switches = model.has("stop") or (model.is_steered and not model.continuous)
        return GENTLE if self.with_gradients and not switches else ABRUPT

    def start(self) -> Progress:
        weights, schedule = self.blank.weights, Schedule.start(len(self.watched.t))
        return Progress(
            weights,
            self.blank.units,
            Learner.of(weights),
            self.watched.take(slice(LANES)),
            schedule,
            Champion(weights, -np.inf),
        )

    def critic(self, progress: Progress) -> Critic:
        return replace(self.blank, weights=progress.weights, units=progress.units)

    def run(self, progress: Progress, deadline: float, keep: Callable[[Progress], None]) -> Progress:
        """Until the schedule is over. `keep` sees the progress after each block of rounds."""
        while not progress.schedule.is_over:
            losses, times = [], [time.perf_counter()]
            while len(losses) < BLOCK and not (losses and times[-1] > deadline):
                progress, lessons, loss = self._round(progress)
                losses.append(float(loss))
                times.append(time.perf_counter())
            blocks_left = max(0, deadline - times[-1]) / (BLOCK * np.median(np.diff(times)))
            progress = self._take_stock(progress, lessons, float(np.mean(losses)), blocks_left)
            keep(progress)
        return progress._replace(weights=progress.champion.weights)

    def _round(self, progress: Progress) -> tuple[Progress, Lessons, Array]:
        schedule, model = progress.schedule, self.blank.model
        rounds, (key, *fit_keys) = schedule.rounds, _keys(self.seed, schedule.rounds)
        tempo = Tempo(
            progress.units.time_scale, schedule.between(self.plan.first_share, self.plan.last_share)
        )
        lessons, ends = gather(
            self.critic(progress), self.with_gradients, progress.ends, tempo, self.idle_payoff, key
        )

        passes = 1
        if schedule.stage < 3 and (rounds % BLOCK == 0 or rounds in (1, 2, 4, 8)):
            values, paces = _in_window(self.blank, lessons)
            paced = progress.units.paced(paces) if rounds >= 4 else progress.units
            units = paced.sized(values, any(model.space.logs), anew=rounds == 0)
            progress, passes = progress._replace(units=units), 1 if units is paced else len(fit_keys)
        # More weights jitter more, and a greedy policy takes jitter for gain.
        rate = schedule.between(FIRST_RATE, LAST_RATE, self.plan.lateness)
        rate *= min(1, (10 / model.space.dim) ** 0.7) * min(1, (rounds + 1) / 4)
        for key in fit_keys[:passes]:
            span = schedule.between(0.5, 2) / passes
            weights, learner, loss = fit(self.critic(progress), progress.learner, lessons, rate, span, key)
            progress = progress._replace(weights=weights, learner=learner)
        return progress._replace(ends=ends, schedule=schedule._replace(rounds=rounds + 1)), lessons, loss

    def _take_stock(self, progress: Progress, lessons: Lessons, loss: float, blocks_left: float) -> Progress:
        before, watched = progress.schedule, self.critic(progress).value(self.watched)
        if not (np.isfinite(loss) and np.abs(watched).max() < 1e100):
            raise ConvergenceError(
                f"Training diverged after {before.rounds} rounds. Check that the value is finite: the discount "
                "must outweigh any growth of the payoff. A network of your own must be smooth and give no NaN."
            )
        after = before.after_block(self.plan, loss, watched, blocks_left)
        if after.is_restless and np.abs(after.change).mean() > 2e-3 * np.abs(watched).mean():
            raise ConvergenceError(
                f"After {after.rounds} rounds the value has reached {np.abs(watched).max():.3g} and is still "
                "moving, so the gain or the cost may be endless. Raise `discount_rate`, or add a `horizon`."
            )
        if after.is_over and self.blank.model.unbounded and not after.hurried:
            _require_a_maximum(progress.units, _in_window(self.blank, lessons)[1])
        log.info("stage %d of %d, round %d, loss %.1e", before.stage + 1, STAGES, after.rounds, loss)
        champion, model = Champion(progress.weights, -np.inf), self.blank.model
        if (
            before.stage >= STAGES / 2
            and self.plan is ABRUPT
            and model.is_steered
            and not (model.random or after.hurried)
        ):
            champion = progress.champion.challenged_by(self.critic(progress))
        return progress._replace(schedule=after, champion=champion)


@jax.jit
def _keys(seed: int, rounds: int) -> list[Array]:
    return list(jax.random.split(jax.random.fold_in(jax.random.key(seed), rounds), 5))


def _in_window(critic: Critic, lessons: Lessons) -> tuple[np.ndarray, np.ndarray]:
    """The targets and the paces of the usable lessons in the window."""
    space, (y, usable, values, paces) = jax.device_get(
        (critic.space, (lessons.state.y, lessons.usable, lessons.value, lessons.pace))
    )
    kept = usable & space.holds(y)
    if not kept.any():
        raise ConvergenceError("Training diverged: no path has a finite return. Check the model's functions.")
    return values[kept], paces[kept]


def _require_a_maximum(units: Units, paces: np.ndarray) -> None:
    if typical_time(paces, np.inf) * units.pace_limit < 1.05:
        raise ProblemError(
            "The best control runs off to infinity, so the Hamiltonian has no maximum. Bound the control, or give "
            "it a cost that grows faster than its effect."
        )
