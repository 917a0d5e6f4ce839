"""Another's Gymnasium environment, in terms of states and controls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy from gymnasium import spaces

from hjbkit.errors import ProblemError
from hjbkit.problem.arguments import as_array
from hjbkit.problem.axis import Axis
from hjbkit.problem.controls import Box, Choices
from hjbkit.problem.space import space_of


class Bridge:
    def __init__(self, env: Any, states: Sequence[Axis], observe: Callable[[Any], Any] | None) -> None:
        if not all(hasattr(env, name) for name in ("reset", "step", "action_space")) or hasattr(env, "num_envs"):
            raise ProblemError(
                f"`env` must be one Gymnasium environment, from gymnasium.make or hk.make_env, not {env!r:.80}."
            )
        if not (observe is None or callable(observe)):
            raise ProblemError(f"`observe` must be a function from an observation to a state, not {observe!r:.80}.")
        self.space = space_of(states)
        self.observe = observe
        self.actions = env.action_space
        self.controls: Choices | Box
        if isinstance(self.actions, spaces.Discrete):
            self.controls = Choices(self.actions.start + np.arange(self.actions.n))
        elif isinstance(self.actions, spaces.Box) and self.actions.dtype.kind == "f":
            self.controls = Box(self.actions.low.ravel(), self.actions.high.ravel())
        else:
            raise ProblemError(f"The action space must be Discrete or a Box of floats, not {self.actions}.")

    def state(self, observation: Any) -> np.ndarray:
        given = observation if self.observe is None else self.observe(observation)
        x = as_array("An observation" if self.observe is None else "The result of `observe`", given).ravel()
        if len(x) != self.space.dim:
            source = "The observation has" if self.observe is None else "`observe` returns"
            raise ProblemError(
                f"{source} {len(x)} numbers, but `states` has {self.space.dim} axes ({', '.join(self.space.names)}). "
                "Pass an `observe` that maps an observation to one number for each axis."
            )
        return x

    def action(self, u: np.ndarray) -> Any:
        """One control, or a batch of them, in the type that the environment takes."""
        if isinstance(self.controls, Choices):
            return u.astype(self.actions.dtype)[()]
        shape = *u.shape[:-1], *self.actions.shape
        return np.clip(u.reshape(shape).astype(self.actions.dtype), self.actions.low, self.actions.high)
