"""Evaluating every model function at given states, to find where a model is undefined or ill-formed."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.functions import label
from hjbkit.model.model import Model
from hjbkit.model.space import State
from hjbkit.runtime.arrays import FEW_ROWS, Array, Controls
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled


@compiled
def _outputs(model: Model, state: State) -> dict[str, Array]:
    model = model.at(state)
    y = state.y

    def results(u: Controls) -> dict[str, Array]:
        functions = model.functions.present()
        found = {name: model.call(functions[name], y, u) for name in functions.keys() - {"exit", "policy"}}
        if model.traits.noisy and len(y) > FEW_ROWS:  # the matrix is large, so two summaries stand for it
            increments = jnp.cos(jnp.arange(model.noises))[:, None] + 0 * y[0]
            found["diffusion"] = jnp.sqrt(model.variance(y, u)) * model.space.stretch(y)
            found["diffusion"] *= jnp.where(model.noise_increment(y, u, increments) < 0, -1, 1)
        found |= {"exit": model.sign * (model.exit_payoff(y) + model.origin), "u": u}
        return {name: result.reshape(-1, y.shape[-1]).astype(float) for name, result in found.items()}

    return jax.vmap(results, out_axes=1)(model.trials(y))


def probe(model: Model, state: State) -> dict[str, np.ndarray]:
    """The results of each function as it was written, under each trial control "u": (entries, controls, lanes)."""
    return map_lanes(functools.partial(_outputs, model), state, lanes=512)


@functools.partial(compiled, static_argnums=1)
def _uncontrolled(model: Model, names: tuple[str, ...], state: State) -> Array:
    model = model.at(state)
    methods = {
        "exit": model.exit_payoff,
        "stop": model.stop_payoff,
        "final": model.final_payoff,
        "target": model.target_level,
        "obstacle": model.obstacle_level,
        "stop_rule": model.is_stopped,
    }
    return jnp.stack([methods[name](state.y).astype(float) for name in names])


def tabulate(model: Model, names: list[str], state: State) -> dict[str, np.ndarray]:
    """Those of the named regions and payoffs that the model has, with payoffs in the normal sign."""
    present = tuple(name for name in names if getattr(model.functions, name))
    rows = map_lanes(functools.partial(_uncontrolled, model, present), state, lanes=4096) if present else []
    return dict(zip(present, rows, strict=True))


def in_region(model: Model, state: State, *regions: str) -> np.ndarray:
    """Whether each state is in any of these: "target", "obstacle"."""
    levels = tabulate(model, list(regions), state).values()
    return np.any([np.zeros(len(state.t), bool), *(level <= 0 for level in levels)], axis=0)


def _faults(model: Model, y: np.ndarray, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where each function gives a result that is needed and unusable, (controls, lanes)."""
    nowhere = np.zeros(outputs["running"].shape[1:], dtype=bool)
    arrived, blocked = (outputs[r][0] <= 0 if r in outputs else nowhere for r in ("target", "obstacle"))
    on_exit = ((y == np.asarray(model.space.walls)) & model.space.faces("exit")).any(axis=(0, 1))
    found = {}
    for name, output in outputs.items():
        needed = ((arrived | on_exit) if name == "exit" else ~arrived) & ~blocked
        if name in ("target", "obstacle"):
            found[name] = np.isnan(output[0])
        elif name in ("low", "high"):
            found[name] = np.isnan(output).any(axis=0) & needed
        elif name in ("running", "exit", "stop"):  # these may be infinitely bad
            found[name] = ~(float(model.sign) * output[0] < np.inf) & needed
        elif name != "u" or model.traits.closed_loop:
            found[name] = ~np.isfinite(output).all(axis=0) & needed
    if model.functions.low:
        found["high"] |= (outputs["low"] > outputs["high"]).any(axis=0) & ~blocked
    return found


def faulty_states(model: Model, state: State) -> State:
    """Those of the states at which some function is undefined."""
    if not state.y.size:
        return state
    return state.take(np.any(list(_faults(model, state.y, probe(model, state)).values()), axis=(0, 1)))


def first_fault(model: Model, state: State) -> str | None:
    """Says which function is undefined at which of the states, if any is."""
    return _first_fault(model, state, probe(model, state)) if state.y.size else None


def _first_fault(model: Model, state: State, outputs: dict[str, np.ndarray]) -> str | None:
    faults = _faults(model, state.y, outputs)
    # A fault in the control comes first, since it spoils whatever reads the control.
    for name in sorted(faults, key=lambda name: name not in ("u", "low", "high")):
        if faults[name].any():
            trial, lane = np.argwhere(faults[name])[0]
            result = "NaN" if np.isnan(outputs[name][:, trial, lane]).any() else "an unusable value"
            chosen = name != "u" and model.is_steering(name)
            control = f" with u={outputs['u'][:, trial, lane].squeeze().round(6).tolist()}" if chosen else ""
            culprit = "policy" if name == "u" else label(name)
            return f"`{culprit}` returns {result} at {describe(model, state, lane)}{control}"
    return None


def describe(model: Model, state: State, lane: int) -> str:
    time = f", t={state.t[lane]:.6g}" if model.traits.time_varying else ""
    regime = f", regime={state.regime[lane]}" if model.traits.switching else ""
    return model.space.describe(state.y[:, lane]) + time + regime


def require_defined(model: Model, state: State) -> None:
    if not state.y.size:
        return
    outputs = probe(model, state)
    if model.functions.low:
        low, high = np.broadcast_arrays(outputs["low"][:, 0], outputs["high"][:, 0])
        for k, lane in np.argwhere((low > high) | (low == np.inf) | (high == -np.inf))[:1]:
            raise ProblemError(
                f"The bounds of `Box` are reversed at {describe(model, state, lane)}: low={low[k, lane]:g} must "
                f"not be above high={high[k, lane]:g}."
            )
    if fault := _first_fault(model, state, outputs):
        cure = "Define it there, or change the axes or the controls to leave that out"
        if fault.startswith("`final` returns an unusable"):
            cure = "It must be finite: use a penalty for a state that the process must not end in"
        raise ProblemError(f"{fault}. {cure}.")
    if model.traits.switching:
        _require_generator(model, state, outputs["regimes"])


def _require_generator(model: Model, state: State, entries: np.ndarray) -> None:
    count = model.space.regimes
    matrices = entries.reshape(count, count, *entries.shape[1:])
    off_diagonal = np.where(np.eye(count, dtype=bool)[..., None, None], 0, matrices)
    bad = (np.abs(matrices.sum(axis=1)) > 1e-6 * np.abs(matrices).sum(axis=1)) | (off_diagonal < 0).any(axis=1)
    for row, trial, lane in np.argwhere(bad)[:1]:
        raise ProblemError(
            f"`regimes` is no generator matrix: at {describe(model, state, lane)} its row {row} is "
            f"{matrices[row, :, trial, lane].round(6).tolist()}. Entries off the diagonal are switching rates, "
            "which cannot be negative, and each row must sum to zero."
        )


def scattered(model: Model, y: np.ndarray) -> State:
    """The states `y` in every regime, at times spread over the horizon."""
    state = model.space.in_all_regimes(y)
    span = float(model.horizon) if model.traits.timed else 0.0
    return state._replace(t=span * (np.arange(len(state.t)) * 0.6180339887 % 1))


def landmarks(model: Model) -> State:
    """Where a new model is tried: all over the window, on its faces and at its centre."""
    space = model.space
    window = np.asarray(space.window)
    spread = space.sample(200)
    on_faces = []
    for side, axis in itertools.product(range(2), range(space.dim)):
        on_faces.append(spread[:, :6].copy())
        on_faces[-1][axis] = window[side, axis]
    return scattered(model, np.hstack([window.mean(axis=0), spread, *on_faces, *window]))


class Undefined(Exception):
    """The model gives no usable result at these states."""

    def __init__(self, states: State) -> None:
        self.states = states
