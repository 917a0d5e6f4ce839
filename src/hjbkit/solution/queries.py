"""From a user's states to a batch in normal form, and back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.space import Space, State
from hjbkit.problem.problem import Problem
from hjbkit.problem.reading import read
from hjbkit.runtime.arrays import Array, Controls, is_traced, static
from hjbkit.runtime.compilation import quick_call
from hjbkit.runtime.settings import own_settings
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
    with own_settings():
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
        if (numbers := _one_state(self.outline, x, t, regime)) is not None:
            for short_cut in self._short_cuts:
                u = short_cut(numbers)
                if not math.isnan(u[0]):  # in the end, the long way says what is wrong
                    return u.reshape(self.outline.control_shape).copy()
        return ask(self.outline, self.representation.control, x, t, regime, self.outline.control_shape, True)

    @functools.cached_property
    def _short_cuts(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        """The checks and the feedback in one compiled call, for control loops. A cheap try may come first."""
        with own_settings():
            feedback = self.representation.feedback
            space = self.outline.space
        cheap = getattr(type(feedback), "where_plain", None)
        feedbacks = [jax.tree_util.Partial(cheap, feedback), feedback] if cheap else [feedback]
        calls = [quick_call(_control_at, (space, np.float64(self.outline.horizon), each)) for each in feedbacks]
        calls[-1](np.append(space.bounds[0], [0, 0]))  # compiled now, and not in the middle of the loop
        return calls

    def tabulated(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The control from the table alone, which is all that a file knows without the model."""
        return ask(self.outline, self.representation.tabulated_control, x, t, regime, self.outline.control_shape, True)

    def normal_form(self, problem: Problem) -> tuple[Any, Any]:
        """The policy and its stopping rule as model functions of `problem`, which may be a variant."""
        outline = self.outline
        found = self.representation
        own = len(outline.states), outline.regimes, outline.control_shape
        other = len(problem.states), problem.space.regimes, problem.control_shape
        if own != other:
            raise ProblemError(
                "This policy is for {} states, {} regimes and controls of shape {}, but the problem has "
                "{}, {} and {}.".format(*own, *other)
            )
        uses = frozenset(["x", "t"] if outline.horizon < np.inf else ["x"])
        stop_rule = found.stop_feedback if problem.model.traits.stopping else None
        return _Feedback(outline.space, found.feedback, uses), stop_rule and _Feedback(outline.space, stop_rule, uses)


def _one_state(outline: Outline, x: Any, t: Any, regime: Any) -> np.ndarray | None:
    """The state, the time and the regime in a row, if they are plain numbers for one state with a control."""
    if isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and not is_traced(x)):
        x = x.tolist() if x.ndim < 2 and x.size == len(outline.states) else None
    numbers = [*x, t, regime] if isinstance(x, list | tuple) else [x, t, regime]
    plain = len(numbers) == len(outline.states) + 2 and all(isinstance(n, float | int | np.integer) for n in numbers)
    return np.array(numbers, float) if plain and outline.control_shape != (0,) else None


def _control_at(parts: tuple[Space, Array, Any], numbers: Array) -> Array:
    space, horizon, feedback = parts
    state, _, inside = read(space, horizon, numbers[:-2], numbers[-2], numbers[-1], past_open=True)
    return jnp.where(inside, feedback(state), jnp.nan).reshape(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Feedback:
    space: Space
    feedback: Any
    uses: frozenset[str] = static()

    def __call__(self, params: list[Array], x: Array, u: Controls, t: Array, regime: Array) -> Array:
        return self.feedback(State.of(self.space.confine(self.space.from_user(x)), t, regime))
