"""The answer does not depend on how a problem is spelt. benchmarks/random_problems.py runs many more."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate
from exact_problems import FAMILIES, draw, true_error

import hjbkit as hk

MORE = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(FAMILIES), 4 * len(FAMILIES))]


@pytest.mark.parametrize("seed", [*range(len(FAMILIES)), 1616, *MORE])
def test_a_random_problem_is_right_and_its_report_honest(seed):
    case = draw(seed)
    solution = hk.solve(case.problem)
    assert true_error(case, solution) <= min(3 * solution.report.error, 1e-3)


def homing(controls, high=1.5, rate=0.1, constant=0.0, lever=1.0, **rest):
    problem = hk.Problem(
        states=[hk.Axis("x", -1, high)],
        controls=controls,
        drift=lambda x, u: u / lever,
        objective=hk.Minimize(running=lambda x: constant + jnp.abs(x[0]), discount_rate=rate),
        **rest,
    )
    return problem, lambda x: (constant + abs(x[:, 0])) / rate + np.expm1(-rate * abs(x[:, 0])) / rate**2


@pytest.mark.parametrize(
    "spelling",
    [
        {"controls": hk.Box(-1, 1), "high": 1.1},
        {"controls": hk.Box(-1e5, 1e5), "lever": 1e5},
        {"controls": hk.Choices([-1, 1])},
        {"controls": hk.Choices([-1, 1]), "diffusion": 0.0},
        {"controls": hk.Choices([-1, 1]), "rate": 1e-3, "constant": 1},
        {"controls": hk.Choices([-1, 1]), "rate": 1e-2, "constant": 100},
    ],
    ids=str,
)
def test_rest_between_the_nodes(spelling):
    problem, exact = homing(**spelling)
    solution = hk.solve(problem)
    assert_accurate(solution, exact, 1e-5)
    assert "semi-Lagrangian" in solution.report.method


def test_rest_between_the_nodes_in_a_plane():
    home, rate = np.array([0.137, -0.291]), 0.01
    problem = hk.Problem(
        states=[hk.Axis(name, -1, 1) for name in "xy"],
        controls=hk.Box([-1, -1], [1, 1]),
        drift=lambda x, u: u,
        objective=hk.Minimize(running=lambda x: 5 + jnp.abs(x - home).sum(), discount_rate=rate),
    )

    def exact(x):
        return 5 / rate + (abs(x - home) / rate + np.expm1(-rate * abs(x - home)) / rate**2).sum(axis=1)

    assert_accurate(hk.solve(problem), exact)


@pytest.mark.parametrize("lever", [1e-9, 1e-5, 1e5, 1e9])
def test_an_unbounded_control_may_have_any_unit(lever):
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        controls=hk.Box(-np.inf, np.inf),
        drift=lambda x, u: u / lever,
        objective=hk.Minimize(running=lambda x, u: x[0] ** 2 + 2 * (jnp.cosh(u / lever) - 1), discount_rate=0.5),
    )
    plain = problem.replace(drift=lambda x, u: u, running=lambda x, u: x[0] ** 2 + 2 * (jnp.cosh(u) - 1))
    x = np.linspace(-1, 1, 9)
    found, expected = hk.solve(problem), hk.solve(plain)
    assert found.value(x) == pytest.approx(expected.value(x), abs=1e-6)
    assert found.policy(x) / lever == pytest.approx(expected.policy(x), abs=1e-4)


def test_an_exit_payoff_that_is_never_paid_is_pointed_out():
    problem, _ = homing(hk.Choices([-1, 1]))
    with pytest.warns(UserWarning, match="`exit` is never paid") as said:
        problem.replace(exit=5.0)
    assert said[0].filename == __file__
