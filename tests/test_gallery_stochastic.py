"""The gallery's continuous-control cases against their known answers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_accurate, assert_earns, solved, true_error, window_points

import hjbkit as hk

SMOOTH = ["growth", "noisy-pendulum", "merton", "dividends", "perpetual-put", "lqg", "log-cosh"]


@pytest.mark.parametrize(
    ("name", "options", "x", "value"),
    [
        ("obstacle-course", {}, [[0.7, 0], [0.5, 0.5]], [1.535509, 1.227196]),
        ("growth", {}, 1, 31.282678),
        ("merton", {}, 1, -467.494522),
        ("dividends", {}, 1, 7.374286),
        ("perpetual-put", {}, 36, 5.787037),
        ("lqg", {}, [1, 1], 2.279079),
        ("lqg", {"horizon": 1}, [1, 1], 2.606090),
        ("lqg", {"dim": 10}, [1] * 10, 12.659499),
        ("log-cosh", {}, [0.5, 0.5], 0.275898),
    ],
)
def test_formulas_give_the_published_values(name, options, x, value):
    assert hk.gallery.get(name, **options).exact_value(x) == pytest.approx(value, abs=2e-6)


@pytest.mark.parametrize("name", SMOOTH)
def test_default_and_tight_tolerance(name):
    case = hk.gallery.get(name)
    assert_accurate(solved(name), case.exact_value)
    assert_accurate(hk.solve(case.problem, hk.Grid(tol=1e-5)), case.exact_value, 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "points"), [("lqg", {"dim": 3}, 13), ("log-cosh", {"dim": 3}, 15), ("lqg", {"horizon": 1}, 25)]
)
def test_variants(name, options, points):
    case = hk.gallery.get(name, **options)
    assert_accurate(hk.solve(case.problem, hk.Grid(points=points)), case.exact_value)


@pytest.mark.parametrize(
    ("name", "options", "points", "order"),
    [
        ("noisy-pendulum", {}, 25, 2.8),
        ("log-cosh", {}, 17, 2.8),
        ("lqg", {"dim": 1, "horizon": 1}, 33, 1.8),
        ("dividends", {}, 33, 1.8),
        ("perpetual-put", {}, 33, 1.8),
        ("obstacle-course", {}, 26, 0.9),
    ],
)
def test_order_of_convergence(name, options, points, order):
    case = hk.gallery.get(name, **options)
    ratio = 16 if len(case.problem.states) == 1 else 4
    grids = (hk.Grid(points=count) for count in (points, ratio * (points - 1) + 1))
    coarse, fine = (true_error(hk.solve(case.problem, grid), case.exact_value) for grid in grids)
    assert np.log(coarse / fine) / np.log(ratio) > order


def test_obstacle_course():
    solution, exact = solved("obstacle-course", 201), hk.gallery.get("obstacle-course").exact_value
    assert_accurate(solution, exact, 5e-3)
    x = window_points(solution.problem, 64)
    x = np.vstack([x[np.isfinite(exact(x))], [0.2835, 0.2835], [1, -1]])
    assert hk.simulate(solution.problem, solution.policy, x).returns[:, 0] == pytest.approx(exact(x), abs=0.04)


def test_controls():
    wealth, capital = np.array([0.05, 1, 20]), np.array([0.1, 1, 10])
    assert solved("merton").policy(wealth) == pytest.approx(np.column_stack([0.04625 * wealth, [0.75] * 3]), rel=1e-3)
    assert solved("growth").policy(capital) == pytest.approx(0.283333 * capital, rel=0.01)
    assert solved("dividends").policy([0, 2.46, 2.51, 10]).tolist() == [0, 0, 2, 2]
    assert solved("perpetual-put").should_stop([29.8, 30.2]).tolist() == [True, False]


def test_huggett():
    assets, regimes = [-0.02, 0, 0.5, 1], [[0], [1]]
    values = [[-180.496, -178.680, -149.753, -131.324], [-128.718, -128.046, -114.159, -103.594]]
    consumption = [[0.0994, 0.10788, 0.15109, 0.17871], [0.17152, 0.17349, 0.20502, 0.23036]]
    assert solved("huggett").value(assets, regime=regimes) == pytest.approx(np.array(values), abs=0.005)
    assert solved("huggett").policy(assets, regime=regimes) == pytest.approx(np.array(consumption), rel=1e-3)


def test_american_put():
    solution = hk.solve(hk.gallery.get("american-put").problem, hk.Grid(tol=1e-5))
    assert solution.value([36, 40, 44]) == pytest.approx([4.486674, 2.319574, 1.112962], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "x", "slack"),
    [
        ("merton", 1, 0.5),
        ("dividends", 1, 0.02),
        ("american-put", 36, 0.005),
        ("huggett", -0.02, 0.2),
        ("noisy-pendulum", [1, 1], 0.005),
    ],
)
def test_policy_earns_the_value(name, x, slack):
    assert_earns(solved(name), x, slack, paths=2000)


def test_aiyagari_equilibrium_compiles_once(compilations):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/aiyagari.py"))
    example["population"](0.02).expect(lambda x: x[0])
    compilations.clear()
    interest = example["equilibrium"]()
    assert not compilations
    # The goods market must then clear too.
    capital = example["capital_demand"](interest)
    assert example["population"](interest).expect(lambda x, u: u) == pytest.approx(
        capital ** (1 / 3) - 0.05 * capital, rel=1e-4
    )
