"""The user's functions: bound by parameter name, checked, and frozen."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.experimental import checkify

from hjbkit.errors import ProblemError
from hjbkit.model.degree import degree
from hjbkit.model.functions import ModelFunction, Shape
from hjbkit.model.program import Frozen, freeze
from hjbkit.model.space import Space
from hjbkit.problem.arguments import as_array
from hjbkit.runtime.arrays import FEW_ROWS, Array
from hjbkit.runtime.compilation import compiled
from hjbkit.runtime.processes import is_forked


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
    timeless: bool = False  # then a `t` with a default keeps it, as in `solution.should_stop`

    def bind(self, name: str, function: Any, wanted: Wanted = NUMBER, extra: str = "") -> ModelFunction:
        """`extra` is "u" or "quantile" if the function may name that."""
        if callable(function):
            names = self._bound_names(name, function, extra)
            constant = []
        else:
            names = []
            constant = [as_array(f"`{name}`, if it is not a function,", function)]
        extra_shape = () if extra == "quantile" else self.control_shape
        shape: list[Shape] = []

        def entries(constant: list[Array], params: Any, x: Array, u: Array, t: Array, regime: Array) -> list[Array]:
            given = {extra: u.reshape(extra_shape) if u.size else None, "t": t, "regime": regime, "params": params}
            result = constant[0] if constant else _call(name, function, x, {key: given[key] for key in names})
            found, numbers = _entries(name, result, wanted)
            shape.append(found)
            return numbers

        size = math.prod(extra_shape) if extra in names and extra_shape is not None else 0
        examples = (
            self.params if "params" in names else None,
            self.space.to_user(np.mean(self.space.window, axis=0))[:, 0],
            np.resize(self.example_control if extra == "u" else 0.5, size),
            np.float64(0),
            np.int64(self.space.regimes - 1),
        )
        frozen = freeze(entries, constant, *examples)
        if name not in ("policy", "stop rule"):  # these may call a solution, whose tables clamp by design
            _check_indices(name, frozen, *jax.tree.leaves(examples))
        degrees = {key: degree(frozen.program.jaxpr, [k]) for k, key in enumerate(["x", extra, "t", "regime"], -4)}
        uses = frozenset(key for key, found in degrees.items() if found)
        return ModelFunction(frozen, shape[0], frozenset(names), uses, degrees.get("u", 0.0))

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
        defaulted = {"t"} if self.timeless else set()
        return [p.name for p in named if p.name in offered and (p.name not in defaulted or p.default is p.empty)]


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
        raise ProblemError(f"`{name}` must return {wanted.words}, but it returned {result!r:.200}.") from error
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
    if not any(eqn.primitive.name in ("dynamic_slice", "gather") for eqn in frozen.program.jaxpr.eqns) or is_forked():
        return
    if fault := _index_fault(frozen, *examples).get():
        raise ProblemError(f"`{name}` reads past the end of an array (indices start at 0): {fault}")


@compiled
def _index_fault(frozen: Frozen, *examples: Array) -> Any:
    return checkify.checkify(frozen, errors=checkify.index_checks)(*examples)[0]
