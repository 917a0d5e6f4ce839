"""Figures of the return: fans and maps across the states, and the law at one state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.problem.arguments import as_finite
from hjbkit.returns.answers import LawAnswers
from hjbkit.returns.representations import Categorical
from hjbkit.solution.figures import INKS, draw_field, label_axes, panel_grid
from hjbkit.solution.view import View

BANDS = (0.01, 0.05, 0.25)


def draw(
    returns: LawAnswers, panels: Sequence[str], at: Mapping[str, float], level: float, t: float, regime: int | None
) -> Figure:
    for panel in panels:
        if panel not in _PAINTERS:
            raise unknown_word("A panel", panel, _PAINTERS)
    outline = returns.solution.outline
    level = as_finite("`level`", level)
    view = View.of(outline, at, t, regime or 0, through=True)
    view = replace(view, fineness=0.4)
    if not np.isfinite(returns.cvar(view.anchor, level, t, view.regimes[0])) and {"density", "cdf"} & set(panels):
        raise ProblemError("The return is infinite at this state, so it has no law to draw. Choose another with `at`.")
    at_state = ["density", "cdf"] * bool(np.isfinite(returns.mean(view.anchor, t, view.regimes[0])))
    panels = panels or (["std", "cvar", "fan", *at_state[:1]] if view.is_map else ["fan", *at_state])
    figure, grid = panel_grid(len(panels))
    for axes, panel in zip(grid, panels, strict=True):
        shown = replace(view, shown=view.shown[: {"fan": 1, "density": 0, "cdf": 0}.get(panel, 2)])
        label_axes(axes, shown)
        title = _PAINTERS[panel](axes, returns, shown, level)
        axes.set_title(title + shown.caption, loc="left", fontsize=11, parse_math=False)
    return figure


def _noun(returns: LawAnswers) -> str:
    return "return" if returns.solution.outline.sign > 0 else "cost"


def _fan(axes: Axes, returns: LawAnswers, view: View, level: float) -> str:
    def curve(query: Any, *given: float) -> np.ndarray:
        return view.sample(lambda x, t, regime: query(x, *given, t, regime))[0]

    (x,) = view.coordinates
    for tail, shade in zip(BANDS, ("#dde5ee", "#b4c6d9", "#7f9dbd"), strict=True):
        low = curve(returns.quantile, tail)
        high = curve(returns.quantile, 1 - tail)
        axes.fill_between(x, low, high, color=shade, linewidth=0, label=f"{tail:.0%} to {1 - tail:.0%}")
    axes.plot(x, curve(returns.mean), color=INKS[0], label="mean")
    axes.plot(x, curve(returns.cvar, level), "--", color=INKS[1], linewidth=1.2, label=f"{100 * level:g}% CVaR")
    axes.set_ylabel(_noun(returns))
    axes.legend(frameon=False, fontsize=8)
    return "Quantiles"


def _std(axes: Axes, returns: LawAnswers, view: View, level: float) -> str:
    std = np.ma.masked_where(view.sample(returns.mean).mask, view.sample(returns.std))
    draw_field(axes, view, std, "standard deviation", cmap="magma_r")
    return "Spread"


def _cvar(axes: Axes, returns: LawAnswers, view: View, level: float) -> str:
    worst = view.sample(lambda x, t, regime: returns.cvar(x, level, t, regime))
    draw_field(axes, view, worst, _noun(returns), cmap="viridis")
    return f"Mean of the worst {100 * level:g}%"


def _mark_risk(axes: Axes, returns: LawAnswers, view: View, level: float) -> np.ndarray:
    """Gives the range of returns worth drawing."""
    x = view.anchor
    when = (view.t, view.regimes[0])
    at_risk = returns.quantile(x, level if returns.solution.outline.sign > 0 else 1 - level, *when)
    marks = {
        "mean": returns.mean(x, *when),
        f"{100 * level:g}% VaR": at_risk,
        f"{100 * level:g}% CVaR": returns.cvar(x, level, *when),
    }
    size = abs(marks["mean"]) + np.ptp(list(marks.values()))
    for (name, z), ink, dashes in zip(marks.items(), (INKS[0], INKS[3], INKS[1]), ("-", ":", "--"), strict=True):
        axes.axvline(
            float(z),
            color=ink,
            linestyle=dashes,
            linewidth=1.2,
            label=f"{name}: {z * (abs(z) > 1e-9 * size) + 0:.4g}",
            zorder=3,
        )
    axes.set_xlabel(_noun(returns))
    axes.legend(frameon=False, fontsize=8)
    ends = np.append(returns.quantile(x, [0.002, 0.998], *when), list(marks.values()))
    return np.array([ends.min(), ends.max()]) + np.array([-0.04, 0.04]) * (np.ptp(ends) or abs(ends[0]) or 1)


def _density(axes: Axes, returns: LawAnswers, view: View, level: float) -> str:
    """Averaged over bins, so that an atom shows as a spike."""
    low, high = _mark_risk(axes, returns, view, level)
    form = returns.representation
    edges = np.linspace(low, high, 81)
    if isinstance(form, Categorical):
        gap = form.atoms[1] - form.atoms[0]
        edges = np.append(form.atoms, form.atoms[-1] + gap) - gap / 2
    masses = np.diff(returns.cdf(view.anchor, edges, view.t, view.regimes[0]))
    axes.stairs(masses / np.diff(edges), edges, fill=True, color="#b4c6d9")
    axes.set(ylabel="density", xlim=(low, high))
    return "Density"


def _cdf(axes: Axes, returns: LawAnswers, view: View, level: float) -> str:
    low, high = _mark_risk(axes, returns, view, level)
    z = np.linspace(low, high, 801)
    axes.plot(z, returns.cdf(view.anchor, z, view.t, view.regimes[0]), color="#7f9dbd", linewidth=2)
    axes.set(ylabel="chance of no more", xlim=z[[0, -1]])
    return "CDF"


_PAINTERS = {"fan": _fan, "density": _density, "cdf": _cdf, "std": _std, "cvar": _cvar}
