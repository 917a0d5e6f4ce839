"""The toy problem, the loss as the statistics multiply, and the slides' quantile system."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from scipy import stats

import hjbkit as hk
from hjbkit.papers.layout import CURED, FALSE, TRUE, Result, panel_row, table

LEVELS = (np.arange(5) + 0.5) / 5
FINE = (np.arange(500)[:, None] + 0.5) / 500
SIZES = (4, 8, 16, 32, 64, 128, 256)
STD = np.sqrt(0.125)
"""Of the return of `brownian-income`, whose mean is x + 0.1."""


@functools.cache
def _solved(name: str) -> tuple[Any, hk.ReturnDistribution, np.ndarray]:
    case = hk.gallery.get(name)
    (axis,) = case.problem.states
    return case, hk.return_distribution(hk.solve(case.problem)), np.linspace(axis.low, axis.high, 400)


def two_lotteries() -> Result:
    case, returns, x = _solved("two-lotteries")
    z = np.linspace(-2.5, 6, 300)
    figure, (fan, *laws) = panel_row("two-lotteries, with the exact law dotted", ["quantiles", "x = 0.1", "x = 0.3"])
    _fan(fan, x, returns.quantile(x, LEVELS[:, None]), case, CURED)
    for axes, state in zip(laws, (0.1, 0.3), strict=True):
        axes.plot(z, returns.cdf(state, z), color=CURED)
        axes.plot(z, case.exact_returns(state).cdf(z), ":", color=TRUE)
        axes.set(xlabel="return", ylabel="CDF")
    law = case.exact_returns(x)
    distance = np.abs(returns.quantile(x, FINE) - law.ppf(FINE)).mean() / law.std().mean()
    jump = x[:-1][np.abs(np.diff(returns.std(x))).argmax()] + np.diff(x)[0] * np.linspace(0, 1, 101)
    row = [f"{distance:.1e}", f"{jump[np.abs(np.diff(returns.std(jump))).argmax()]:.4f}", "0.2121"]
    return Result(
        figure, table("two-lotteries", ["distance per standard deviation", "the law jumps at", "exact"], [row])
    )


def loss_against_size() -> Result:
    """The loss of the true law's own statistics on `brownian-income`."""
    problem = hk.gallery.get("brownian-income").problem
    x = np.linspace(-1, 1, 9)
    z = x + 0.1 + STD * np.linspace(-2.5, 2.5, 41)[:, None]

    def quantile(n: int) -> tuple[Any, Any]:
        return lambda x: x + 0.1 + STD * stats.norm.ppf((np.arange(n) + 0.5) / n), hk.quantile_imputation()

    def categorical(n: int) -> tuple[Any, Any]:
        support = np.linspace(-2.4, 2.6, n)
        borders = (support[1:] + support[:-1]) / 2
        return lambda x: jnp.diff(ndtr((borders - x - 0.1) / STD), prepend=0.0, append=1.0), hk.categorical_imputation(
            support
        )

    strategies = {"quantile": quantile, "categorical": categorical}
    losses = []
    figure, panels = panel_row("The statistical HJB loss on brownian-income", strategies, sharey=True)
    for axes, strategy in zip(panels, strategies.values(), strict=True):
        parts = np.array([hk.statistical_residual(problem, None, *strategy(n), x, z) for n in SIZES])
        total, spatial, statistical = np.mean(parts**2, axis=(2, 3)).T
        for name, loss, ink in (
            ("loss", total, TRUE),
            ("spatial part", spatial, CURED),
            ("statistical part", statistical, FALSE),
        ):
            if loss.any():
                axes.loglog(SIZES, loss, "o-", color=ink, markersize=4, label=name)
        axes.set(xlabel="N")
        axes.legend(frameon=False)
        losses.append([f"{loss:.1e}" for loss in total])
    panels[0].set_ylabel("mean square")
    rows = ([name, *row] for name, row in zip(strategies, losses, strict=True))
    return Result(figure, table("The loss against N", ["strategy", *map(str, SIZES)], rows))


def quantile_system() -> Result:
    """In the slides, each quantile solves the equation of the mean with its own quantile of the exit payoff."""
    names = ["no noise: the slides", "no noise: full equation", "noise: the slides", "noise: full equation"]
    figure, panels = panel_row("Five quantiles, with the exact ones dotted", names)
    rows = []
    for name, pair in zip(("two-lotteries", "brownian-income"), panels.reshape(2, 2), strict=True):
        case, returns, x = _solved(name)
        problem = case.problem
        lottery = case.problem.objective.exit
        if callable(lottery):
            problem = problem.replace(exit=lambda x, params, lottery=lottery: lottery(x, params), params=0.5)
        slides = np.array(
            [hk.evaluate(problem.replace(params=level), returns.solution.policy).value(x) for level in LEVELS]
        )
        law = case.exact_returns(x)
        row = [name]
        for axes, found, ink in zip(pair, (slides, returns.quantile(x, LEVELS[:, None])), (FALSE, CURED), strict=True):
            _fan(axes, x, found, case, ink)
            row.append(f"{np.abs(found - law.ppf(LEVELS[:, None])).mean() / law.std().mean():.1e}")
        rows.append(row)
    headings = ["problem", "the slides' system", "the full equation"]
    return Result(figure, table("Mean error of five quantiles, per standard deviation", headings, rows))


def _fan(axes: Any, x: np.ndarray, quantiles: np.ndarray, case: Any, ink: str) -> None:
    axes.plot(x, quantiles.T, color=ink, linewidth=1.2)
    axes.plot(x, case.exact_returns(x).ppf(LEVELS[:, None]).T, ":", color=TRUE, linewidth=1)
    axes.set(xlabel=case.problem.states[0].name, ylabel="return")
