"""The problem as the user states it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from hjbkit.errors import ProblemError, unknown_word
from hjbkit.model.model import Model
from hjbkit.model.probing import describe, in_region, landmarks, probe, require_defined, scattered
from hjbkit.model.scales import in_own_units
from hjbkit.model.space import Space
from hjbkit.problem.arguments import KnownKeywords, as_array
from hjbkit.problem.axis import Axis
from hjbkit.problem.binding import Binder, Wanted
from hjbkit.problem.controls import Ball, Box, Choices
from hjbkit.problem.normal_form import normal_form, require_timeless
from hjbkit.problem.objective import Objective
from hjbkit.problem.packing import BYTECODE, pack, unpack
from hjbkit.runtime.processes import is_forked
from hjbkit.runtime.settings import float64


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem(KnownKeywords):
    """A continuous-time control problem. It is immutable, and checked when built.

    Model functions are plain `jax.numpy` for one state `x` of shape (d,). After the state they may
    name `u`, `t`, `regime` and `params`. Entering `target(x) <= 0` ends the process and pays `exit`; the state
    must stay out of `obstacle(x) <= 0`.
    """

    states: Sequence[Axis]
    objective: Objective
    controls: Choices | Box | Ball | None = None
    drift: Any = None
    diffusion: Any = None
    target: Callable[..., Any] | None = None
    obstacle: Callable[..., Any] | None = None
    regimes: Any = None
    params: Any = None

    space: Space = field(init=False, repr=False)
    model: Model = field(init=False, repr=False)
    binder: Binder = field(init=False, repr=False)
    _packed: bytes | str = field(init=False, repr=False)

    @float64
    def __post_init__(self) -> None:
        require_states(self.states)
        require_controls(self.controls)
        if not isinstance(self.objective, Objective):
            raise ProblemError(f"`objective` must be hk.Maximize(...) or hk.Minimize(...), not {self.objective!r:.80}.")
        object.__setattr__(self, "states", tuple(self.states))
        object.__setattr__(self, "params", jax.tree.map_with_path(_parameter, self.params))
        model, binder = normal_form(**self._arguments())
        if not is_forked():  # there nothing can be run, and a problem is only passed on
            model = jax.device_put(in_own_units(jax.device_put(model)))
            require_defined(model, landmarks(model))
        for name, value in (("model", model), ("binder", binder), ("space", binder.space)):
            object.__setattr__(self, name, value)
        # Packed now, as the variables that a lambda reads may have moved on by the time that it is sent.
        object.__setattr__(self, "_packed", pack(self._arguments() | {"params": None}))

    def replace(self, **changes: Any) -> Problem:
        """A variant. `discount_rate`, `gamma` and the payoffs may be named directly.

        Changing only numbers (`params`, bounds, choices, the discount) compiles nothing again.
        """
        own = list(self._arguments())
        objective = [f.name for f in dataclasses.fields(Objective)]
        for name in changes.keys() - {*own, *objective}:
            raise unknown_word("A keyword of `replace`", name, own + objective)
        if payoffs := {name: changes.pop(name) for name in objective if name in changes}:
            if payoffs.keys() & {"discount_rate", "gamma"}:
                payoffs = {"discount_rate": None, "gamma": None, **payoffs}
            changes["objective"] = dataclasses.replace(changes.get("objective", self.objective), **payoffs)
        variant = dataclasses.replace(self, **changes)
        if variant._packed == self._packed:  # one copy serves a whole sweep
            object.__setattr__(variant, "_packed", self._packed)
        return variant

    @property
    def control_shape(self) -> tuple[int, ...]:
        return (0,) if self.binder.control_shape is None else self.binder.control_shape

    def closed_loop(self, policy: Any, stop: Any = None) -> Model:
        """The model under a solution's policy, a user's function or a constant control."""
        is_users = not hasattr(policy, "normal_form")
        stop_rule = None
        if not is_users:
            feedback, stop_rule = policy.normal_form(self)
        elif policy is None and self.controls is not None:
            raise ProblemError("The problem has controls, so it needs a policy: a function of the state.")
        else:
            policy = () if self.controls is None else policy
            feedback = self.binder.bind("policy", policy, Wanted.exactly(self.control_shape))
        if stop is not None:
            if not self.model.traits.stopping:
                raise ProblemError("A rule `stop` needs a `stop` payoff in the objective.")
            stop_rule = self.binder.bind("stop rule", stop if callable(stop) else lambda x: stop)
        require_timeless(self.model, {"policy": feedback, "stop_rule": stop_rule})
        closed = jax.device_put(self.model.following(feedback, stop_rule))
        if closed.is_steering("discount_rate"):  # its typical size is now that under the policy
            closed = jax.device_put(in_own_units(closed))
        if is_users and isinstance(self.controls, Choices):
            _require_choices(closed, self.controls)
        return closed

    def __copy__(self) -> Problem:
        return self

    def __deepcopy__(self, _: Any) -> Problem:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._packed, str):
            raise ProblemError(
                f"The problem's functions read something that cannot be sent ({self._packed}). Pass its numbers in "
                "`params`."
            )
        return _unpacked, (self._packed, self.params, BYTECODE)

    def _arguments(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}


def _unpacked(packed: bytes, params: Any, bytecode: bytes | None = None) -> Problem:
    """Pickles of 0.2.0 name no `bytecode`."""
    return Problem(**unpack(packed, bytecode) | {"params": params})


def _require_choices(closed: Model, controls: Choices) -> None:
    """The nearest choice may stand in where a policy switches, but elsewhere it would be another policy."""
    state = scattered(closed, closed.space.sample(256))
    asked = probe(dataclasses.replace(closed, limits=None), state)["u"][:, 0]
    choices = controls.values.reshape(len(controls.values), -1, 1)
    gaps = np.abs(asked - choices).max(axis=1).min(axis=0)
    needed = ~in_region(closed, state, "target", "obstacle")
    for lane in np.flatnonzero((gaps > 1e-6 * np.abs(choices).max()) & needed)[:1]:  # more than float32 rounds
        raise ProblemError(
            f"`policy` returns {asked[:, lane].squeeze().tolist()} at {describe(closed, state, lane)}, which "
            f"is not among the `Choices` {controls.values.tolist()!r:.80}. Add it to them, or use a `Box`."
        )


def require_states(states: Any) -> None:
    if not (isinstance(states, Sequence) and states and all(isinstance(a, Axis) for a in states)):
        raise ProblemError(f"`states` must be a list of hk.Axis, not {states!r:.80}.")
    names = [axis.name for axis in states]
    if len(set(names)) < len(names):
        raise ProblemError(f"Each axis needs a name of its own, but the names are {names}.")


def require_controls(controls: Any) -> None:
    if not isinstance(controls, Choices | Box | Ball | None):
        raise ProblemError(f"`controls` must be hk.Choices([...]), hk.Box(...) or hk.Ball(...), not {controls!r:.80}.")


def require_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        hint = " Pass its `.problem`." if hasattr(problem, "problem") else ""
        raise ProblemError(f"Expected an hk.Problem, not a {type(problem).__name__}.{hint}")
    return problem


def _parameter(path: Any, leaf: Any) -> Any:
    where = f"`params{jax.tree_util.keystr(path)}`"
    array = as_array(where, leaf)
    if np.isnan(array).any():
        raise ProblemError(f"{where} is NaN. Give it a value.")
    array.flags.writeable = False
    return array[()]
