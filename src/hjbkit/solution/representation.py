"""What a solver's own form of a solution must offer. It works in the normal form of `Model`."""

import functools
from typing import Any, Protocol

import numpy as np

from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled

type Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Named arrays with named dimensions, as a file holds them."""


class Representation(Protocol):
    """Queries take a batch, traced or not. A kind that can be stored also has `restore` and `network`."""

    @property
    def kind(self) -> str:
        """The tag by which `load` knows it."""

    @property
    def knows_policy(self) -> bool:
        """False if the policy needs the model's code, and that is missing."""

    @property
    def feedback(self) -> Any:
        """The policy as a JAX pytree that maps a traced batch to controls (m, lanes)."""

    @property
    def stop_feedback(self) -> Any:
        """The same for `stops`, or None without stopping."""

    @property
    def times(self) -> np.ndarray:
        """The times at which it is best tabulated."""

    def value(self, state: State) -> Array: ...

    def gradient(self, state: State) -> Array: ...

    def curvature(self, state: State) -> Array: ...

    def rate(self, state: State) -> Array:
        """The value's derivative in time."""

    def error(self, state: State) -> Array: ...

    def control(self, state: State) -> Array: ...

    def tabulated_control(self, state: State) -> Array:
        """The control as far as it is known without the model's code."""

    def stops(self, state: State) -> Array: ...

    def nodes(self) -> list[np.ndarray]:
        """Where along each axis of the window it is best tabulated."""

    def variables(self, sign: float) -> Variables:
        """What to store, with values in the user's `sign`."""


def apply_feedback(feedback: Any, state: State) -> Array:
    return map_lanes(functools.partial(_compiled_feedback, feedback), state)


@compiled
def _compiled_feedback(feedback: Any, state: State) -> Array:
    return feedback(state)
