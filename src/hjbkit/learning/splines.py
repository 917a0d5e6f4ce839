"""Sums of products of one-dimensional splines: the form of every function that is learned."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from hjbkit.learning.frame import LABELS, Frame
from hjbkit.runtime.arrays import Array, namespace
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled

KNOTS = 256
WORTH_COMPILING = 2**13

Term = tuple[int, ...]
"""A product, given by the number of one shape for each input. Shape zero is the constant."""


def stencil(share: Array) -> tuple[Array, Array]:
    """The three coefficients of a quadratic spline that count at `share`, and their weights, each (..., 3)."""
    xp = namespace(share)
    position = share[..., None] * KNOTS
    below = xp.minimum(xp.floor(position), KNOTS - 1)
    s = position - below
    weights = np.array([0.5, 0.5, 0]) + s * (np.array([-1, 1, 0]) + s * np.array([0.5, -1, 0.5]))
    return below.astype(np.int32) + np.arange(3, dtype=np.int32), weights


class Shapes(NamedTuple):
    """The functions of one input that terms are made of."""

    table: np.ndarray  # (shapes, coefficients)
    families: list[slice]
    cost: np.ndarray  # twice the logarithm of how many shapes are as plain or plainer

    @classmethod
    def of(cls, families: Sequence[np.ndarray]) -> Shapes:
        ends = np.cumsum([1, *map(len, families)])
        cost = np.repeat(2 * np.log(np.append(1, ends[1:] - 1)), np.diff(ends, prepend=0))
        table = np.vstack([np.ones(families[0].shape[1]), *families])
        return cls(table, list(map(slice, ends[:-1], ends[1:], strict=True)), cost)


def shapes_for(frame: Frame) -> list[Shapes]:
    return [_label_shapes(frame.choices) if kind == "label" else _shapes(kind) for kind in frame.kinds]


@functools.cache
def _shapes(kind: str) -> Shapes:
    """Polynomials or harmonics for what is smooth; hinges, steps and bumps for what is not."""
    z = (np.arange(KNOTS + 2) - 0.5) / KNOTS

    def offsets(count: int) -> np.ndarray:
        offset = z - np.arange(count + (kind == "line"))[:, None] / count
        return offset - np.round(offset) if kind == "circle" else offset

    bumps = [np.exp(-((count * offsets(2 * count)) ** 2)) for count in (3, 6, 12, 24, 64)]
    if kind == "circle":
        waves = [wave(2 * np.pi * k * z)[None] for k in (1, 2, 3) for wave in (np.sin, np.cos)]
        return Shapes.of([*waves, 4 * offsets(16) ** 2, *bumps])
    powers = np.polynomial.legendre.legvander(2 * z - 1, 6).T[1:, None]
    hinges = [(side * offsets(KNOTS // 2)[1:-1]).clip(0) for side in (1, -1)]
    return Shapes.of([*powers, *bumps[:3], *hinges, 1.0 * (offsets(KNOTS)[1:-1] > 0), *bumps[3:]])


def _label_shapes(choices: np.ndarray) -> Shapes:
    centred = (choices - choices.mean(axis=0)).T
    linear = centred / np.abs(centred).max(axis=1, keepdims=True).clip(1e-300)
    label = np.minimum((np.arange(KNOTS + 2) - 1).clip(0) * LABELS // KNOTS, len(choices) - 1)
    return Shapes.of([family[:, label] for family in (*linear[:, None], *(linear**2)[:, None], np.eye(len(choices)))])


class Fit(NamedTuple):
    """One number as a sum of terms, held between two bounds."""

    terms: list[Term]
    weights: np.ndarray
    low: float
    high: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Separable:
    tables: Array  # (inputs, coefficients, products)
    owners: Array  # (products, outputs): one where a product belongs to an output
    bounds: Array  # (2, outputs)

    @classmethod
    def of(cls, shapes: list[Shapes], fits: list[Fit], room: int = 0) -> Separable:
        """With `room` for at least that many products, so that a later fit can reuse compiled code."""
        products = [(k, factors) for k, fit in enumerate(fits) for factors in _merged(shapes, fit)]
        count = max(room, 16 * math.ceil(len(products) / 16))
        tables = np.zeros((len(shapes), KNOTS + 2, count))
        owners = np.zeros((count, len(fits)))
        for column, (output, factors) in enumerate(products):
            owners[column, output] = 1
            tables[..., column] = factors
        return cls(tables, owners, np.array([(fit.low, fit.high) for fit in fits]).T)

    @property
    def room(self) -> int:
        return len(self.owners)

    def __call__(self, shares: Array) -> Array:
        """From (inputs,) to (outputs,) if traced, else from (inputs, rows) to (outputs, rows)."""
        xp = namespace(shares)
        if xp is np and shares.shape[1] > WORTH_COMPILING:
            with jax.enable_x64(True):
                return map_lanes(functools.partial(_in_lanes, jax.device_put(self)), shares, lanes=2**13)
        index, weights = stencil(shares.T)
        index += (KNOTS + 2) * np.arange(len(shares), dtype=np.int32)[:, None]
        coefficients = self.tables.reshape(-1, self.room).take(index, axis=0, mode="clip")
        # Written out, as XLA's own sums and products over short axes are several times slower.
        factors: Array = sum(weights[..., k, None] * coefficients[..., k, :] for k in range(3))
        products = math.prod(factors[..., k, :] for k in range(len(shares)))
        return xp.clip(products @ self.owners, self.bounds[0], self.bounds[1]).T


_in_lanes = compiled(jax.vmap(Separable.__call__, (None, -1), -1))


def _merged(shapes: list[Shapes], fit: Fit) -> list[list[np.ndarray]]:
    """Terms that differ in one input alone add up to a single product."""
    left = dict(zip(fit.terms, fit.weights, strict=True))
    products = []
    while left:
        groups = collections.defaultdict(list)
        for term in left:
            for k in range(len(term)):
                groups[k, term[:k], term[k + 1 :]].append(term)
        (k, *_), terms = max(groups.items(), key=lambda group: len(group[1]))
        factors = [shape.table[number] for shape, number in zip(shapes, terms[0], strict=True)]
        factors[k] = sum(left.pop(term) * shapes[k].table[term[k]] for term in terms)
        products.append(factors)
    return products
