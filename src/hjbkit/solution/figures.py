"""Figures of a solution: curves along one axis, maps over two."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.process.scales import scales
from hjbkit.process.simulation import simulate
from hjbkit.solution.view import View

if TYPE_CHECKING:
    from hjbkit.solution.solution import Solution

PANELS = ("value", "policy", "trajectories", "residual", "error")
NEED_MODEL = ("trajectories", "residual")
INK, ACCENT, INFINITE = "#1f3b57", "#c8442b", "#d9d9d9"


def draw(solution: "Solution", panels: Sequence[str], at: Mapping[str, float] | None) -> Figure:
    for panel in panels:
        if panel not in PANELS:
            raise unknown_word("A panel", panel, PANELS)
        if panel in NEED_MODEL and solution.problem is None:
            raise ProblemError(f"The {panel} panel needs the model's code: use hk.load(path, problem).")
    view, controls = View.of(solution.outline.states, at or {}), int(np.prod(solution.outline.control_shape))
    solution.value(view.anchor)  # refuses a slice outside the window before a figure is opened
    panels = panels or [panel for panel in PANELS[:4] if solution.problem or panel not in NEED_MODEL]
    jobs = [(panel, k) for panel in panels for k in range(controls if panel == "policy" else 1)]
    if not jobs:
        raise ProblemError("This problem has no controls, so there is no policy to draw.")
    columns = len(jobs) if len(jobs) < 4 else 2 if len(jobs) == 4 else 3
    rows = -(-len(jobs) // columns)
    figure = plt.figure(figsize=(5 * columns, 3.9 * rows), layout="constrained")
    for place, (panel, k) in enumerate(jobs, start=1):
        axes = figure.add_subplot(rows, columns, place)
        _label_axes(axes, view)
        title = _PAINTERS[panel](axes, solution, view, *([k] if panel == "policy" else []))
        axes.set_title(title + view.caption, loc="left", fontsize=11, parse_math=False)
    return figure


def _value(axes: Axes, solution: "Solution", view: View) -> str:
    name = "value" if solution.outline.sign > 0 else "cost"
    x, value = _sample(view, solution.value)
    mesh = _field(axes, view, x, value, name, cmap="viridis")
    if mesh is not None:
        _contours(axes, view, x, value, "white")
    elif np.isfinite(solution.report.error):
        error = np.ma.masked_invalid(solution.error(x))
        axes.fill_between(
            x[:, view.shown[0]], value - error, value + error, color=INK, alpha=0.2, linewidth=0
        )
    return name.capitalize() + (", infinite in grey" if mesh is not None and np.ma.is_masked(value) else "")


def _policy(axes: Axes, solution: "Solution", view: View, component: int) -> str:
    x, value = _sample(view, solution.value)
    u = np.ma.array(solution.policy.tabulated(x).reshape(*value.shape, -1)[..., component], mask=value.mask)
    name = f"u[{component}]" if solution.outline.control_shape else "u"
    levels = np.unique(u.compressed())
    if len(view.shown) == 2 and 0 < len(levels) <= 9:
        palette = plt.get_cmap("coolwarm")(np.linspace(0.1, 0.9, len(levels)))
        rank = np.ma.array(np.searchsorted(levels, u.data), mask=u.mask)
        mesh = _field(
            axes, view, x, rank, name, cmap=colors.ListedColormap(palette), vmin=-0.5, vmax=len(levels) - 0.5
        )
        mesh.colorbar.set_ticks(range(len(levels)), labels=[f"{level:.4g}" for level in levels])
    else:
        _field(axes, view, x, u, name, cmap="coolwarm")
    return "Policy"


def _trajectories(axes: Axes, solution: "Solution", view: View) -> str:
    problem = solution.problem
    assert problem is not None
    flat = len(view.shown) == 1
    starts = view.mesh(10 if flat else 4, inset=True).reshape(-1, len(view.states))
    starts = starts[np.isfinite(solution.value(starts))]
    if not flat:
        x, value = _sample(view, solution.value)
        _contours(axes, view, x, value, "0.75")
        axes.contourf(*_coordinates(view, x), 1.0 * value.mask, [0.5, 1.5], colors=[INFINITE])
    if not len(starts):
        return "No finite values to start from"
    duration = (3 if flat else 8) * scales(problem.model).crossing_time
    paths = simulate(problem, solution.policy, starts, duration=duration)
    assert paths.states is not None and paths.times is not None
    for states, ended_by in zip(paths.states[:, 0], paths.ended_by[:, 0], strict=True):
        line = states[:, view.shown] if not flat else np.column_stack([states[:, view.shown[0]], paths.times])
        line = line[: 2 + np.flatnonzero(np.r_[True, np.diff(states, axis=0).any(axis=1)][1:]).max(initial=0)]
        axes.plot(*_cut_at_wraps(line, view).T, color=INK, linewidth=1)
        axes.plot(*line[0], "o", color=INK, markersize=3.5)
        if ended_by != "duration":
            axes.plot(
                *line[-1],
                "o",
                color=ACCENT,
                markersize=3.5,
                clip_on=not flat and bool(view.caption),
                zorder=3,
            )
    if flat:
        axes.set_ylabel("time")
    return "Trajectories"


def _residual(axes: Axes, solution: "Solution", view: View) -> str:
    x, residual = _sample(view, solution.residual)
    limit = np.quantile(np.abs(residual.compressed()), 0.98) or 1.0
    _field(axes, view, x, residual, "residual", extend="both", cmap="RdBu_r", vmin=-limit, vmax=limit)
    return "HJB residual"


def _error(axes: Axes, solution: "Solution", view: View) -> str:
    _field(axes, view, *_sample(view, solution.error), "absolute error", cmap="magma_r")
    return "Estimated error"


_PAINTERS: dict[str, Callable[..., str]] = dict(
    zip(PANELS, (_value, _policy, _trajectories, _residual, _error), strict=True)
)


def _sample(view: View, query: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ma.MaskedArray]:
    x = view.mesh(801 if len(view.shown) == 1 else 321)
    result = query(x)
    return x, np.ma.array(np.nan_to_num(result, posinf=0, neginf=0), mask=~np.isfinite(result))


def _coordinates(view: View, x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x[..., view.shown], -1, 0)


def _field(
    axes: Axes,
    view: View,
    x: np.ndarray,
    field: np.ndarray,
    name: str,
    extend: str = "neither",
    **colouring: Any,
) -> Any:
    """A curve, or a map with its colour bar."""
    if len(view.shown) == 1:
        axes.plot(*_coordinates(view, x), field, color=INK, linewidth=1.5)
        axes.set_ylabel(name)
        return None
    axes.set_facecolor(INFINITE)
    mesh = axes.pcolormesh(*_coordinates(view, x), field, shading="nearest", rasterized=True, **colouring)
    axes.figure.colorbar(mesh, ax=axes, label=name, extend=extend)
    return mesh


def _contours(axes: Axes, view: View, x: np.ndarray, value: np.ma.MaskedArray, colour: str) -> None:
    if value.count() and np.ma.ptp(value) > 0:
        axes.contour(
            *_coordinates(view, x), value, 12, colors=colour, linewidths=0.5, alpha=0.7, linestyles="solid"
        )


def _label_axes(axes: Axes, view: View) -> None:
    for side, axis in zip("xy", view.axes, strict=False):
        axes.set(**{f"{side}scale": axis.scale, f"{side}lim": (axis.low, axis.high)})
        if axis.scale == "linear":
            getattr(axes, f"{side}axis").get_major_locator().set_params(nbins=6)
        getattr(axes, f"set_{side}label")(axis.name, parse_math=False)


def _cut_at_wraps(line: np.ndarray, view: View) -> np.ndarray:
    """Breaks a path where an angle wraps, so that no stroke crosses the figure."""
    spans = [(a.high - a.low) / 2 if "periodic" in a.faces else np.inf for a in view.axes]
    jumps = np.flatnonzero((np.abs(np.diff(line[:, : len(spans)], axis=0)) > spans).any(axis=1))
    return np.insert(line, jumps + 1, np.nan, axis=0)
