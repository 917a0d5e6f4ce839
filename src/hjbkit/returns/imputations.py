"""Imputation strategies: from statistics to a CDF that can be differentiated."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from hjbkit.errors import ProblemError
from hjbkit.problem.arguments import as_array, as_positive
from hjbkit.runtime.arrays import Array

Imputation = Callable[[Array, Array], Array]


def quantile_imputation(bandwidth: float | None = None, masses: Any = None) -> Imputation:
    """Atoms at the statistics, with equal or given `masses`, each smoothed into a narrow normal law.

    By default they are 1.2 n^-0.4 standard deviations wide, which shrinks more slowly than their gaps do, and
    are drawn together to keep the variance.
    """
    bandwidth = None if bandwidth is None else as_positive("`bandwidth`", bandwidth)

    def cdf(atoms: Array, z: Array) -> Array:
        weights = np.full(len(atoms), 1 / len(atoms)) if masses is None else masses
        if bandwidth is not None:
            return weights @ ndtr((z - atoms) / bandwidth)
        mean = weights @ atoms
        share = min(1.2 * len(atoms) ** -0.4, 0.95)
        width = share * jnp.sqrt(weights @ (atoms - mean) ** 2 + 1e-12 * mean**2 + 1e-24)
        return weights @ ndtr((z - mean - np.sqrt(1 - share**2) * (atoms - mean)) / width)

    return cdf


def categorical_imputation(support: Any) -> Imputation:
    """The statistics are the probabilities of the returns in `support`, each smoothed over its gap to the next."""
    atoms = as_array("`support`", support)
    if atoms.ndim != 1 or len(atoms) < 2 or not (np.diff(atoms) > 0).all() or not np.isfinite(atoms).all():
        raise ProblemError(f"`support` must be two or more finite returns in rising order, not {support!r:.80}.")

    def cdf(probabilities: Array, z: Array) -> Array:
        if probabilities.shape != atoms.shape:
            raise ProblemError(f"The support has {len(atoms)} returns, but there are {len(probabilities)} statistics.")
        return probabilities @ ndtr((z - atoms) / (0.8 * np.gradient(atoms)))

    return cdf
