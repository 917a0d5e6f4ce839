"""From the user's axes to the `Space` that solvers see. Pickles of 0.2.0 look for that class here."""

from collections.abc import Sequence

import numpy as np

from hjbkit.model.space import Space
from hjbkit.problem.axis import Axis


def space_of(axes: Sequence[Axis], regimes: int = 1) -> Space:
    logs = tuple(axis.scale == "log" for axis in axes)
    ends = tuple(axis.faces for axis in axes)
    bounds = np.array([[axis.low, axis.high] for axis in axes]).T[..., None]
    window = np.log(bounds, out=bounds.copy(), where=np.array(logs)[:, None])
    endless = np.isin(ends, ["open", "periodic"]).T[..., None]
    walls = np.where(endless, np.array([-np.inf, np.inf])[:, None, None], window)
    return Space(window, bounds, walls, tuple(axis.name for axis in axes), ends, logs, regimes)
