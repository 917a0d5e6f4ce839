"""The slides' opening challenge: the errors of learners as the control frequency grows."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

import hjbkit as hk
from hjbkit.papers.layout import CURED, FALSE, PALE, Result, panel_row, spread, table
from hjbkit.papers.wiltzer2022.temporal_difference import Settings, World, train
from hjbkit.runtime.progress import log

FREQUENCIES = (10, 100, 1000)
LEVELS = (np.arange(100)[:, None] + 0.5) / 100
EPISODE = 4.0
NOISE = 0.5
ATOMS = 16


class Errors(NamedTuple):
    """Means over the window. The law's is the Wasserstein-1 distance."""

    value_by_range: float
    value: float  # this and the next are in standard deviations of the return
    law: float


class Task(NamedTuple):
    problem: hk.Problem
    x: np.ndarray
    value: np.ndarray
    quantiles: np.ndarray  # (levels, states)
    std: float
    world: World | None

    @classmethod
    def of(cls, problem: hk.Problem, world: World | None = None) -> Task:
        """The truth is what the solvers make of the true model."""
        (axis,) = problem.states
        truth = hk.return_distribution(hk.solve(problem))
        x = axis.low + (axis.high - axis.low) * (np.arange(200) + 0.5) / 200
        return cls(problem, x, truth.solution.value(x), truth.quantile(x, LEVELS), truth.std(x).mean(), world)

    def errors(self, value: np.ndarray, quantiles: Any) -> Errors:
        miss = np.abs(value - self.value).mean()
        std = self.std if self.std > 1e-9 else np.nan
        return Errors(
            *map(float, (miss / np.ptp(self.value), miss / std, np.abs(quantiles - self.quantiles).mean() / std))
        )

    def learned(self, frequency: float, seconds: float, seed: int) -> Errors:
        solution = hk.learn(
            hk.make_env(self.problem, frequency, duration=EPISODE),
            states=self.problem.states,
            dt=1 / frequency,
            discount_rate=self.problem.objective.rate,
            steps=max(100, round(seconds * frequency)),
            seed=seed,
        )
        return self.errors(solution.value(self.x), hk.return_distribution(solution).quantile(self.x, LEVELS))

    def by_temporal_differences(self, settings: Settings, frequency: float, seconds: float, seed: int) -> Errors:
        assert self.world is not None
        table = train(self.world, settings, 1 / frequency, round(seconds * frequency), seed)
        atoms = np.sort(table[np.arange(len(table)), table.mean(axis=2).argmax(axis=1)], axis=1)
        centres = self.world.low + (self.world.high - self.world.low) * (np.arange(len(table)) + 0.5) / len(table)
        levels = (np.arange(settings.atoms) + 0.5) / settings.atoms
        along = np.array([np.interp(self.x, centres, atom) for atom in atoms.T])
        return self.errors(along.mean(axis=0), np.array([np.interp(LEVELS[:, 0], levels, at) for at in along.T]).T)


@functools.cache
def tasks() -> dict[str, Task]:
    regulator = hk.Problem(
        states=[hk.Axis("x", -1, 1, ends="reflect")],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: u,
        diffusion=NOISE,
        objective=hk.Maximize(running=lambda x: -(x[0] ** 2), discount_rate=1),
    )
    lotteries = hk.gallery.get("two-lotteries").problem
    return {
        "two-lotteries": Task.of(lotteries, World(0.0, 1.0, 0.0, lotteries.objective.rate, EPISODE)),
        "noisy regulator": Task.of(regulator, World(-1.0, 1.0, NOISE, 1.0, EPISODE)),
    }


def against_frequency(seeds: int, seconds: float) -> Result:
    panels = list(itertools.product(tasks(), ("value", "law")))
    figure, row = panel_row(f"Errors after {seconds:g} simulated seconds", [", ".join(p) for p in panels], sharey=True)
    rows = []
    for (name, task), pair in zip(tasks().items(), row.reshape(-1, 2), strict=True):
        for learner, atoms, ink in (("learn", 0, CURED), ("Q-learning", 1, PALE), ("quantile TD", ATOMS, FALSE)):
            runs = []
            for frequency in FREQUENCIES:
                log.info("%s on %s at %d Hz", learner, name, frequency)
                run = task.learned
                if atoms:
                    run = functools.partial(task.by_temporal_differences, _tuned(task, atoms, frequency, seconds))
                runs.append([run(frequency, seconds, seed)[1:] for seed in range(seeds)])
            for axes, what, errors in zip(
                pair[: 1 + (atoms != 1)], ("value", "law"), np.array(runs).transpose(2, 0, 1), strict=False
            ):
                axes.loglog(FREQUENCIES, np.median(errors, axis=1), "o-", color=ink, markersize=4, label=learner)
                axes.fill_between(FREQUENCIES, errors.min(axis=1), errors.max(axis=1), color=ink, alpha=0.15, lw=0)
                axes.set(xlabel="control frequency in Hz")
                rows.append([name, learner, what, *map(spread, errors)])
    row[0].set_ylabel("error in standard deviations")
    row[0].legend(frameon=False)
    headings = ["problem", "learner", "error of the", *(f"{frequency:,} Hz" for frequency in FREQUENCIES)]
    title = f"Errors in standard deviations after {seconds:g} s: median and range over the seeds"
    return Result(figure, table(title, headings, rows))


def _tuned(task: Task, atoms: int, frequency: float, seconds: float) -> Settings:
    """The best settings at this very frequency, judged by the true error on two seeds of their own."""

    @functools.cache
    def error(settings: Settings) -> float:
        runs = [task.by_temporal_differences(settings, frequency, seconds, seed) for seed in (100, 101)]
        return sum(run.value if atoms == 1 else run.law for run in runs)

    options: dict[str, tuple[float, ...]] = {
        "cells": (8, 16, 32, 64, 128, 256, 512),
        "rate": (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
        "decay": (0.0, 3.0, 30.0, 300.0),
        "epsilon": (0.0, 0.01, 0.03, 0.1, 0.3, 1.0),
        "start": (0.0, task.value.min(), task.value.mean(), task.value.max()),
        "hold": (0.0, 0.1, 0.3),
    }

    def descended(best: Settings) -> Settings:
        sizes = [best._replace(cells=cells, rate=rate) for cells in (8, 32, 128) for rate in options["rate"]]
        best = min(sizes, key=error)
        before = None
        while best != before:
            before = best
            for field, values in options.items():
                changes: list[Any] = [{field: value} for value in values]
                best = min((best._replace(**change) for change in changes), key=error)
        return best

    # One search alone ends in a poor local best now and then.
    plain = Settings(atoms, 32, 0.1, 3.0, 0.1, 0.0)
    informed = Settings(atoms, 32, 0.1, 3.0, 0.3, task.value.mean(), 0.3)
    return min(descended(plain), descended(informed), key=error)
