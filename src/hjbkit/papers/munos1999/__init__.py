"""Munos, Baird and Moore (1999): descent on the HJB residual, and the false solutions that it finds."""

from pathlib import Path

from hjbkit.papers.munos1999 import experiments, figures, tables


def reproduce(folder: Path, seeds: int, effort: float) -> tuple[str, list[Path]]:
    """The tables as Markdown, and the files written. `effort` scales the length of every training."""
    peaks = experiments.three_peaks(seeds, effort)
    car = experiments.car_on_hill(seeds, effort)
    noise = experiments.with_noise(seeds, effort)
    text = tables.markdown(peaks, car, noise)
    path = folder / "tables.md"
    path.write_text(text, encoding="utf-8")
    return text, [path, *figures.write_all(folder, peaks, car, noise)]
