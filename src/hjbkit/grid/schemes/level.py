"""What solving on one mesh gives, whatever the scheme."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hjbkit.grid.mesh.interpolation import Surface, resample
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.closure import Edge


class PolicyTable(NamedTuple):
    controls: np.ndarray  # (m, nodes)
    rivals: np.ndarray | None  # what to weigh each against by looking ahead; itself where that is needless
    stops: np.ndarray | None
    interpolated: bool


@dataclass(frozen=True)
class Level:
    mesh: TensorMesh
    values: np.ndarray  # a layer for each time and regime, counted from the model's origin
    edge: Edge | None
    saw_target: bool
    # These two hold the scheme's arrays, so only the finest level keeps them.
    policy: Callable[[], PolicyTable] | None
    hopeless: Callable[[], np.ndarray] | None  # gives the nodes that there is evidence of being infeasible
    times: np.ndarray = field(default_factory=lambda: np.zeros(1))
    high_order: bool = False
    relative_work: float = 1.0  # how many times the usual work per node it took
    iteration_error: float = 0.0  # what stopping the iteration may leave, relative to the value's range

    @functools.cached_property
    def at_start(self) -> Surface:
        return Surface(self.mesh, self.values[: len(self.values) // len(self.times)], self.high_order)

    def guess_for(self, mesh: TensorMesh) -> np.ndarray:
        if self.high_order:
            states = mesh.states()
            guess = self.at_start(np.clip(states.y, *self.mesh.walls), states.regime)
        else:
            guess = resample(self.mesh, self.values, mesh)
        finite = guess[guess > -np.inf]
        return np.maximum(guess, finite.min() if finite.size else 0)
