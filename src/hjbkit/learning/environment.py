"""A `Problem` as a Gymnasium environment."""

import math
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hjbkit.dynamics.events import Event
from hjbkit.dynamics.simulation import ENDINGS
from hjbkit.dynamics.ticks import AHEAD, Ticker
from hjbkit.errors import ProblemError
from hjbkit.model.probing import in_region, landmarks, probe
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_array, as_positive
from hjbkit.problem.controls import Ball
from hjbkit.problem.problem import Problem
from hjbkit.problem.reading import read
from hjbkit.runtime.settings import float64

STEPS_PER_CROSSING = 150
UNBOUNDED = float(np.finfo(np.float32).max)


class Environment(gymnasium.Env):
    """The observation is the state, then the regime if there are any, then the time if there is a horizon.

    The action is the number of a choice, or a continuous control. With a `stop` payoff, one more choice stops,
    or one more component does if it is positive.
    """

    @float64
    def __init__(self, problem: Problem, frequency: float, duration: float | None = None) -> None:
        model = problem.model
        sizes = scales(problem.model)
        self.problem = problem
        self.frequency = as_positive("`frequency`", frequency)
        self.dt = 1 / self.frequency
        rate = float(model.discount_rate)
        lifetime = min(5 / rate if rate else np.inf, 10 * sizes.longest_crossing)
        if duration is None:
            duration = float(model.horizon) if model.traits.timed else lifetime
        self.duration = as_positive("`duration`", duration)
        self.ruin = -10 * (sizes.payoff_size or 1) * min(float(model.horizon), 1 / rate if rate else lifetime)
        """What it pays to break a constraint, or to go where the model is undefined."""
        self.observation_space = _observations(problem)
        self.action_space = _actions(problem)
        pace = max(1 / sizes.crossing_time, sizes.switching_rate / 10, 1 / float(model.horizon))
        parts = min(math.ceil(STEPS_PER_CROSSING * pace * self.dt), 10**5)
        self._ticker = Ticker(
            replace(model.with_functions(discount_rate=None), discount_rate=np.float64(0)), self.dt, parts
        )
        self._observed = [*range(problem.space.dim), *[-3] * model.traits.switching, *[-4] * model.traits.timed]
        self._last_step = math.ceil(self.duration * self.frequency - 1e-6)
        self._row: np.ndarray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: value for name, value in vars(self).items() if name not in ("problem", "_ticker")}
        return Environment, (self.problem, self.frequency, self.duration), kept

    @float64
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """`options` may fix the start's "state", "regime" and "t"."""
        super().reset(seed=seed)
        space = self.problem.space
        options = options or {}
        random = self.np_random
        t = options.get("t", 0.0)
        regime = options.get("regime", random.integers(space.regimes))
        x = options["state"] if "state" in options else self._free_state()
        start = read(space, float(self.problem.model.horizon), x, t, regime, past_open=True).state
        if len(start.t) != 1:
            raise ProblemError(f"An episode starts from one state, not from {len(start.t)}.")
        self._row = np.hstack([space.to_user(start.y)[:, 0], start.t, start.regime, 0, 0])
        self._chance = (float(random.integers(2**52)), random.random())
        self._steps = 0
        self._held: tuple[float, ...] | None = None
        self._ahead: list[np.ndarray] = []
        self._run = 1
        return self._row[self._observed], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._row is None:
            raise gymnasium.error.ResetNeeded("Call `reset` before the first step and after an episode has terminated.")
        held = self._read(action)
        if held != self._held or not self._ahead:
            # Chance depends on the step's number alone, so a repeated action's steps can be computed ahead.
            self._run = min(4 * self._run, AHEAD) if held == self._held else 1
            rows = self._ticker(self._row, held, self._chance, self._steps, self._run)
            self._held = held
            self._ahead = list(rows[self._run - 1 :: -1])
        row = self._ahead.pop()
        self._steps = self._steps + 1
        reward = float(row[-2])
        event = int(row[-1])
        ruined = reward == -math.inf or event == Event.UNDEFINED
        self._row = None if event or ruined else row
        info = {} if self._row is not None else {"ended_by": str(ENDINGS[event or Event.CONSTRAINT])}
        truncated = not info and self._steps >= self._last_step
        return row[self._observed], self.ruin if ruined else reward, bool(info), truncated, info

    def _read(self, action: Any) -> tuple[float, ...]:
        """The action's numbers."""
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            if isinstance(action, int | np.integer) and 0 <= action < space.n:
                return (float(action),)
            numbers = as_array("An action", action).ravel().tolist()
            if len(numbers) == 1 and numbers[0] in range(space.n):
                return tuple(numbers)
            raise ProblemError(f"An action is the number of a choice, from 0 to {space.n - 1}, not {action!r:.80}.")
        numbers = as_array("An action", action).ravel().tolist()
        if (len(numbers),) != space.shape or not all(map(math.isfinite, numbers)):
            raise ProblemError(f"An action is a finite array of shape {space.shape}, not {action!r:.80}.")
        return tuple(numbers)

    def _free_state(self) -> np.ndarray:
        space = self.problem.space
        model = self.problem.model
        for count in (8, 4096):
            state = State.of(space.window[0] + space.width * self.np_random.random((space.dim, count)))
            for lane in np.flatnonzero(~in_region(model, state, "target", "obstacle"))[:1]:
                return space.to_user(state.y)[:, lane]
        raise ProblemError("The target and the obstacle fill the window, so no episode can start.")


def _observations(problem: Problem) -> spaces.Box:
    space = problem.space
    model = problem.model
    endless = np.array([np.where(space.logs, 0, -UNBOUNDED), np.full(space.dim, UNBOUNDED)])
    bounds = [*np.where(space.faces("open")[..., 0], endless, space.bounds[..., 0]).T]
    bounds += [(0, space.regimes - 1)] * model.traits.switching + [(0, model.horizon)] * model.traits.timed
    return spaces.Box(*np.array(bounds, float).T, dtype=np.float64)


def _actions(problem: Problem) -> spaces.Discrete | spaces.Box:
    model = problem.model
    size = problem.model.controls.size
    if not model.traits.continuous_controls:
        return spaces.Discrete(model.choices.shape[1] + model.traits.stopping)
    if isinstance(problem.controls, Ball):
        low, high = problem.controls.radius * np.array([[-1.0], [1.0]]) + np.zeros(size)
    else:
        bounds = probe(model, landmarks(model))
        low = bounds["low"].min(axis=(1, 2))
        high = bounds["high"].max(axis=(1, 2))
    low, high = (
        np.append(side + np.zeros(size), [end] * model.traits.stopping) for side, end in ((low, -1), (high, 1))
    )
    return spaces.Box(low, high, dtype=np.float64)
