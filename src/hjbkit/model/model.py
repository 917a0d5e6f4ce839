"""The normal form of a problem, which is all that solvers see.

It always maximises, works in the coordinates of `Space`, and takes batches: states (d, lanes) and
controls (m, lanes). Its numbers are pytree leaves, so changing them compiles nothing again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.functions import ModelFunction
from hjbkit.model.quadrature import mean_of_quantiles
from hjbkit.model.space import Space, State, static
from hjbkit.runtime.arrays import FEW_ROWS, Array, total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    space: Space
    choices: Array  # (m, count); m = 0 without controls. In a box, these are shares of its sides to try.
    discount_rate: Array
    horizon: Array
    sign: Array
    functions: dict[str, ModelFunction]
    # "choices", "box", "unbounded", "ball", or "polar": a box of angles and a radius
    control_set: str = static()
    trial_size: Array = 1.0  # of the controls to try where a bound is infinite
    t: Array = 0.0  # the time and the regime at which the methods answer, by lane or for all
    regime: Array = 0
    concave: bool = field(default=False, metadata={"static": True})  # the Hamiltonian, in the control

    def has(self, name: str) -> bool:
        return name in self.functions

    def uses(self, argument: str) -> bool:
        return any(argument in function.uses for function in self.functions.values())

    @property
    def continuous(self) -> bool:
        return self.control_set != "choices"

    @property
    def is_steered(self) -> bool:
        """Whether there is a control to choose."""
        return self.continuous or self.choices.shape[1] > 1

    @property
    def polar(self) -> bool:
        return self.control_set == "polar"

    @property
    def unbounded(self) -> bool:
        return self.control_set == "unbounded"

    @property
    def noises(self) -> int:
        return self.functions["diffusion"].shape[-1] if self.has("diffusion") else 1

    @property
    def random(self) -> bool:
        """Whether chance moves the state or the regime."""
        return self.has("diffusion") or self.has("regimes")

    @property
    def can_exit(self) -> bool:
        return self.has("target") or bool(self.space.faces("exit").any())

    @property
    def is_constrained(self) -> bool:
        return self.has("obstacle") or bool(self.space.faces("constrain").any())

    @property
    def is_endless(self) -> bool:
        return not (self.can_exit or self.has("stop") or self.has("final"))

    @property
    def is_large(self) -> bool:
        """Whether a step's functions take long to compile."""
        return self.has("policy") or sum(self.functions[name].size for name in ("drift", "running")) > 100

    @property
    def has_moving_bounds(self) -> bool:
        return any(
            function.varies for name, function in self.functions.items() if name.startswith("controls.")
        )

    def at(self, state: State) -> Model:
        return replace(self, t=state.t, regime=state.regime)

    def later(self, dt: Array) -> Model:
        return replace(self, t=jnp.minimum(self.t + dt, self.horizon)) if self.has("final") else self

    def call(self, name: str, y: Array, u: Array = None, confined: bool = True) -> Array:
        """The user's function as it was written, at the state that `y` stands for."""
        x = self.space.to_user(self.space.confine(y) if confined else y)
        return self.functions[name](x, u, self.t, self.regime)

    def drift(self, y: Array, u: Array) -> Array:
        drift = self.call("drift", y, u) / self.space.stretch(self.space.confine(y))
        if self.has("diffusion") and any(self.space.logs):  # Ito's term
            return drift - np.array(self.space.logs)[:, None] * self.variance(y, u) / 2
        return drift

    def noise(self, y: Array, u: Array) -> Array:
        """The move that each Brownian motion causes, (noises, d, lanes)."""
        if not self.has("diffusion"):
            return jnp.zeros((1, *y.shape))
        given = self.call("diffusion", y, u)
        columns = given.swapaxes(0, 1) if given.ndim == 3 else np.eye(len(y))[..., None] * given
        return columns / self.space.stretch(self.space.confine(y))

    def noise_increment(self, y: Array, u: Array, increments: Array) -> Array:
        """The move that these increments (noises, lanes) of the Brownian motions cause."""
        if not self.has("diffusion") or len(y) <= FEW_ROWS:
            return total(self.noise(y, u) * increments[:, None])
        return self._from_diffusion(
            lambda given, by: given @ by if given.ndim == 2 else given * by, y, u, increments
        )

    def variance(self, y: Array, u: Array) -> Array:
        """Along each axis, per unit time."""
        if not self.has("diffusion") or len(y) <= FEW_ROWS:
            return total(self.noise(y, u) ** 2)
        return self._from_diffusion(
            lambda given: jnp.sum(given.reshape(len(y), -1) ** 2, axis=1), y, u, power=2
        )

    def exposure(self, y: Array, u: Array, slope: Array) -> Array:
        """How much each Brownian motion moves a function with this slope, (noises, lanes)."""
        blank = jnp.zeros((self.noises, y.shape[-1]))
        return jax.vjp(lambda increments: self.noise_increment(y, u, increments), blank)[1](
            slope + jnp.zeros_like(y)
        )[0]

    def _from_diffusion(
        self, condense: Callable[..., Array], y: Array, u: Array, *others: Array, power: int = 1
    ) -> Array:
        y = self.space.confine(y)
        arguments = self.space.to_user(y), u, self.t, self.regime
        return (
            self.functions["diffusion"].condensed(condense, arguments, *others)
            / self.space.stretch(y) ** power
        )

    def switching(self, y: Array, u: Array) -> Array:
        """The rate of switching to each other regime, (regimes, lanes)."""
        if not self.has("regimes"):
            return jnp.zeros((1, y.shape[-1]))
        own = np.arange(self.space.regimes)[:, None] == self.regime
        return jnp.where(own, 0, sum(jnp.where(own[:, None], self.call("regimes", y, u), 0)))

    def running(self, y: Array, u: Array) -> Array:
        return self.sign * self.call("running", y, u)

    def payoff(self, name: str, y: Array, nodes: int = 1024) -> Array:
        """The `stop` or `final` payoff, or the mean of `exit`."""
        if not self.has(name):
            return jnp.full(y.shape[-1], -jnp.inf)
        if "quantile" not in self.functions[name].uses:
            return self.sign * self.call(name, y)
        return mean_of_quantiles(lambda level: self.drawn_exit(y, level + jnp.zeros(y.shape[-1])), nodes)

    def drawn_exit(self, y: Array, quantile: Array) -> Array:
        return self.sign * self.call("exit", y, quantile[None].clip(1e-16))

    def level(self, region: str, y: Array) -> Array:
        """At most zero inside the target or the obstacle."""
        return self.call(region, y) if self.has(region) else jnp.full(y.shape[-1], jnp.inf)

    def bounds(self, y: Array) -> tuple[Array, Array]:
        """The box in which continuous controls are sought, each side (m, lanes)."""
        shape = len(self.choices), y.shape[-1]
        low, high = (jnp.broadcast_to(self.call(f"controls.{side}", y), shape) for side in ("low", "high"))
        if self.control_set == "ball":
            return jnp.broadcast_to(low[-1], shape), jnp.broadcast_to(high[-1], shape)
        return low, high

    def from_box(self, point: Array) -> Array:
        """The control that a point of that box stands for."""
        if not self.polar:
            return point
        *tangents, length = point
        components = []
        for tangent in tangents:  # of a quarter of each angle, which spares the slow sine and cosine
            cos, sin = (1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2)
            components.append(length * (cos**2 - sin**2))
            length = length * 2 * sin * cos
        return jnp.stack([*components, length])

    def to_box(self, u: Array) -> Array:
        if not self.polar:
            return u
        tails = [jnp.sqrt(sum(u[k:] ** 2)) for k in range(len(u) - 1)] + [u[-1]]
        return jnp.stack([*jnp.tan(jnp.arctan2(jnp.stack(tails[1:]), u[:-1]) / 4), tails[0]])

    def trials(self, y: Array) -> Array:
        """Controls to try at each state, (count, m, lanes): all choices, or some inside the box."""
        shares = jnp.broadcast_to(self.choices.T[..., None], (*self.choices.T.shape, y.shape[-1]))
        if not self.continuous:
            return jax.vmap(self.control, (None, 0))(y, shares)
        low, high = self.bounds(y)
        if self.control_set == "ball":
            spots = 2 * shares - 1
            return high * spots / jnp.maximum(jnp.linalg.norm(spots, axis=1, keepdims=True), 1)
        odds = self.trial_size * shares / (1 - shares)
        open_below = jnp.where(
            jnp.isfinite(high), high - odds, self.trial_size * jnp.log(shares / (1 - shares))
        )
        open_above = jnp.where(jnp.isfinite(high), low + shares * (high - low), low + odds)
        return jax.vmap(self.from_box)(jnp.where(jnp.isfinite(low), open_above, open_below))

    def control(self, y: Array, u: Array) -> Array:
        """The control that is applied: `u`, or what the policy under evaluation says."""
        return self.feedback(y) if self.has("policy") else u

    def feedback(self, y: Array) -> Array:
        return self.call("policy", y).reshape(len(self.choices), y.shape[-1])

    def with_functions(self, functions: dict[str, ModelFunction]) -> Model:
        return replace(self, functions=self.functions | functions)

    def with_choices(self, choices: Array) -> Model:
        functions = {name: f for name, f in self.functions.items() if not name.startswith("controls.")}
        return replace(self, choices=choices, functions=functions, control_set="choices")

    def following(self, rules: dict[str, ModelFunction]) -> Model:
        """The closed loop under a "policy" and perhaps a "stop rule", in which nothing is left to choose."""
        closed = self.with_choices(self.choices[:, :1]).with_functions(rules)
        if "stop rule" not in rules:
            closed.functions.pop("stop", None)
        return closed

    def within(self, walls: Array) -> Model:
        """The model with walls set past its open faces."""
        return replace(self, space=replace(self.space, walls=walls))
