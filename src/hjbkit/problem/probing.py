"""Evaluating every model function at given states, to find where a model is undefined."""

import functools
import itertools

import jax
import numpy as np

from hjbkit.arrays import Array, map_lanes
from hjbkit.errors import ProblemError
from hjbkit.problem.model import Model


@jax.jit
def _outputs(model: Model, y: Array, u: Array) -> dict[str, Array]:
    u = model.control(y, u)
    return {name: model.call(name, y, u).reshape(-1, y.shape[-1]) for name in model.functions}


_level = jax.jit(Model.level, static_argnums=1)


def probe(model: Model, y: np.ndarray) -> dict[str, np.ndarray]:
    """Each function's results at the states `y` under each control, (entries, controls, lanes)."""
    count = model.choices.shape[1]
    u = np.repeat(np.asarray(model.choices), y.shape[1], axis=1)
    outputs = map_lanes(functools.partial(_outputs, model), np.tile(y, count), u, lanes=2048)
    return {name: output.reshape(len(output), count, y.shape[1]) for name, output in outputs.items()}


def faults(model: Model, y: np.ndarray, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where each function gives a result that is needed and unusable, (controls, lanes)."""
    nowhere = np.zeros(outputs["running"].shape[1:], dtype=bool)
    arrived, blocked = (outputs[r][0] <= 0 if r in outputs else nowhere for r in ("target", "obstacle"))
    walls = np.asarray(model.space.walls)
    on_exit = ((y == walls) & model.space.faces("exit")).any(axis=(0, 1))
    found = {}
    for name, output in outputs.items():
        if name in ("target", "obstacle"):
            found[name] = np.isnan(output[0])
        elif name == "exit":
            found[name] = ~(float(model.sign) * output[0] < np.inf) & (arrived | on_exit) & ~blocked
        elif name == "running":
            found[name] = ~(float(model.sign) * output[0] < np.inf) & ~arrived & ~blocked
        else:
            found[name] = ~np.isfinite(output).all(axis=0) & ~arrived & ~blocked
    return found


def faulty_states(model: Model, y: np.ndarray) -> np.ndarray:
    """Those of the states `y` at which some function is undefined."""
    if not y.size:
        return y
    return y[:, np.any(list(faults(model, y, probe(model, y)).values()), axis=(0, 1))]


def levels_of(model: Model, region: str, y: np.ndarray) -> np.ndarray:
    return map_lanes(functools.partial(_level, model, region), y, lanes=2**14).clip(-1e300, 1e300)


def first_fault(model: Model, y: np.ndarray) -> str | None:
    """Says which function is undefined at which of the states `y`, if any is."""
    if not y.size:
        return None
    outputs = probe(model, y)
    for name, faulty in sorted(faults(model, y, outputs).items(), key=lambda item: item[0] != "policy"):
        if faulty.any():
            choice, lane = np.argwhere(faulty)[0]
            result = "NaN" if np.isnan(outputs[name][:, choice, lane]).any() else "an infinite value"
            chosen = "u" in model.functions[name].uses and len(model.choices) and not model.has("policy")
            control = f" with u={np.asarray(model.choices)[:, choice].squeeze().tolist()}" if chosen else ""
            return f"`{name}` returns {result} at {model.space.describe(y[:, lane])}{control}"
    return None


def require_defined(model: Model, y: np.ndarray) -> None:
    if fault := first_fault(model, y):
        raise ProblemError(f"{fault}. Define it there, or change the axes so that the state cannot go there.")


def landmarks(model: Model) -> np.ndarray:
    """States at which a new model is tried: spread over the window, on its faces and at its centre."""
    space = model.space
    window, spread = np.asarray(space.window), space.sample(256)
    on_faces = []
    for side, axis in itertools.product(range(2), range(space.dim)):
        on_faces.append(spread[:, :8].copy())
        on_faces[-1][axis] = window[side, axis]
    return np.hstack([window.mean(axis=0), spread, *on_faces, *window])
