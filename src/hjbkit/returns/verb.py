"""`return_distribution`: picks the method, and says how far its result can be trusted."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from hjbkit.errors import AccuracyError, ProblemError
from hjbkit.model.concavity import with_fastest_search
from hjbkit.model.model import Model
from hjbkit.model.probing import describe, in_region, scattered
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_positive
from hjbkit.returns.answers import Source
from hjbkit.returns.certain import PointMass, lotteries
from hjbkit.returns.distribution import ReturnDistribution
from hjbkit.returns.lottery import require_finite_mean
from hjbkit.returns.refinement import AIM, FIRST_CELLS, LawRefinement, active_noises
from hjbkit.returns.representations import Categorical, Quantiles
from hjbkit.returns.table import Table
from hjbkit.runtime.threads import long_call
from hjbkit.solution.report import Report
from hjbkit.solution.solution import Solution
lazy from hjbkit.returns.learning import learn
lazy from hjbkit.returns.network import QuantileNetwork

STATES = 256
HOPELESS = 0.15


@long_call
def return_distribution(
    solution: Solution, representation: Quantiles | Categorical | None = None, *, tol: float | None = None
) -> ReturnDistribution:
    """The law of the return that `solution.policy` earns, from every state.

    With `tol`, it is refined until its estimated error is that small, or raises `AccuracyError`.
    """
    began = time.perf_counter()
    form = Quantiles() if representation is None else representation
    if not isinstance(solution, Solution):
        raise ProblemError(
            f"Expected an hk.Solution, not a {type(solution).__name__}. Call hk.solve or hk.evaluate first."
        )
    if not isinstance(form, Quantiles | Categorical):
        raise ProblemError(f"`representation` must be hk.Quantiles(n) or hk.Categorical(n), not {form!r:.80}.")
    model = solution.require_problem("return_distribution").model
    tol = None if tol is None else as_positive("`tol`", tol)
    state = _finite_states(model, solution)
    law, report = _law(solution, tol)
    returns = ReturnDistribution(solution, law, Quantiles(), report)
    laws = returns.laws(state)
    if isinstance(form, Categorical):
        form = form.fitted(returns.laws(_all_over(model, solution)).exact)
    elif form.n is None:
        form = Quantiles(laws.exact.mean.shape[1])
    returns.representation = form
    spread = np.sqrt(laws.exact.variance).mean()
    has_spread = spread > 1e-9 * np.abs(laws.exact.average).mean()
    # A point mass has no spread to measure against, and is as good as the value.
    error = returns.laws(state).error().mean() / spread if has_spread else solution.report.error
    returns.report = replace(
        report,
        error=float(error),
        seconds=time.perf_counter() - began,
        measure="the mean standard deviation" if has_spread else report.measure,
    )
    if tol is None and has_spread and report.error > HOPELESS:
        raise AccuracyError(
            f"The return's law is not resolved: its error is estimated at {report.error:.2g} standard "
            "deviations. Give a `tol` to allow more effort, or use hk.simulate. "
            "This error's `.solution` holds what was found.",
            returns,
        )
    if tol is not None and not error <= tol:
        raise AccuracyError(
            f"The return's error is estimated at {error:.1e}, and tol={tol:g} is out of reach. The "
            "value's own error counts too, so solve more accurately, or raise `n` or `tol`. "
            "This error's `.solution` holds what was found.",
            returns,
        )
    return returns


def restore(solution: Solution, arrays: dict[str, np.ndarray], described: Any) -> ReturnDistribution:
    kind: Any = (
        QuantileNetwork
        if described["kind"] == "network"
        else {"point": PointMass, "table": Table}.get(described["kind"])
    )
    if kind is None:
        raise ProblemError(f"This file holds a {described['kind']!r} distribution, which needs a newer hjbkit.")
    settings = dict(described["representation"])
    form = {"Quantiles": Quantiles, "Categorical": Categorical}[settings.pop("name")](**settings)
    return ReturnDistribution(
        solution, kind.restore(arrays, solution.outline.space), form, Report.restore(described["report"])
    )


def _law(solution: Solution, tol: float | None) -> tuple[Source, Report]:
    problem = solution.require_problem("return_distribution")
    found = solution.representation
    model = problem.model
    dim = len(problem.states)
    closed = problem.closed_loop(solution.policy)
    noises = active_noises(closed)
    random = bool(noises) or model.traits.switching
    if not (random or model.traits.random_exit):
        return PointMass(), Report("point mass", 0, 0, 0)
    if random and not model.traits.timed and scales(closed).least_discount < 0:
        raise ProblemError("`return_distribution` takes a negative `discount_rate` only with a `horizon`.")
    aim, effort = (AIM, 1) if tol is None else (0.7 * tol, 20)
    if not random and dim <= 4:
        table = lotteries(solution, aim, effort)
        return table, Report("paths to the exit", len(table.rows), 0, 0, table.mesh.shape)
    if dim <= len(FIRST_CELLS):
        return LawRefinement(closed, noises, aim).refined(effort)
    if model.traits.random_exit:
        require_finite_mean(model)
    network = learn(with_fastest_search(model), found, 48)
    return network, Report("quantile network", sum(weight.size for weight in network.weights), 0, 0)


def _finite_states(model: Model, solution: Solution) -> State:
    state = model.space.in_all_regimes(model.space.sample(STATES))
    value = solution.representation.value(state)
    free = ~in_region(model, state, "obstacle")
    for lane in np.flatnonzero(~np.isfinite(value) & free & model.traits.random)[:1]:
        raise ProblemError(
            f"The return has no finite mean at {describe(model, state, lane)}, where the value is "
            f"{float(model.sign) * value[lane]}. Narrow the window to where it is finite, or use hk.simulate."
        )
    return state.take(np.isfinite(value))


def _all_over(model: Model, solution: Solution) -> State:
    """States of finite value, at all times and on the faces too."""
    inside = model.space.sample(STATES)
    window = np.asarray(model.space.window)
    y = np.hstack([inside, np.clip(1.5 * inside - 0.5 * window.mean(axis=0), *window), *window])
    parts = model.space.in_all_regimes(y), scattered(model, y)
    state = State(*(np.concatenate(fields, axis=-1) for fields in zip(*parts, strict=True)))
    return state.take(np.isfinite(solution.representation.value(state)))
