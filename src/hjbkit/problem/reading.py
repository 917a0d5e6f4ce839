"""From the states, times and regimes that a user passes to a checked batch."""

from typing import Any, NamedTuple

import jax
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.space import Space, State
from hjbkit.problem.arguments import as_array
from hjbkit.runtime.arrays import Array, is_traced, namespace

ROUNDING = 1e-6
"""A query this share of the window past a face counts as on it, as a bound in float32 may be."""


class Batch(NamedTuple):
    state: State
    shape: tuple[int, ...]
    inside: Array  # only a traced state can be outside; any other is refused


def read(space: Space, horizon: float, x: Any, t: Any, regime: Any, past_open: bool = False) -> Batch:
    """States (..., d), with times and regimes that broadcast against them."""
    x, t, regime = (as_numbers(name, given) for name, given in (("A state", x), ("`t`", t), ("`regime`", regime)))
    xp = namespace(x, t, regime)
    if space.dim == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if x.shape[-1:] != (space.dim,):
        raise ProblemError(
            f"A state has {space.dim} coordinates ({', '.join(space.names)}), so states have the shape "
            f"(..., {space.dim}), not {x.shape}."
        )
    try:
        shape = np.broadcast_shapes(x.shape[:-1], t.shape, regime.shape)
    except ValueError:
        raise ProblemError(
            f"A batch of states {x.shape[:-1]}, `t` {t.shape} and `regime` {regime.shape} do not broadcast."
        ) from None
    given = xp.stack([xp.broadcast_to(x[..., k], shape).reshape(-1) for k in range(space.dim)])
    y = space.from_user(given)
    low, high = space.walls if past_open else xp.where(space.faces("periodic"), space.walls, space.window)
    slack = ROUNDING * space.width
    inside = (y >= low - slack) & (y <= high + slack) & xp.isfinite(y)
    in_time = (t >= 0) & (t <= horizon * (1 + ROUNDING))
    known = (regime >= 0) & (regime < space.regimes) & (regime == xp.floor(regime))
    if xp is np:
        for axis, lane in np.argwhere(~inside)[:1] if not inside.all() else ():
            first, last = space.to_user(space.window[..., 0].T)[axis]
            raise ProblemError(
                f"{space.names[axis]}={given[axis, lane]:g} is outside the window [{first:g}, {last:g}] of "
                f"axis {space.names[axis]!r}. Ask inside it, or widen the axis and solve again."
            )
        if not in_time.all():
            raise ProblemError(f"t={t[~in_time].flat[0]:g} is outside the time from 0 to {horizon:g}.")
        if not known.all():
            raise ProblemError(f"regime={regime[~known].flat[0]:g} is not one of 0 to {space.regimes - 1}.")
    else:
        y = xp.where(inside, y, space.window[0])
        t = xp.where(in_time, t, 0)
        regime = xp.where(known, regime, 0)
    t, regime, valid = (
        xp.broadcast_to(array, shape).reshape(-1)
        for array in (xp.minimum(t, horizon), regime.astype(int), in_time & known)
    )
    return Batch(State(space.confine(xp.clip(y, low, high)), t, regime), shape, inside.all(axis=0) & valid)


def as_numbers(name: str, given: Any) -> Array:
    if not isinstance(given, np.ndarray | float | int) and is_traced(*jax.tree.leaves(given)):
        return jax.numpy.asarray(given, dtype=float)
    return as_array(name, given)
