"""`make_env`, kept apart from its class so that it loads without Gymnasium."""

import importlib.util

lazy import gymnasium

from hjbkit.errors import Error
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.processes import is_forked
lazy from hjbkit.learning.environment import Environment
lazy from hjbkit.learning.remote import RemoteEnvironment


def make_env(problem: Problem, frequency: float, *, duration: float | None = None) -> gymnasium.Env:
    """A Gymnasium environment that holds each action for 1/`frequency`, and pays the step's undiscounted total.

    Episodes start anywhere in the window, and are truncated after the time `duration`. Costs are paid as
    negative rewards.
    """
    if not importlib.util.find_spec("gymnasium"):
        raise Error("`make_env` needs Gymnasium. Install it with `pip install gymnasium`.")
    return (RemoteEnvironment if is_forked() else Environment)(require_problem(problem), frequency, duration)
