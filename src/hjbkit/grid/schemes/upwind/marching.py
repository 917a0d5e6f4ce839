"""A finite horizon, solved backwards in time by second-order backward differences."""

import math

import numpy as np

from hjbkit.grid.mesh.differences import second_differences
from hjbkit.grid.mesh.measures import window_spread
from hjbkit.grid.mesh.stencils import smoothness
from hjbkit.grid.schemes.upwind.edge import Episode
from hjbkit.grid.schemes.upwind.operator import UpwindOperator
from hjbkit.grid.schemes.upwind.policy_iteration import PolicyIteration, Terms
from hjbkit.grid.schemes.upwind.slices import TimeSlice
from hjbkit.model.probing import Undefined, faulty_states, tabulate
from hjbkit.runtime.arrays import spread_points

MOST_SLICES = 129
"""Times that are kept. Linear interpolation between them errs by about 1 / (8 · 128²), or 1e-5."""
EPISODES = 5
STABLE_GROWTH = 2.0
"""The two-step formula needs each step to be not much longer than the last."""


def march(
    iteration: PolicyIteration, periods: list[np.ndarray], tolerance: float
) -> tuple[np.ndarray, list[TimeSlice], list[Episode]]:
    """The rising times that are kept, their slices, and the episodes that sum up the process."""
    upwind = iteration.upwind
    horizon = periods[0][0]
    total = sum(len(times) - 1 for times in periods)
    final, values = _final_values(upwind)
    stops_at_horizon = (upwind.stop >= final) & ~upwind.arrived
    kept: dict[float, TimeSlice] = {}
    episodes: list[Episode] = []
    taken = 0
    since = horizon
    for times in periods:
        last = values
        last_dt = 0.0
        for k, (t, dt) in enumerate(zip(times[1:], -np.diff(times), strict=True)):
            upwind.set_time(t)
            euler = second = Terms(1 / dt, values / dt)
            guess = values
            if dt <= STABLE_GROWTH * last_dt and not _is_collapsing(upwind, values, last):
                weight = dt / (dt + last_dt)
                trend = dt / last_dt * (values - last)
                second = Terms((1 + weight) / dt, ((1 + weight) * values + weight * trend) / dt)
                guess = values + trend
            solved = iteration.solve(guess, euler, tolerance, second)
            last = values
            last_dt = dt
            values = solved.values
            taken = taken + 1
            if k == 0 or t == times[-1] or taken % math.ceil(total / MOST_SLICES) == 0:
                kept[t] = TimeSlice.of(upwind, solved)
            if taken * EPISODES // total > len(episodes) or t == times[-1]:
                episodes.append(Episode(solved.process, since - t))
                since = t
    first = kept[periods[0][1]]
    kept[horizon] = TimeSlice(np.where(first.values > -np.inf, final, -np.inf), first.controls, stops_at_horizon)
    return np.array(sorted(kept)), [kept[t] for t in sorted(kept)], episodes[::-1]


def _is_collapsing(upwind: UpwindOperator, values: np.ndarray, last: np.ndarray) -> bool:
    """A steep final penalty fades within a few steps, and following that trend would overshoot."""
    now, before = (window_spread(upwind.mesh, np.where(upwind.infeasible, -np.inf, each))[1] for each in (values, last))
    return now < 0.7 * before


def _final_values(upwind: UpwindOperator) -> tuple[np.ndarray, np.ndarray]:
    """The values at the horizon, and the same averaged over the cells in which they jump.

    The mean tells the scheme where between two nodes the jump lies.
    """
    model = upwind.model
    mesh = upwind.mesh
    final = np.where(upwind.infeasible | upwind.arrived, 0, tabulate(model, ["final"], upwind.states)["final"])
    if not np.isfinite(final).all():
        raise Undefined(faulty_states(model, upwind.states))
    means = final.copy()
    scale = window_spread(mesh, final)[1]
    rough = (~smoothness(upwind.stencils, final, scale) & ~upwind.on_face.any(axis=0)).any(axis=0)
    steep = np.abs(second_differences(mesh, final)).max(axis=0) > 0.1 * scale
    inside = np.zeros(upwind.size, bool)
    mesh.in_window(inside)[...] = True
    if (nodes := np.flatnonzero(rough & steep & inside & upwind.clear)).size:
        offsets = spread_points(len(mesh.shape), 377 if len(mesh.shape) == 1 else 32) - 0.5
        repeated = np.repeat(nodes, offsets.shape[1])
        y = mesh.coordinates(mesh.unravel(repeated) + np.tile(offsets, len(nodes)))
        around = tabulate(model, ["final"], upwind.states.take(repeated)._replace(y=y))["final"]
        means[nodes] = around.reshape(len(nodes), -1).mean(axis=1)
    exact, smoothed = (
        np.where(upwind.must_end, upwind.stopping_value, np.maximum(table, upwind.stop)) for table in (final, means)
    )
    return exact, smoothed
