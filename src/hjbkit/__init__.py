"""Continuous-time optimal control: state a model, get its value function, policy and error."""

# The names load on first use, so that `hjbkit --help` is instant.
from hjbkit import gallery
lazy from hjbkit.dynamics.simulation import Paths, simulate
lazy from hjbkit.errors import AccuracyError, ConvergenceError, Error, ProblemError
lazy from hjbkit.grid.solver import Grid
lazy from hjbkit.learning.fit_report import FitReport
lazy from hjbkit.learning.identification import Identified, identify
lazy from hjbkit.learning.making import make_env
lazy from hjbkit.learning.online import LearnedSolution, learn
lazy from hjbkit.neural.residual_gradient import ResidualGradient
lazy from hjbkit.neural.solver import Neural
lazy from hjbkit.problem.axis import Axis
lazy from hjbkit.problem.controls import Ball, Box, Choices
lazy from hjbkit.problem.objective import Maximize, Minimize
lazy from hjbkit.problem.problem import Problem
lazy from hjbkit.returns.distribution import ReturnDistribution
lazy from hjbkit.returns.imputations import categorical_imputation, quantile_imputation
lazy from hjbkit.returns.representations import Categorical, Quantiles
lazy from hjbkit.returns.statistical import statistical_residual
lazy from hjbkit.returns.verb import return_distribution
lazy from hjbkit.solution.report import Report
lazy from hjbkit.solution.solution import Solution
lazy from hjbkit.solving.stationary import StationaryDistribution, stationary_distribution
lazy from hjbkit.solving.sweeping import sweep
lazy from hjbkit.solving.verbs import evaluate, solve
lazy from hjbkit.storage import load
lazy from hjbkit.verification.verify import Verdict, verify

__version__ = "0.3.0"
__all__ = [
    "AccuracyError",
    "Axis",
    "Ball",
    "Box",
    "Categorical",
    "Choices",
    "ConvergenceError",
    "Error",
    "FitReport",
    "Grid",
    "Identified",
    "LearnedSolution",
    "Maximize",
    "Minimize",
    "Neural",
    "Paths",
    "Problem",
    "ProblemError",
    "Quantiles",
    "Report",
    "ResidualGradient",
    "ReturnDistribution",
    "Solution",
    "StationaryDistribution",
    "Verdict",
    "categorical_imputation",
    "evaluate",
    "gallery",
    "identify",
    "learn",
    "load",
    "make_env",
    "quantile_imputation",
    "return_distribution",
    "simulate",
    "solve",
    "stationary_distribution",
    "statistical_residual",
    "sweep",
    "verify",
]
