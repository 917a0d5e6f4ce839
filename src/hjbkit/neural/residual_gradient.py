"""The method of Munos, Baird and Moore (1999): gradient descent on the squared HJB residual."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.model.model import SAMPLING_NODES, Model
from hjbkit.model.scales import scales
from hjbkit.model.space import State
from hjbkit.neural.critic import Critic
from hjbkit.neural.inputs import count_inputs
from hjbkit.neural.networks import SigmoidLayer
from hjbkit.neural.skeleton import Skeleton
from hjbkit.neural.trained import examined
from hjbkit.neural.units import HEADROOM, Units
from hjbkit.problem.arguments import KnownKeywords, as_count, as_finite, as_positive
from hjbkit.problem.problem import Problem
from hjbkit.runtime.arrays import Array, total
from hjbkit.runtime.progress import log, showing_progress
from hjbkit.solution.residual import Jet, going_on
from hjbkit.solution.solution import Solution
from hjbkit.verification.verify import TOLERANCE

STATES_PER_CALL = 2**14


@dataclass(frozen=True, eq=False)
class ResidualGradient(KnownKeywords):
    """The 1999 method as published. It often finds a false solution; `report.verified` says whether it did.

    - `boundary_share`: the share of the training states that lie on the boundary.
    - `optimizer`: an Optax optimiser, or a function such as `optax.adam` that makes one from the rate.
    - `batch`: the states in each step.
    - `steepness`: the standard deviation of the first input weights, per window width.
    """

    hidden: int = 100
    learning_rate: float = 1e-5
    steps: int = 1_000_000
    seed: int = 0
    boundary_share: float = 0.5
    optimizer: Any = optax.sgd
    batch: int = 1
    steepness: float = 10.0

    def __post_init__(self) -> None:
        for name, least in (("hidden", 1), ("steps", 0), ("seed", 0), ("batch", 1)):
            object.__setattr__(self, name, as_count(f"`{name}`", getattr(self, name), least))
        for name in ("learning_rate", "steepness"):
            object.__setattr__(self, name, as_positive(f"`{name}`", getattr(self, name)))
        if not 0 <= as_finite("`boundary_share`", self.boundary_share) < 1:
            raise ProblemError(f"`boundary_share` must be at least 0 and below 1, not {self.boundary_share}.")
        if not (callable(self.optimizer) or isinstance(self.optimizer, optax.GradientTransformation)):
            raise ProblemError(f"`optimizer` must be an Optax one, such as optax.adam, not {self.optimizer!r:.80}.")

    def run(self, problem: Problem, model: Model) -> Solution:
        """Solve `model`, which is the problem's own or its closed loop under a policy."""
        began = time.perf_counter()
        random = np.random.default_rng(self.seed)
        critic = self.blank(model, random)
        optimizer = _made(self.optimizer, self.learning_rate)
        moments = optimizer.init(critic.weights)
        per_call = max(1, STATES_PER_CALL // self.batch)
        with showing_progress("Training"):
            for done in range(0, self.steps, per_call):
                samples = training_states(model, self.boundary_share, per_call * self.batch, random)
                descend = functools.partial(_descend, optimizer, per_call, critic, moments, samples)
                if not done:
                    most_loss = 1e12 * (descend(1)[2] + scales(model).payoff_size ** 2)
                weights, moments, loss = descend(self.steps - done)
                critic = replace(critic, weights=weights)
                if not all(np.isfinite(part).all() for part in (loss, *weights)) or loss > most_loss:
                    rate = "`learning_rate`" if callable(self.optimizer) else "the rate of the `optimizer`"
                    raise ConvergenceError(
                        f"Training diverged within {min(done + per_call, self.steps):,} steps. Lower {rate}."
                    )
                log.info("step %d of %d, loss %.1e", done, self.steps, loss)
            return examined(problem, critic, f"residual gradient, {self.steps:,} steps", TOLERANCE, began)[0]

    def blank(self, model: Model, random: np.random.Generator) -> Critic:
        """The first network, on the raw states. The paper gives none; here each sigmoid turns inside the window."""
        space = model.space
        timed = model.traits.timed
        guess = Units.guess(model, scales(model))
        extra = count_inputs(space, timed) - space.dim
        angles = space.faces("periodic")[0, :, 0]
        low, high = (
            np.append(np.where(angles, side, face[:, 0]), [side] * extra)
            for side, face in zip((-1, 1), np.asarray(space.window), strict=True)
        )
        slopes = random.normal(0, self.steepness, (self.hidden, len(low))) / (high - low)
        biases = -np.sum(slopes * random.uniform(low, high, slopes.shape), axis=1)
        network = SigmoidLayer(np.column_stack([slopes, biases]), random.normal(0, 1 / self.hidden, self.hidden))
        units = guess._replace(
            centre=0 * guess.centre,
            half_width=0 * guess.centre + 1,
            scale=np.float64(1),
            foresight=np.float64(0),
            pace_limit=HEADROOM * guess.pace_limit,
        )
        skeleton, weights = Skeleton.of(network)
        return Critic(weights, units, space, model.horizon, model, skeleton, timed)


def training_states(model: Model, boundary_share: float, count: int, random: np.random.Generator) -> State:
    """Uniform in the window, or on a face that the process meets. The horizon counts as a face."""
    space, horizon = jax.device_get((model.space, model.horizon))
    unit = random.random((space.dim + 1, count))
    closed = np.hstack([~(space.faces("open") | space.faces("periodic"))[..., 0], [[False], [horizon < np.inf]]])
    sides, axes = closed.nonzero()
    if len(axes):
        lanes = np.flatnonzero(random.random(count) < boundary_share)
        faces = random.integers(len(axes), size=len(lanes))
        unit[axes[faces], lanes] = sides[faces]
    y = (1 - unit[:-1]) * space.window[0] + unit[:-1] * space.window[1]
    return State(y, unit[-1] * np.nan_to_num(horizon, posinf=0), random.integers(space.regimes, size=count))


def squared_residual(critic: Critic, state: State) -> Array:
    """The paper's error, by the rules of its section 3, and their like for what it does not cover."""
    model = critic.model.at(state)
    y = state.y
    space = critic.space
    fixed = jax.lax.stop_gradient(critic)  # the best control's own change adds nothing
    jet = Jet.of(model, critic, state)
    u = fixed.greedy(state)
    error = going_on(model, y, u, jet, critic.rate(state) if critic.timed else 0)
    going_is_worth = error + model.discount(y, u) * jet.value
    exit_payoff = model.exit_payoff(y, SAMPLING_NODES)
    if model.traits.stopping:
        stopping = model.stop_payoff(y) - jet.value
        error = jnp.where(fixed.stops(state) if model.traits.stop_rule else stopping > error, stopping, error)

    on_face = y == space.window
    shaken = model.variance(y, u) > 0
    if model.traits.noisy:
        walled = (on_face & space.faces("reflect")).any(axis=0) & shaken
        error = jnp.where(walled.any(axis=0), total(jnp.where(walled, jet.gradient, 0)), error)
    at_exit = (on_face & space.faces("exit")).any(axis=0)
    leaves = at_exit & (shaken | (going_is_worth <= model.discount(y, u) * exit_payoff))
    if critic.timed:
        error = jnp.where(state.t == model.horizon, jet.value - model.final_payoff(y), error)
    error = jnp.where(leaves.any(axis=0) | (model.target_level(y) <= 0), jet.value - exit_payoff, error)
    return jnp.mean(jnp.where(model.obstacle_level(y) <= 0, 0, error) ** 2) / 2


@functools.lru_cache(maxsize=16)
def _made(optimizer: Any, rate: float) -> optax.GradientTransformation:
    """The same object each time, so that another seed compiles nothing."""
    return optimizer(rate) if callable(optimizer) else optimizer


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(
    optimizer: optax.GradientTransformation, batches: int, critic: Critic, moments: Any, samples: State, steps: Array
) -> tuple[list[Array], Any, Array]:
    """One step on each batch of the samples, but no more than `steps`. Also gives the mean loss."""
    samples = jax.tree.map(lambda field: field.reshape(*field.shape[:-1], batches, -1), samples)

    def descend(k: Array, carry: tuple[list[Array], Any, Array]) -> tuple[Any, Any, Array]:
        weights, moments, losses = carry
        state = jax.tree.map(lambda field: field[..., k, :], samples)

        def loss(weights: list[Array]) -> Array:
            return squared_residual(replace(critic, weights=weights), state)

        value, gradients = jax.value_and_grad(loss)(weights)
        updates, moments = optax.with_extra_args_support(optimizer).update(
            gradients, moments, weights, value=value, grad=gradients, value_fn=loss
        )
        return optax.apply_updates(weights, updates), moments, losses + value

    steps = jnp.minimum(steps, batches)
    weights, moments, losses = jax.lax.fori_loop(0, steps, descend, (critic.weights, moments, jnp.zeros(())))
    return weights, moments, losses / steps
