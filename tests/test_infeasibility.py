"""An infinite value is a claim. It has the error zero only where there is evidence for it."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import window_points

import hjbkit as hk


def boat(current, buoy=(2, 0)):
    return hk.Problem(
        states=[hk.Axis("east", -3, 3), hk.Axis("north", -3, 3)],
        controls=hk.Ball(1.0, 2),
        drift=lambda x, u: u + current(x),
        target=lambda x: jnp.hypot(x[0] - buoy[0], x[1] - buoy[1]) - 0.3,
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )


def lander(height, speed):
    return hk.Problem(
        states=[hk.Axis("height", 0, 500, ("constrain", "open")), hk.Axis("climb", -50, 10)],
        controls=hk.Box(0, 4.5),
        drift=lambda x, u: (x[1], u - 1.62),
        target=lambda x: jnp.maximum(x[0] - height, jnp.abs(x[1]) - speed),
        objective=hk.Minimize(running=lambda x, u: u, discount_rate=0),
    )


def assert_no_false_claim(problem, solver, feasible):
    x = window_points(problem)
    solution = hk.solve(problem, solver)
    certain = np.isinf(solution.value(x)) & np.isfinite(solution.error(x))
    assert not (certain & feasible(x)).any()
    return solution, certain[~feasible(x)]


def test_a_target_smaller_than_a_cell_is_not_called_out_of_reach():
    def can_brake(x):
        return x[:, 0] > (np.minimum(x[:, 1], 0) ** 2 - 0.3**2) / (2 * 2.88)

    _, certain = assert_no_false_claim(lander(0.3, 0.3), hk.Grid(points=97), can_brake)
    assert certain.mean() > 0.5, "a certain crash has evidence"


def test_upwinding_does_not_vouch_for_its_infinite_values():
    """Downstream of the target, a current that is stronger than the boat leaves no way back."""
    current = np.array([0.85, 0.85])

    def upstream(x):
        way = [0, 0] - x
        return way @ current / np.linalg.norm(way, axis=1) > np.sqrt(current @ current - 1)

    solution, _ = assert_no_false_claim(boat(lambda x: current, (0, 0)), hk.Grid(points=33, scheme="upwind"), upstream)
    assert solution.report.undecided_share > 0.3
    assert solution.report.error == np.inf
    assert "there may be one" in solution.report.advice


def test_a_boat_in_an_eddy_gets_there():
    """The time is the first T with |exp(0.8iT) (x + iy) - 2| = T + 0.3."""
    solution = hk.solve(boat(lambda x: 0.8 * jnp.array([-x[1], x[0]])), hk.Grid(points=65))
    t = np.linspace(0, 6, 6001)
    for start in ([-2, 0], [0, -2.5], [-1, 1.5]):
        exact = t[np.argmax(np.abs(np.exp(0.8j * t) * complex(*start) - 2) <= t + 0.3)]
        assert solution.value(start) == pytest.approx(exact, abs=0.05)
    assert solution.report.infinite_share == 0


def test_in_one_dimension_the_evidence_is_plain(tmp_path):
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 3, "constrain")],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: u + x[0] / 2,
        objective=hk.Minimize(running=lambda x, u: u**2, discount_rate=1),
    )
    hk.solve(problem).save(tmp_path / "a.nc")
    solution = hk.load(tmp_path / "a.nc")
    assert solution.value([1.9, 2.1]).tolist() == [pytest.approx(0.9, abs=0.9), np.inf]
    assert solution.error(2.1) == 0


def test_where_only_the_target_is_feasible_it_raises():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "constrain")],
        drift=1.0,
        target=lambda x: x[0] - 0.3,
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )
    with pytest.raises(hk.ProblemError, match="finds no finite value"):
        hk.solve(problem)


def test_noise_meets_a_target_that_lies_between_the_nodes():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "exit")],
        diffusion=1.0,
        target=lambda x: jnp.abs(x[0] - 0.4142) - 1e-6,
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )
    assert hk.solve(problem).value([0.2, 0.7]) == pytest.approx([0.2 * 0.2142, 0.3 * 0.2858], abs=1e-5)


def test_a_target_past_the_padding_is_not_called_out_of_reach():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 2), hk.Axis("y", -1, 1, "reflect")],
        controls=hk.Choices([0.5, 1]),
        drift=lambda x, u: (u, 0),
        target=lambda x: 1 + 100 * x[1] ** 2 - x[0],
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )
    assert_no_false_claim(problem, hk.Grid(points=33), lambda x: np.ones(len(x), bool))


def test_an_exit_too_rare_to_compute_shows_in_the_error():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, "exit")],
        drift=lambda x: -x,
        diffusion=0.2,
        objective=hk.Maximize(exit=lambda x: 1.0 * (x[0] > 0), discount_rate=0),
    )
    solution = hk.solve(problem, hk.Grid(points=257))
    assert abs(solution.value(0.0) - 0.5) <= 3 * solution.error(0.0)
