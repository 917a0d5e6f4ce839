"""Figures 3 to 11 of the paper, each beside the right answer and the result of `Neural`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import hjbkit as hk
from hjbkit.papers.layout import CURED, FALSE, PALE, TRUE, panel_row
from hjbkit.papers.munos1999.experiments import ADAM, NEURAL, PUBLISHED, Study, generalised_solution

LINE = np.linspace(0, 1, 801)
PLANE = np.stack(np.meshgrid(np.linspace(-1, 1, 161), np.linspace(-4, 4, 161)), axis=-1)
CAR_AXES = {"xlabel": "position", "ylabel": "velocity", "xlim": (-1, 1), "ylim": (-4, 4)}
STARTS = np.array([(-0.5, 0), (0, 0), (0, 2), (0.5, 1), (-0.8, 2), (0.4, -2), (-0.7, -1)])


def write_all(folder: Path, peaks: Study, car: Study, noise: dict[float, Study]) -> list[Path]:
    drawn = dict(zip([f"figure-{k}" for k in range(3, 12)], [*_car(car), *_peaks(peaks)], strict=True))
    for name, figure in (drawn | {"noise": _noise(noise)}).items():
        figure.savefig(folder / f"{name}.png", dpi=110)
    return [folder / f"{name}.png" for name in [*drawn, "noise"]]


def _car(study: Study) -> Iterator[Figure]:
    """The 1999 method is shown by the seed with the least residual, which is the one that it would prefer."""
    residual_trained = min(study.runs[ADAM], key=lambda run: run.residual).solution
    shown = {ADAM: residual_trained, "Grid": study.truth, NEURAL: study.runs[NEURAL][0].solution}
    values = [solution.value(PLANE) for solution in shown.values()]
    x, v = PLANE.transpose(2, 0, 1)

    def maps(title: str, names: Any, fields: list[np.ndarray], label: str, **colours: Any) -> tuple[Figure, Any]:
        figure, panels = panel_row(title, names, subplot_kw=CAR_AXES)
        meshes = [
            axes.pcolormesh(x, v, field, rasterized=True, **colours) for axes, field in zip(panels, fields, strict=True)
        ]
        figure.colorbar(meshes[0], ax=panels, label=label)
        return figure, panels

    figure, panels = panel_row("Figure 3: the value function", shown, subplot_kw={"projection": "3d"})
    for axes, value in zip(panels, values, strict=True):
        axes.plot_surface(x, v, value, cmap="viridis", vmin=-1, vmax=1, rcount=80, ccount=80)
        axes.set(**CAR_AXES, zlim=(-1, 1), xticks=[-1, 0, 1], yticks=[-4, 0, 4], zticks=[-1, 0, 1])
        axes.view_init(35, -120)
    yield figure

    names = [f"{ADAM}, less Grid", "Grid", f"{NEURAL}, less Grid"]
    fields = [values[0] - values[1], values[1], values[2] - values[1]]
    yield maps("Figure 4: the value on a fine grid", names, fields, "value", cmap="RdBu_r", vmin=-1, vmax=1)[0]
    fields = [solution.residual(PLANE) for solution in shown.values()]
    yield maps("Figure 5: the HJB residual", shown, fields, "residual", cmap="RdBu_r", vmin=-1, vmax=1)[0]

    problem = study.truth.require_problem("reproduce")
    paths = [hk.simulate(problem, solution.policy, STARTS, duration=8) for solution in shown.values()]
    names = [f"{name}: mean return {found.returns.mean():.2f}" for name, found in zip(shown, paths, strict=True)]
    over_values = maps("Figure 6: trajectories, over the value", names, values, "value", alpha=0.6, vmin=-1, vmax=1)
    fields = [solution.policy.tabulated(PLANE) for solution in shown.values()]
    over_policies = maps("Figure 7: trajectories, over the policy", names, fields, "thrust", cmap="coolwarm", alpha=0.4)
    for figure, panels in (over_values, over_policies):
        for axes, found in zip(panels, paths, strict=True):
            axes.plot(*np.asarray(found.states)[:, 0].T, color="black", linewidth=0.8)
            axes.plot(*STARTS.T, "o", color="black", markersize=4)
        yield figure


def _peaks(study: Study) -> Iterator[Figure]:
    false = hk.Solution.from_function(study.truth.require_problem("reproduce"), generalised_solution)
    networks = {method: [run.solution for run in runs] for method, runs in study.runs.items()}
    inks = {PUBLISHED: PALE, ADAM: FALSE, NEURAL: CURED}
    cured = {NEURAL: networks[NEURAL]}

    def curves(title: str, shown: dict[str, list[hk.Solution]], query: str = "value") -> Figure:
        figure, panels = panel_row(title, shown, sharey=True, subplot_kw={"xlabel": "x", "xlim": (0, 1)})
        for axes, (name, solutions) in zip(panels, shown.items(), strict=True):
            for solution in solutions:
                axes.plot(LINE, getattr(solution, query)(LINE), color=inks.get(name, TRUE), linewidth=1.2)
            if query == "value":
                axes.plot(LINE, study.truth.value(LINE), ":", color=TRUE, linewidth=1, label="V")
            if name in (PUBLISHED, ADAM) and query == "value":
                axes.plot(LINE, false.value(LINE), "--", color="0.4", linewidth=1, label="$V_g$")
                axes.legend(frameon=False)
        panels[0].set(ylabel=query, **({"ylim": (-1, 1)} if query == "residual" else {}))
        return figure

    yield curves("Figure 8: the value function V", {"Grid": [study.truth], **cured})
    shown = {f"$V_g$, on which verify finds a gap of {hk.verify(false).gap:.1f}": [false], "Grid": [study.truth]}
    yield curves("Figure 9: a generalised solution, with V dotted", shown | cured)
    yield curves("Figure 10: what the networks learn, one line a seed", networks)
    yield curves("Figure 11: their HJB residuals", {**networks, "Grid": [study.truth]}, "residual")


def _noise(studies: dict[float, Study]) -> Figure:
    title = f"Does noise cure the method? {ADAM}, one line a seed, with the noisy problem's V dotted"
    figure, panels = panel_row(
        title, [f"noise {noise:g}" for noise in studies], sharey=True, subplot_kw={"xlabel": "x"}
    )
    for axes, study in zip(panels, studies.values(), strict=True):
        for run in study.runs[ADAM]:
            axes.plot(LINE, run.solution.value(LINE), color=FALSE, linewidth=1.2)
        axes.plot(LINE, study.truth.value(LINE), ":", color=TRUE)
    panels[0].set_ylabel("value")
    return figure
