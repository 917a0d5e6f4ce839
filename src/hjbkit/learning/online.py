"""`learn`: explore an environment, identify it, and solve what was identified."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.errors import Error, ProblemError
from hjbkit.grid.mesh.interpolation import interpolate
from hjbkit.grid.solver import MOST_STATES
from hjbkit.grid.tables import Tables
from hjbkit.learning.bridge import Bridge
from hjbkit.learning.doubt import best_effort, doubt_at_nodes
from hjbkit.learning.estimate import Estimate, usable
from hjbkit.learning.exploration import LEVELS, Explorer, mesh
from hjbkit.learning.fit_report import FitReport
from hjbkit.learning.identification import MOST_CHOICES, identified
from hjbkit.learning.logs import read_log
from hjbkit.problem.arguments import as_count, as_positive
from hjbkit.problem.axis import Axis
from hjbkit.problem.controls import Box
from hjbkit.problem.objective import as_rate
from hjbkit.problem.problem import require_states
from hjbkit.runtime.arrays import is_traced
from hjbkit.runtime.progress import log, showing_progress
from hjbkit.runtime.threads import long_call
from hjbkit.solution.queries import Policy
from hjbkit.solution.solution import Solution

LEAST_STEPS = 100
MOST_STEPS = 10**8
BOLD = 1.0
MILD = 0.01
ROUNDS = {0.03: BOLD, 0.06: BOLD, 0.1: MILD, 0.14: BOLD, 0.22: BOLD, 0.32: MILD, 0.42: BOLD, 0.56: MILD, 0.75: MILD}
"""The share of the steps at which each plan is made, and how much it values the unknown."""
FINAL_POINTS, SMOOTH_POINTS = (513, 141, 37, 15), (513, 81, 25, 11)
"""By dimension. Noise takes the scheme of high order, which needs fewer."""
FINAL_LEVELS = (17, 7, 5, 3)


@dataclass(frozen=True, eq=False)
class ActionPolicy(Policy):
    """Gives controls in the type of the environment's actions."""

    bridge: Bridge

    def __call__(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        u = super().__call__(x, t, regime)
        return u if is_traced(u) else self.bridge.action(u)


class LearnedSolution(Solution):
    def __init__(self, solution: Solution, bridge: Bridge, fit: FitReport, transitions: Any) -> None:
        super().__init__(solution.problem, solution.representation, solution.report, solution.outline)
        self.policy = ActionPolicy(self.outline, self.representation, bridge)
        self.fit = fit
        """The report of `identify` on the experience."""
        self.transitions = transitions
        """The experience, as `identify` takes it."""
        space = self.outline.space
        self._bridge = bridge
        self._walls = [space.to_user(side)[:, 0].clip(np.where(space.logs, 1e-300, -np.inf)) for side in space.walls]

    def __reduce__(self) -> tuple[Any, ...]:
        plain = Solution(self.problem, self.representation, self.report, self.outline)
        return LearnedSolution, (plain, self._bridge, self.fit, self.transitions)

    def act(self, observation: Any) -> Any:
        """The action for one observation."""
        return self.policy(self._bridge.state(observation).clip(*self._walls))


def learn(
    env: Any,
    *,
    states: Sequence[Axis],
    dt: float,
    discount_rate: float,
    steps: int,
    observe: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> LearnedSolution:
    """Learn a Gymnasium environment's value function and policy from `steps` steps, each of the time `dt`.

    `observe` maps an observation to a state. The result's `act(observation)` gives an action.
    """
    began = time.perf_counter()
    rate = as_rate(discount_rate)
    dt = as_positive("`dt`", dt)
    steps = as_count("`steps`", steps, LEAST_STEPS)
    seed = as_count("`seed`", seed, 0)
    require_states(states)
    bridge = Bridge(env, states, observe)
    _require_small(states, bridge.controls, steps)
    explorer = Explorer(env, bridge, dt, steps, seed)
    with showing_progress("Learning"):
        try:
            like = _explore(explorer, states, rate, steps)
            log.info("solving the learned model")
            return _solved(explorer, states, rate, like, began)
        except BaseException as error:
            error.transitions = explorer.transitions  # type: ignore[attr-defined]
            error.add_note("This error's `.transitions` hold the experience so far.")
            raise


def _require_small(states: Sequence[Axis], controls: Any, steps: int) -> None:
    kind = "discrete actions"
    size = len(getattr(controls, "values", ()))
    most = MOST_CHOICES
    if isinstance(controls, Box):
        kind = "continuous actions"
        size = controls.low.size
        most = len(LEVELS)
    for what, count, limit in (("states", len(states), MOST_STATES), (kind, size, most), ("steps", steps, MOST_STEPS)):
        if count > limit:
            raise ProblemError(f"`learn` takes up to {limit:,} {what}, not {count:,}.")


def _explore(explorer: Explorer, states: Sequence[Axis], rate: float, steps: int) -> Estimate | None:
    """Takes all steps, and gives the last estimate. The environment runs under the user's own JAX settings."""
    estimate = None
    plan = None
    bridge = explorer.bridge
    for share, daring in [*ROUNDS.items(), (1, None)]:
        until = max(round(share * steps), LEAST_STEPS // 2)
        if plan is None:
            explorer.wander(until, 1 / max(rate, 100 / (steps * explorer.dt)))
        else:
            explorer.follow(plan, until)
        log.info("step %s of %s", f"{until:,}", f"{steps:,}")
        if daring is not None and (np.ptp(explorer.u[:until], axis=0).all() or estimate):
            seen = read_log(explorer.transitions, bridge.space, bridge.controls)
            with contextlib.suppress(Error):  # early data may give no model, or none that can be solved
                estimate = Estimate.of(bridge.space, bridge.controls, usable(bridge.space, seen), estimate)
                plan = explorer.plan(states, estimate, rate, daring)
                if daring == MILD:
                    explorer.widen_for(plan)
    return estimate


@long_call
def _solved(
    explorer: Explorer, states: Sequence[Axis], rate: float, like: Estimate | None, began: float
) -> LearnedSolution:
    bridge = explorer.bridge
    seen = read_log(explorer.transitions, bridge.space, bridge.controls)
    found, estimate = identified(states, bridge.controls, rate, seen, like)
    problem = found.problem
    controls = found.problem.controls
    # Held choices resolve a value's kinks far better than upwinding does.
    if isinstance(controls, Box) and not problem.model.traits.random:
        problem = problem.replace(controls=mesh(controls.low, controls.high, FINAL_LEVELS))
    solution = best_effort(problem, SMOOTH_POINTS if problem.model.traits.random else FINAL_POINTS)
    tables = solution.representation
    space = found.problem.space
    assert isinstance(tables, Tables)
    doubt = doubt_at_nodes(problem, estimate, usable(space, seen), tables)
    sample = space.in_all_regimes(space.sample(1024))
    values = tables.value(sample)
    doubts = interpolate(tables.mesh, doubt, sample.y)
    finite = np.isfinite(values)
    scale = np.ptp(values[finite]) or np.abs(values[finite]).max() or 1
    # Looking ahead times a switch to a fraction of a cell, which is lost on an action that is held for a step.
    table = tables.table._replace(rivals=None)
    solution.representation = dataclasses.replace(tables, errors=tables.errors + doubt, table=table)
    solution.report = dataclasses.replace(
        solution.report,
        method=f"learned from {len(seen.dt):,} steps; {solution.report.method}",
        seconds=time.perf_counter() - began,
        error=solution.report.error + float(doubts[finite].mean() / scale),
    )
    return LearnedSolution(solution, bridge, found.report, explorer.transitions)
