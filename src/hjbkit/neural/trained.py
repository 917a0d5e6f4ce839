"""A trained network as a solution: the critic, the evidence on its error, and their form in a file."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.concavity import with_fastest_search
from hjbkit.model.model import Model
from hjbkit.model.probing import tabulate
from hjbkit.model.space import Space, State
from hjbkit.neural.critic import Critic
from hjbkit.neural.inputs import count_inputs
from hjbkit.neural.networks import SigmoidLayer, ValueNetwork
from hjbkit.neural.skeleton import split_users_network
from hjbkit.neural.units import Units
from hjbkit.problem.problem import Problem
from hjbkit.runtime.arrays import Array, States, first_largest
from hjbkit.runtime.progress import log
from hjbkit.solution.outline import Outline
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Variables
from hjbkit.solution.smooth import query
from hjbkit.solution.solution import Solution
from hjbkit.verification.earnings import Trial
from hjbkit.verification.verify import Verdict, judge

ARCHITECTURES = [None, ValueNetwork, SigmoidLayer]
"""A file holds the index of its network's class. None is a user's own."""
MARGIN = 1.5
"""The error per gap. A gap does not show a small loss that the value and its policy share."""


class Scatter(NamedTuple):
    """A quantity that is known at scattered states."""

    y: Array  # (d, count)
    values: Array

    def distances(self, space: Space, y: States) -> Array:
        """Squared, in window widths, (count, lanes)."""
        known, asked = ((states - space.window[0]) / space.width for states in (self.y, y))
        return jnp.sum(known**2, axis=0)[:, None] - 2 * known.T @ asked + jnp.sum(asked**2, axis=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trained(Critic):
    errors: Scatter  # at time zero and at the horizon
    obstacle: Scatter | None  # its function, which outlines it when the model's code is missing

    kind = "network"

    @query
    def value(self, state: State) -> Array:
        value = self.smooth_value(state)
        if self.obstacle is None:
            return value
        if self.optional_model is None:
            level = jnp.asarray(self.obstacle.values)[first_largest(-self.obstacle.distances(self.space, state.y))]
        else:
            level = self.model.at(state).obstacle_level(state.y)
        return jnp.where(level <= 0, -jnp.inf, value)

    @query
    def gradient(self, state: State) -> Array:
        return jnp.where(self.value(state) > -jnp.inf, Critic.gradient(self, state), 0)

    @query
    def error(self, state: State) -> Array:
        """The gaps of nearby starts, and at least half the mean one. It may grow towards the horizon."""
        gaps = self.errors.values
        distances = jnp.maximum(self.errors.distances(self.space, state.y), 0)
        nearness = (distances + len(distances) ** (-2 / self.space.dim)) ** -2.0
        first, last = jnp.maximum(gaps @ nearness / nearness.sum(axis=0), gaps.mean(axis=1, keepdims=True) / 2)
        error = first + state.t / self.horizon * jnp.maximum(last - first, 0)
        return jnp.where(self.value(state) == -jnp.inf, 0, error)

    @property
    def network(self) -> Any:
        return self.skeleton.network(jax.device_get(self.weights))

    def variables(self, sign: float) -> Variables:
        built = type(self.network)
        arrays = {f"weight{k}": weight for k, weight in enumerate(self.weights)} | self.units._asdict()
        arrays["architecture"] = np.int32(ARCHITECTURES.index(built) if built in ARCHITECTURES else 0)
        arrays["probe_outputs"] = self.signature()
        for name, sample in (("error", self.errors), ("obstacle", self.obstacle)):
            arrays |= {} if sample is None else {f"{name}_states": sample.y, name: sample.values}
        # Classic NetCDF has no empty dimensions, so the shapes of the weights are kept beside them.
        arrays |= {f"shape{k}": np.array([w.ndim, *w.shape], np.int32) for k, w in enumerate(self.weights)}
        return {
            name: (tuple(f"{name}_{k}" for k in range(np.ndim(array))), np.asarray(array))
            for name, array in arrays.items()
            if np.size(array)
        }

    @classmethod
    def restore(cls, stored: dict[str, np.ndarray], outline: Outline, model: Model | None, network: Any) -> Trained:
        shapes = [stored[f"shape{k}"][1:] for k in range(sum(name.startswith("shape") for name in stored))]
        weights = [stored.get(f"weight{k}", np.zeros(0, np.float32)).reshape(shape) for k, shape in enumerate(shapes)]
        space = outline.space
        timed = outline.horizon < np.inf
        built = ARCHITECTURES[stored["architecture"].item()]
        if built is None and network is None:
            raise ProblemError("This solution has a network of your own. Pass one like it: hk.load(path, network=...).")
        skeleton, given = split_users_network(built(*weights) if built else network, count_inputs(space, timed))
        numbers = Units(
            *(stored[name] if stored[name].ndim > 1 else stored[name].reshape(()) for name in Units._fields)
        )
        errors = Scatter(stored["error_states"], stored["error"])
        obstacle = Scatter(stored["obstacle_states"], stored["obstacle"]) if "obstacle" in stored else None
        found = cls(
            weights,
            numbers,
            space,
            np.float64(outline.horizon),
            model and with_fastest_search(model),
            skeleton,
            timed,
            errors,
            obstacle,
        )
        fits = [w.shape for w in given] == [w.shape for w in weights]
        if not (fits and np.allclose(found.signature(), stored["probe_outputs"], rtol=1e-2, atol=1e-3)):
            raise ProblemError("`network` is not built like the one that was saved: its layers or activations differ.")
        return jax.device_put(found)


def trial_of(problem: Problem, critic: Critic) -> Trial:
    return Trial(problem.model if critic.model.traits.closed_loop else critic.model, critic, critic.units.time_scale)


def examined(
    problem: Problem, critic: Critic, method: str, tol: float, began: float, seed: int = 0
) -> tuple[Solution, Verdict]:
    """The solution, with the error that `verify` finds in it."""
    log.info("verifying")
    model = critic.model
    obstacle = None
    if model.traits.obstacle:
        state = State.of(problem.space.sample(4096))
        obstacle = Scatter(state.y, tabulate(model, ["obstacle"], state)["obstacle"])
    parts = {field.name: getattr(critic, field.name) for field in dataclasses.fields(critic)}
    verdict = judge(trial_of(problem, critic), model.traits.closed_loop, tol, seed)
    last = verdict.gaps
    if critic.timed:
        end = State.of(verdict.starts.y, float(critic.horizon), verdict.starts.regime)
        last = np.nan_to_num(np.abs(critic.value(end) - tabulate(model, ["final"], end)["final"]))
    found = Trained(
        **parts, errors=Scatter(verdict.starts.y, MARGIN * np.stack([verdict.gaps, last])), obstacle=obstacle
    )
    size = sum(weight.size for weight in critic.weights)
    report = Report(method, size, time.perf_counter() - began, MARGIN * verdict.gap, verified=verdict.ok)
    return Solution(problem, jax.device_put(found), report, evaluated=model.traits.closed_loop), verdict
