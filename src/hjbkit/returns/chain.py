"""The closed loop on a mesh at one time, as branches from each node to the laws in a table.

The table's rows are the nodes' own laws, then those of the next time slice if there is one, then exit payoffs.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from hjbkit.dynamics.integrators.cubature import Branches, Stepping, branch
from hjbkit.errors import ConvergenceError
from hjbkit.grid.adapt.truncation import Undefined
from hjbkit.grid.markov.system import Inverse
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import in_region
from hjbkit.returns.cells import layout
from hjbkit.returns.interpolation import interpolation
from hjbkit.returns.lottery import exit_laws
from hjbkit.runtime.arrays import map_lanes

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
        cls,
        model: Model,
        noises: tuple[int, ...],
        stepping: Stepping,
        mesh: TensorMesh,
        t: float,
        later: LawSlice,
    ) -> BranchChain:
        """`later` holds the laws at the time `stepping.until`, and has no rows if that is never."""
        states, rate = mesh.states(t), float(model.discount_rate)
        size, widths = len(states.t), mesh.cell(states.y) * mesh.cells + 0 * states.y
        compute = functools.partial(branch, model.within(mesh.walls), noises, stepping)
        found = map_lanes(compute, states, widths, lanes=128 if size < 1500 else 1024)
        if mesh.space.dim == 1 and noises:
            found = _split_near_ends(found, mesh, t)
        chance, reward, foot, goes_on, draws_exit = jax.tree.map(lambda field: field.swapaxes(-1, -2), found)
        blocked = in_region(model, states, "obstacle")
        infeasible = blocked | ((reward == -np.inf) & (chance > 0)).any(axis=1)
        faulty = ~infeasible & ~np.isfinite(reward + chance + foot.y.sum(axis=0)).all(axis=1)
        if faulty.any():
            raise Undefined(states.take(faulty))
        live = ~infeasible[:, None] & (chance > 0)
        chance = np.where(infeasible[:, None], np.arange(chance.shape[1]) == 0, chance)
        goes_on, draws_exit, duration = goes_on & live, draws_exit & live, np.where(live, foot.t - t, 0)
        foot = jax.tree.map(lambda field: field.reshape(*field.shape[:-2], -1), foot)

        going, drawing = np.flatnonzero(goes_on), np.flatnonzero(draws_exit)
        blocks = [sparse.csr_array((0, size))]
        if going.size:
            blocks = [
                interpolation(mesh, foot.take(going), rough=duration.max(axis=1) == 0, infeasible=infeasible)
            ]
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
            sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), (chance.size, len(rows)))
            @ blocks[0]
        )
        discount = np.where(goes_on | draws_exit, np.exp(-rate * duration) * (1 - LEAK), 0)
        chance, reward, discount = map(np.ascontiguousarray, (chance, np.where(live, reward, 0), discount))
        return cls(mesh, chance, reward, discount, np.sum(chance * duration, axis=1), feet, later, infeasible)

    @property
    def size(self) -> int:
        return len(self.chance)

    def transitions(self, power: int) -> sparse.csr_array:
        """(nodes, rows), with the discount to this power."""
        weights, width = (self.chance * self.discount**power).ravel(), self.chance.shape[1]
        starts = np.arange(0, weights.size + 1, width)
        return (
            sparse.csr_array((weights, np.arange(weights.size), starts), (self.size, weights.size))
            @ self.feet
        )

    def bounds(self) -> np.ndarray:
        """Of the returns that the branches can add up to."""
        used = (self.chance > 0) & ~self.infeasible[:, None]
        reward, discount = self.reward[used], self.discount[used]
        loops = np.diff((self.feet[:, : self.size] != 0).indptr).reshape(used.shape)[used] > 0
        for_ever = (reward / (1 - discount))[loops | (discount == 0)]
        ends = [
            np.where(discount > 0, reward + discount * bound, reward)
            for bound in self.known.bounds[np.isfinite(self.known.bounds)]
        ]
        possible = np.concatenate([for_ever, *ends])
        return np.array([possible.min(), possible.max()])


def _split_near_ends(found: Branches, mesh: TensorMesh, t: float) -> Branches:
    """Near an end of the process, a foot goes to one of its two nodes by chance.

    There the chance of escape is linear in the distance, and quantiles are not: interpolating them would turn
    a rare large loss into a common small one.
    """
    over = ~((found.foot.t > t) & (found.chance > 0)).any(axis=0)
    if over.all() or not over.any():
        return found
    zone = mesh.largest_near(over, LAYER)[
        mesh.nearest(found.foot.y.reshape(1, -1), found.foot.regime.ravel())
    ]
    split = zone.reshape(found.chance.shape) & found.goes_on
    position = mesh.position(found.foot.y[0]).clip(0, mesh.shape[0] - ~mesh.periodic[0])
    # That adds variance, which only a wide kick can bear, or one that the end has cut short.
    variance = np.sum(found.chance * (position - np.sum(found.chance * position, axis=0)) ** 2, axis=0)
    split &= (variance > 1) | ~found.goes_on.all(axis=0)
    share = np.where(split, position % 1, 0)

    def side(weight: np.ndarray, position: np.ndarray) -> Branches:
        y = np.where(split, mesh.coordinates(position), found.foot.y)
        return found._replace(chance=found.chance * weight, foot=found.foot._replace(y=y))

    sides = side(1 - share, np.floor(position)), side(share, np.ceil(position))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-2), *sides)


class Sums:
    """Expected sums along the chain, with the discount to some power."""

    def __init__(self, moves: sparse.csr_array, dim: int) -> None:
        size = moves.shape[0]
        self.own, self.others, self._inverse = moves[:, :size], moves[:, size:], Inverse()
        matrix = sparse.eye_array(size, format="csr") - self.own
        self._inverse.update(matrix, 1 if dim == 1 else 3, lambda: matrix)

    def of(self, terms: np.ndarray, transposed: bool = False, tolerance: float = 1e-9) -> np.ndarray:
        total = self._inverse.solve(terms, tolerance, transposed) if self.own.nnz else terms
        if not self._inverse.converged:
            raise ConvergenceError(
                "The moments of the return did not settle. Raise `discount_rate`, or use hk.simulate."
            )
        return total
