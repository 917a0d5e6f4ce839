"""What the reproductions share: rows of panels, and Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from hjbkit.solution.figures import INKS

TRUE, FALSE, CURED, PALE = INKS[:4]


class Result(NamedTuple):
    figure: Figure
    table: str


def spread(numbers: np.ndarray) -> str:
    return f"{np.median(numbers):.2g} ({numbers.min():.2g} to {numbers.max():.2g})"


def panel_row(title: str, names: Any, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3.9 * len(names), 3.7), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, len(names), **options)
    for axes, name in zip(panels, names, strict=True):
        axes.set_title(name, fontsize=10)
    return figure, panels


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ("| " + " | ".join(row) + " |\n" for row in (headings, ["---"] * len(headings), *rows))
    return f"### {title}\n\n" + "".join(lines)
