"""How much each node matters to the laws in the window, which decides how far the padding reaches."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from hjbkit.grid.markov.occupation import occupation, start_weights
from hjbkit.grid.mesh.differences import slopes
from hjbkit.returns.cells import layout
from hjbkit.returns.chain import split
from hjbkit.returns.comparing import mean_spread
from hjbkit.returns.table import Table


class Flow(NamedTuple):
    """Of one time slice."""

    moves: sparse.csr_array
    squared_moves: sparse.csr_array  # with the discount squared
    duration: np.ndarray
    risk: np.ndarray


class Importance(NamedTuple):
    time: np.ndarray  # each node's share of the discounted time
    stake: np.ndarray  # that, times how much the law varies there, in standard deviations
    variance: np.ndarray  # its share of the variance

    @classmethod
    def of(cls, table: Table, flows: list[Flow]) -> Importance:
        """Paths start all over the window: most at time zero, and some at every later time."""
        mesh = table.mesh
        window = table.window()
        masses = layout(table.count).masses
        starts = start_weights(mesh)
        size = len(table.first_means)
        spread = mean_spread(window) + 1e-4 * np.ptp(window.first_means)
        arriving = np.array([starts, starts])
        time, stake, variance = np.zeros((3, size))
        for flow, means in zip(flows, table.rows[:, :-2].reshape(len(flows), size, -1), strict=True):
            visits = []
            for k, moves in enumerate((flow.moves, flow.squared_moves)):
                system, to_known = split(moves, mesh.space.dim)
                visits.append(occupation(system, arriving[k] + 0.3 * starts / len(flows), 1e-7))
                arriving[k] = to_known[:, :size].T @ visits[k] if flow is not flows[-1] else 0
            value = means @ masses
            steepness = np.sum(np.abs(slopes(mesh, value)) * mesh.space.width, axis=0)
            variety = np.abs(means - value[:, None]) @ masses + np.nan_to_num(steepness, posinf=0)
            time += visits[0] * flow.duration
            stake += visits[0] * flow.duration * variety / spread
            variance += visits[1] * flow.risk
        whole = time.sum() + 1e-300
        return cls(time / whole, stake / whole, variance / (variance.sum() + 1e-6 * spread**2))
