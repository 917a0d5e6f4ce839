"""SOAP (Vyas and others, 2024): Adam in the eigenbases of each weight matrix's gradient statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from hjbkit.runtime.arrays import Array

MOMENTUM = 0.9
MEMORY = 0.99


class _Moments(NamedTuple):
    first: Array
    second: Array  # in the eigenbases
    covariances: tuple[Array, ...]  # of the rows and of the columns; none unless the weight is a matrix
    bases: tuple[Array, ...]


def soap(refresh_every: int) -> optax.GradientTransformation:
    """Gives directions of unit size, for a list of weights."""

    def init(weights: list[Array]) -> tuple[Array, list[_Moments]]:
        def blank(weight: Array) -> _Moments:
            eyes = tuple(jnp.eye(size, dtype=weight.dtype) for size in weight.shape if weight.ndim == 2)
            return _Moments(0 * weight, 0 * weight, tuple(0 * eye for eye in eyes), eyes)

        return jnp.zeros((), jnp.int32), list(map(blank, weights))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = state[0] + 1
        moments = state[1]
        directions, moments = zip(*(_step(g, m, count) for g, m in zip(gradients, moments, strict=True)), strict=True)
        due = (count % refresh_every == 0) | (count == 4)
        bases = jax.lax.cond(
            due, lambda: [tuple(map(_eigenbasis, m.covariances)) for m in moments], lambda: [m.bases for m in moments]
        )
        return list(directions), (count, [m._replace(bases=b) for m, b in zip(moments, bases, strict=True)])

    return optax.GradientTransformation(init, update)


def _step(gradient: Array, moments: _Moments, count: Array) -> tuple[Array, _Moments]:
    def rotate(matrix: Array, back: bool = False) -> Array:
        if not moments.bases:
            return matrix
        left, right = moments.bases
        return left @ matrix @ right.T if back else left.T @ matrix @ right

    def blend(old: Array, new: Array, kept: float) -> Array:
        return kept * old + (1 - kept) * new

    first = blend(moments.first, gradient, MOMENTUM)
    second = blend(moments.second, rotate(gradient) ** 2, MEMORY)
    products = (gradient @ gradient.T, gradient.T @ gradient) if moments.bases else ()
    covariances = tuple(blend(*pair, MEMORY) for pair in zip(moments.covariances, products, strict=True))
    unbias = (jnp.sqrt(1 - MEMORY**count) / (1 - MOMENTUM**count)).astype(gradient.dtype)
    direction = jnp.clip(unbias * rotate(first) / (jnp.sqrt(second) + 1e-12), -2, 2)
    return rotate(direction, back=True), _Moments(first, second, covariances, moments.bases)


def _eigenbasis(covariance: Array) -> Array:
    scaled = covariance / (jnp.trace(covariance) + 1e-30)  # which keeps clear of slow denormal numbers
    return jnp.linalg.eigh(scaled + 1e-9 * jnp.eye(len(scaled), dtype=scaled.dtype))[1]
