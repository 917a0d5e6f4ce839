"""Following a policy from given states."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hjbkit.dynamics.chance import RARE
from hjbkit.dynamics.events import Event
from hjbkit.dynamics.walk import BLOCK, Clock, Walk, walk_on
from hjbkit.errors import ProblemError
from hjbkit.model.model import Model
from hjbkit.model.probing import describe, first_fault
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_count, as_finite, as_positive
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.problem.reading import read
from hjbkit.runtime.arrays import Array
from hjbkit.runtime.batching import chunks
from hjbkit.runtime.devices import devices
from hjbkit.runtime.threads import CORES, long_call, on_all_cores

STEPS_PER_CROSSING = 600
"""Holding a control is of first order, so this keeps its loss near the grid's default error of 1e-3."""
STEPS_PER_SWITCH = 24
"""A switch is then late by 2% of a stay, on average."""
MOST_STEPS_FOR_SWITCHES = 10**5
"""A tenth of `MOST_DEFAULT_STEPS`, which leaves room for the `OVERTIME`."""
UNDISCOUNTED_CROSSINGS = 50
NOTHING_LEFT = 1e-7
"""The discount at which a bounded payoff's rest is below single precision."""
OVERTIME = 10
"""How many times longer paths may run while a growing payoff makes up for the discount."""
MOST_DEFAULT_STEPS = 10**6
MOST_RECORDS = 2048
MOST_RECORDED_NUMBERS = 2**25
"""256 MB."""

ENDINGS = np.array(["duration", *(event.name.lower() for event in list(Event)[1:])])


@dataclass(frozen=True)
class Paths:
    """Simulated paths. A batch of starts puts its own axes before `paths` in every array but `times`."""

    returns: np.ndarray
    """(paths,): the discounted total, in the user's sign. Breaking a constraint is infinitely bad."""
    end_time: np.ndarray
    ended_by: np.ndarray
    """(paths,): "target", "exit", "stop", "horizon", "obstacle", "constraint", or "duration"."""
    end_state: np.ndarray
    """(paths, d)"""
    times: np.ndarray | None = None
    """(records,)"""
    states: np.ndarray | None = None
    """(paths, records, d). A path that has ended stays at its last state."""
    controls: np.ndarray | None = None
    """(paths, records, *control shape): the control applied from each record on."""
    regimes: np.ndarray | None = None
    """(paths, records)"""


@long_call
def simulate(
    problem: Problem,
    policy: Any,
    x0: Any,
    *,
    paths: int = 1,
    dt: float | None = None,
    duration: float | None = None,
    t: float = 0.0,
    regime: Any = 0,
    stop: Any = None,
    record: bool = True,
    seed: int = 0,
) -> Paths:
    """Follow `policy` from the state or states `x0` at time `t`, asking it anew every `dt`.

    `policy` is `solution.policy`, which carries its stopping rule, a model function of the state, or a
    constant. A control outside the set is moved to the nearest one in it. `stop(x)` is true where to stop.
    `duration` defaults to the horizon, or to where the discount leaves nothing, or else to 50 crossings of the window.
    """
    model = require_problem(problem).closed_loop(policy, stop)
    t = as_finite("`t`", t)
    starts, batch, _ = read(problem.space, float(model.horizon), x0, t, regime, past_open=True)
    if not starts.y.size:
        raise ProblemError("`x0` holds no state. Give at least one.")
    paths = as_count("`paths`", paths)
    seed = as_count("`seed`", seed, least=0)
    clock, fast_regimes = _clock(model if problem.model.traits.continuous_controls else problem.model, t, dt, duration)
    open_ended = duration is None and not model.traits.timed
    # Without chance all paths from a start are alike, and one is enough.
    random = model.traits.random or model.traits.random_exit
    drawn = paths if random else 1
    count = len(starts.t) * drawn
    numbers = len(starts.t) * paths * (len(starts.y) + model.controls.size + 1)
    capacity = max(2, min(MOST_RECORDS, MOST_RECORDED_NUMBERS // numbers)) if record else 0

    jobs = chunks(count, _lanes(count))
    copies = [jax.device_put(model, device) for device in devices()[: len(jobs)]]

    def run(job: int) -> tuple[Walk, _Recorder]:
        lanes, used = jobs[job]
        placed = copies[job % len(copies)]
        generator = np.random.default_rng([seed, lanes[0]])
        recorder = _Recorder(capacity)
        zero = np.zeros(len(lanes))
        filler = Event.STOP.value * (np.arange(len(lanes)) >= used)
        walk = Walk(
            starts.take(lanes // drawn),
            np.zeros((model.controls.size, len(lanes))),
            zero,
            zero + 1,
            filler,
            generator.random(len(lanes)),
        )
        walk, key = jax.device_put((walk, jax.random.key(generator.integers(2**63))), placed.sign.device)
        for first in itertools.count(0, BLOCK):
            before = walk.total
            walk, trail = walk_on(placed, fast_regimes, walk, clock, first, key)
            recorder.add(first, trail, used)
            if _is_over(model, walk, clock) or (open_ended and _has_faded(model, walk, before, clock)):
                break
        return jax.tree.map(lambda field: np.asarray(field)[..., :used], walk), recorder

    walks, recorders = zip(*on_all_cores(run, range(len(jobs)), max(CORES, len(copies))), strict=True)
    walk = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *walks)

    def per_path(array: np.ndarray) -> np.ndarray:
        return np.repeat(array, paths // drawn, axis=0).reshape(*batch, paths, *array.shape[1:])

    ends = walk.state.t, ENDINGS[walk.event], problem.space.to_user(walk.state.y).T
    outcomes = map(per_path, (float(model.sign) * walk.total + 0.0, *ends))
    if not record:
        return Paths(*outcomes)
    times, rows = _Recorder.join(recorders, walk, clock)
    y, u, regimes = np.split(rows, [len(starts.y), -1])
    trails = (
        problem.space.to_user(y).T,
        u.T.reshape(count, len(times), *problem.control_shape),
        regimes[0].T.astype(int),
    )
    return Paths(*[*outcomes, times, *map(per_path, trails)])


def _lanes(count: int) -> int:
    """Of each chunk of paths. An accelerator takes hardly longer for many than for few."""
    if count >= 4096:
        return 1024 if devices()[0].platform == "cpu" else 2**15
    return 8 if count <= 32 else 256


def _clock(model: Model, start: float, dt: float | None, duration: float | None) -> tuple[Clock, bool]:
    """Also says whether a step outlasts the regimes."""
    sizes = scales(model)
    rate = float(model.discount_rate)
    left = float(model.horizon) - start
    if duration is not None:
        expected = duration = min(as_positive("`duration`", duration), left)
    elif model.traits.timed:
        expected = duration = left
    elif rate:
        expected = -math.log(NOTHING_LEFT) / rate
        duration = np.inf if model.traits.varying_discount else OVERTIME * expected
    else:
        expected = duration = UNDISCOUNTED_CROSSINGS * sizes.longest_crossing
    if dt is None:
        dt = 1 / (STEPS_PER_CROSSING * max(1 / sizes.crossing_time, rate / 2, 1 / (duration or 1)))
        if sizes.switching_rate:  # a long run may step over them, as `regime_blend` makes up for that
            dt = min(dt, max(1 / (STEPS_PER_SWITCH * sizes.switching_rate), expected / MOST_STEPS_FOR_SWITCHES))
    end = float(model.horizon) if duration == left else start + duration
    dt = as_positive("`dt`", dt)
    return Clock(np.float64(start), np.float64(dt), np.float64(end)), sizes.switching_rate * dt > RARE


def _is_over(model: Model, walk: Walk, clock: Clock) -> bool:
    event = np.asarray(walk.event)
    t = np.asarray(walk.state.t)
    for lane in np.flatnonzero(event == Event.UNDEFINED)[:1]:
        state, u = jax.tree.map(operator.itemgetter((..., [lane])), jax.device_get((walk.state, walk.u)))
        raise _undefined_step(model, state, u, clock.dt)
    return bool(np.all((event != 0) | ((t >= clock.end) & (clock.end < model.horizon))))


def _undefined_step(model: Model, state: State, u: np.ndarray, dt: float) -> ProblemError:
    """Says what went wrong in the step from one state."""
    now = model.at(state)
    reach = np.nan_to_num(now.drift(state.y, u)) * dt * np.linspace(0, 2, 33)
    noise_increment = np.nan_to_num(np.sqrt(now.variance(state.y, u))) * np.sqrt(dt) * 6
    ahead = model.space.confine(np.hstack([state.y + reach + side * noise_increment for side in (0, -1, 1)]))
    fault = first_fault(model, State.of(ahead, state.t, state.regime)) or "the state or the return overflows"
    return ProblemError(
        f"At time {state.t[0]:.6g} a path reached {describe(model, state, 0)}, and then {fault}. "
        "Define the model there, bound the state with `ends`, or shorten `dt`."
    )


def _has_faded(model: Model, walk: Walk, total_before: Array, clock: Clock) -> bool:
    """Whether the discount has left nothing, even of a payoff that grows."""
    rate = float(model.discount_rate)
    elapsed = float(np.max(walk.state.t)) - clock.start
    if elapsed > MOST_DEFAULT_STEPS * clock.dt:
        raise ProblemError(
            f"Paths are still going after {MOST_DEFAULT_STEPS:,} steps of {clock.dt:.3g}, and what is to come "
            "still counts. Give a `duration`, or a longer `dt`."
        )
    if np.mean(np.where(np.asarray(walk.event) == 0, walk.discount, 0)) > NOTHING_LEFT:
        return False
    now, before = (np.nan_to_num(total, neginf=0) for total in (walk.total, total_before))
    return bool(np.abs(now - before).mean() <= 1e-5 * rate * BLOCK * clock.dt * np.abs(now).mean())


class _Recorder:
    """Keeps every `every`-th step of a chunk of paths, and doubles `every` whenever it has too many."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.every = 1
        self.records: list[np.ndarray] = []

    def add(self, first: int, trail: Array, used: int) -> None:
        if self.capacity and -first % self.every < BLOCK:
            self.records.extend(row.copy() for row in np.asarray(trail)[-first % self.every :: self.every, :, :used])
            while len(self.records) > self.capacity:
                self.records = self.records[::2]
                self.every = 2 * self.every

    @staticmethod
    def join(recorders: Sequence[_Recorder], last: Walk, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
        """Times and rows (rows, records, lanes), up to the moment when the last path ended."""
        every = max(recorder.every for recorder in recorders)
        end = last.state.t.max()
        count = math.ceil((end - clock.start) / (every * clock.dt) * (1 - 1e-9))
        table = np.repeat(np.vstack([last.state.y, last.u, last.state.regime])[None], count + 1, axis=0)
        lane = 0
        for recorder in recorders:
            kept = np.array(recorder.records[:: every // recorder.every])[:count]
            table[: len(kept), :, lane : lane + kept.shape[2]] = kept
            lane += kept.shape[2]
        return np.append(clock.start + np.arange(count) * (every * clock.dt), end), table.swapaxes(0, 1)
