"""From a problem as it was written to its `Model`."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hjbkit.control.sets import BallSet, BoxSet, ControlSet, FiniteSet, usual_shares
from hjbkit.errors import ProblemError
from hjbkit.model.functions import Functions, ModelFunction, Shape, label
from hjbkit.model.model import Model
from hjbkit.problem.axis import Axis
from hjbkit.problem.binding import Binder, Wanted
from hjbkit.problem.controls import Ball, Box, Choices
from hjbkit.problem.objective import Objective
from hjbkit.problem.space import space_of

BOUND = Wanted("a number or a vector", lambda found: found if len(found) < 2 else None)
SQUARE = Wanted("a square matrix", lambda found: found if len(found) == 2 and found[0] == found[1] else None)


def normal_form(
    *,
    states: Sequence[Axis],
    objective: Objective,
    controls: Choices | Box | Ball | None,
    drift: Any,
    diffusion: Any,
    target: Any,
    obstacle: Any,
    regimes: Any,
    params: Any,
) -> tuple[Model, Binder]:
    """Also gives the binder for further functions of this problem, such as a policy."""
    dim = len(states)
    binder = Binder(space_of(states), None, params)
    control_set, control_shape, functions = _controls(controls, binder)
    example = control_set.choices if isinstance(control_set, FiniteSet) else control_set.shares
    binder = replace(binder, control_shape=control_shape, example_control=example[:, 0])
    if regimes is not None:
        functions["regimes"] = binder.bind("regimes", regimes, SQUARE, "u")
        binder = replace(binder, space=replace(binder.space, regimes=functions["regimes"].shape[0]))

    bind = binder.bind
    functions["drift"] = bind("drift", _given(drift, np.zeros(dim)), Wanted.exactly((dim,)), "u")
    functions["running"] = bind("running", _given(objective.running, 0.0), extra="u")
    functions["exit"] = bind("exit", _given(objective.exit, 0.0), extra="quantile")
    if callable(objective.rate):
        functions["discount_rate"] = bind("discount_rate", objective.rate, extra="u")
    if diffusion is not None:
        functions["diffusion"] = bind("diffusion", diffusion, _diffusion_shapes(dim), "u")
        if not (callable(diffusion) or np.any(diffusion)):
            del functions["diffusion"]
    final = None if objective.horizon is None else _given(objective.final, 0.0)
    optional = {"target": target, "obstacle": obstacle, "stop": objective.stop, "final": final}
    functions |= {name: bind(name, function) for name, function in optional.items() if function is not None}

    model = Model(
        space=binder.space,
        functions=Functions(**functions),
        params=jax.tree.leaves(params),
        controls=control_set,
        discount_rate=np.float64(0 if callable(objective.rate) else objective.rate),
        horizon=np.float64(objective.horizon or np.inf),
        sign=np.float64(objective.sign),
        origin=np.float64(0),
        t=np.float64(0),
        regime=np.int64(0),
    )
    require_timeless(model, functions)
    if "obstacle" in functions and "t" in functions["obstacle"].uses:
        raise ProblemError("`obstacle` cannot depend on `t`. For a moving one, make time a state with drift 1.")
    if not model.traits.can_exit and (callable(objective.exit) or np.any(_given(objective.exit, 0.0))):
        warnings.warn(
            "`exit` is never paid, as there is no `target` and no axis has ends='exit'. Add one of these, or leave "
            "`exit` out. The payoff at the horizon is `final`, and that for stopping at will is `stop`.",
            skip_file_prefixes=(str(Path(__file__).parents[1]), "<", dataclasses.__file__, contextlib.__file__),
        )
    return model, replace(binder, timeless=not model.traits.timed)


def require_timeless(model: Model, functions: Mapping[str, ModelFunction | None]) -> None:
    for name, function in functions.items():
        if function is not None and "t" in function.uses and not model.traits.timed:
            raise ProblemError(
                f"`{label(name)}` depends on `t`, but the objective has no `horizon`. Give one, or make time a state."
            )


def _controls(controls: Any, binder: Binder) -> tuple[ControlSet, Shape | None, dict[str, ModelFunction]]:
    """The set, the shape of a control as the user's functions see it, and the functions that bound it."""
    if controls is None:
        return FiniteSet(np.zeros((0, 1))), None, {}
    if isinstance(controls, Choices):
        return FiniteSet(controls.values.reshape(len(controls.values), -1).T), controls.values.shape[1:], {}
    if isinstance(controls, Ball):
        if controls.dim > 1:
            return (BallSet(usual_shares(controls.dim), False, np.float64(controls.radius)), (controls.dim,), {})
        controls = Box([-controls.radius], [controls.radius])
    given = {"low": controls.low, "high": controls.high}
    bounds = {name: binder.bind(label(name), bound, BOUND) for name, bound in given.items()}
    shapes = [() if callable(given[name]) and f.shape == (1,) else f.shape for name, f in bounds.items()]
    if all(shapes) and shapes[0] != shapes[1]:
        raise ProblemError(f"The bounds of `Box` have the shapes {shapes[0]} and {shapes[1]}. Give them one length.")
    size = math.prod(max(shapes))
    bounded = all(not callable(side) and np.isfinite(side).all() for side in given.values())
    return BoxSet(usual_shares(size), False, np.ones((size, 1)), bool(bounded)), max(shapes), bounds


def _diffusion_shapes(dim: int) -> Wanted:
    def fit(found: Shape) -> Shape | None:
        if len(found) == 2 and found[0] == dim and found[1] > 0:
            return found
        return Wanted.exactly((dim,)).fit(found)

    return Wanted(f"a ({dim}, m) matrix, or shape ({dim},) for independent noises", fit)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value
