"""The results over seeds, as Markdown."""

from collections.abc import Iterable

import numpy as np

from hjbkit.papers.layout import spread, table
from hjbkit.papers.munos1999.experiments import ADAM, Run, Study, generalised_solution

NEAR = 0.05
"""The largest distance at which a network counts as having found a function."""
HEADINGS = ["median residual", "mean error", "largest error", "mean regret", "passed `verify`"]


def markdown(peaks: Study, car: Study, noise: dict[float, Study]) -> str:
    x = np.linspace(0, 1, 501)

    def near_false_solution(runs: list[Run]) -> str:
        return _count(np.abs(run.solution.value(x) - generalised_solution([x])).max() < NEAR for run in runs)

    sections = {
        "three-peaks": [
            ["method", *HEADINGS, f"within {NEAR} of V_g"],
            *([method, *_cells(runs), near_false_solution(runs)] for method, runs in peaks.runs.items()),
        ],
        "car-on-hill": [["method", *HEADINGS], *([method, *_cells(runs)] for method, runs in car.runs.items())],
        f"three-peaks with noise ({ADAM})": [
            ["noise", *HEADINGS],
            *([f"{level:g}", *_cells(study.runs[ADAM])] for level, study in {0: peaks, **noise}.items()),
        ],
    }
    note = "Medians over the seeds, with the least and the greatest in brackets. Errors are absolute.\n"
    return "\n".join([note, *(table(title, headings, rows) for title, (headings, *rows) in sections.items())])


def _cells(runs: list[Run]) -> list[str]:
    columns = np.array([(run.residual, run.mean_error, run.largest_error, run.regret) for run in runs]).T
    spans = [spread(c) if np.isfinite(c).all() else "" for c in columns]
    return [*spans, _count(run.solution.report.verified for run in runs)]


def _count(outcomes: Iterable[object]) -> str:
    flags = list(map(bool, outcomes))
    return f"{sum(flags)} of {len(flags)}"
