"""The functions of a model, each with one batched signature."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from hjbkit.model.program import Frozen
from hjbkit.runtime.arrays import Array, Controls, Reals, States, static

type Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelFunction:
    frozen: Frozen
    shape: Shape = static()
    names: frozenset[str] = static()  # the arguments that it must be given, besides the state
    uses: frozenset[str] = static()  # those that its result depends on, with "x" for the state
    degree: float = static()  # a bound on its degree as a polynomial in the control

    @property
    def size(self) -> int:
        """In operations."""
        return len(self.frozen.program.jaxpr.eqns)

    def __call__(self, params: list[Array], x: States, u: Controls, t: Reals, regime: Array) -> Array:
        """(*shape, lanes). A random exit payoff takes its quantile, (1, lanes), in place of `u`."""
        if not math.prod(self.shape):
            return jnp.zeros((*self.shape, x.shape[-1]))
        at_one_state = self._given(params)
        results = jax.vmap(at_one_state, in_axes=-1, out_axes=-1)(*self._arguments(x, u, t, regime))
        return jnp.vstack(results).reshape(*self.shape, -1)

    def condensed(
        self, condense: Callable[..., Array], params: list[Array], arguments: tuple[Array, ...], *others: Array
    ) -> Array:
        """`condense(result, *others)` at each state, so that a large constant is not repeated for each."""

        def at_one_state(arguments: tuple[Array, ...], *others: Array) -> Array:
            return condense(jnp.hstack(self._given(params)(*arguments)).reshape(self.shape), *others)

        return jax.vmap(at_one_state, in_axes=-1, out_axes=-1)(self._arguments(*arguments), *others)

    def _given(self, params: list[Array]) -> Callable[..., list[Array]]:
        return lambda *arguments: self.frozen(*(params if "params" in self.names else []), *arguments)

    def _arguments(self, x: States, u: Controls, t: Reals, regime: Array) -> tuple[Array, ...]:
        u = u if self.names & {"u", "quantile"} else x[:0]
        return x, u, *(jnp.broadcast_to(number, x.shape[-1:]) for number in (t, regime))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Functions:
    """None for each that the model lacks."""

    drift: ModelFunction
    running: ModelFunction
    exit: ModelFunction
    discount_rate: ModelFunction | None = None  # if it is no number
    diffusion: ModelFunction | None = None
    regimes: ModelFunction | None = None
    target: ModelFunction | None = None
    obstacle: ModelFunction | None = None
    stop: ModelFunction | None = None
    final: ModelFunction | None = None
    low: ModelFunction | None = None  # the bounds of a box of controls
    high: ModelFunction | None = None
    policy: ModelFunction | None = None  # a given one, which closes the loop
    stop_rule: ModelFunction | None = None

    def present(self) -> dict[str, ModelFunction]:
        named = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: function for name, function in named.items() if function is not None}


def label(name: str) -> str:
    """What users call one of the `Functions`."""
    return {"low": "controls.low", "high": "controls.high", "stop_rule": "stop rule"}.get(name, name)
