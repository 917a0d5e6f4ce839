"""The neural solver as users see it."""

import contextlib
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hjbkit.errors import AccuracyError, ConvergenceError, ProblemError
from hjbkit.model.concavity import with_fastest_search
from hjbkit.model.model import Model
from hjbkit.model.scales import scales
from hjbkit.neural.checkpoint import Checkpoint
from hjbkit.neural.critic import Critic
from hjbkit.neural.inputs import count_inputs
from hjbkit.neural.networks import ValueNetwork
from hjbkit.neural.ridges import ridge_directions
from hjbkit.neural.skeleton import Skeleton, split_users_network
from hjbkit.neural.trained import examined, trial_of
from hjbkit.neural.training import Training
from hjbkit.neural.units import Units
from hjbkit.problem.arguments import KnownKeywords, as_count, as_positive
from hjbkit.problem.problem import Problem
from hjbkit.runtime.progress import showing_progress
from hjbkit.runtime.threads import CORES, in_background
from hjbkit.solution.solution import Solution
from hjbkit.verification.verify import TOLERANCE, Verdict, rehearse


@dataclass(frozen=True, eq=False)
class Neural(KnownKeywords):
    """A network fitted to the returns of its own policy, which leads to the true value function.

    - `seconds`: the time budget for training, which otherwise ends when its progress does.
    - `tol`: the largest gap that `verify` may find. A larger one raises `AccuracyError`.
    - `network`: your own Equinox module, from the inputs of one state to one number.
    - `checkpoint`: a file to keep the training in, and to resume from if it exists.
    - `progress`: whether to show the progress on a terminal.
    """

    seed: int = 0
    seconds: float = 1800.0
    tol: float = TOLERANCE
    network: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", as_count("`seed`", self.seed, least=0))
        for name in ("seconds", "tol"):
            object.__setattr__(self, name, as_positive(f"`{name}`", getattr(self, name)))
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ProblemError(f"`checkpoint` must be the path of a file, not {self.checkpoint!r:.80}.")

    def run(self, problem: Problem, model: Model) -> Solution:
        """Solve `model`, which is the problem's own or its closed loop under a policy."""
        began = time.perf_counter()
        with showing_progress("Training") if self.progress else contextlib.nullcontext():
            training = self._training(with_fastest_search(model))
            if CORES > 1:  # training keeps one busy, and the next has time to compile the verification
                in_background(rehearse, trial_of(problem, training.blank), model.traits.closed_loop)
            if self.checkpoint is None:
                progress = training.run(training.start(), self.seconds, lambda _: None)
            else:
                file = Checkpoint(Path(self.checkpoint).expanduser(), training)
                progress = training.run(file.resume(), self.seconds, file.keep)
            hurried = progress.schedule.hurried
            method = f"neural, to round {progress.schedule.rounds}" + ", cut short by `seconds`" * hurried
            critic = training.critic(progress)
            solution, verdict = examined(problem, critic, method, self.tol, began)
            if critic.has_free_level and _is_offset(verdict):  # the level changes no control
                units = critic.units._replace(shift=critic.units.shift - verdict.excess)
                shifted = examined(problem, replace(critic, units=units), method, self.tol, began, seed=1)
                solution, verdict = shifted if shifted[1].gap < verdict.gap else (solution, verdict)
        if verdict.ok:
            return solution
        if verdict.endless_gain:
            raise ConvergenceError(
                "The policy gains without end, so the value is infinite. Raise `discount_rate`, or give a `horizon`."
            )
        if verdict.failed_share > self.tol / 2:
            cure = "Neural needs a feasible path from each state outside the obstacle, with the model defined on it"
        else:
            cure = "Allow more `seconds`" if hurried else "Try another `seed`, or a larger `network`"
        raise AccuracyError(
            f"The network's verification {verdict}. {cure}. Up to four states, Grid is more accurate. This "
            "error's `.solution` holds what was found.",
            solution,
        )

    def _training(self, model: Model) -> Training:
        space = model.space
        timed = model.traits.timed
        sizes = scales(model)
        inputs = count_inputs(space, timed)
        random = np.random.default_rng(self.seed)
        if self.network is None:
            skeleton, weights = Skeleton.of(
                ValueNetwork.new(space, inputs, model.traits.noisy, ridge_directions(model, random), random)
            )
        else:
            skeleton, weights = split_users_network(self.network, inputs)
        blank = Critic(weights, Units.guess(model, sizes), space, model.horizon, model, skeleton, timed)
        return Training.of(blank, sizes, self.seed)


def _is_offset(verdict: Verdict) -> bool:
    """Whether the value misses what its policy earns mostly by a constant."""
    return (
        abs(verdict.excess) > 0.6 * verdict.gaps.mean()
        and verdict.gap > 3e-4
        and not (verdict.failed_share or verdict.endless_gain)
    )
