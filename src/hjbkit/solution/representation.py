"""What a solver's own form of a solution must offer. It works in the normal form of `Model`."""

import functools
from typing import Any, Protocol, TypeAlias

import numpy as np

from hjbkit.arrays import Array, hot_loop, is_traced, map_lanes

Variables: TypeAlias = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Named arrays with named dimensions, as a file holds them."""


class Representation(Protocol):
    """Queries take a batch (d, lanes), traced or not."""

    @property
    def kind(self) -> str:
        """The tag by which `load` knows it."""

    @property
    def law(self) -> Any:
        """The policy as a JAX pytree that maps a traced batch to controls (m, lanes)."""

    def value(self, y: Array) -> Array: ...

    def gradient(self, y: Array) -> Array: ...

    def error(self, y: Array) -> Array: ...

    def control(self, y: Array) -> Array: ...

    def tabulated_control(self, y: Array) -> Array:
        """The control as far as it is known without the model's code."""

    def nodes(self) -> list[np.ndarray]:
        """Where along each axis of the window it is best tabulated."""

    def variables(self, sign: float) -> Variables:
        """What to store, with values in the user's `sign`."""


def apply_law(law: Any, y: Array) -> Array:
    return law(y) if is_traced(y) else map_lanes(functools.partial(_compiled_law, law), y)


@hot_loop
def _compiled_law(law: Any, y: Array) -> Array:
    return law(y)
