"""A ready problem, with its answer where one is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import hjbkit as hk


@dataclass(frozen=True)
class Case:
    problem: hk.Problem
    exact_value: Callable[..., np.ndarray] | None = None
    exact_returns: Callable[..., Any] | None = None
    """Given `(x, regime=0)`, the law of the return, with SciPy's `mean`, `std`, `cdf` and `ppf`."""


def on_states(formula: Callable[..., Any], dim: int) -> Callable[..., np.ndarray]:
    """Turn a formula of the d coordinates into a query like `Solution.value`."""

    def query(x: Any, t: float = 0.0, regime: int = 0) -> np.ndarray:
        x = np.asarray(x, dtype=float)
        if dim == 1 and x.shape[-1:] != (1,):
            x = x[..., None]
        return np.asarray(formula(*np.moveaxis(x, -1, 0)))

    return query
