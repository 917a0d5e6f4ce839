"""Figures of a solution: curves along one axis, maps over two."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hjbkit.dynamics.simulation import simulate
from hjbkit.errors import ProblemError, unknown_word
from hjbkit.model.probing import tabulate
from hjbkit.model.scales import scales
from hjbkit.runtime.settings import float64
from hjbkit.solution.answers import Answers
from hjbkit.solution.queries import ask
from hjbkit.solution.view import View

PANELS = ("value", "policy", "trajectories", "residual", "error")
NEED_MODEL = ("trajectories", "residual")
INKS = ["#1f3b57", "#c8442b", "#2e8b57", "#b8860b", "#6a4c93"]
INFINITE = "#d9d9d9"
STOP = -1
"""The part of the policy that says where to stop, beside the components of the control."""


def policy_parts(solution: Answers, shown: Sequence[int] = (0, 1)) -> list[int]:
    """Of many controls, those of the `shown` axes if each axis has one, and else the first two."""
    outline = solution.outline
    size = int(np.prod(solution.outline.control_shape))
    components = range(size) if size <= 4 else shown if size == len(outline.states) else (0, 1)
    return [*components, *[STOP] * ("stop" in outline.probes)]


def draw(
    solution: Answers, panels: Sequence[str], at: Mapping[str, float] | None, t: float, regime: int | None
) -> Figure:
    for panel in panels:
        if panel not in PANELS:
            raise unknown_word("A panel", panel, PANELS)
        if panel in NEED_MODEL:
            solution.require_problem(panel)
    view = View.of(solution.outline, at or {}, t, regime)
    solution.value(view.anchor, t, view.regimes[0])  # refuses a slice outside the window before a figure is opened
    painters: list[Callable[..., str]] = []
    usual = PANELS[: 1 if not solution.representation.knows_policy else 4 if solution.problem else 2]
    for panel in panels or usual:
        parts = [functools.partial(_policy, part=part) for part in policy_parts(solution, view.shown)]
        painters += parts if panel == "policy" else [_PAINTERS[panel]]
    if not painters:
        raise ProblemError("This problem has nothing to choose, so there is no policy to draw.")
    figure, grid = panel_grid(len(painters))
    for axes, paint in zip(grid, painters, strict=True):
        label_axes(axes, view)
        axes.set_title(paint(axes, solution, view) + view.caption, loc="left", fontsize=11, parse_math=False)
    return figure


def panel_grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = count if count < 4 else 2 if count == 4 else 3
    rows = -(-count // columns)
    figure = plt.figure(figsize=(5 * columns, 3.9 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _value(axes: Axes, solution: Answers, view: View) -> str:
    name = "value" if solution.outline.sign > 0 else "cost"
    value = view.sample(solution.value)
    draw_field(axes, view, value, name, cmap="viridis")
    if view.is_map:
        _contours(axes, solution, view, value[0], "white")
    elif np.isfinite(solution.report.error):
        for curve, error in zip(value, view.sample(solution.error), strict=True):
            axes.fill_between(view.coordinates[0], curve - error, curve + error, color=INKS[0], alpha=0.2, linewidth=0)
    return name.capitalize() + (", infinite in grey" if view.is_map and np.ma.is_masked(value) else "")


def _policy(axes: Axes, solution: Answers, view: View, part: int) -> str:
    value = view.sample(solution.value)
    name = f"u[{part}]" if solution.outline.control_shape else "u"
    u = view.sample(solution.should_stop if part == STOP else solution.policy.tabulated)
    u = np.ma.array(u.data.reshape(*value.shape, -1)[..., part], mask=value.mask)
    levels = np.unique(u.compressed())
    labels = [("go on", "stop")[int(level)] if part == STOP else f"{level + 0:.4g}" for level in levels[:10]]
    if view.is_map and 0 < len(levels) <= 9:
        palette = colors.ListedColormap(plt.get_cmap("coolwarm")(np.linspace(0.1, 0.9, len(levels))))
        rank = np.ma.array(np.searchsorted(levels, u.data), mask=u.mask)
        bar = draw_field(axes, view, rank, name * (part != STOP), cmap=palette, vmin=-0.5, vmax=len(levels) - 0.5)
        bar.set_ticks(range(len(levels)), labels=labels)
    else:
        draw_field(axes, view, u, name * (part != STOP), cmap="coolwarm")
        if part == STOP:
            axes.set_yticks(levels, labels=labels)
    return "Stopping rule" if part == STOP else "Policy"


@float64
def _trajectories(axes: Axes, solution: Answers, view: View) -> str:
    problem = solution.require_problem("trajectories")
    random = problem.model.traits.noisy
    starts = view.mesh(2 if view.is_map and random else 4 if view.is_map or random else 10).reshape(
        -1, len(view.anchor)
    )
    regimes = np.resize(view.regimes, len(starts))
    feasible = np.isfinite(solution.value(starts, view.t, regimes))
    if view.is_map:
        value = view.sample(solution.value)[0]
        _contours(axes, solution, view, value, "0.75")
        axes.contourf(*view.coordinates, 1.0 * value.mask, [0.5, 1.5], colors=[INFINITE])
    if not feasible.any():
        return "No finite values to start from"
    model = problem.closed_loop(solution.policy) if problem.model.traits.continuous_controls else problem.model
    duration = min((8 if view.is_map else 3) * scales(model).crossing_time, 5 / max(float(model.discount_rate), 1e-300))
    paths = simulate(problem, solution.policy, starts[feasible], duration=duration, t=view.t, regime=regimes[feasible])
    assert paths.states is not None and paths.times is not None
    for k, (states, end, ended_by) in enumerate(
        zip(paths.states[:, 0], paths.end_time[:, 0], paths.ended_by[:, 0], strict=True)
    ):
        line = (
            states[:, view.shown]
            if view.is_map
            else np.column_stack([states[:, view.shown[0]], paths.times.clip(max=end)])
        )
        ink = INKS[k % len(INKS)] if random else INKS[0]
        axes.plot(*_cut_at_wraps(line, view).T, color=ink, linewidth=0.6 if random else 1)
        axes.plot(*line[0], "o", color=ink, markersize=3.5)
        if ended_by != "duration":
            axes.plot(*line[-1], "o", color=INKS[1], markersize=3.5, zorder=3)
    if not view.is_map:
        axes.set_ylabel("time")
    return "Trajectories"


def _residual(axes: Axes, solution: Answers, view: View) -> str:
    residual = view.sample(solution.residual)
    limit = max(np.quantile(np.abs(residual.data), 0.98), 1e-9 * np.ptp(view.sample(solution.value).data)) or 1.0
    draw_field(axes, view, residual, "residual", extend="both", cmap="RdBu_r", vmin=-limit, vmax=limit)
    return "HJB residual"


def _error(axes: Axes, solution: Answers, view: View) -> str:
    draw_field(axes, view, view.sample(solution.error), "absolute error", cmap="magma_r")
    return "Estimated error"


_PAINTERS = {"value": _value, "trajectories": _trajectories, "residual": _residual, "error": _error}


def draw_field(
    axes: Axes, view: View, by_regime: np.ndarray, name: str, extend: str = "neither", **colouring: Any
) -> Any:
    """Curves, or a map; gives its colour bar."""
    if view.is_map:
        axes.set_facecolor(INFINITE)
        mesh = axes.pcolormesh(*view.coordinates, by_regime[0], shading="nearest", rasterized=True, **colouring)
        return axes.figure.colorbar(mesh, ax=axes, label=name, extend=extend)
    for k, (regime, curve) in enumerate(zip(view.regimes, by_regime, strict=True)):
        axes.plot(*view.coordinates, curve, color=INKS[k % len(INKS)], linewidth=1.5, label=f"regime {regime}")
    axes.set_ylabel(name)
    if np.ma.ptp(by_regime) < 0.02 * np.abs(by_regime).max():  # a constant should look like one
        axes.set_ylim(*np.sort(by_regime.mean() * np.array([0.9, 1.1])))
    if len(view.regimes) > 1:
        axes.legend(frameon=False)
    return None


def _contours(axes: Axes, solution: Answers, view: View, value: np.ma.MaskedArray, colour: str) -> None:
    if value.count() and np.ma.ptp(value) > 0:
        axes.contour(*view.coordinates, value, 12, colors=colour, linewidths=0.5, alpha=0.7, linestyles="solid")
    if solution.problem and (model := solution.problem.model).traits.target:
        level = view.sample(functools.partial(ask, view.outline, lambda s: tabulate(model, ["target"], s)["target"]))[0]
        if level.min() < 0 < level.max():
            axes.contour(*view.coordinates, level, [0], colors=INKS[1], linewidths=1)


def label_axes(axes: Axes, view: View) -> None:
    for side, axis in zip("xy", view.axes, strict=False):
        axes.set(**{f"{side}scale": axis.scale, f"{side}lim": (axis.low, axis.high)})
        if axis.scale == "linear":
            getattr(axes, f"{side}axis").get_major_locator().set_params(nbins=6)
        getattr(axes, f"set_{side}label")(axis.name, parse_math=False)  # a dollar sign is a dollar sign


def _cut_at_wraps(line: np.ndarray, view: View) -> np.ndarray:
    """Breaks a path where an angle wraps, so that no stroke crosses the figure."""
    spans = [(a.high - a.low) / 2 if "periodic" in a.faces else np.inf for a in view.axes]
    jumps = np.flatnonzero((np.abs(np.diff(line[:, : len(spans)], axis=0)) > spans).any(axis=1))
    return np.insert(line, jumps + 1, np.nan, axis=0)
