"""`stationary_distribution`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hjbkit.errors import AccuracyError, ProblemError
from hjbkit.grid.adapt.refinement import Sequel
from hjbkit.grid.adapt.truncation import bend_for_tails
from hjbkit.grid.long_run import NEGLIGIBLE, LongRun, Masses
from hjbkit.grid.mesh.interpolation import interpolate
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.solver import require_few_states
from hjbkit.grid.tables import Tables
from hjbkit.model.functions import ModelFunction
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.model.space import State
from hjbkit.problem.binding import Wanted
from hjbkit.problem.reading import read
from hjbkit.runtime.arrays import TINY, Array, namespace
from hjbkit.runtime.batching import map_lanes
from hjbkit.runtime.compilation import compiled
from hjbkit.runtime.threads import long_call
from hjbkit.solution.queries import ask
from hjbkit.solution.solution import Solution

ANY_SHAPE = Wanted("a number or an array", lambda found: found)
TAIL = 1e-4
"""The share of a mean that may lie at the edge of the padding."""
ROUGH = 0.01
"""A share of a mean that must not be left out."""
TOO_FAR_OUT = "The mean lies so far out in the law's tails that it cannot be told from an infinite one."
UNRESOLVED = 0.25
"""An error in mass that leaves no law to speak of."""


class StationaryDistribution:
    """The long-run law of the state and the regime under a solution's policy.

    It is extrapolated from three meshes at their measured order. `error` is the mass that this moved between
    the cells of a coarse one.
    """

    def __init__(self, solution: Solution, model: Model, chain: LongRun) -> None:
        self._solution = solution
        self._model = model
        self._chain = chain
        self._run = chain.law()
        self.error = self._run.error

    def density(self, x: Any, regime: Any = 0) -> np.ndarray:
        """Per unit of the user's coordinates. Over all regimes it integrates to one; an atom is a spike."""
        space = self._solution.outline.space

        def query(state: State) -> Array:
            coarse, fine = (
                interpolate(grid.mesh, grid.densities, state.y, state.regime) for grid in _last_two(self._run)
            )
            xp = namespace(*state)
            volume = xp.prod(space.stretch(state.y) + 0 * state.y, axis=0)
            return xp.maximum(fine + self._run.ahead * (fine - coarse), 0) / volume

        return ask(self._solution.outline, query, x, 0.0, regime)

    @long_call
    def expect(self, f: Callable[..., Any]) -> np.ndarray:
        """The mean of a model function, which may name `u`, `regime` and `params`.

        Atoms and mass outside the window count. The mean is infinite if the tails are too heavy for it.
        """
        assert self._solution.problem is not None
        function = self._solution.problem.binder.bind("f", f, ANY_SHAPE, "u")
        terms = functools.partial(self._terms, function)
        run = self._run
        coarse, fine = map(terms, _last_two(run))
        endless = np.zeros(len(fine))
        if (_tail_shares(run.finest, fine) > TAIL).any():
            run, endless = self._with_tails(terms)
            coarse, fine = map(terms, _last_two(run))
            # The survey's wide cells cut a thin tail off, and only the finest mesh shows that it was still rising.
            left_out = _tail_shares(run.finest, fine).max(axis=(1, 2, 3))
            endless = np.where((endless == 0) & (left_out > 0.5), np.copysign(np.inf, fine.sum(axis=1)), endless)
            if (left_out[endless == 0] > ROUGH).any():
                raise AccuracyError(TOO_FAR_OUT)
        reached = run.finest.masses > 0
        results = fine[:, reached] / run.finest.masses[reached]
        with np.errstate(invalid="ignore"):
            coarse = coarse.sum(axis=1)
            fine = fine.sum(axis=1)
            means = np.where(np.isfinite(coarse + fine), fine + run.ahead * (fine - coarse), fine)
        means = means.clip(results.min(axis=1), results.max(axis=1))  # so no chance is negative
        return np.where(endless == 0, means, endless).reshape(function.shape)[()]

    def _terms(self, function: ModelFunction, grid: Masses) -> np.ndarray:
        """Each node's part in the mean, (entries, nodes)."""
        reached = np.flatnonzero(grid.masses > 0)
        states = grid.mesh.states().take(reached)
        results = map_lanes(functools.partial(_apply, self._model, function), states, lanes=2048)
        results = results.reshape(-1, len(reached))
        counts = grid.masses[reached] > 1e-14  # less may be rounding
        for _, lane in np.argwhere(np.isnan(results) & counts)[:1]:
            raise ProblemError(f"`f` returns NaN at {describe(self._model, states, lane)}, which the state reaches.")
        terms = np.zeros((len(results), len(grid.masses)))
        terms[:, reached] = np.where(np.isfinite(results) | counts, results, 0) * grid.masses[reached]
        return terms

    def _with_tails(self, terms: Callable[[Masses], np.ndarray]) -> tuple[Sequel[Masses], np.ndarray]:
        """The law as far out as the mean needs it, and for each entry ±inf, NaN for both, or zero if it is finite.

        A mean is infinite if the edge's share of it will not fall, however far out that lies.
        """
        shares = []

        def at_fault(found: Masses) -> np.ndarray:
            shares.append(_tail_shares(found, terms(found)))
            return (shares[-1] > TAIL).any(axis=0) | (found.at_edge > NEGLIGIBLE)

        padding, found = self._chain.survey(at_fault, bend_for_tails(self._model.space))
        parts = terms(found)
        stuck = (shares[-1] > ROUGH) & (shares[-1] > 0.8 * shares[max(len(shares) - 2, 0)])
        is_endless = stuck.any(axis=(1, 2, 3))
        if (shares[-1][~is_endless] > ROUGH / 10).any():
            raise AccuracyError(TOO_FAR_OUT)
        signs = np.array([found.mesh.outer_sums(np.sign(row)) for row in parts]) * stuck
        rising, falling = ((side * signs > 0).any(axis=(1, 2, 3)) for side in (1, -1))
        endless = np.select([rising & falling, rising, falling], [np.nan, np.inf, -np.inf], 0)
        weights = found.masses + _as_shares(parts[~is_endless]).sum(axis=0)
        return self._chain.refined(padding.trimmed(found.mesh, weights, NEGLIGIBLE)), endless


def _last_two(run: Sequel[Masses]) -> tuple[Masses, Masses]:
    assert run.coarser is not None
    return run.coarser, run.finest


def _as_shares(terms: np.ndarray) -> np.ndarray:
    sizes = np.nan_to_num(np.abs(terms), posinf=0)
    return sizes / (sizes.sum(axis=1, keepdims=True) + TINY)


def _tail_shares(grid: Masses, terms: np.ndarray) -> np.ndarray:
    """Of each entry's mean, that which lies at each face's edge, (entries, 2, d, 1)."""
    with np.errstate(invalid="ignore"):  # a constant in the function must not dwarf its tails
        likeliest = grid.masses.argmax()
        centred = (
            terms - np.nan_to_num(terms[:, [likeliest]] / grid.masses[likeliest], posinf=0, neginf=0) * grid.masses
        )
    centred[np.abs(centred) <= 4 * np.finfo(float).eps * np.abs(terms)] = 0
    return np.array([grid.mesh.outer_sums(row) for row in _as_shares(centred)]) * (grid.mesh.padding > 2)


@compiled
def _apply(model: Model, function: ModelFunction, state: State) -> Array:
    model = model.at(state)
    return model.call(function, state.y, model.feedback(state.y))


@long_call
def stationary_distribution(solution: Solution, start: Any = None, *, regime: int = 0) -> StationaryDistribution:
    """The long-run law under `solution.policy`. If that depends on the start, give a state and its regime."""
    if not isinstance(solution, Solution):
        raise ProblemError(f"Expected an hk.Solution, not a {type(solution).__name__}. Call hk.solve first.")
    problem = solution.require_problem("stationary_distribution")
    if problem.objective.horizon is not None:
        raise ProblemError("A problem with a `horizon` has no long-run law. Use hk.simulate instead.")
    require_few_states(problem)
    if len(problem.states) == 4 and problem.model.traits.correlated:
        raise ProblemError("With four states, the long-run law needs independent noises. Use hk.simulate instead.")
    if start is not None:
        start = read(problem.space, np.inf, start, 0.0, regime).state
        if len(start.t) != 1:
            raise ProblemError(f"`start` is one state, not {len(start.t)}.")
    model = problem.closed_loop(solution.policy)
    unpaid = model.with_functions(running=problem.binder.bind("running", 0.0))
    law = StationaryDistribution(solution, model, LongRun(unpaid, start))
    if isinstance(solution.representation, Tables) and problem.controls is not None:
        _require_known_policy(solution.representation.mesh, law._run.finest)
    if law.error > UNRESOLVED:
        raise AccuracyError(
            f"The long-run law is not resolved: {law.error:.0%} of its mass is in doubt. Narrow the window to where "
            "the state settles, or use hk.simulate. This error's `.solution` holds what was found.",
            law,
        )
    return law


def _require_known_policy(solved: TensorMesh, found: Masses) -> None:
    """Near its edge, the padding's policy is shaped by that edge."""
    position = solved.position(found.mesh.states().y)
    past = np.stack([position < 0.2 * solved.padding[0], position > solved.counts - 1 - 0.2 * solved.padding[1]])
    for side, axis, _ in np.argwhere(((past @ found.masses)[..., None] > 0.01) & solved.space.faces("open")):
        raise ProblemError(
            f"In the long run the state drifts off through {solved.space.face_name(side, axis)}, to where the "
            "policy was not computed. If it settles out there, widen the axis and solve again; else there is "
            "no long-run law."
        )
