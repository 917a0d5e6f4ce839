"""What a solution knows of its problem without the model's code."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from hjbkit.control.sets import BallSet, BoxSet, FiniteSet
from hjbkit.model.functions import label
from hjbkit.model.model import Model
from hjbkit.model.probing import probe, scattered
from hjbkit.model.space import Space
from hjbkit.problem.axis import Axis
from hjbkit.problem.problem import Problem
from hjbkit.problem.space import space_of
from hjbkit.runtime.arrays import FEW_ROWS, States, spread_points
from hjbkit.runtime.settings import float64

PROBES = 128
"""A change to the model on a twentieth of the window is then missed once in a thousand times."""


@dataclass(frozen=True)
class Outline:
    states: tuple[Axis, ...]
    control_shape: tuple[int, ...]
    sign: float
    regimes: int
    horizon: float
    probe_states: np.ndarray  # (d, count), in the solvers' coordinates
    probes: dict[str, np.ndarray]  # the problem's numbers, and its functions' results at those states

    @classmethod
    @float64
    def of(cls, problem: Problem, probe_states: np.ndarray | None = None) -> Outline:
        model = problem.model
        space = problem.space
        if probe_states is None:
            inside = space.sample(PROBES if space.dim <= FEW_ROWS else PROBES // 4)
            around = space.magnified(inside[:, : inside.shape[1] // 4], 3)
            probe_states = np.hstack([inside, around])
        probes = {"discount_rate": model.discount_rate, "horizon": model.horizon, **fingerprint(model, probe_states)}
        probes["controls"] = probes.pop("u")
        flat = {name: np.ravel(np.asarray(numbers)) for name, numbers in probes.items() if np.size(numbers)}
        numbers = problem.objective.sign, space.regimes, float(model.horizon)
        return cls(tuple(problem.states), problem.control_shape, *numbers, probe_states, flat)

    @functools.cached_property
    def space(self) -> Space:
        return space_of(self.states, self.regimes)

    def difference(self, problem: Problem) -> str | None:
        """The name of a part in which `problem` is not the outlined one."""
        space = problem.space
        if (space.ends, space.logs) != (self.space.ends, self.space.logs) or not agree(space.window, self.space.window):
            return "states"
        other = Outline.of(problem, self.probe_states)
        if other.sign != self.sign:
            return "objective"
        # An exit payoff that is never paid makes no other problem, nor does a diffusion of zero.
        idle = {"exit"} if not problem.model.traits.can_exit else set()
        if not (np.any(self.probes.get("diffusion", 0)) or np.any(other.probes.get("diffusion", 0))):
            idle.add("diffusion")
        names = [name for name in self.probes | other.probes if name not in idle]
        return next((n for n in names if not agree(self.probes.get(n, []), other.probes.get(n, []))), None)


def fingerprint(model: Model, y: States) -> dict[str, np.ndarray]:
    """The model's results at these states, by which a file knows it.

    Saved files depend on these names and on the trial controls, so neither may ever change. A new function
    adds a name of its own.
    """
    controls = model.controls
    if not isinstance(controls, FiniteSet):
        shares = np.hstack([np.tile([0.5, 0.1, 0.9], (controls.size, 1)), 0.05 + 0.9 * spread_points(controls.size, 4)])
        controls = replace(controls, shares=shares)
    if isinstance(controls, BoxSet):
        controls = replace(controls, unit=np.ones((controls.size, 1)))
    outputs = probe(replace(model, controls=controls), scattered(model, y))
    if model.traits.closed_loop:
        outputs = {name: output for name, output in outputs.items() if name not in ("low", "high")}
    if isinstance(controls, BallSet):
        outputs["high"] = controls.polar_corner()[:, None, None] + np.zeros(outputs["running"].shape)
        outputs["low"] = -outputs["high"]
    return dict(sorted((label(name), output) for name, output in outputs.items()))


def agree(saved: np.ndarray | list[float], given: np.ndarray | list[float]) -> bool:
    """Up to what a constant in float32, or another processor, can change."""
    saved = np.asarray(saved)
    given = np.asarray(given)
    finite = np.abs(saved[np.isfinite(saved)])
    floor = 1e-7 * np.median(finite) if finite.size else 0
    return saved.shape == given.shape and np.allclose(given, saved, rtol=1e-6, atol=floor, equal_nan=True)
