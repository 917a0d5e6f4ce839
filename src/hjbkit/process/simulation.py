"""Following a policy from given states."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, chunks, float64, hot_loop, on_all_cores
from hjbkit.errors import ProblemError
from hjbkit.problem.functions import ModelFunction
from hjbkit.problem.model import Model
from hjbkit.problem.numbers import as_count, as_positive
from hjbkit.problem.probing import first_fault
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.process import step
from hjbkit.process.scales import scales

STEPS_PER_CROSSING = 500
UNDISCOUNTED_CROSSINGS = 50
NOTHING_LEFT = 1e-7
MOST_STEPS = 10**8
BLOCK = 64
"""Steps per compiled call."""
MOST_RECORDS, MOST_RECORDED_NUMBERS = 2048, 2**25

ENDINGS = np.array(["duration", "target", "exit", "obstacle", "constraint"])
UNDEFINED = len(ENDINGS)


@dataclass(frozen=True)
class Paths:
    """Simulated paths. A batch of starts puts its own axes before `paths` in every array but `times`."""

    returns: np.ndarray
    """(paths,): the discounted total, in the user's sign. Breaking a constraint is infinitely bad."""
    end_time: np.ndarray
    ended_by: np.ndarray
    """(paths,): "target", "exit", "obstacle", "constraint", or "duration" if time ran out."""
    times: np.ndarray | None
    """(records,)"""
    states: np.ndarray | None
    """(paths, records, d). A path that has ended stays at its last state."""
    controls: np.ndarray | None
    """(paths, records, *control shape): the control applied from each record on."""


class _Walk(NamedTuple):
    y: Array
    u: Array
    time: Array
    total: Array
    event: Array


@float64
def simulate(
    problem: Problem,
    policy: Any,
    x0: Any,
    *,
    paths: int = 1,
    dt: float | None = None,
    duration: float | None = None,
    record: bool = True,
    seed: int = 0,
) -> Paths:
    """Follow `policy` from the state or states `x0`, asking it anew every `dt`.

    `policy` is `solution.policy`, a model function of the state, or a constant control. `duration`
    defaults to where the discount leaves nothing, or without one to 50 crossings of the window.
    """
    model, law = require_problem(problem).model, problem.bind_policy(policy)
    starts, batch, _ = problem.space.read(x0, past_open=True)
    if not starts.size:
        raise ProblemError("`x0` holds no state. Give at least one.")
    paths = as_count("`paths`", paths)
    dt, duration = _timing(model, dt, duration)
    count = starts.shape[1]
    most_records = min(
        MOST_RECORDS, MOST_RECORDED_NUMBERS // (count * paths * (len(starts) + len(model.choices)))
    )

    def run(chunk: tuple[np.ndarray, int]) -> tuple[_Walk, "_Recorder"]:
        indices, used = chunk
        return _follow(
            model, law, starts[:, indices], used, dt, duration, max(most_records, 2) if record else 0
        )

    walks, recorders = zip(*on_all_cores(run, chunks(count, 8 if count <= 32 else 256)), strict=True)
    walk = jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *walks)

    def per_path(array: np.ndarray) -> np.ndarray:
        return np.repeat(array, paths, axis=0).reshape(*batch, paths, *array.shape[1:])

    times = states = controls = None
    if record:
        times, y, u = _Recorder.join(recorders, walk, dt)
        states = per_path(problem.space.to_user(y).T)
        controls = per_path(u.T.reshape(count, len(times), *problem.control_shape))
    returns = float(model.sign) * walk.total
    return Paths(
        per_path(returns), per_path(walk.time), per_path(ENDINGS[walk.event]), times, states, controls
    )


def _timing(model: Model, dt: float | None, duration: float | None) -> tuple[float, float]:
    crossing, rate = scales(model).crossing_time, float(model.discount_rate)
    if duration is not None:
        duration = as_positive("`duration`", duration)
    else:
        duration = -math.log(NOTHING_LEFT) / rate if rate else UNDISCOUNTED_CROSSINGS * crossing
    dt = min(crossing, duration) / STEPS_PER_CROSSING if dt is None else as_positive("`dt`", dt)
    return dt, duration


def _follow(
    model: Model, law: ModelFunction, y: np.ndarray, used: int, dt: float, duration: float, most_records: int
) -> tuple[_Walk, "_Recorder"]:
    zero = np.zeros(y.shape[1])
    walk = _Walk(y, np.zeros((len(model.choices), len(zero))), zero, zero, 1 * (np.arange(len(zero)) >= used))
    recorder = _Recorder(most_records)
    for first in range(0, MOST_STEPS, BLOCK):
        walk, trail = _advance(model, law, walk, first, dt, duration)
        recorder.add(first, trail, used)
        event = np.asarray(walk.event)
        if (event == UNDEFINED).any():
            raise _undefined(model, law, walk, int(np.argmax(event == UNDEFINED)), dt)
        if np.all((event != 0) | (np.asarray(walk.time) >= duration * (1 - 1e-12))):
            return jax.tree.map(lambda field: np.asarray(field)[..., :used], walk), recorder
    raise ProblemError(
        f"Paths are still going after {MOST_STEPS:,} steps. Give a shorter `duration` or a longer `dt`."
    )


@hot_loop
def _advance(
    model: Model, law: ModelFunction, walk: _Walk, first: Array, dt: Array, duration: Array
) -> tuple[_Walk, tuple[Array, Array]]:
    space = model.space

    def one_step(walk: _Walk, k: Array) -> tuple[_Walk, tuple[Array, Array]]:
        # A path that was halted at a constraint makes up the time in its next steps.
        length = jnp.clip(jnp.minimum((k + 1) * dt, duration) - walk.time, 0, 2 * dt)
        going = (walk.event == 0) & (length > 0)
        # Finished lanes ask with NaN, on which a solution's policy spends no time.
        u = model.following(law).control(jnp.where(going, walk.y, jnp.nan), walk.u)
        u = jnp.where(going, u, walk.u)
        arc, shape = step.flow(model, walk.y, u, length)
        event = step.event_at(model, walk.y)
        bound = jnp.where(going & (event == 0), step.time_past_event(model, walk.y, arc, shape), 0)
        arc = step.select(event == 0, arc, step.Arc(walk.y, 0.0, 0.0, arc.margin))

        def cut_short() -> tuple[step.Arc, Array]:
            located, found = step.locate(model, walk.y, u, bound, precision=1e-9)
            # On reaching a constraint the policy is asked again; it is at fault if it presses on.
            found = jnp.where(step.is_blocked(found) & (located.duration > 1e-6 * dt), 0, found)
            return step.select(bound > 0, (located, found), (arc, event))

        arc, event = jax.lax.cond(jnp.any(bound > 0), cut_short, lambda: (arc, event))
        y = space.confine(arc.end)
        total = walk.total + jnp.exp(-model.discount_rate * walk.time) * step.gain(model, arc, event)
        total = jnp.where(
            step.is_blocked(event), -jnp.inf, jnp.where(walk.total == -jnp.inf, -jnp.inf, total)
        )
        moved = _Walk(y, u, walk.time + arc.duration, total, event)
        defined = jnp.isfinite(y).all(axis=0) & jnp.isfinite(u).all(axis=0) & (total < jnp.inf)
        moved = step.select(defined & ~jnp.isnan(arc.margin), moved, walk._replace(u=u, event=UNDEFINED))
        return step.select(going, moved, walk), (walk.y, u)

    return jax.lax.scan(one_step, walk, first + jnp.arange(BLOCK))


def _undefined(model: Model, law: ModelFunction, walk: _Walk, lane: int, dt: float) -> ProblemError:
    y, u = (np.asarray(field)[:, [lane]] for field in (walk.y, walk.u))
    ahead = y + np.nan_to_num(model.drift(y, u)) * dt * np.linspace(0, 2, 33)
    fault = (
        first_fault(model.following(law), model.space.confine(ahead)) or "the state or the return overflows"
    )
    return ProblemError(
        f"At time {float(walk.time[lane]):.6g} a path reached {model.space.describe(y[:, 0])}, and then {fault}. "
        "Define the model there, bound the state with `ends`, or shorten `dt`."
    )


class _Recorder:
    """Keeps every `every`-th step of a chunk of paths, and doubles `every` whenever it has too many."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.every = capacity, 1
        self.records: list[np.ndarray] = []

    def add(self, first: int, trail: tuple[Array, Array], used: int) -> None:
        if self.capacity and -first % self.every < BLOCK:
            self.records.extend(
                np.concatenate(trail, axis=1)[-first % self.every :: self.every, :, :used].copy()
            )
            while len(self.records) > self.capacity:
                self.records, self.every = self.records[::2], 2 * self.every

    @staticmethod
    def join(recorders: Any, last: _Walk, dt: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Times, states (d, records, lanes) and controls, up to the moment when the last path ended."""
        every, end = max(recorder.every for recorder in recorders), last.time.max()
        times = np.append(np.arange(math.ceil(end / (every * dt) * (1 - 1e-9))) * (every * dt), end)
        table = np.repeat(np.concatenate([last.y, last.u])[None], len(times), axis=0)
        lane = 0
        for recorder in recorders:
            kept = np.array(
                recorder.records[:: every // recorder.every][: len(times) - 1] or table[:0, :, :0]
            )
            table[: len(kept), :, lane : lane + kept.shape[2]] = kept
            lane += recorder.records[0].shape[1]
        y, u = np.split(table.swapaxes(0, 1), [len(last.y)])
        return times, y, u
