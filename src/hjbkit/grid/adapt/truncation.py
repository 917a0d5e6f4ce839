"""How far the grid reaches past open faces: wide at first, then only as far as paths go."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.grid.mesh.grading import Placement
from hjbkit.grid.mesh.tensor import BEND, TensorMesh
from hjbkit.model.model import Model
from hjbkit.model.probing import Undefined, describe, first_fault, require_defined
from hjbkit.model.space import Space, State
from hjbkit.runtime.arrays import Array

SURVEY = (2.0, 1.0, 0.75, 0.5)
"""The first padding by dimension. It reaches 370, 6.8, 2.5 and 0.9 window widths."""
WIDEST = (10.0, 5.0, 4.0, 4.0)
"""This reaches 1e16, 6e7, 1e6 and 1e6 window widths."""


def bend_for_tails(space: Space) -> np.ndarray:
    """On a log axis a power law is an exponential, which only cells that stay narrow can follow."""
    return np.where(space.logs, 3.0, BEND)[:, None]


@dataclass(frozen=True)
class Padding:
    space: Space
    share: np.ndarray  # (2, d, 1): cells past each face, per cell of the window
    limit: np.ndarray
    least: int  # cells past each open face
    faults: dict[tuple[int, int], str]  # why the limit of a face was lowered
    bend: Array
    placement: Placement | None

    @classmethod
    def survey(cls, space: Space, least: int, bend: Array = BEND, placement: Placement | None = None) -> Padding:
        # Past a log axis, reach is limited to factors of 1e5 at first and 1e30 at most.
        reach = np.where(space.logs, np.array([[12.0], [70.0]]), np.inf)[..., None]
        first, limit = bend * np.arcsinh(reach / (bend * space.width))[:, None]
        space, is_open = jax.device_get(space), space.faces("open")
        return cls(
            space,
            np.minimum(first, SURVEY[space.dim - 1]) * is_open,
            np.minimum(limit, WIDEST[space.dim - 1]) * is_open,
            least,
            {},
            bend,
            placement,
        )

    def mesh(self, cells: np.ndarray) -> TensorMesh:
        """With even nodes, which is all that it takes to know its size."""
        counts = np.minimum(np.ceil(self.share * cells - 1e-9).clip(self.least), np.floor(self.limit * cells))
        return TensorMesh(self.space, cells, counts.astype(int), self.bend)

    def grown(self, faces: np.ndarray) -> Padding:
        return replace(self, share=np.where(faces, np.minimum(1.5 * self.share + 0.1, self.limit), self.share))

    def trimmed(self, mesh: TensorMesh, occupation: np.ndarray, negligible: float) -> Padding:
        """Without the outer layers whose visits are negligible."""
        occupation = mesh.layers(occupation).sum(axis=0)
        needed = np.zeros_like(self.share)
        for axis in range(occupation.ndim):
            layers = np.moveaxis(occupation, axis, 0).reshape(mesh.shape[axis], -1).sum(axis=1)
            for side, inwards in enumerate((layers, layers[::-1])):
                needed[side, axis] = np.sum(inwards[: mesh.padding[side, axis, 0]].cumsum() > negligible)
        # Paths swing further out than the nodes at which their holds end.
        return replace(self, share=np.minimum(1.15 * needed / mesh.cells, self.share))

    def attempt[T](self, model: Model, cells: np.ndarray, work: Callable[[TensorMesh], T]) -> tuple[Padding, T]:
        """Do `work` on the mesh, pulled in as far as it takes for the model to be defined on it."""
        padding = self
        while True:
            mesh = replace(padding.mesh(cells), grading=self.placement.grading(cells) if self.placement else None)
            try:
                return padding, work(mesh)
            except Undefined as undefined:
                padding = padding._short_of(model, mesh, undefined.states)

    def widened[T](
        self,
        model: Model,
        cells: np.ndarray,
        work: Callable[[TensorMesh], T],
        at_fault: Callable[[T], np.ndarray],
        most_nodes: int,
    ) -> tuple[Padding, T]:
        """Do `work` again and again, wider at the faces that its result finds at fault, while there is room."""
        padding = self
        while True:
            padding, result = padding.attempt(model, cells, work)
            wider = padding.grown(at_fault(result))
            if np.array_equal(wider.share, padding.share) or wider.mesh(cells).size > most_nodes:
                return padding, result
            padding = wider

    def _short_of(self, model: Model, mesh: TensorMesh, states: State) -> Padding:
        """Pulled in until it excludes the states, at which the model is undefined."""
        offset = (mesh.position(states.y) - mesh.padding[0]) / mesh.cells
        depths = np.where(self.space.faces("open"), np.stack([-offset, offset - 1]), 0).clip(min=0)
        require_defined(model, states.take(np.flatnonzero(depths.max(axis=(0, 1)) <= 1e-12)[:4096]))
        limit = self.limit.copy()
        faults = dict(self.faults)
        while (left := np.flatnonzero((depths <= limit + 1e-9).all(axis=(0, 1)) & depths.any(axis=(0, 1)))).size:
            nearest = left[depths[..., left].sum(axis=(0, 1)).argmin()]
            side, axis = map(int, np.unravel_index(depths[..., nearest].argmax(), limit.shape[:2]))
            limit[side, axis] = max(depths[side, axis, nearest] - 1e-8, 0)
            faults[side, axis] = first_fault(model, states.take([nearest])) or "the model is undefined"
        if np.array_equal(limit, self.limit):
            raise ProblemError(f"The model is undefined at {describe(model, states, 0)}.")
        return replace(self, limit=limit, faults=faults)

    def exhausted(self) -> np.ndarray:
        """The faces that are as far out as they can be, though the model is defined further."""
        faces = self.space.faces("open") & (self.share >= self.limit)
        for side, axis in self.faults:
            faces[side, axis] = False
        return faces

    def require_room(self, faces: np.ndarray) -> None:
        """Raise if paths need one of these faces further out than the model is defined."""
        for (side, axis), fault in self.faults.items():
            if faces[side, axis, 0]:
                raise ProblemError(
                    f"Paths leave the window through {self.space.face_name(side, axis)}, which is open, but "
                    f"out there {fault}. Give that face another `ends` ('constrain', 'reflect' or 'exit'), "
                    "or the axis scale='log'."
                )
