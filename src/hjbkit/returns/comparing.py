"""Measuring a table of laws against a coarser one."""

import numpy as np

from hjbkit.returns.cells import Cells, layout, with_mean
from hjbkit.returns.table import Table


def mean_spread(table: Table) -> float:
    """The mean standard deviation at time zero, as the cells have it, or a trifle if there is none."""
    means = table.first_means[:: len(table.first_means) // 500 * 2 + 1]
    return float(np.sqrt(Cells.of(means, table.bounds).variance).mean() + 1e-9 * np.abs(means).mean() + 1e-300)


def has_atoms(table: Table) -> bool:
    """Whether many laws have a sizeable atom beside other returns."""
    means = table.first_means
    cells = layout(table.count)
    spread = np.abs(means - (means @ cells.masses)[:, None]) @ cells.masses
    flat = np.diff(means) < 0.01 * spread[:, None] * cells.gaps
    return bool(np.mean((flat @ cells.masses[1:] > 0.1) & (spread > 0.1 * spread.mean())) > 0.1)


def compare(table: Table, coarser: Table) -> float:
    """Make each node's distance from the coarser law its error. Gives their mean, in standard deviations."""
    size = len(table.first_means)
    masses = layout(table.count).masses
    for k, t in enumerate(table.times):
        rows = table.rows[k * size : (k + 1) * size]
        other = coarser.at(table.mesh.states(t)).means
        other = with_mean(Cells.of(other, table.bounds).cell_means(table.count), rows[:, :-2] @ masses, table.bounds)
        rows[:, -1] = np.abs(rows[:, :-2] - other) @ masses
    return float(table.rows[:size, -1].mean() / mean_spread(table))
