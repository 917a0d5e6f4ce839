"""The two halves of policy iteration in the upwind scheme: the best controls, and their linear system."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from hjbkit.dynamics.hamiltonian import ValueDerivatives
from hjbkit.errors import ProblemError
from hjbkit.grid.mesh.stencils import BLOCKED, Stencils, finite_differences
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.upwind.boundary import BoundaryData
from hjbkit.grid.schemes.upwind.choosing import HamiltonianInputs, choose
from hjbkit.grid.schemes.upwind.generator import Coefficients, Equation, assemble
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.runtime.arrays import Array

MOST_LAYERS = 3
"""Upwinding gives every path some chance to stray, at any speed, so it overstates a deep infeasible region."""


class System(NamedTuple):
    matrix: sparse.csr_array
    right: np.ndarray
    duration: np.ndarray  # zero where the process quits


class UpwindOperator(BoundaryData):
    def __init__(self, model: Model, mesh: TensorMesh, crossing_time: float, forbidden: Array) -> None:
        super().__init__(model, mesh, crossing_time, forbidden)
        self.stencils = Stencils.of(mesh)
        self.mixed = (
            model.space.dim > 1 and model.has("diffusion") and len(model.functions["diffusion"].shape) == 2
        )
        self._inputs = HamiltonianInputs.blank(model, self.states)
        self._rein = np.ones(self.size)
        past = (self.states.y - np.clip(self.states.y, *mesh.space.window)) / mesh.space.width
        self._loosest = (
            1e-6 / (1 + np.abs(past).max(axis=0)) ** 4
        )  # far out, all speeds are many window widths

    def set_time(self, t: float) -> None:
        super().set_time(t)
        if self.model.has_moving_bounds:
            self._inputs.incumbent[:] = np.nan

    def best(
        self, values: np.ndarray, smooth: np.ndarray, value_scale: np.ndarray, pace: float
    ) -> tuple[Coefficients, np.ndarray]:
        """The best controls given `values`, and where the Hamiltonian has no maximum.

        There, as a first guess may well be convex or falling, speeds well above `pace` are held back,
        and less so each time, or the restraint would make a false solution of its own.
        """
        slopes, curvature, numerical_diffusion = finite_differences(
            self.stencils, self.sides, smooth, values, 4 * value_scale, self.mixed
        )
        if self.mixed and not self.clear.all():  # mixed differences would reach into a region
            curvature[..., ~self.clear] *= np.eye(len(smooth))[..., None]
        derivatives = ValueDerivatives(
            slopes,
            curvature,
            self._by_regime(np.where(self.infeasible, -1e100, values)) - values,
            numerical_diffusion,
        )
        process, runaway = self._feasible(
            self._inputs._replace(derivatives=derivatives), 0.02 * value_scale / pace * self._rein
        )
        self._rein = np.where(runaway, np.maximum(self._rein / 30, self._loosest), self._rein)
        return process, runaway

    def stillest(self) -> Coefficients:
        """The controls that move least, which make a sound first plan whatever the units."""
        friction = np.full(self.size, 1e30 * self.crossing_time**2)
        return self._feasible(self._inputs._replace(friction=friction), friction)[0]

    def system(
        self, process: Coefficients, smooth: np.ndarray, values: np.ndarray, decay: Array, source: Array = 0.0
    ) -> System:
        equation = Equation(
            np.full(self.size, decay), np.full(self.size, source), self.stopping_value, self.infeasible
        )
        *csr, right, duration = assemble(
            self.stencils, self.sides, smooth, process, equation, values, self.mixed
        )
        return System(sparse.csr_array(tuple(csr), shape=(self.size, self.size)), right, duration)

    def require_bounded(self, runaway: np.ndarray) -> None:
        if runaway.any() and (nodes := self._in_window(runaway)).size:
            raise ProblemError(
                f"The Hamiltonian is unbounded: at {describe(self.model, self.states, nodes[len(nodes) // 2])} "
                "a control can gain without limit. Bound the `Box` away from such controls, or give them a "
                "cost that outgrows their effect."
            )

    def _feasible(self, inputs: HamiltonianInputs, restraint: np.ndarray) -> tuple[Coefficients, np.ndarray]:
        """Choose at every node, and bury those that can neither go on nor quit, layer by layer."""
        process, runaway = self._choose(inputs, None)
        inputs = inputs._replace(friction=np.where(runaway, restraint, inputs.friction))
        again, layers, deepest = runaway, 0, 0
        while True:
            if (nodes := np.flatnonzero(again)).size:
                for field, new in zip(process, self._choose(inputs, nodes)[0], strict=True):
                    field[..., nodes] = new
            doomed = (process.switching * self._by_regime(self.infeasible)).any(axis=0)
            process.running[self.must_end | self.infeasible | doomed] = -np.inf
            dying = (process.running == -np.inf) & (self.stopping_value == -np.inf) & ~self.infeasible
            if not dying.any():
                break
            self.mark_infeasible(dying)
            again = self.mesh.largest_near(dying) & ~self.infeasible
            for node in self._in_window(dying)[:1]:
                layers, deepest = layers + 1, node
        exact = self.model.space.dim == 1 and not self.model.has("final")
        if layers > MOST_LAYERS and not exact and self._in_window(~self.infeasible).size:
            raise ProblemError(
                f"From part of the window, as from {describe(self.model, self.states, deepest)}, a constraint cannot "
                "be kept, and the upwind scheme cannot tell how far that part reaches. Shrink the window to where it "
                "can be kept, or make the face an 'exit' with a penalty. Without noise, regimes or a horizon, "
                "`Choices` work too."
            )
        self._inputs.incumbent[:] = process.control
        return process, runaway & (process.running > -np.inf)

    def _choose(self, inputs: HamiltonianInputs, nodes: np.ndarray | None) -> tuple[Coefficients, np.ndarray]:
        active = ~(self.infeasible | self.must_end)
        inputs = inputs._replace(state=self.states, blocked=(self.sides.kind == BLOCKED) & active)
        process, runaway = choose(
            self.model, self.crossing_time, self.constrained, inputs if nodes is None else inputs.take(nodes)
        )
        with np.errstate(invalid="ignore"):
            motion = (
                process.drift.sum(axis=0) + process.covariance.sum(axis=(0, 1)) + process.control.sum(axis=0)
            )
        sound = (process.running < np.inf) & np.isfinite(motion) & (process.switching >= 0).all(axis=0)
        if not sound.all():
            self._diagnose(process, np.arange(self.size) if nodes is None else nodes, ~sound, active)
            process = Coefficients(*(np.where(sound, field, 0) for field in process))
            process.running[~sound] = -np.inf
        return process, runaway

    def _diagnose(
        self, process: Coefficients, nodes: np.ndarray, unsound: np.ndarray, active: np.ndarray
    ) -> None:
        self.require_defined(nodes[unsound & active[nodes]])
        endless, negative = np.zeros((2, self.size), bool)
        endless[nodes], negative[nodes] = process.running == np.inf, (process.switching < 0).any(axis=0)
        self.require_bounded(endless & active)
        for node in self._in_window(negative & active)[:1]:
            raise ProblemError(
                f"`regimes` is no generator matrix: at {describe(self.model, self.states, node)} some control "
                "makes a switching rate negative."
            )

    def _in_window(self, mask: np.ndarray) -> np.ndarray:
        nodes = self.mesh.in_window(np.arange(self.size)).ravel()
        return nodes[mask[nodes]]

    def _by_regime(self, table: np.ndarray) -> np.ndarray:
        """For each node, the table at the same place in every regime, (regimes, nodes)."""
        return np.tile(table.reshape(self.model.space.regimes, -1), self.model.space.regimes)
