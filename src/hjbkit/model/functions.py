"""Model functions: bound by parameter name, checked, and given one batched signature."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.program import Frozen, freeze
from hjbkit.model.space import Space, static
from hjbkit.problem.arguments import as_array
from hjbkit.runtime.arrays import FEW_ROWS, Array, compiled

Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelFunction:
    frozen: Frozen
    shape: Shape = static()
    uses: frozenset[str] = static()
    varies: bool = static()  # false for a constant that was given as a number

    @property
    def size(self) -> int:
        """In operations."""
        return len(self.frozen.program.jaxpr.eqns)

    def __call__(self, x: Array, u: Array, t: Array, regime: Array) -> Array:
        """From x (d, lanes) and u (m, lanes), or a quantile (1, lanes), to (*shape, lanes)."""
        if not math.prod(self.shape):
            return jnp.zeros((*self.shape, x.shape[-1]))
        results = jax.vmap(self.frozen, in_axes=-1, out_axes=-1)(*self._arguments(x, u, t, regime))
        return jnp.vstack(results).reshape(*self.shape, -1)

    def condensed(
        self, condense: Callable[..., Array], arguments: tuple[Array, ...], *others: Array
    ) -> Array:
        """`condense(result, *others)` at each state, so that a large constant is not repeated for each."""

        def at_one_state(arguments: tuple[Array, ...], *others: Array) -> Array:
            return condense(jnp.hstack(self.frozen(*arguments)).reshape(self.shape), *others)

        return jax.vmap(at_one_state, in_axes=-1, out_axes=-1)(self._arguments(*arguments), *others)

    def _arguments(self, x: Array, u: Array, t: Array, regime: Array) -> tuple[Array, ...]:
        u = u if self.uses & {"u", "quantile"} else x[:0]
        return x, u, *(jnp.broadcast_to(number, x.shape[-1:]) for number in (t, regime))


class Wanted(NamedTuple):
    """What a function must return. `fit` gives the normal shape for a result's shape, or None."""

    words: str
    fit: Callable[[Shape], Shape | None]

    @classmethod
    def exactly(cls, shape: Shape) -> Wanted:
        def fit(found: Shape) -> Shape | None:
            return shape if found == shape or math.prod(found) == math.prod(shape) == 1 else None

        return cls(f"shape {shape}" if shape else "one number", fit)


NUMBER = Wanted.exactly(())


@dataclass(frozen=True)
class Binder:
    """Turns the functions of one problem into `ModelFunction`s."""

    space: Space
    control_shape: Shape | None
    params: Any
    example_control: Any = 0.0

    def bind(self, name: str, function: Any, wanted: Wanted = NUMBER, extra: str = "") -> ModelFunction:
        """`extra` is "u" or "quantile" if the function may name that."""
        if callable(function):
            uses, numbers = self._bound_names(name, function, extra), self.params
        else:
            uses, numbers = ["params"], as_array(f"`{name}`, if it is not a function,", function)
            function = _constant
        extra_shape = () if extra == "quantile" else self.control_shape
        shape: list[Shape] = []

        def entries(params: Any, x: Array, u: Array, t: Array, regime: Array) -> list[Array]:
            given = {
                extra: u.reshape(extra_shape) if u.size else None,
                "t": t,
                "regime": regime,
                "params": params,
            }
            found, numbers = _entries(
                name, _call(name, function, x, {key: given[key] for key in uses}), wanted
            )
            shape.append(found)
            return numbers

        size = math.prod(extra_shape) if extra in uses and extra_shape is not None else 0
        centre = self.space.to_user(np.mean(self.space.window, axis=0))[:, 0]
        examples = (
            centre,
            np.resize(self.example_control if extra == "u" else 0.5, size),
            np.float64(0),
            np.int64(self.space.regimes - 1),
        )
        frozen = freeze(entries, numbers if "params" in uses else None, *examples)
        if name not in ("policy", "stop rule"):  # these may call a solution, whose tables clamp by design
            _check_indices(name, frozen, *examples)
        return ModelFunction(
            frozen, shape[0], frozenset(_really_used(frozen, uses, extra)), function is not _constant
        )

    def _bound_names(self, name: str, function: Callable[..., Any], extra: str) -> list[str]:
        offered = [*filter(None, [extra]), "t", "regime", "params"]
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
            raise ProblemError(f"`{name}` must take the state as its first parameter, as in `lambda x: ...`.")
        named = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for parameter in named:
            if parameter.name not in offered and parameter.default is parameter.empty:
                raise ProblemError(
                    f"`{name}` has a parameter {parameter.name!r} that nothing supplies. The first parameter "
                    f"is the whole state; the others bind by name, and are among: {', '.join(offered)}."
                )
        return [parameter.name for parameter in named if parameter.name in offered]


def _really_used(frozen: Frozen, named: list[str], extra: str) -> list[str]:
    """The names that the result depends on: `lambda x, u, t: u` does not make a problem depend on time."""
    unused = {"t": not frozen.program.reads(-2), extra: not frozen.program.jaxpr.invars[-3].aval.size}
    return [name for name in named if not unused.get(name)]


def _constant(x: Array, params: Array) -> Array:
    return params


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


def _entries(name: str, result: Any, wanted: Wanted) -> tuple[Shape, list[Array]]:
    """The result's shape, and its numbers: a few one by one, so that XLA never builds the small arrays."""
    try:
        listed = isinstance(result, tuple | list)
        parts = [jnp.asarray(part) for part in (result if listed else [result])]
        array = jnp.stack([part.squeeze() for part in parts]) if listed else parts[0]
    except (TypeError, ValueError) as error:
        raise ProblemError(
            f"`{name}` must return {wanted.words}, but it returned {result!r:.200}."
        ) from error
    is_column = listed and all(part.shape == (1,) for part in parts)
    shape = (is_column and wanted.fit((len(parts), 1))) or wanted.fit(array.shape)
    if shape is None:
        raise ProblemError(f"`{name}` must return {wanted.words}, but its result has shape {array.shape}.")
    if name == "stop rule" and array.dtype != bool:
        raise ProblemError("The rule `stop` must return True where to stop, as in `lambda x: x[0] <= 30`.")
    if jnp.iscomplexobj(array):
        raise ProblemError(f"`{name}` returns complex numbers. Return real ones.")
    if name in ("target", "obstacle") and array.dtype == bool:
        raise ProblemError(
            f"`{name}` returns True or False. Return a number that is <= 0 inside the region: "
            "for `a <= b`, return `a - b`."
        )
    if array.size > (FEW_ROWS if array.ndim < 2 else 2 * FEW_ROWS):
        return shape, [array.reshape(-1).astype(float)]
    return shape, [part.reshape(-1)[k].astype(float) for part in parts for k in range(part.size)]


def _check_indices(name: str, frozen: Frozen, *examples: Array) -> None:
    """JAX clamps an index that is out of range, which would hide `x[2]` in a model of two states."""
    if not any(eqn.primitive.name in ("dynamic_slice", "gather") for eqn in frozen.program.jaxpr.eqns):
        return
    if fault := _index_fault(frozen, *examples).get():
        raise ProblemError(f"`{name}` reads past the end of an array (indices start at 0): {fault}")


@compiled
def _index_fault(frozen: Frozen, *examples: Array) -> Any:
    from jax.experimental import checkify

    return checkify.checkify(frozen, errors=checkify.index_checks)(*examples)[0]
