"""How a program depends on its inputs, read off its operations: not at all, affinely, or otherwise."""

import math
from typing import Any

from jax.extend import core

LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "pad", "rev", "transpose"),
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "concatenate", "stack", "unstack"),
}
FIXED_OPERANDS = {
    "div": slice(1, None),
    "select_n": slice(1),
    "dynamic_slice": slice(1, None),
    "gather": slice(1, None),
}
"""These are linear as long as those operands are constant."""


def degree(jaxpr: Any, inputs: list[int]) -> float:
    """A bound on the results' polynomial degree in the numbered inputs. It is infinite if none is known."""
    given = [0.0] * len(jaxpr.invars)
    for number in inputs:
        given[number] = 1.0 if jaxpr.invars[number].aval.size else 0.0
    return max(_degrees(jaxpr, given), default=0.0)


def _degrees(jaxpr: Any, given: list[float]) -> list[float]:
    known = dict(zip(jaxpr.invars, given, strict=True))

    def of(atom: Any) -> float:
        return 0.0 if isinstance(atom, core.Literal) else known.get(atom, 0.0)

    for eqn in jaxpr.eqns:
        operands = list(map(of, eqn.invars))
        if eqn.primitive.name == "jit":
            known.update(zip(eqn.outvars, _degrees(eqn.params["jaxpr"], operands), strict=True))
        else:
            known.update(dict.fromkeys(eqn.outvars, _of_operation(eqn, operands)))
    return list(map(of, jaxpr.outvars))


def _of_operation(eqn: Any, operands: list[float]) -> float:
    name = eqn.primitive.name
    if not any(operands):
        return 0.0
    if name in LINEAR or (name in FIXED_OPERANDS and not any(operands[FIXED_OPERANDS[name]])):
        return max(operands)
    if name == "convert_element_type" and eqn.params["new_dtype"].kind == "f":
        return operands[0]
    if name in ("mul", "dot_general"):
        return sum(operands)
    if name == "square" or (name == "integer_pow" and eqn.params["y"] > 0):
        return eqn.params.get("y", 2) * operands[0]
    return math.inf
