"""The normal form of a problem, which is all that solvers see.

It always maximises, works in the coordinates of `Space`, and takes batches. Its numbers are pytree leaves,
so changing them compiles nothing again.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
lazy from jaxtyping import Float

from hjbkit.control.sets import BoxSet, ControlSet, FiniteSet, Samples
from hjbkit.model.functions import Functions, ModelFunction
from hjbkit.model.quadrature import mean_of_quantiles
from hjbkit.model.space import Space, State
from hjbkit.model.traits import Traits
from hjbkit.runtime.arrays import FEW_ROWS, Array, Controls, Flags, Reals, States, total

EXACT_NODES, SAMPLING_NODES = 1024, 32
"""For the mean of a random exit payoff: in a scheme, and along sampled paths, whose own noise is far larger."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    space: Space
    functions: Functions
    params: list[Array]
    controls: ControlSet  # to choose from. A closed loop has one choice, which means nothing.
    discount_rate: Array  # if that varies, its typical size, which only sets scales. Equations use `discount`.
    horizon: Array
    sign: Array
    origin: Array  # the value that counts as zero
    t: Reals  # the time and the regime at which the methods answer, by lane or for all
    regime: Array
    limits: ControlSet | None = None  # the set that the policy of a closed loop is held to

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits.of(self.space, self.controls, self.functions)

    @property
    def noises(self) -> int:
        return self.functions.diffusion.shape[-1] if self.functions.diffusion else 1

    @property
    def choices(self) -> Float[Array, "m count"]:
        assert isinstance(self.controls, FiniteSet)
        return self.controls.choices

    @property
    def is_large(self) -> bool:
        """Whether a step's functions take long to compile."""
        return self.traits.closed_loop or self.functions.drift.size + self.functions.running.size > 100

    def is_steering(self, name: str) -> bool:
        """Whether the control enters the function of this name."""
        function = getattr(self.functions, name)
        return function is not None and "u" in function.uses

    def at(self, state: State) -> Model:
        return replace(self, t=state.t, regime=state.regime)

    def later(self, dt: Reals) -> Model:
        return replace(self, t=jnp.minimum(self.t + dt, self.horizon)) if self.traits.timed else self

    def call(self, function: ModelFunction | None, y: States, u: Controls = None, confined: bool = True) -> Array:
        """The user's function as it was written, at the state that `y` stands for."""
        assert function is not None
        x = self.space.to_user(self.space.confine(y) if confined else y)
        return function(self.params, x, u, self.t, self.regime)

    def drift(self, y: States, u: Controls) -> States:
        drift = self.call(self.functions.drift, y, u) / self.space.stretch(self.space.confine(y))
        if self.traits.noisy and any(self.space.logs):  # Ito's term
            return drift - np.array(self.space.logs)[:, None] * self.variance(y, u) / 2
        return drift

    def noise(self, y: States, u: Controls) -> Float[Array, "noises d lanes"]:
        """The move that each Brownian motion causes."""
        if not self.traits.noisy:
            return jnp.zeros((1, *y.shape))
        given = self.call(self.functions.diffusion, y, u)
        columns = given.swapaxes(0, 1) if given.ndim == 3 else np.eye(len(y))[..., None] * given
        return columns / self.space.stretch(self.space.confine(y))

    def noise_increment(self, y: States, u: Controls, increments: Float[Array, "noises lanes"]) -> States:
        """The move that these increments of the Brownian motions cause."""
        if not self.traits.noisy or len(y) <= FEW_ROWS:
            return total(self.noise(y, u) * increments[:, None])
        return self._from_diffusion(lambda given, by: given @ by if given.ndim == 2 else given * by, y, u, increments)

    def variance(self, y: States, u: Controls) -> States:
        """Along each axis, per unit time."""
        if not self.traits.noisy or len(y) <= FEW_ROWS:
            return total(self.noise(y, u) ** 2)
        return self._from_diffusion(lambda given: jnp.sum(given.reshape(len(y), -1) ** 2, axis=1), y, u, power=2)

    def exposure(self, y: States, u: Controls, slope: States) -> Float[Array, "noises lanes"]:
        """How much each Brownian motion moves a function with this slope."""
        _, pull_back = jax.vjp(functools.partial(self.noise_increment, y, u), jnp.zeros((self.noises, y.shape[-1])))
        return pull_back(slope + jnp.zeros_like(y))[0]

    def _from_diffusion(
        self, condense: Callable[..., Array], y: States, u: Controls, *others: Array, power: int = 1
    ) -> States:
        assert self.functions.diffusion is not None
        y = self.space.confine(y)
        arguments = self.space.to_user(y), u, self.t, self.regime
        condensed = self.functions.diffusion.condensed(condense, self.params, arguments, *others)
        return condensed / self.space.stretch(y) ** power

    def switching(self, y: States, u: Controls) -> Float[Array, "regimes lanes"]:
        """The rate of switching to each other regime."""
        if not self.traits.switching:
            return jnp.zeros((1, y.shape[-1]))
        own = np.arange(self.space.regimes)[:, None] == self.regime
        return jnp.where(own, 0, sum(jnp.where(own[:, None], self.call(self.functions.regimes, y, u), 0)))

    def discount(self, y: States, u: Controls) -> Reals:
        """The discount rate: one number for all lanes, unless it varies."""
        return self.call(self.functions.discount_rate, y, u) if self.traits.varying_discount else self.discount_rate

    def running(self, y: States, u: Controls) -> Reals:
        return self.sign * self.call(self.functions.running, y, u) - self.discount(y, u) * self.origin

    def exit_payoff(self, y: States, nodes: int = EXACT_NODES) -> Reals:
        """Its mean, if it is random."""
        if not self.traits.random_exit:
            return self.drawn_exit(y, jnp.full(y.shape[-1], 0.5))
        return mean_of_quantiles(lambda level: self.drawn_exit(y, level + jnp.zeros(y.shape[-1])), nodes)

    def drawn_exit(self, y: States, quantile: Reals) -> Reals:
        return self._lump(self.functions.exit, y, quantile[None].clip(1e-16))

    def stop_payoff(self, y: States) -> Reals:
        return self._lump(self.functions.stop, y)

    def final_payoff(self, y: States) -> Reals:
        return self._lump(self.functions.final, y)

    def lumps(self, y: States, nodes: int = EXACT_NODES) -> dict[str, Reals]:
        """The payoffs for ending that the model has."""
        found = {"exit": self.exit_payoff(y, nodes), "stop": self.stop_payoff(y), "final": self.final_payoff(y)}
        return {name: payoff for name, payoff in found.items() if getattr(self.functions, name)}

    def _lump(self, function: ModelFunction | None, y: States, quantile: Array = None) -> Reals:
        if function is None:
            return jnp.full(y.shape[-1], -jnp.inf)
        return self.sign * self.call(function, y, quantile) - self.origin

    def target_level(self, y: States) -> Reals:
        """At most zero inside the target."""
        return self.call(self.functions.target, y) if self.traits.target else jnp.full(y.shape[-1], jnp.inf)

    def obstacle_level(self, y: States) -> Reals:
        return self.call(self.functions.obstacle, y) if self.traits.obstacle else jnp.full(y.shape[-1], jnp.inf)

    def control_set(self, y: States) -> ControlSet:
        """The controls that are allowed at these states."""
        return self._placed(self.controls, y)

    def _placed(self, controls: ControlSet, y: States) -> ControlSet:
        if not isinstance(controls, BoxSet):
            return controls
        return replace(controls, low=self.call(self.functions.low, y), high=self.call(self.functions.high, y))

    def trials(self, y: States) -> Samples:
        """Controls to try at each state: all choices, some of a continuous set, or that of the given policy."""
        return self.feedback(y)[None] if self.traits.closed_loop else self.control_set(y).sample(y.shape[-1])

    def control(self, y: States, u: Controls) -> Controls:
        """The control that is applied: `u`, or what the policy under evaluation says."""
        return self.feedback(y) if self.traits.closed_loop else u

    def feedback(self, y: States) -> Controls:
        """The allowed control nearest to what the given policy asks for."""
        u = self.call(self.functions.policy, y).reshape(self.controls.size, y.shape[-1])
        return u if self.limits is None else self._placed(self.limits, y).project(u)

    def is_stopped(self, y: States) -> Flags:
        """By the given rule."""
        if not self.traits.stop_rule:
            return jnp.zeros(y.shape[-1], bool)
        return self.call(self.functions.stop_rule, y).reshape(-1) > 0

    def with_functions(self, **functions: ModelFunction | None) -> Model:
        return replace(self, functions=replace(self.functions, **functions))  # type: ignore[arg-type]

    def with_choices(self, choices: Float[Array, "m count"]) -> Model:
        return replace(self, controls=FiniteSet(choices))

    def following(self, policy: ModelFunction, stop_rule: ModelFunction | None) -> Model:
        """The closed loop, in which nothing is left to choose. Without a rule, it never stops."""
        closed = self.with_functions(policy=policy, stop_rule=stop_rule, stop=stop_rule and self.functions.stop)
        limits = self.controls if self.controls.size else None
        return replace(closed, controls=FiniteSet(np.zeros((self.controls.size, 1))), limits=limits)

    def within(self, walls: Float[Array, "2 d 1"]) -> Model:
        """The model with walls set past its open faces."""
        return replace(self, space=replace(self.space, walls=walls))
