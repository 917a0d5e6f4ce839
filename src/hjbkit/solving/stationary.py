"""`stationary_distribution`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hjbkit.errors import ProblemError
from hjbkit.grid.mesh.tensor import TensorMesh
from hjbkit.grid.solver import require_few_states
from hjbkit.grid.stationary import Masses, long_run_masses
from hjbkit.grid.tables import Tables
from hjbkit.model.functions import Wanted
from hjbkit.model.model import Model
from hjbkit.model.probing import describe
from hjbkit.model.space import State
from hjbkit.runtime.arrays import Array, compiled, float64, map_lanes, namespace
from hjbkit.runtime.threads import long_call
from hjbkit.solution.queries import ask
from hjbkit.solution.solution import Solution

ANY_SHAPE = Wanted("a number or an array", lambda found: found)


class StationaryDistribution:
    """The long-run law of the state and the regime under a solution's policy.

    It is extrapolated from three grids at their measured order. `error` is the mass that this moved.
    """

    def __init__(self, solution: Solution, model: Model, grids: list[Masses]) -> None:
        self._solution, self._model, self._grids = solution, model, grids[1:]
        earlier, last = grids[1].distance_from(grids[0]), grids[2].distance_from(grids[1])
        # The error of the finest grid, as a share of the last change: 1 at first order, 1/3 at second.
        self._ahead = 1 / 3 if earlier > 3 * last else 1.0
        self.error = last * self._ahead

    def density(self, x: Any, regime: Any = 0) -> np.ndarray:
        """Per unit of the user's coordinates. Over all regimes it integrates to one; an atom is a spike."""
        space = self._solution.outline.space

        def query(state: State) -> Array:
            coarse, fine = (
                grid.mesh.interpolate(grid.densities, state.y, state.regime) for grid in self._grids
            )
            xp = namespace(*state)
            volume = xp.prod(space.stretch(state.y) + 0 * state.y, axis=0)
            return xp.maximum(fine + self._ahead * (fine - coarse), 0) / volume

        return ask(self._solution.outline, query, x, 0.0, regime)

    @float64
    def expect(self, f: Callable[..., Any]) -> np.ndarray:
        """The mean of a model function, which may name `u`, `regime` and `params`. Atoms and padding count."""
        assert self._solution.problem is not None
        model = self._model.with_functions({"f": self._solution.problem.binder.bind("f", f, ANY_SHAPE, "u")})
        means = []
        for grid in self._grids:
            reached = grid.masses > 1e-14
            states = grid.mesh.states().take(reached)
            results = map_lanes(functools.partial(_apply, model), states, lanes=2048)
            for *_, lane in np.argwhere(np.isnan(results))[:1]:
                raise ProblemError(
                    f"`f` returns NaN at {describe(model, states, lane)}, which the state reaches."
                )
            means.append(results @ grid.masses[reached])
        coarse, fine = np.where(np.isfinite(means).all(axis=0), means, 0)
        return means[1] + self._ahead * (fine - coarse)


@compiled
def _apply(model: Model, state: State) -> Array:
    model = model.at(state)
    return model.call("f", state.y, model.feedback(state.y))


@long_call
def stationary_distribution(solution: Solution) -> StationaryDistribution:
    """The long-run law under `solution.policy`. If that depends on the start, paths start all over the window."""
    if not isinstance(solution, Solution):
        raise ProblemError(f"Expected an hk.Solution, not a {type(solution).__name__}. Call hk.solve first.")
    problem = solution.require_problem("stationary_distribution")
    if problem.objective.horizon is not None:
        raise ProblemError("A problem with a `horizon` has no long-run law. Use hk.simulate instead.")
    require_few_states(problem)
    if len(problem.states) == 4 and len(getattr(problem.model.functions.get("diffusion"), "shape", ())) == 2:
        raise ProblemError(
            "With four states, the long-run law needs independent noises. Use hk.simulate instead."
        )
    model = problem.closed_loop(solution.policy)
    unpaid = replace(model, functions=model.functions | {"running": problem.binder.bind("running", 0.0)})
    grids = long_run_masses(unpaid)
    if isinstance(solution.representation, Tables) and problem.controls is not None:
        _require_known_policy(solution.representation.mesh, grids[-1])
    return StationaryDistribution(solution, model, grids)


def _require_known_policy(solved: TensorMesh, found: Masses) -> None:
    """Near its edge, the padding's policy is shaped by that edge."""
    position = solved.position(found.mesh.states().y)
    past = np.stack(
        [position < 0.2 * solved.padding[0], position > solved.counts - 1 - 0.2 * solved.padding[1]]
    )
    for side, axis, _ in np.argwhere(((past @ found.masses)[..., None] > 0.01) & solved.space.faces("open")):
        raise ProblemError(
            f"In the long run the state drifts off through {solved.space.face_name(side, axis)}, to where the "
            "policy was not computed. If it settles out there, widen the axis and solve again; else there is "
            "no long-run law."
        )
