"""The two halves of policy iteration in the upwind scheme: the best controls, and their linear system."""

import numpy as np
from scipy import sparse

from hjbkit.dynamics.hamiltonian import ValueDerivatives
from hjbkit.errors import ProblemError
from hjbkit.grid.markov.system import Method, PolicySystem
from hjbkit.grid.mesh.stencils import BLOCKED, Stencils, finite_differences
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.schemes.upwind.boundary import BoundaryData
from hjbkit.grid.schemes.upwind.choosing import HamiltonianInputs, choose
from hjbkit.grid.schemes.upwind.generator import Coefficients, Equation, assemble
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.model.scales import Scales
from hjbkit.runtime.arrays import Array

MOST_LAYERS = 3
"""Upwinding gives every path some chance to stray, at any speed, so it overstates a deep infeasible region."""


class UpwindOperator(BoundaryData):
    def __init__(self, model: Model, mesh: TensorMesh, sizes: Scales, forbidden: Array) -> None:
        super().__init__(model, mesh, sizes.crossing_time, forbidden)
        self.scales = sizes
        self.stencils = Stencils.of(mesh)
        self.mixed = model.space.dim > 1 and model.traits.correlated
        self._inputs = HamiltonianInputs.blank(model, self.states)
        self._rein = np.ones(self.size)
        past = (self.states.y - np.clip(self.states.y, *mesh.space.window)) / mesh.space.width
        self._loosest = 1e-6 / (1 + np.abs(past).max(axis=0)) ** 4  # far out, all speeds are many window widths

    @property
    def follows_paths(self) -> bool:
        """Whether the chain can only go where paths can, so that an infeasible node truly is."""
        return self.model.space.dim == 1 and not self.model.traits.timed

    def set_time(self, t: float) -> None:
        super().set_time(t)
        if self.model.traits.moving_bounds:
            self._inputs.incumbent[:] = np.nan

    def best(
        self, values: np.ndarray, smooth: np.ndarray, value_scale: np.ndarray, pace: float
    ) -> tuple[Coefficients, np.ndarray]:
        """The best controls given `values`, and where the Hamiltonian has no maximum.

        There, as a first guess may well be convex or falling, speeds well above `pace` are held back,
        and less so each time, or the restraint would make a false solution of its own.
        """
        slopes, curvature, arms = finite_differences(
            self.stencils, self.sides, smooth, values, 4 * value_scale, self.mixed
        )
        if self.mixed and not self.clear.all():  # mixed differences would reach into a region
            curvature[..., ~self.clear] *= np.eye(len(smooth))[..., None]
        switched = self._by_regime(np.where(self.infeasible, -np.inf, values)) - values
        derivatives = ValueDerivatives(slopes, curvature, switched, arms, values)
        process, runaway = self._feasible(
            self._inputs._replace(derivatives=derivatives), 0.02 * value_scale / pace * self._rein
        )
        self._rein = np.where(runaway, np.maximum(self._rein / 30, self._loosest), self._rein)
        return process, runaway

    def stillest(self) -> Coefficients:
        """The controls that move least, which make a sound first policy whatever the units.

        Speed weighs so much that the payoff only breaks ties.
        """
        weight = (self.scales.payoff_size or 1) / np.finfo(float).eps
        friction = np.full(self.size, weight * self.crossing_time**2)
        return self._feasible(self._inputs._replace(friction=friction), friction)[0]

    def system(
        self, process: Coefficients, smooth: np.ndarray | None, values: np.ndarray, decay: Array, source: Array = 0.0
    ) -> PolicySystem:
        """Of high order where `smooth`. It ends where that is better, given `values`."""
        nowhere = np.zeros(process.drift.shape, bool)
        equation = Equation(np.full(self.size, decay), np.full(self.size, source), self.stopping_value, self.infeasible)

        def rows(smooth: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
            *csr, rhs, duration = assemble(self.stencils, self.sides, smooth, process, equation, values, self.mixed)
            return sparse.csr_array(tuple(csr), shape=(self.size, self.size)), rhs, duration

        matrix, rhs, duration = rows(nowhere if smooth is None else smooth)
        method = Method.for_neighbours(len(nowhere), self.size)
        return PolicySystem(matrix, rhs, method, duration, None if smooth is None else lambda: rows(nowhere)[0])

    def require_bounded(self, runaway: np.ndarray) -> None:
        if runaway.any() and (nodes := self.in_window(runaway)).size:
            raise ProblemError(
                f"The Hamiltonian is unbounded: at {describe(self.model, self.states, nodes[len(nodes) // 2])} "
                "a control can gain without limit. Bound the `Box` away from such controls, or give them a "
                "cost that outgrows their effect."
            )

    def _feasible(self, inputs: HamiltonianInputs, restraint: np.ndarray) -> tuple[Coefficients, np.ndarray]:
        """Choose at every node, and mark those as infeasible that can neither go on nor end, layer by layer."""
        process, runaway = self._choose(inputs, None)
        inputs = inputs._replace(friction=np.where(runaway, restraint, inputs.friction))
        again = runaway
        layers = 0
        deepest = 0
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
            for node in self.in_window(dying)[:1]:
                layers = layers + 1
                deepest = node
        is_deep = layers > MOST_LAYERS and self.model.traits.constrained
        if is_deep and not self.follows_paths and self.in_window(~self.infeasible).size:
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
            motion = process.drift.sum(axis=0) + process.covariance.sum(axis=(0, 1)) + process.control.sum(axis=0)
            motion += process.discount_rate
        sound = (process.running < np.inf) & np.isfinite(motion) & (process.switching >= 0).all(axis=0)
        if not sound.all():
            self._diagnose(process, np.arange(self.size) if nodes is None else nodes, ~sound, active)
            process = Coefficients(*(np.where(sound, field, 0) for field in process))
            process.running[~sound] = -np.inf
        return process, runaway

    def _diagnose(self, process: Coefficients, nodes: np.ndarray, unsound: np.ndarray, active: np.ndarray) -> None:
        self.require_defined(nodes[unsound & active[nodes]])
        endless, negative = np.zeros((2, self.size), bool)
        endless[nodes] = process.running == np.inf
        negative[nodes] = (process.switching < 0).any(axis=0)
        self.require_bounded(endless & active)
        for node in self.in_window(negative & active)[:1]:
            raise ProblemError(
                f"`regimes` is no generator matrix: at {describe(self.model, self.states, node)} some control "
                "makes a switching rate negative."
            )

    def in_window(self, mask: np.ndarray) -> np.ndarray:
        nodes = self.mesh.in_window(np.arange(self.size)).ravel()
        return nodes[mask[nodes]]

    def _by_regime(self, table: np.ndarray) -> np.ndarray:
        """For each node, the table at the same place in every regime, (regimes, nodes)."""
        return np.tile(table.reshape(self.model.space.regimes, -1), self.model.space.regimes)
