"""How far the value of a learned model may be from the true one, for want of data."""

import dataclasses

import numpy as np

from hjbkit.errors import AccuracyError, Error
from hjbkit.grid.solver import Grid
from hjbkit.grid.tables import Tables
from hjbkit.learning.estimate import Estimate
from hjbkit.learning.exploration import POINTS
from hjbkit.learning.logs import Log
from hjbkit.problem.problem import Problem
from hjbkit.solution.solution import Solution
from hjbkit.solving.verbs import solve

FOLDS = 5
STANDARD_ERRORS = 1.5


def best_effort(problem: Problem, points: tuple[int, ...]) -> Solution:
    """With that many `points`, by dimension."""
    try:
        return solve(problem, Grid(points=points[len(problem.states) - 1]))
    except AccuracyError as error:  # its report says how far it can be trusted
        return error.solution


def doubt_at_nodes(problem: Problem, estimate: Estimate, seen: Log, tables: Tables) -> np.ndarray:
    """The sampling error by the jackknife, and all that caution takes off."""
    nodes = tables.mesh.states()

    def values(other: Estimate) -> np.ndarray:
        variant = other.problem(problem.states, problem.controls, problem.objective.rate)
        return np.nan_to_num(best_effort(variant, POINTS).representation.value(nodes), neginf=0)

    assert estimate.attitude is not None
    trusting = dataclasses.replace(estimate, attitude=estimate.attitude._replace(hazard=0.0))
    try:
        caution = np.abs(values(trusting) - values(estimate))
        if estimate.motion.variance is None and estimate.payoffs.luck is None:
            return caution
        parts = [values(estimate.refitted(seen.take(seen.folds(FOLDS) != k))) for k in range(FOLDS)]
        return caution + STANDARD_ERRORS * np.sqrt(FOLDS - 1) * np.std(parts, axis=0)
    except Error:  # a part of the experience gives no model, so nothing is known of the error
        known = tables.surface.values
        return np.full(len(known), np.ptp(known[np.isfinite(known)]))
