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

from hjbkit.model.space import static
from hjbkit.runtime.arrays import Array, compiled

MOST_LIFTED = 64
QUICK_POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3)


class Program:
    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        self._key = _structure(jaxpr)
        self._hash = hash(self._key)

    def reads(self, argument: int) -> bool:
        """Counted from the end, as newer JAX puts the constants first."""
        wanted, jaxpr = self.jaxpr.invars[argument], self.jaxpr
        return any(
            atom is wanted for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for atom in atoms
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    closed_over: list[Array]
    numbers: list[Array]
    program: Program = static()

    def __call__(self, *arguments: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.closed_over, *self.numbers, *arguments)


def freeze(function: Callable[..., list[Array]], numbers: Any, *examples: Array) -> Frozen:
    """Trace `function(numbers, *examples)`; `numbers` is a pytree that may change without recompiling."""
    traced = jax.make_jaxpr(function)(numbers, *examples)
    jaxpr, written = _without_numbers(traced.jaxpr)
    closed_over, program = (
        jax.device_put([np.array(each) for each in (*traced.consts, *written)]),
        Program(jaxpr),
    )
    leaves = jax.tree.leaves(numbers)
    read = [leaf if program.reads(k) else None for k, leaf in enumerate(leaves, -len(leaves) - len(examples))]
    return Frozen(closed_over, jax.device_put(read), program)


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
        eqn.replace(
            invars=[lift(a, QUICK_POWERS) if eqn.primitive.name == "pow" else lift(a) for a in eqn.invars]
        )
        for eqn in jaxpr.eqns
    ]
    results = [lift(atom) for atom in jaxpr.outvars]
    return jaxpr.replace(constvars=[*jaxpr.constvars, *lifted], eqns=equations, outvars=results), [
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
                frozen = Frozen(jax.device_put(traced.consts), [], Program(traced.jaxpr))
                traces[key] = frozen, jax.tree.structure(results)
        frozen, layout = traces[key]
        return layout.unflatten(_run(frozen, *leaves))

    return call


_run = compiled(Frozen.__call__)


def _structure(jaxpr: Any) -> Hashable:
    order: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return _contents(atom.val)
        return order.setdefault(atom, len(order)), atom.aval

    def names(atoms: Any) -> Hashable:
        return tuple(map(name, atoms))

    inputs = names([*jaxpr.constvars, *jaxpr.invars])
    operations = tuple(
        (eqn.primitive, names(eqn.invars), names(eqn.outvars), _contents(_settings(eqn)))
        for eqn in jaxpr.eqns
    )
    return inputs, operations, names(jaxpr.outvars)


def _settings(eqn: Any) -> list[tuple[str, Any]]:
    """A custom derivative rule is made anew on every trace, so the function that it belongs to stands for it."""
    if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        return [
            (name, value) for name, value in eqn.params.items() if "jaxpr" in type(value).__name__.lower()
        ]
    return list(eqn.params.items())


def _contents(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return _structure(value.jaxpr), _contents(value.consts)
    if isinstance(value, core.Jaxpr):
        return _structure(value)
    if isinstance(value, tuple | list):
        return tuple(map(_contents, value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value
