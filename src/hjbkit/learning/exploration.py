"""Acting so as to learn: plans that are optimistic about the unknown, and random controls that are held a while."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hjbkit.grid.solver import Grid
from hjbkit.learning.bridge import Bridge
from hjbkit.learning.estimate import Estimate
from hjbkit.learning.frame import FURTHEST
from hjbkit.problem.axis import Axis
from hjbkit.problem.controls import Box, Choices
from hjbkit.solving.verbs import solve

POINTS = (129, 41, 17, 9)
"""Of a plan's grid, by dimension."""
LEVELS = (9, 5, 3, 3)
"""For each continuous control that a plan tries, by their number."""
OVERHANG = 0.15
"""How far a plan reaches past open faces, in window widths."""
RANDOM_SHARE = 0.15
HOLD, GLANCE = 0.1, 0.01
"""The shares of a window crossing for which a random and a planned control are held, whatever the time step."""


def mesh(low: np.ndarray, high: np.ndarray, levels: tuple[int, ...]) -> Choices:
    """Choices that stand for a box."""
    return Choices(list(itertools.product(*np.linspace(low, high, levels[len(low) - 1]).T)))


class Plan(NamedTuple):
    """A table of controls that is quick to read."""

    low: np.ndarray
    scale: np.ndarray  # nodes per unit
    table: np.ndarray  # (*nodes, m)
    crossing_time: float


class Explorer:
    def __init__(self, env: Any, bridge: Bridge, dt: float, steps: int, seed: int) -> None:
        self.env = env
        self.bridge = bridge
        self.dt = dt
        self.random = np.random.default_rng(seed)
        space = bridge.space
        controls = bridge.controls
        self.range = None
        """The continuous controls that are tried, (2, m). An infinite bound moves out as plans press on it."""
        if isinstance(controls, Box):
            low = np.where(np.isfinite(controls.low), controls.low, np.minimum(controls.high - 1, -1))
            self.range = np.array([low, np.where(np.isfinite(controls.high), controls.high, np.maximum(low + 1, 1))])
        reach = space.window + np.where(space.faces("periodic"), np.inf, FURTHEST * space.width) * [[[-1]], [[1]]]
        self._reach = [space.to_user(side)[:, 0].tolist() for side in reach]
        self.x, self.next_x = np.empty((2, steps, space.dim))
        self.u = np.empty((steps, 1 if self.range is None else self.range.shape[1]))
        self.reward = np.empty(steps)
        self.terminated = np.empty(steps, bool)
        self.count = 0
        self._state = bridge.state(env.reset(seed=seed)[0])

    @property
    def transitions(self) -> dict[str, np.ndarray]:
        fields = {name: getattr(self, name)[: self.count] for name in ("x", "u", "reward", "next_x", "terminated")}
        return fields | {"dt": np.full(self.count, self.dt)}

    def wander(self, until: int, time_scale: float) -> None:
        """Without a model: random controls, held for 1% to 30% of `time_scale`."""
        while self.count < until:
            self._hold(self._random_control(), self._steps(0.01 * 30 ** self.random.random() * time_scale), until)

    def follow(self, plan: Plan, until: int) -> None:
        glance = self._steps(GLANCE * plan.crossing_time)
        while self.count < until:
            stop = min(until, self.count + self._steps(2 * self.random.random() * HOLD * plan.crossing_time))
            if self.random.random() < RANDOM_SHARE:
                self._hold(self._random_control(), stop - self.count, stop)
                continue
            jitter: np.ndarray | float = 0.0
            if self.range is not None:  # fills the gaps between the plan's levels
                jitter = np.ptp(self.range, axis=0) * self.random.uniform(-0.05, 0.05, self.range.shape[1])
            while self.count < stop:
                u = self._planned(plan)
                self._hold(u if self.range is None else np.clip(u + jitter, *self.range), glance, stop)

    def plan(self, states: Sequence[Axis], estimate: Estimate, discount_rate: float, daring: float) -> Plan:
        space = self.bridge.space
        crossing = estimate.motion.crossing_time(estimate.frame)
        rate = max(discount_rate, 0.1 / crossing)
        ends = np.array(estimate.endings.ends, dtype=object)
        box = space.window + OVERHANG * space.width * (ends.T == "open")[..., None] * [[[-1]], [[1]]]
        bounds = np.array([space.to_user(side)[:, 0] for side in box]).T
        axes = [
            dataclasses.replace(axis, low=low, high=high, ends=tuple(pair))
            for axis, (low, high), pair in zip(states, bounds, np.where(ends == "open", "reflect", ends), strict=True)
        ]
        controls = self.bridge.controls if self.range is None else mesh(self.range[0], self.range[1], LEVELS)
        problem = estimate.hopeful(rate, daring).problem(axes, controls, rate)
        count = POINTS[space.dim - 1]
        policy = solve(problem, Grid(points=count)).policy
        y = np.mgrid[tuple(slice(low, high, count * 1j) for low, high in box[..., 0].T)]
        table = policy.tabulated(np.moveaxis(problem.space.to_user(y), 0, -1)).reshape(*y.shape[1:], -1)
        return Plan(box[0, :, 0], (count - 1) / np.ptp(box[..., 0], axis=0), table, crossing)

    def widen_for(self, plan: Plan) -> None:
        """Where the action space has no bound, try further if the plan often asks for the furthest."""
        controls = self.bridge.controls
        if self.range is not None and isinstance(controls, Box):
            pressed = np.mean(plan.table.reshape(-1, 1, self.range.shape[1]) == self.range, axis=0) > 0.08
            free = np.isinf([controls.low, controls.high])
            self.range = self.range + (pressed & free) * np.ptp(self.range, axis=0) * [[-0.5], [0.5]]

    def _planned(self, plan: Plan) -> np.ndarray:
        space = self.bridge.space
        last = len(plan.table) - 1
        position = ((space.from_user(self._state) - plan.low) * plan.scale).clip(-1e9, 1e9).tolist()
        nodes = (
            round(along) % last if ends[0] == "periodic" else min(max(round(along), 0), last)
            for along, ends in zip(position, space.ends, strict=True)
        )
        return plan.table[tuple(nodes)]

    def _random_control(self) -> np.ndarray:
        if self.range is None:
            return self.random.choice(self.bridge.controls.values, 1)  # type: ignore[union-attr]
        margin = 0.1 * np.ptp(self.range, axis=0) * [[-1], [1]]  # so that the bounds themselves are tried
        return np.clip(self.random.uniform(*self.range + margin), *self.range)

    def _steps(self, time: float) -> int:
        return max(1, round(min(time / self.dt, len(self.reward) / 50)))

    def _hold(self, u: np.ndarray, steps: int, until: int) -> None:
        """Apply one control for some steps, or to the end of the episode."""
        action = self.bridge.action(u if self.range is not None else u[0])
        state = self.bridge.state
        last = min(self.count + steps, until)
        over = False
        self.u[self.count : last] = np.ravel(action)
        while self.count < last and not over:
            observation, reward, terminated, truncated, _ = self.env.step(action)
            row = self.count
            after = state(observation)
            self.x[row] = self._state
            self.next_x[row] = after
            self.reward[row] = np.asarray(reward).item()
            self.terminated[row] = terminated
            self._state = after
            self.count = row + 1
            over = terminated or truncated
        near = all(low <= x <= high for low, high, x in zip(*self._reach, self._state.tolist(), strict=True))
        if over or not near:
            self._state = state(self.env.reset()[0])
