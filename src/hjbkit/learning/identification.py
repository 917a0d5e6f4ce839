"""`identify`: a `Problem` from logged transitions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hjbkit.control.sets import FEW_CONTROLS
from hjbkit.errors import ProblemError
from hjbkit.learning.estimate import Estimate, usable
from hjbkit.learning.fit_report import FitReport, report_on
from hjbkit.learning.frame import LABELS, within_reach
from hjbkit.learning.logs import Log, read_log
from hjbkit.learning.payoffs import nearest_end
from hjbkit.learning.regression import Design
from hjbkit.learning.splines import Separable, shapes_for
from hjbkit.problem.axis import Axis
from hjbkit.problem.controls import Ball, Box, Choices
from hjbkit.problem.objective import as_rate
from hjbkit.problem.problem import Problem, require_controls, require_states
from hjbkit.problem.space import space_of
from hjbkit.runtime.threads import long_call

MOST_STATES = 10
MOST_CHOICES = LABELS


@dataclass(frozen=True)
class Identified:
    problem: Problem
    report: FitReport


@long_call
def identify(
    transitions: Any, *, states: Sequence[Axis], controls: Choices | Box | Ball | None, discount_rate: float
) -> Identified:
    """Estimate the drift, noise, running reward, ends and exit payoffs behind logged transitions.

    `transitions` is a DataFrame or a dict of arrays, with the fields `x, u, reward, dt, next_x, terminated`.
    `reward` is the step's total. The problem maximises it, and charges for states and controls far from the log.
    """
    rate = as_rate(discount_rate)
    require_states(states)
    require_controls(controls)
    if len(states) > MOST_STATES:
        raise ProblemError(f"`identify` takes up to {MOST_STATES} states, not {len(states)}.")
    log = read_log(transitions, space_of(states), controls)
    return identified(states, controls, rate, log)[0]


def identified(
    states: Sequence[Axis], controls: Any, discount_rate: float, log: Log, like: Estimate | None = None
) -> tuple[Identified, Estimate]:
    space = space_of(states)
    if len(log.u) > FEW_CONTROLS or (isinstance(controls, Choices) and len(controls.values) > MOST_CHOICES):
        raise ProblemError(
            f"A model is learned for up to {FEW_CONTROLS} continuous controls or {MOST_CHOICES} choices."
        )
    used = usable(space, log)
    estimate = Estimate.of(space, controls, used, like).cautious(discount_rate)
    _require_independent_controls(estimate, log)
    _require_placed_endings(estimate, log, np.flatnonzero(log.ended & within_reach(space, log.y)))
    unseen = used.folds(5) == 2
    first = Estimate.of(space, controls, used.take(~unseen), like)
    report = report_on(space, log, estimate, first, used.take(unseen))
    problem = estimate.problem(_axes(states, estimate, used), _tried(controls, used), discount_rate)
    return Identified(problem, report), estimate


def _axes(states: Sequence[Axis], estimate: Estimate, log: Log) -> list[Axis]:
    """With the ends that were found. An open face far from all data is closed, which spares the padding."""
    frame = estimate.frame
    ends = np.array(estimate.endings.ends, dtype=object)
    gaps = np.array([log.y.min(axis=1) - frame.window[0], frame.window[1] - log.y.max(axis=1)]) / frame.span
    ends[(ends == "open") & (estimate.coverage.reach < gaps.T)] = "reflect"
    return [
        axis if tuple(pair) == axis.faces else dataclasses.replace(axis, ends=tuple(pair))
        for axis, pair in zip(states, ends, strict=True)
    ]


def _tried(controls: Any, log: Log) -> Any:
    """The control set, cut down to what the log holds."""
    if isinstance(controls, Choices):
        return Choices(controls.values[np.unique(log.u[0]).astype(int)])
    if isinstance(controls, Ball):
        return Ball(min(controls.radius, np.linalg.norm(log.u, axis=0).max()), controls.dim)
    if controls is None:
        return None
    sides = (controls.low, controls.high)
    seen = (log.u.min(axis=1), log.u.max(axis=1))
    scalar = len(log.u) == 1 and not any(map(np.ndim, sides))
    fixed = [side if not callable(side) else sign * np.inf for sign, side in zip((-1, 1), sides, strict=True)]
    bounds = (bound.clip(fixed[0], fixed[1]).reshape(() if scalar else -1) for bound in seen)
    return Box(*(side if callable(side) else bound for side, bound in zip(sides, bounds, strict=True)))


def _require_independent_controls(estimate: Estimate, log: Log) -> None:
    """Under a fixed feedback law, the effect of the control cannot be told from that of the state."""
    frame = estimate.frame
    few = log.take(slice(None, None, 1 + len(log.dt) // 4000))
    shares = frame.place(few.y, few.u)
    shapes = shapes_for(frame)
    for k in range(frame.dim, len(shares) if frame.choices is None else 0):
        design = Design(shapes[:k], frame.kinds[:k], shares[:k])
        law = Separable.of(shapes[:k], [design.fit(shares[k], few.dt, 1e-3)])
        if np.std(shares[k] - law(shares[:k])[0]) < 0.01 * np.std(shares[k]):
            name = "u" + f"[{k - frame.dim}]" * (len(log.u) > 1)
            raise ProblemError(
                f"Column {name!r} follows from the state{' and the other controls' * (k > frame.dim)} in every "
                f"row, from row 0 to row {len(log.dt) - 1}: it was never varied on its own, so its effect cannot be "
                "known. Log it with some randomness, or pass controls=None to model the process as it ran."
            )


def _require_placed_endings(estimate: Estimate, log: Log, rows: np.ndarray) -> None:
    strays = rows[nearest_end(estimate.endings, log.next_y[:, rows]) < 0]
    if len(strays) > max(4, len(rows) / 3):
        raise ProblemError(
            f"Column 'terminated' is true in row {strays[0]} and {len(strays) - 1} more at states from which other "
            "episodes went on. A time limit is no termination, so mark it false. If endings depend on something "
            "else, add that to `states`."
        )
