"""Wiltzer, Meger and Bellemare (2022): the HJB equation of the return's distribution."""

import importlib.util
from pathlib import Path

from hjbkit.papers.wiltzer2022 import experiments, frequency, trained


def reproduce(folder: Path, seeds: int, effort: float) -> tuple[str, list[Path]]:
    """The tables as Markdown, and the files written. `seeds` and `effort` apply to the training and the learning."""
    results = {
        "two-lotteries": experiments.two_lotteries(),
        "loss": experiments.loss_against_size(),
        "quantile-system": experiments.quantile_system(),
        "trained": trained.on_the_loss(seeds, round(3000 * effort) + 1),
    }
    if importlib.util.find_spec("gymnasium"):
        results["frequency"] = frequency.against_frequency(seeds, max(200 * effort, 10))
    text = "\n".join(result.table for result in results.values())
    written = [folder / "tables.md"]
    if "frequency" not in results:
        text += "\nThe frequency experiment was left out, as it needs `pip install gymnasium`.\n"
    written[0].write_text(text, encoding="utf-8")
    for name, result in results.items():
        written.append(folder / f"{name}.png")
        result.figure.savefig(written[-1], dpi=110)
    return text, written
