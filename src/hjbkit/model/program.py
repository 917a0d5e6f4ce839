"""A user's function frozen into a JAX program and the numbers that it reads.

Programs compare by their operations. So a variant of a problem with other numbers shares all
compiled code, and a function whose globals have changed since is never taken for its former self.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from hjbkit.runtime.arrays import Array, is_traced, static
from hjbkit.runtime.compilation import compiled

MOST_LIFTED = 64
"""Each lifted number is one more argument of every compiled call."""
QUICK_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3)
"""XLA turns these into products and roots, so they stay in the code."""
RULE_DEPTH = 2
"""The highest derivative that is taken of a model function."""


class Program:
    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr.with_consts([])  # they become its first inputs
        self._key = _structure(self.jaxpr, RULE_DEPTH)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    numbers: list[Array]
    program: Program = static()

    def __call__(self, *arguments: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.numbers, *arguments)


def freeze(function: Callable[..., list[Array]], numbers: list[Array], *examples: Any) -> Frozen:
    """Trace `function(numbers, *examples)`. The result takes the leaves of the examples."""
    traced = jax.make_jaxpr(function)(numbers, *examples)
    jaxpr, written = _without_numbers(traced.with_consts([]))
    return Frozen([np.array(each) for each in (*written, *traced.consts, *numbers)], Program(jaxpr))


def _without_numbers(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Numbers that are written in a function become constants, so that lambdas made in a loop share their code."""
    lifted: dict[Any, Any] = {}

    def lift(atom: Any, kept: tuple[float, ...] = (-1, 0, 1)) -> Any:
        is_number = atom.aval.dtype == np.float64 and not atom.aval.shape and isinstance(atom, core.Literal)
        if not is_number or float(atom.val) in kept or len(lifted) >= MOST_LIFTED:
            return atom
        lifted[variable := core.Var(atom.aval)] = float(atom.val)
        return variable

    equations = [
        eqn.replace(invars=[lift(a, QUICK_POWERS) if eqn.primitive.name == "pow" else lift(a) for a in eqn.invars])
        for eqn in jaxpr.eqns
    ]
    results = [lift(atom) for atom in jaxpr.outvars]
    inputs = [*lifted, *jaxpr.invars]
    return core.Jaxpr([], inputs, results, equations, jaxpr.effects, jaxpr.debug_info.with_unknown_names()), [
        *lifted.values()
    ]


def reusing_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled` for a function that is made anew each time. What it closes over becomes an argument."""
    traces: dict[Hashable, tuple[Frozen, Any]] = {}
    lock = threading.Lock()

    def call(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        with lock:
            if (key := (tree, *map(np.shape, leaves))) not in traces:
                traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
                frozen = Frozen(jax.device_put(traced.consts), Program(traced))
                traces[key] = frozen, jax.tree.structure(results)
        frozen, layout = traces[key]
        return layout.unflatten(_run(frozen, *leaves))

    return call


_run = compiled(Frozen.__call__)


def _structure(jaxpr: Any, depth: int) -> Hashable:
    """All that decides what the program and its derivatives up to the order `depth` compute."""
    order: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return _contents(atom.val, depth)
        return order.setdefault(atom, len(order)), atom.aval

    def names(atoms: Any) -> Hashable:
        return tuple(map(name, atoms))

    inputs = names(jaxpr.all_invars)
    operations = tuple(
        (eqn.primitive, names(eqn.invars), names(eqn.outvars), _settings(eqn, depth)) for eqn in jaxpr.eqns
    )
    return inputs, operations, names(jaxpr.outvars), _contents(jaxpr.consts, depth)


def _settings(eqn: Any, depth: int) -> Hashable:
    """A `custom_jvp` rule is traced now, which also keeps later changes to its globals from reaching it.

    A `custom_vjp` rule stays an object that is new on every trace, so its program equals no other.
    """
    settings = dict(eqn.params)
    rule = settings.pop("jvp_jaxpr_fun", None)
    derivative = None
    if rule is not None and depth:
        inputs = len(eqn.invars) - settings["num_consts"]
        derivative = _contents(rule.call_wrapped(*[False] * inputs), depth - 1)
    return _contents(list(settings.items()), depth), derivative


def _contents(value: Any, depth: int) -> Hashable:
    if isinstance(value, core.Jaxpr):
        return _structure(value, depth)
    if isinstance(value, tuple | list):
        return tuple(_contents(each, depth) for each in value)
    if hasattr(value, "__array__") and not isinstance(value, type) and not is_traced(value):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return id(value) if is_traced(value) else value
