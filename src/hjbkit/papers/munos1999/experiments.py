"""The runs, each scored against the right answer."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import qmc

import hjbkit as hk
from hjbkit.runtime.progress import log

PUBLISHED = "1999, SGD as published"
ADAM = "1999, with Adam"
NEURAL = "Neural"
NOISES = (0.03, 0.1, 0.3, 1.0)


class Run(NamedTuple):
    solution: hk.Solution
    mean_error: float
    largest_error: float
    regret: float  # NaN with noise
    residual: float  # the median size


class Study(NamedTuple):
    truth: hk.Solution
    runs: dict[str, list[Run]]  # by method, one for each seed


def generalised_solution(x: Any) -> Any:
    """The paper's V_g, which solves the equation of `three-peaks` at all but three points."""
    from_edge = jnp.minimum(x[0], 1 - x[0])
    return jnp.where(from_edge <= 0.4, 2**from_edge, 1 + (1 - 0.5**0.4) * 2**from_edge)


def three_peaks(seeds: int, effort: float) -> Study:
    truth = hk.solve(hk.gallery.get("three-peaks").problem, hk.Grid(points=4001))
    return _study("three-peaks", truth, [PUBLISHED, ADAM, NEURAL], 100, seeds, effort)


def car_on_hill(seeds: int, effort: float) -> Study:
    truth = hk.solve(hk.gallery.get("car-on-hill").problem, hk.Grid(points=None if effort >= 1 else 101))
    return _study("car-on-hill", truth, [PUBLISHED, ADAM, NEURAL], 200, seeds, effort)


def with_noise(seeds: int, effort: float) -> dict[float, Study]:
    """The experiment that the paper's conclusion proposes."""
    plain = hk.gallery.get("three-peaks").problem
    studies = {}
    for noise in NOISES:
        truth = hk.solve(plain.replace(diffusion=noise), hk.Grid(points=2001))
        studies[noise] = _study(f"noise {noise}", truth, [ADAM], 100, seeds, effort)
    return studies


def window_points(problem: hk.Problem) -> np.ndarray:
    low, high = np.array([(axis.low, axis.high) for axis in problem.states]).T
    return qmc.scale(qmc.Sobol(len(low), seed=0).random(1024), low, high)


def _study(title: str, truth: hk.Solution, methods: list[str], hidden: int, seeds: int, effort: float) -> Study:
    problem = truth.require_problem("reproduce")
    runs = {}
    for method in methods:
        log.info("%s: %s", title, method)
        runs[method] = [_scored(_solve(problem, _solver(method, hidden, seed, effort)), truth) for seed in range(seeds)]
    return Study(truth, runs)


def _solve(problem: hk.Problem, solver: Any) -> hk.Solution:
    try:
        return hk.solve(problem, solver)
    except hk.AccuracyError as error:  # a failure belongs in the table too
        return error.solution


def _solver(method: str, hidden: int, seed: int, effort: float) -> Any:
    if method == NEURAL:
        return hk.Neural(seed=seed, seconds=1800 if effort >= 1 else 20 * effort)
    if method == PUBLISHED:
        return hk.ResidualGradient(hidden, 1e-5, round(1e6 * effort), seed)
    steps = round(5000 * effort)
    return hk.ResidualGradient(hidden, steps=steps, seed=seed, optimizer=_adam(steps), batch=64)


@functools.cache
def _adam(steps: int) -> optax.GradientTransformation:
    """One object for all seeds, which then share their compiled code."""
    return optax.adam(optax.cosine_decay_schedule(2e-2, max(steps, 1), 0.01))


def _scored(solution: hk.Solution, truth: hk.Solution) -> Run:
    problem = truth.require_problem("reproduce")
    x = window_points(problem)
    regret = np.nan
    errors = np.abs(solution.value(x) - truth.value(x))
    if problem.diffusion is None:
        earned = hk.simulate(problem, solution.policy, x[:256], dt=0.002, duration=10, record=False).returns[:, 0]
        regret = np.mean(truth.value(x[:256]) - earned)
    return Run(solution, errors.mean(), errors.max(), regret, float(np.median(np.abs(solution.residual(x)))))
