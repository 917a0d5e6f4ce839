"""The law of the return from every state, as users ask about it. Residuals and figures are made from this alone."""

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.model.space import State
from hjbkit.problem.arguments import as_count
from hjbkit.problem.reading import as_numbers, read
from hjbkit.returns.cells import Cells, with_mean
from hjbkit.returns.representations import Categorical, Quantiles
from hjbkit.returns.statistical import broadcast, state_numbers
from hjbkit.returns.table import LocalLaws
from hjbkit.runtime.arrays import Array, is_traced, namespace
from hjbkit.runtime.settings import own_settings
from hjbkit.solution.report import Report
from hjbkit.solution.representation import Variables
from hjbkit.solution.solution import Solution

NUMBERS = 2**19
"""Large batches are answered in blocks of about this many."""


class Source(Protocol):
    """How a method holds the laws, in the normal form of `Model`."""

    @property
    def kind(self) -> str: ...

    @property
    def bounds(self) -> np.ndarray:
        """The least and the greatest possible return."""

    @property
    def resolution(self) -> Array:
        """The length along each axis over which derivatives are best taken."""

    def at(self, state: State) -> LocalLaws: ...

    def variables(self) -> Variables: ...


class LawAnswers:
    def __init__(
        self, solution: Solution, law: Source, representation: Quantiles | Categorical, report: Report
    ) -> None:
        self.solution = solution
        self.law = law
        self.representation = representation
        self.report = report
        """Its `error` is the mean Wasserstein distance from the true law, per mean standard deviation."""

    def mean(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        return self._ask(lambda laws, row, _: laws.cells.average[row], x, t, regime)

    def std(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """Infinite if the tails are too heavy, and zero where the return is infinite."""
        return self._ask(lambda laws, row, _: laws.variance[row] ** 0.5, x, t, regime, if_infinite=0)

    def error(self, x: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The estimated Wasserstein distance from the true law, in the return's own units."""
        return self._ask(lambda laws, row, _: laws.error()[row], x, t, regime, if_infinite=0)

    def quantile(self, x: Any, level: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The return that is not exceeded with the chance `level`."""
        return self._ask(lambda laws, row, level: laws.cells.quantile(row, level)[0], x, t, regime, _level(level))

    def cdf(self, x: Any, z: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The chance of a return of at most `z`."""
        z = as_numbers("`z`", z)
        if not is_traced(z) and np.isnan(z).any():
            raise ProblemError("`z` is NaN. Give the return to ask about.")
        certain = float(self.solution.outline.sign > 0)
        return self._ask(lambda laws, row, z: laws.cells.cdf(row, z)[0], x, t, regime, z, certain)

    def cvar(self, x: Any, level: Any, t: Any = 0.0, regime: Any = 0) -> np.ndarray:
        """The mean of the worst `level` share of the returns: the lowest rewards, or the highest costs."""
        sign = self.solution.outline.sign

        def worst(laws: LawsAt, row: Array, level: Array) -> Array:
            return sign * (laws.cells if sign > 0 else laws.cells.mirrored()).quantile(row, level)[1] / level + 0.0

        return self._ask(worst, x, t, regime, _level(level))

    def sample(self, x: Any, count: int = 1, t: Any = 0.0, regime: Any = 0, *, seed: int = 0) -> np.ndarray:
        """Independent draws, (..., count)."""
        shape = as_count("`count`", count), *self._read(x, t, regime).shape
        levels = np.random.default_rng(as_count("`seed`", seed, least=0)).random(shape[::-1]).T
        found = self.quantile(x, levels.clip(1e-16), t, regime)
        return namespace(found).moveaxis(found, 0, -1)

    def laws(self, state: State) -> LawsAt:
        return LawsAt(self, state)

    def _read(self, x: Any, t: Any, regime: Any) -> Any:
        with own_settings():
            return read(self.solution.outline.space, self.solution.outline.horizon, x, t, regime)

    def _ask(
        self, query: Callable[..., Array], x: Any, t: Any, regime: Any, given: Array = 0.5, if_infinite: Any = None
    ) -> Any:
        dtype = jnp.result_type(float)
        state, batch, inside = self._read(x, t, regime)
        xp = namespace(*state, given)
        worst = -self.solution.outline.sign * np.inf
        shape = broadcast(batch, given)
        rows = state_numbers(batch, shape)
        given = xp.broadcast_to(given, shape).reshape(-1)

        def answer(states: State, row: Array, given: Array) -> Array:
            laws = self.laws(states)
            return xp.where(
                xp.asarray(laws.finite)[row], query(laws, row, given), worst if if_infinite is None else if_infinite
            )

        with own_settings():
            if xp is not np:  # adding nothing makes the states traced, if only the level was
                zero = 0 * jnp.isnan(given).sum()
                traced = answer(state._replace(y=state.y + zero, t=state.t + zero), rows, given)
                return jnp.where(jnp.asarray(inside)[rows], traced, jnp.nan).astype(dtype).reshape(shape)
            found = np.empty(len(rows))
            order = np.argsort(rows, kind="stable")
            block = NUMBERS // max(self.representation.n or 0, 64)
            cuts = np.searchsorted(rows[order], np.arange(block, len(state.t), block))
            for first, part in zip(range(0, len(state.t), block), np.split(order, cuts), strict=False):
                found[part] = answer(state.take(slice(first, first + block)), rows[part] - first, given[part])
            return found.reshape(shape)


class LawsAt:
    """The laws at a batch of states, each moved to have the solution's value as its mean."""

    def __init__(self, returns: LawAnswers, state: State) -> None:
        solution = returns.solution
        law = returns.law
        xp = namespace(*state)
        self._found = solution.representation
        self._state = state
        self._local = law.at(state)
        value = self._found.value(state)
        means = self._local.means
        self.finite = value > -np.inf
        variance = self._local.variance
        value = xp.where(self.finite, value, means[:, 0])
        settled = variance == 0
        if "stop" in solution.outline.probes and self._found.knows_policy:
            settled |= self._found.stops(state) > 0
        means = xp.clip(xp.where(settled[:, None], value[:, None], with_mean(means, value, law.bounds)), *law.bounds)
        cells = Cells.of(means, law.bounds)
        self.exact = cells if solution.outline.sign > 0 else cells.mirrored()
        self.cells = returns.representation.project(self.exact)
        self._variance = xp.where(settled, 0, variance)

    @property
    def variance(self) -> Array:
        """Cells cut off a heavy tail, so the variance has an equation of its own."""
        if self.cells is self.exact:
            return self._variance
        return namespace(self._variance).where(self._variance < np.inf, self.cells.variance, np.inf)

    def error(self) -> Array:
        coarseness = 0 if self.cells is self.exact else self.cells.distance(self.exact)
        return self._local.error + self._found.error(self._state) + coarseness


def _level(level: Any) -> Array:
    level = as_numbers("`level`", level)
    if is_traced(level):
        return jnp.where((level > 0) & (level < 1), level, jnp.nan)
    for bad in level[~((level > 0) & (level < 1))][:1]:
        hint = f" For {bad:g}%, pass {bad / 100:g}." * bool(1 < bad < 100)
        raise ProblemError(f"`level` must lie strictly between 0 and 1, not {bad:g}.{hint}")
    return level
