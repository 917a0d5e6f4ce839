"""The closed loop on a mesh at one time, as branches from each node to the laws in a table.

The table's rows are the nodes' own laws, then those of the next time slice if there is one, then exit payoffs.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from hjbkit.dynamics.events import Event, Transition, has_exited
from hjbkit.dynamics.integrators.cubature import Stepping, branch
from hjbkit.errors import ConvergenceError
from hjbkit.grid.markov.system import Method, PolicySystem
from hjbkit.grid.mesh.interpolation import cubic_matrix
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import Undefined, in_region
from hjbkit.returns.cells import layout
from hjbkit.returns.lottery import exit_laws
from hjbkit.runtime.batching import map_lanes

LAYER = 8
LEAK = 1e-11
"""Taken off each discount, so that a state at rest has the value zero."""


class LawSlice(NamedTuple):
    means: np.ndarray  # (rows, cells)
    variance: np.ndarray
    bounds: np.ndarray  # the least and the greatest possible return

    @property
    def value(self) -> np.ndarray:
        return self.means @ layout(self.means.shape[1]).masses


@dataclass(frozen=True)
class BranchChain:
    mesh: TensorMesh
    chance: np.ndarray  # (nodes, branches)
    reward: np.ndarray
    discount: np.ndarray  # zero if the reward is all
    duration: np.ndarray  # (nodes,)
    feet: sparse.csr_array  # (nodes * branches, rows)
    known: LawSlice  # the rows after the nodes' own
    infeasible: np.ndarray  # (nodes,): where the return is infinitely bad

    @classmethod
    def of(
        cls, model: Model, noises: tuple[int, ...], stepping: Stepping, mesh: TensorMesh, t: float, later: LawSlice
    ) -> BranchChain:
        """`later` holds the laws at the time `stepping.until`, and has no rows if that is never."""
        states = mesh.states(t)
        size = len(states.t)
        widths = mesh.cell(states.y) * mesh.cells + 0 * states.y
        compute = functools.partial(branch, model.within(mesh.walls), noises, stepping)
        found = map_lanes(compute, states, widths, lanes=128 if size < 1500 else 1024)
        if mesh.space.dim == 1 and noises:
            found = _split_near_ends(found, mesh, t)
        foot, _, reward, discount, event, chance = jax.tree.map(lambda field: field.swapaxes(-1, -2), found)
        goes_on = event == Event.NONE
        draws_exit = has_exited(event) & model.traits.random_exit
        blocked = in_region(model, states, "obstacle")
        infeasible = blocked | ((reward == -np.inf) & (chance > 0)).any(axis=1)
        faulty = ~infeasible & ~np.isfinite(reward + chance + foot.y.sum(axis=0)).all(axis=1)
        if faulty.any():
            raise Undefined(states.take(faulty))
        live = ~infeasible[:, None] & (chance > 0)
        chance = np.where(infeasible[:, None], np.arange(chance.shape[1]) == 0, chance)
        goes_on = goes_on & live
        draws_exit = draws_exit & live
        duration = np.where(live, foot.t - t, 0)
        foot = jax.tree.map(lambda field: field.reshape(*field.shape[:-2], -1), foot)

        going = np.flatnonzero(goes_on)
        drawing = np.flatnonzero(draws_exit)
        blocks = [sparse.csr_array((0, size))]
        if going.size:
            blocks = [cubic_matrix(mesh, foot.take(going), rough=duration.max(axis=1) == 0, infeasible=infeasible)]
        if len(later.means):
            lag = (duration.ravel()[going, None] / (stepping.until - t)).clip(max=1)
            lag[lag > 1 - 1e-9] = 1
            blocks = [sparse.hstack([blocks[0] * (1 - lag), blocks[0] * lag], "csr")]
        if drawing.size:
            means, variance, extremes = exit_laws(model, foot.take(drawing), later.means.shape[1])
            bounds = np.array([min(later.bounds[0], extremes.min()), max(later.bounds[1], extremes.max())])
            later = LawSlice(np.vstack([later.means, means]), np.append(later.variance, variance), bounds)
            blocks = [sparse.block_diag([*blocks, sparse.eye_array(len(drawing))], "csr")]
        rows = np.append(going, drawing)
        feet = (
            sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (chance.size, len(rows))) @ blocks[0]
        )
        discount = np.where(goes_on | draws_exit, discount * (1 - LEAK), 0)
        chance, reward, discount = map(np.ascontiguousarray, (chance, np.where(live, reward, 0), discount))
        return cls(mesh, chance, reward, discount, np.sum(chance * duration, axis=1), feet, later, infeasible)

    @property
    def size(self) -> int:
        return len(self.chance)

    def transitions(self, power: int) -> sparse.csr_array:
        """(nodes, rows), with the discount to this power."""
        weights = (self.chance * self.discount**power).ravel()
        width = self.chance.shape[1]
        starts = np.arange(0, weights.size + 1, width)
        return sparse.csr_array((weights, np.arange(weights.size), starts), (self.size, weights.size)) @ self.feet

    def bounds(self) -> np.ndarray:
        """Of the returns that the branches can add up to."""
        if self.discount.max() >= 1 or self.known.bounds[0] == -np.inf:  # under a negative rate, none are known
            return np.array([-np.inf, np.inf])
        used = (self.chance > 0) & ~self.infeasible[:, None]
        reward = self.reward[used]
        discount = self.discount[used]
        loops = np.diff((self.feet[:, : self.size] != 0).indptr).reshape(used.shape)[used] > 0
        for_ever = (reward / (1 - discount))[loops | (discount == 0)]
        ends = [
            np.where(discount > 0, reward + discount * bound, reward)
            for bound in self.known.bounds[np.isfinite(self.known.bounds)]
        ]
        possible = np.concatenate([for_ever, *ends])
        return np.array([possible.min(), possible.max()])


def _split_near_ends(found: Transition, mesh: TensorMesh, t: float) -> Transition:
    """Near an end of the process, a foot goes to one of its two nodes by chance.

    There the chance of escape is linear in the distance, and quantiles are not: interpolating them would turn
    a rare large loss into a common small one.
    """
    over = ~((found.state.t > t) & (found.probability > 0)).any(axis=0)
    if over.all() or not over.any():
        return found
    zone = mesh.largest_near(over, LAYER)[mesh.nearest(found.state.y.reshape(1, -1), found.state.regime.ravel())]
    split = zone.reshape(found.probability.shape) & (found.event == Event.NONE)
    position = mesh.position(found.state.y[0]).clip(0, mesh.shape[0] - ~mesh.periodic[0])
    # That adds variance, which only a wide kick can bear, or one that the end has cut short.
    variance = np.sum(found.probability * (position - np.sum(found.probability * position, axis=0)) ** 2, axis=0)
    split &= (variance > 1) | ~(found.event == Event.NONE).all(axis=0)
    share = np.where(split, position % 1, 0)

    def side(weight: np.ndarray, position: np.ndarray) -> Transition:
        y = np.where(split, mesh.coordinates(position), found.state.y)
        return found._replace(probability=found.probability * weight, state=found.state._replace(y=y))

    sides = side(1 - share, np.floor(position)), side(share, np.ceil(position))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-2), *sides)


def split(moves: sparse.csr_array, dim: int) -> tuple[PolicySystem, sparse.csr_array]:
    """Moves (nodes, rows) as the system of those among the nodes, and those to the known rows."""
    size = moves.shape[0]
    method = Method.SPARSE_LU if dim == 1 else Method.KRYLOV_WITH_SUBSTITUTION
    return PolicySystem.of_moves(moves[:, :size], np.zeros(size), method), moves[:, size:]


def expected_sum(system: PolicySystem, terms: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    values, converged = system.solve(terms, tolerance)
    if not converged:
        raise ConvergenceError("The moments of the return did not settle. Raise `discount_rate`, or use hk.simulate.")
    return values
