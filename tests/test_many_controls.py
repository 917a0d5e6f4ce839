"""The greedy control in many dimensions, against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import window_points
from scipy import optimize

import hjbkit as hk
from hjbkit.model.concavity import with_fastest_search
from hjbkit.runtime.settings import float64

DIM = 10
RANDOM = np.random.default_rng(0)
MIX = np.eye(DIM) + 0.3 * RANDOM.normal(size=(DIM, DIM))
WEIGHTS = np.geomspace(0.1, 10, DIM)
X = RANDOM.uniform(-1, 1, (4, DIM))


def greedy(controls, running):
    """For the value |x|^2 / 2, it maximises running(u) + x @ u."""
    problem = hk.Problem(
        states=[hk.Axis(f"x{k}", -1, 1) for k in range(DIM)],
        controls=controls,
        drift=lambda x, u: u,
        objective=hk.Maximize(running=lambda x, u: running(u), discount_rate=1),
    )
    return hk.Solution.from_function(problem, lambda x: x @ x / 2).policy(X)


def test_linear_in_a_ball_and_in_a_box():
    np.testing.assert_allclose(
        greedy(hk.Ball(2, DIM), lambda u: 0.0), 2 * X / np.linalg.norm(X, axis=1)[:, None], atol=1e-4
    )
    np.testing.assert_array_equal(greedy(hk.Box(-np.ones(DIM), 3), lambda u: 0.0), np.where(X > 0, 3, -1))


def test_coupled_quadratic_with_bounds():
    expected = [optimize.lsq_linear(MIX, np.linalg.solve(MIX.T, x), (0, 0.5), tol=1e-13).x for x in X]
    found = greedy(hk.Box(np.zeros(DIM), 0.5), lambda u: -jnp.sum((MIX @ u) ** 2) / 2)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_uneven_quadratic_in_a_ball():
    pressures = [optimize.brentq(lambda p, x=x: np.linalg.norm(x / (WEIGHTS + p)) - 0.3, 0, 99) for x in X]
    found = greedy(hk.Ball(0.3, DIM), lambda u: -WEIGHTS @ u**2 / 2)
    np.testing.assert_allclose(found, X / (WEIGHTS + np.array(pressures)[:, None]), atol=1e-3)


@pytest.mark.parametrize("unit", [1, 1e7])
def test_logarithms_in_raw_units(unit):
    sizes = unit * np.geomspace(1e-3, 1e3, DIM)
    found = greedy(hk.Box(np.zeros(DIM), np.inf), lambda u: sizes @ jnp.log(u) - 2 * u.sum())
    np.testing.assert_allclose(found, sizes / (2 - X), rtol=1e-2)


@pytest.mark.parametrize(
    ("cost", "concave"),
    [(lambda u: u**2, True), (lambda u: jnp.abs(u - 0.3), False), (lambda u: (u**2 - 0.5) ** 2, False)],
)
def test_newton_is_trusted_only_on_one_smooth_hill(cost, concave):
    objective = hk.Minimize(running=lambda x, u: cost(u), discount_rate=1)
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)], controls=hk.Box(-1, 1), drift=lambda x, u: u, objective=objective
    )
    assert float64(with_fastest_search)(problem.model).controls.concave == concave


@pytest.mark.parametrize(
    ("name", "options", "x", "cost"),
    [
        ("lqg", {"dim": 10}, 1, 12.659499),
        ("lqg", {"dim": 100}, 1, 129.492652),
        ("lqg", {"dim": 10, "horizon": 1}, 1, 14.122467),
        ("log-cosh", {"dim": 100}, 0.5, 3.913215),
        ("han-jentzen-e", {}, 0, 4.590162),
        ("han-jentzen-e", {"strength": 20}, 0, 4.367139),
        ("han-jentzen-e", {"strength": 50}, 0, 3.724176),
    ],
)
def test_gallery_formulas(name, options, x, cost):
    case = hk.gallery.get(name, **options)
    assert case.exact_value(np.full(len(case.problem.states), x)) == pytest.approx(cost, abs=2e-6)


def test_riccati_cost_has_no_residual_and_is_earned_in_twenty_dimensions():
    case, units = hk.gallery.get("lqg", dim=20), np.eye(20)
    constant, squares = case.exact_value(0 * units[0]), case.exact_value(units)
    quadratic = (case.exact_value(units[:, None] + units) - squares[:, None] - squares + constant) / 2
    solution = hk.Solution.from_function(case.problem, lambda x: x @ quadratic @ x + constant)
    x = window_points(case.problem, 4)
    assert np.abs(solution.residual(x)).max() < 1e-8
    returns = hk.simulate(case.problem, solution.policy, x[0], paths=256, dt=0.005, duration=14, record=False).returns
    assert abs(returns.mean() - solution.value(x[0])) < 4 * returns.std() / 16 + 0.005 * solution.value(x[0])
