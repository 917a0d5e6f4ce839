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
from hjbkit.problem.space import Space, static
from hjbkit.solution.outline import Outline
from hjbkit.solution.representation import Representation

BLOCK = 2**15
"""Large batches are answered in blocks that fit the processor's cache."""


def ask(
    space: Space,
    query: Callable[[Array], Array],
    x: Any,
    shape: tuple[int, ...] = (),
    past_open: bool = False,
) -> Any:
    """Apply `query`, which gives `shape` per lane, to the states `x`."""
    dtype = jnp.result_type(float)
    result: Array
    with jax.enable_x64(True):
        y, batch, inside = space.read(x, past_open)
        if is_traced(y):
            result = jnp.where(inside, query(y), jnp.nan).astype(dtype)
        elif y.size:
            result = np.concatenate(
                [query(y[:, k : k + BLOCK]) for k in range(0, y.shape[1], BLOCK)], axis=-1
            )
        else:
            result = np.empty(0)
        return result.T.reshape((*batch, *shape))


@dataclass(frozen=True)
class Policy:
    """The control at each state. Past an open face it answers from the padding, then from its edge."""

    outline: Outline
    representation: Representation

    def __call__(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        outline = self.outline
        return ask(outline.space, self.representation.control, x, outline.control_shape, past_open=True)

    def tabulated(self, x: Any) -> np.ndarray:
        """The control of the nearest node, which is all that a file knows without the model."""
        outline = self.outline
        return ask(
            outline.space, self.representation.tabulated_control, x, outline.control_shape, past_open=True
        )

    def normal_form(self, problem: Problem) -> Any:
        """As a model function of `problem`, which need not be the one that was solved."""
        own, other = (
            (len(self.outline.states), self.outline.control_shape),
            (len(problem.states), problem.control_shape),
        )
        if own != other:
            raise ProblemError(
                f"This policy is for {own[0]} states and controls of shape {own[1]}, but the problem has "
                f"{other[0]} and {other[1]}."
            )
        return jax.device_put(_Feedback(self.outline.space, self.representation.law, frozenset()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Feedback:
    space: Space
    law: Any
    uses: frozenset[str] = static()

    def __call__(self, x: Array, u: Array) -> Array:
        return self.law(self.space.confine(self.space.from_user(x)))
