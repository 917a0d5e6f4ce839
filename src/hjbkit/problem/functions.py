"""Model functions: bound by parameter name, checked, and given one batched signature."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array
from hjbkit.errors import ProblemError
from hjbkit.problem.numbers import as_array
from hjbkit.problem.program import Frozen, freeze
from hjbkit.problem.space import Space, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelFunction:
    frozen: Frozen
    shape: tuple[int, ...] = static()
    uses: frozenset[str] = static()

    def __call__(self, x: Array, u: Array) -> Array:
        """From x (d, lanes) and u (m, lanes) to (*shape, lanes)."""
        if not math.prod(self.shape):
            return jnp.zeros((*self.shape, x.shape[-1]))
        entries = jax.vmap(self.frozen, in_axes=-1)(x, u)
        return jnp.stack(entries).reshape(*self.shape, -1)


@dataclass(frozen=True)
class Binder:
    """Turns the functions of one problem into `ModelFunction`s."""

    space: Space
    control_shape: tuple[int, ...] | None
    params: Any

    def bind(
        self, name: str, function: Any, shape: tuple[int, ...] = (), controlled: bool = False
    ) -> ModelFunction:
        offered = ["u"] * controlled + ["t", "regime", "params"]
        if callable(function):
            uses, numbers = _bound_names(name, function, offered), self.params
        else:
            uses, numbers = ["params"], as_array(f"`{name}`, if it is not a function,", function)
            function = _constant

        def entries(params: Any, x: Array, u: Array) -> list[Array]:
            control = None if self.control_shape is None else u.reshape(self.control_shape)
            given = {"u": control, "t": 0.0, "regime": 0, "params": params}
            return _entries(name, _call(name, function, x, {key: given[key] for key in uses}), shape)

        centre = self.space.to_user(np.mean(self.space.window, axis=0))[:, 0]
        control = np.zeros(0 if self.control_shape is None else math.prod(self.control_shape))
        frozen = freeze(entries, numbers if "params" in uses else None, centre, control)
        _check_indices(name, frozen, centre, control)
        return ModelFunction(frozen, shape, frozenset(uses))


def _constant(x: Array, params: Array) -> Array:
    return params


def _bound_names(name: str, function: Callable[..., Any], offered: list[str]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
        raise ProblemError(f"`{name}` must take the state as its first parameter, as in `lambda x: ...`.")
    named = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for parameter in named:
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise ProblemError(
                f"`{name}` has a parameter {parameter.name!r} that nothing supplies. The first parameter is "
                f"the whole state; the others bind by name, and are among: {', '.join(offered)}."
            )
    return [parameter.name for parameter in named if parameter.name in offered]


def _call(name: str, function: Callable[..., Any], x: Array, keywords: Mapping[str, Any]) -> Any:
    try:
        return function(x, **keywords)
    except jax.errors.TracerBoolConversionError as error:
        raise ProblemError(
            f"`{name}` uses a Python `if`, `and`, `or`, `min`, `max` or chained comparison on a traced "
            "value. Use jnp.where, `&`, `|`, jnp.minimum and jnp.maximum from jax.numpy."
        ) from error
    except jax.errors.TracerIntegerConversionError as error:
        raise ProblemError(
            f"`{name}` indexes a list or a tuple with a traced value. Index jnp.array([...]) instead."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ProblemError(
            f"`{name}` passes a traced value to NumPy, `math` or float(). Use jax.numpy instead: "
            "jnp.sin for np.sin or math.sin, jnp.array for np.array."
        ) from error
    except Exception as error:
        absent = [{"u": "controls"}.get(key, key) for key, value in keywords.items() if value is None]
        hint = f" The problem has no `{'` and no `'.join(absent)}`." if absent else ""
        raise ProblemError(
            f"`{name}` failed on a state of shape {x.shape} with {type(error).__name__}: {error}.{hint}"
        ) from error


def _entries(name: str, result: Any, shape: tuple[int, ...]) -> list[Array]:
    """The result's numbers one by one: XLA then never builds the small arrays."""
    wanted = f"shape {shape}" if shape else "one number"
    try:
        listed = isinstance(result, tuple | list)
        parts = [jnp.asarray(part) for part in (result if listed else [result])]
        array = jnp.stack([part.squeeze() for part in parts]) if listed else parts[0]
    except (TypeError, ValueError) as error:
        raise ProblemError(f"`{name}` must return {wanted}, but it returned {result!r:.200}.") from error
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise ProblemError(f"`{name}` must return {wanted}, but its result has shape {array.shape}.")
    if jnp.iscomplexobj(array):
        raise ProblemError(f"`{name}` returns complex numbers. Return real ones.")
    if name in ("target", "obstacle") and array.dtype == bool:
        raise ProblemError(
            f"`{name}` returns True or False. Return a number that is <= 0 inside the region: "
            "for `a <= b`, return `a - b`."
        )
    return [part.reshape(-1)[k].astype(float) for part in parts for k in range(part.size)]


def _check_indices(name: str, frozen: Frozen, *examples: Array) -> None:
    """JAX clamps an index that is out of range, which would hide `x[2]` in a model of two states."""
    if not any(eqn.primitive.name in ("dynamic_slice", "gather") for eqn in frozen.program.jaxpr.eqns):
        return
    if fault := _index_fault(frozen, *examples).get():
        raise ProblemError(f"`{name}` reads past the end of an array (indices start at 0): {fault}")


@jax.jit
def _index_fault(frozen: Frozen, *examples: Array) -> Any:
    from jax.experimental import checkify

    return checkify.checkify(frozen, errors=checkify.index_checks)(*examples)[0]
