"""From a user's states to a batch in normal form, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, is_traced
from hjbkit.errors import ProblemError
from hjbkit.problem.problem import Problem
from hjbkit.problem.reading import read
from hjbkit.problem.space import Space, State, static
from hjbkit.solution.outline import Outline
from hjbkit.solution.representation import Representation

BLOCK = 2**15
"""Large batches are answered in blocks that fit the processor's cache."""


def ask(
    outline: Outline,
    query: Callable[[State], Array],
    x: Any,
    t: Any,
    regime: Any,
    shape: tuple[int, ...] = (),
    past_open: bool = False,
) -> Any:
    """Apply `query`, which gives `shape` per lane, to the user's states."""
    dtype = jnp.result_type(float)
    result: Array
    with jax.enable_x64(True):
        state, batch, inside = read(outline.space, outline.horizon, x, t, regime, past_open)
        if is_traced(*state):
            result = jnp.where(inside, query(state), jnp.nan).astype(dtype)
        else:
            blocks = [query(state.take(slice(k, k + BLOCK))) for k in range(0, len(state.t), BLOCK)]
            result = np.concatenate(blocks, axis=-1) if blocks else np.empty(0)
        return result.T.reshape((*batch, *shape))


@dataclass(frozen=True, eq=False)
class Policy:
    """The control at each state. Past an open face it answers from the padding, then from its edge."""

    outline: Outline
    representation: Representation

    def __call__(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        return ask(self.outline, self.representation.control, x, t, regime, self.outline.control_shape, True)

    def tabulated(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The control from the table alone, which is all that a file knows without the model."""
        return ask(
            self.outline,
            self.representation.tabulated_control,
            x,
            t,
            regime,
            self.outline.control_shape,
            True,
        )

    def normal_form(self, problem: Problem) -> dict[str, Any]:
        """The policy and its stopping rule as model functions of `problem`, which may be a variant."""
        outline, found = self.outline, self.representation
        own = len(outline.states), outline.regimes, outline.control_shape
        other = len(problem.states), problem.space.regimes, problem.control_shape
        if own != other:
            raise ProblemError(
                "This policy is for {} states, {} regimes and controls of shape {}, but the problem has "
                "{}, {} and {}.".format(*own, *other)
            )
        laws = {"policy": found.law, "stop rule": found.stop_law if problem.model.has("stop") else None}
        uses = frozenset(["t"] if outline.horizon < np.inf else [])
        return {
            name: jax.device_put(_Feedback(outline.space, law, uses)) for name, law in laws.items() if law
        }


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Feedback:
    space: Space
    law: Any
    uses: frozenset[str] = static()

    def __call__(self, x: Array, u: Array, t: Array, regime: Array) -> Array:
        return self.law(State.of(self.space.confine(self.space.from_user(x)), t, regime))
