"""The gallery, with default settings, against its known answers."""

import numpy as np
import pytest
from conftest import assert_accurate, solved, true_error, window_points

import hjbkit as hk

CAR_STARTS = [(-0.5, 0), (0, 0), (0, 2), (0.5, 1), (0.8, 0), (-0.8, 2), (-0.9, -2), (0.9, 3.5)]
CAR_VALUES = [0.40036, 0.37904, 0.68395, 0.75987, 0.78567, 0.61848, -0.97169, -0.67080]


@pytest.mark.parametrize(
    ("name", "x", "value"),
    [
        ("three-peaks", 0.2, 0.870551),
        ("double-integrator", [1, 0], 0.472367),
        ("double-integrator", [1, 1], 0.228837),
        ("fuller", [0, 1], 0.268394),
    ],
)
def test_formulas_give_the_published_values(name, x, value):
    assert hk.gallery.get(name).exact_value(x) == pytest.approx(value, abs=2e-6)


@pytest.mark.parametrize("name", ["three-peaks", "double-integrator", "fuller"])
def test_value_and_its_error_estimate(name):
    solution, exact = solved(name), hk.gallery.get(name).exact_value
    assert_accurate(solution, exact)
    assert solution.report.error < 10 * true_error(solution, exact)
    x = window_points(solution.problem, 32)
    assert hk.simulate(solution.problem, solution.policy, x).returns[:, 0] == pytest.approx(exact(x), abs=0.02)


@pytest.mark.parametrize(("name", "order"), [("three-peaks", 0.8), ("double-integrator", 1.1), ("fuller", 1.8)])
def test_order_of_convergence(name, order):
    coarse, fine = (true_error(solved(name, points), hk.gallery.get(name).exact_value) for points in (33, 129))
    assert np.log(coarse / fine) / np.log(4) > order


def test_car_on_hill():
    solution = solved("car-on-hill")
    assert solution.value(CAR_STARTS) == pytest.approx(CAR_VALUES, abs=0.005)
    for dt in (None, 0.002, 0.0005):
        paths = hk.simulate(solution.problem, solution.policy, CAR_STARTS, dt=dt)
        assert paths.returns[:, 0] == pytest.approx(CAR_VALUES, abs=0.02)
    everywhere = hk.simulate(solution.problem, solution.policy, window_points(solution.problem, 128), duration=6)
    assert set(everywhere.ended_by.ravel()) == {"exit"}


def test_dubins_car_turns_and_then_drives_straight():
    # From (1.5, 0) heading up: a left turn about (1, 0), then the tangent through the origin.
    exact = 0.5 * (2 * np.pi / 3) + np.sqrt(0.75) - 0.4
    assert solved("dubins-car", 41).value([[1.5, 0, np.pi / 2], [-1.5, 0, 0]]) == pytest.approx([exact, 1.1], abs=0.01)


def test_cart_pole_policy_earns_its_value():
    solution = solved("cart-pole", 17)
    x = 0.25 * window_points(solution.problem, 16)
    paths = hk.simulate(solution.problem, solution.policy, x, duration=6)
    assert solution.value([0, 0, 0, 0]) == pytest.approx(1, abs=1e-3)
    assert paths.returns[:, 0] == pytest.approx(solution.value(x), abs=0.06)
