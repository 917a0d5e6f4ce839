"""From a problem as it was written to its `Model`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.functions import Binder, ModelFunction, Shape, Wanted
from hjbkit.model.model import Model
from hjbkit.model.space import Space
from hjbkit.problem.controls import FEW_CONTROLS, Ball, Box, Choices
from hjbkit.runtime.arrays import spread_points

if TYPE_CHECKING:
    from hjbkit.problem.problem import Problem

BOUND = Wanted("a number or a vector", lambda found: found if len(found) < 2 else None)
SQUARE = Wanted("a square matrix", lambda found: found if len(found) == 2 and found[0] == found[1] else None)


def normal_form(problem: Problem) -> tuple[Model, Binder]:
    objective, dim = problem.objective, len(problem.states)
    binder = Binder(Space.of(problem.states), None, problem.params)
    choices, control_shape, functions = _controls(problem.controls, binder)
    binder = replace(binder, control_shape=control_shape, example_control=choices[:, 0])
    if problem.regimes is not None:
        functions["regimes"] = binder.bind("regimes", problem.regimes, SQUARE, "u")
        binder = replace(binder, space=replace(binder.space, regimes=functions["regimes"].shape[0]))

    bind = binder.bind
    functions["drift"] = bind("drift", _given(problem.drift, np.zeros(dim)), Wanted.exactly((dim,)), "u")
    functions["running"] = bind("running", _given(objective.running, 0.0), extra="u")
    functions["exit"] = bind("exit", _given(objective.exit, 0.0), extra="quantile")
    if problem.diffusion is not None:
        functions["diffusion"] = bind("diffusion", problem.diffusion, _diffusion_shapes(dim), "u")
    final = None if objective.horizon is None else _given(objective.final, 0.0)
    optional = {
        "target": problem.target,
        "obstacle": problem.obstacle,
        "stop": objective.stop,
        "final": final,
    }
    functions |= {name: bind(name, function) for name, function in optional.items() if function is not None}

    rate, horizon, sign = np.array([objective.rate, objective.horizon or np.inf, objective.sign])
    model = Model(
        binder.space,
        choices,
        rate,
        horizon,
        sign,
        functions,
        _control_set(problem.controls),
        np.float64(1),
        np.float64(0),
        np.int64(0),
    )
    require_timeless(model, functions)
    if model.has("obstacle") and "t" in functions["obstacle"].uses:
        raise ProblemError(
            "`obstacle` cannot depend on `t`. For a moving one, make time a state with drift 1."
        )
    return model, binder


def require_timeless(model: Model, functions: dict[str, ModelFunction]) -> None:
    for name, function in functions.items():
        if "t" in function.uses and not model.has("final"):
            raise ProblemError(
                f"`{name}` depends on `t`, but the objective has no `horizon`. Give one, or make time a state."
            )


def _control_set(controls: Any) -> str:
    if isinstance(controls, Ball):
        return "box" if controls.dim == 1 else "polar" if controls.dim <= FEW_CONTROLS else "ball"
    if isinstance(controls, Box):  # a function may give any bound
        fixed = all(not callable(side) and np.isfinite(side).all() for side in (controls.low, controls.high))
        return "box" if fixed else "unbounded"
    return "choices"


def _controls(controls: Any, binder: Binder) -> tuple[np.ndarray, Shape | None, dict[str, ModelFunction]]:
    if controls is None:
        return np.zeros((0, 1)), None, {}
    if isinstance(controls, Choices):
        return controls.values.reshape(len(controls.values), -1).T, controls.values.shape[1:], {}
    box: Box = controls.box() if isinstance(controls, Ball) else controls
    given = {"controls.low": box.low, "controls.high": box.high}
    bounds = {name: binder.bind(name, bound, BOUND) for name, bound in given.items()}
    shapes = [() if callable(given[name]) and f.shape == (1,) else f.shape for name, f in bounds.items()]
    if all(shapes) and shapes[0] != shapes[1]:
        raise ProblemError(
            f"The bounds of `Box` have the shapes {shapes[0]} and {shapes[1]}. Give them one length."
        )
    size = math.prod(max(shapes))
    shares = np.hstack([np.tile([0.5, 0.1, 0.9], (size, 1)), 0.05 + 0.9 * spread_points(size, 4)])
    return shares, max(shapes), bounds


def _diffusion_shapes(dim: int) -> Wanted:
    def fit(found: Shape) -> Shape | None:
        if len(found) == 2 and found[0] == dim and found[1] > 0:
            return found
        return Wanted.exactly((dim,)).fit(found)

    return Wanted(f"a ({dim}, m) matrix, or shape ({dim},) for independent noises", fit)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value
