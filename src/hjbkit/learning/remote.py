"""`make_env` in a forked process, such as a worker of Gymnasium's `AsyncVectorEnv`, where JAX cannot run."""

from typing import Any

import gymnasium

from hjbkit.learning.environment import Environment
from hjbkit.problem.problem import Problem
from hjbkit.runtime.processes import in_fresh_process

_served: list[Environment] = []
"""In the helper process."""


class RemoteEnvironment(gymnasium.Env):
    """Stands for an `Environment` that lives in a fresh process."""

    def __init__(self, problem: Problem, frequency: float, duration: float | None = None) -> None:
        self.problem = problem
        self._number, attributes = in_fresh_process(_open, problem, frequency, duration)
        vars(self).update(attributes)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return in_fresh_process(_reset, self._number, seed, options)

    def step(self, action: Any) -> Any:
        return in_fresh_process(_step, self._number, action)


def _open(problem: Problem, frequency: float, duration: float | None) -> tuple[int, dict[str, Any]]:
    _served.append(environment := Environment(problem, frequency, duration))
    public = "observation_space", "action_space", "frequency", "dt", "duration", "ruin"
    return len(_served) - 1, {name: getattr(environment, name) for name in public}


def _reset(number: int, seed: int | None, options: dict[str, Any] | None) -> Any:
    return _served[number].reset(seed=seed, options=options)


def _step(number: int, action: Any) -> Any:
    return _served[number].step(action)
