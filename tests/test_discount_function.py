"""`discount_rate` as a model function, in every verb."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_accurate, solved
from scipy import integrate, stats

import hjbkit as hk

BOND = hk.gallery.get("vasicek-bond")


def walker(**objective):
    """It walks at unit speed to the door at 0, where the discount rate 1 + x is least."""
    return hk.Problem(
        states=[hk.Axis("x", 0, 2, ("exit", "reflect"))],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: u,
        objective=hk.Maximize(**{"exit": 1.0, "discount_rate": lambda x: 1 + x[0]} | objective),
    )


def to_the_door(x):
    return np.exp(-x - x**2 / 2)


def test_vasicek_bond():
    assert BOND.exact_value([-0.05, 0.03, 0.15]) == pytest.approx([1.112990, 0.864333, 0.591514], abs=1e-6)
    solution = solved("vasicek-bond")
    assert_accurate(solution, BOND.exact_value, 1e-5)
    assert_accurate(solution, lambda x: BOND.exact_value(x, 3.0), 1e-4, t=3.0)
    assert np.abs(solution.residual([-0.04, 0.0, 0.1], 2.0)).max() < 1e-3


def test_the_bond_is_earned_verified_and_lognormal():
    solution = solved("vasicek-bond")
    returns = hk.simulate(BOND.problem, None, -0.05, paths=4000, record=False).returns
    assert returns.mean() == pytest.approx(1.112990, abs=4 * returns.std() / np.sqrt(4000))
    assert hk.verify(solution).gap < 2e-3
    variance = integrate.quad(lambda s: (0.02 * np.expm1(-0.2 * s) / 0.2) ** 2, 0, 5)[0]
    law = stats.lognorm(np.sqrt(variance), scale=1.112990 * np.exp(-variance / 2))
    levels = np.array([0.05, 0.5, 0.95])
    assert hk.return_distribution(solution).quantile(-0.05, levels) == pytest.approx(law.ppf(levels), abs=3e-3)


def test_a_perpetuity_sums_the_bonds():
    consol = BOND.problem.replace(horizon=None, final=None, running=1.0)

    def exact(x):
        t = np.linspace(0, 1200, 24001)[:, None]
        return integrate.simpson(BOND.exact_value(x, 5 - t), x=t[:, 0], axis=0)

    x = np.linspace(-0.05, 0.15, 5)
    assert hk.solve(consol).value(x) == pytest.approx(exact(x), rel=1e-4)
    with pytest.raises(hk.ProblemError, match="no finite value"):
        hk.solve(consol.replace(discount_rate=lambda x: x[0] - 0.04))


@pytest.mark.parametrize("scheme", ["semi-lagrangian", "upwind"])
def test_both_schemes_integrate_the_rate_along_the_path(scheme):
    assert_accurate(hk.solve(walker(), hk.Grid(scheme=scheme)), lambda x: to_the_door(x[:, 0]), 1e-4)


def test_simulation_keeps_its_fourth_order():
    problem = walker(exit=0.0, running=lambda x: x[0], discount_rate=lambda x: jnp.sin(3 * x[0]))
    exact = integrate.quad(lambda x: x * np.exp((np.cos(3 * 1.6) - np.cos(3 * x)) / 3), 0, 1.6)[0]
    coarse, fine = (abs(hk.simulate(problem, -1, 1.6, dt=dt).returns[0] - exact) for dt in (0.2, 0.05))
    assert fine < 1e-6 and coarse > 150 * fine


def test_the_control_may_set_the_rate():
    """Earning u at the hazard 1 + u² is worth u / (1 + u²), which is best at u = 1."""
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "reflect")],
        controls=hk.Box(0, 3),
        objective=hk.Maximize(running=lambda x, u: u, discount_rate=lambda x, u: 1 + u**2),
    )
    solution = hk.solve(problem)
    assert (solution.value(0.5), solution.policy(0.5)) == pytest.approx((0.5, 1), abs=1e-4)
    assert solution.residual(0.5) == pytest.approx(0, abs=1e-6)
    assert hk.evaluate(problem, 2.0).value(0.5) == pytest.approx(0.4)
    assert hk.simulate(problem, 2.0, 0.5).returns == pytest.approx([0.4], abs=1e-6)


def test_a_lottery_is_discounted_along_the_way():
    solution = hk.solve(walker(exit=lambda x, quantile: 2 * quantile))
    assert hk.return_distribution(solution).quantile(1.0, 0.9) == pytest.approx(1.8 * to_the_door(1.0), abs=2e-3)


def test_files_sweeps_and_environments_know_the_function(tmp_path):
    problem = walker()
    hk.solve(problem).save(tmp_path / "a.nc")
    assert hk.load(tmp_path / "a.nc", problem).residual(1.0) == pytest.approx(0, abs=1e-3)
    with pytest.raises(hk.ProblemError, match="`discount_rate`"):
        hk.load(tmp_path / "a.nc", walker(discount_rate=lambda x: 1 + 2 * x[0]))
    (missed,) = hk.sweep([problem], hk.Grid(points=5, tol=1e-12))
    assert "discount_rate=a function" in str(missed)
    env = hk.make_env(walker(running=1.0), frequency=4)
    env.reset(options={"state": 1.0})
    assert env.step(0)[1] == pytest.approx(0.25)


@pytest.mark.slow
def test_a_network_prices_the_bond():
    assert_accurate(hk.solve(BOND.problem, hk.Neural()), BOND.exact_value, 1e-2)


@pytest.mark.parametrize("controls", [hk.Box(-1, 1), hk.Choices([-1, 1])])
def test_a_rate_may_vanish_between_the_nodes(controls):
    def distance(x):
        return jnp.abs(x[0] - 0.3137)

    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        controls=controls,
        drift=lambda x, u: u,
        objective=hk.Minimize(running=distance, discount_rate=distance),
    )
    assert_accurate(hk.solve(problem), lambda x: -np.expm1(-((x[:, 0] - 0.3137) ** 2) / 2))
    constant = hk.solve(problem.replace(discount_rate=lambda x: 0.01))
    assert constant.value(0.3137) == pytest.approx(0, abs=1e-6)


def test_a_rate_may_be_negative_in_the_padding_alone():
    problem = hk.Problem(
        states=[hk.Axis("x", 0.1, 1)],
        drift=lambda x: 0.5 - x,
        objective=hk.Maximize(running=1.0, discount_rate=lambda x: x[0]),
    )
    exact = integrate.quad(lambda t: np.exp(-t / 2 - 0.4 * np.expm1(-t)), 0, np.inf)[0]
    assert hk.solve(problem).value([0.5, 0.1]) == pytest.approx([2, exact], abs=1e-4)
