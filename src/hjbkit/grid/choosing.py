"""The best control at many nodes, and the process that it makes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.arrays import Array, compiled, map_lanes
from hjbkit.grid.generator import Coefficients
from hjbkit.problem.model import Model
from hjbkit.problem.space import State
from hjbkit.process.hamiltonian import FEASIBLE, Fence, Local, best_control, covariance, violation


class Question(NamedTuple):
    """All that the choice at a node depends on. The last axis of each field runs over nodes."""

    state: State
    local: Local
    blocked: Array  # (2, d, nodes): the sides that must not be crossed
    friction: Array  # a charge on the square of the speed
    incumbent: Array  # the control to beat, or NaN

    @classmethod
    def blank(cls, model: Model, state: State) -> Question:
        """With a flat value, and nothing in the way."""
        (dim, count), regimes = state.y.shape, model.space.regimes
        local = Local(*(np.zeros((*shape, count)) for shape in ((2, dim), (dim, dim), (regimes,), (2, dim))))
        incumbent = np.full((len(model.choices), count), np.nan)
        return cls(state, local, np.zeros((2, dim, count), bool), np.zeros(count), incumbent)

    def take(self, nodes: np.ndarray) -> Question:
        return jax.tree.map(lambda field: field.take(nodes, -1), self)


def choose(
    model: Model, crossing_time: float, fenced: bool, question: Question
) -> tuple[Coefficients, np.ndarray]:
    """Also gives where the control runs off to infinity. `fenced` is false if nothing is ever blocked."""
    answer_to = functools.partial(_choose, model, np.float64(crossing_time), fenced)
    lanes = 128 if model.space.dim == 1 else 1024
    if len(question.friction) <= lanes or not (model.continuous and question.blocked.any()):
        return map_lanes(answer_to, question, lanes=lanes)
    # Keeping to a fence slows a whole chunk, so the fenced nodes are taken together.
    order = np.argsort(question.blocked.any(axis=(0, 1)), kind="stable")
    answer, back = map_lanes(answer_to, question.take(order), lanes=lanes), np.argsort(order)
    return jax.tree.map(lambda field: field.take(back, -1), answer)


@functools.partial(compiled, static_argnums=2)
def _choose(
    model: Model, crossing_time: Array, fenced: bool, question: Question
) -> tuple[Coefficients, Array]:
    model, y, width = model.at(question.state), question.state.y, model.space.width
    outward = np.array([-1.0, 1.0])[:, None, None, None] * np.eye(len(y))[..., None] / width
    normals = (outward * question.blocked[:, :, None]).reshape(-1, *y.shape)
    fence = Fence(normals, crossing_time) if fenced else None

    def drag(u: Array) -> Array:
        spreading = sum(model.noise(y, u) ** 2) / width**2
        return question.friction * sum((model.drift(y, u) / width) ** 2 + spreading**2)

    u, runaway = best_control(model, y, question.local, fence, drag, question.incumbent)
    running = model.running(y, u)
    if fence is not None:
        running = jnp.where(
            (violation(model, y, u, fence) > FEASIBLE) & ~jnp.isnan(running), -jnp.inf, running
        )
    return Coefficients(
        u, running, model.drift(y, u), covariance(model, y, u), model.switching(y, u)
    ), runaway
