import jax.numpy as jnp
import numpy as np
import pytest
from conftest import solved
from scipy import linalg, stats

import hjbkit as hk

NOTHING = hk.Maximize(discount_rate=1)


def law(states, **motion):
    return hk.stationary_distribution(
        hk.solve(hk.Problem(states=states, objective=NOTHING, **motion), hk.Grid(points=9))
    )


def test_law_reaches_past_the_window():
    found, x = law([hk.Axis("x", -0.5, 1)], drift=lambda x: -x, diffusion=1.0), np.linspace(-0.5, 1, 7)
    assert found.density(x) == pytest.approx(stats.norm.pdf(x, 0, np.sqrt(0.5)), rel=1e-3)
    assert found.expect(lambda x: jnp.array([x[0], x[0] ** 2, x[0] ** 4])) == pytest.approx([0, 0.5, 0.75], abs=1e-3)


def test_density_on_a_log_axis_is_per_unit_of_the_state():
    found = law([hk.Axis("x", 0.2, 4, scale="log")], drift=lambda x: x * (1 - x), diffusion=lambda x: 0.5 * x)
    assert found.density([0.3, 1, 2]) == pytest.approx(stats.gamma.pdf([0.3, 1, 2], 7, scale=1 / 8), rel=1e-3)


def test_walls_and_regimes():
    found = law([hk.Axis("x", 0, 1, "reflect")], drift=-1.0, diffusion=1.0, regimes=[[-1, 1], [3, -3]])
    x = np.array([0, 0.5, 1])
    assert found.density(x, regime=1) == pytest.approx(0.25 * 2 * np.exp(-2 * x) / -np.expm1(-2), rel=2e-3)


def test_oscillator_with_noise_on_the_speed_alone():
    found = law([hk.Axis("x", -2, 2), hk.Axis("v", -2, 2)], drift=lambda x: (x[1], -x[0] - x[1]), diffusion=(0, 1))
    covariance = linalg.solve_continuous_lyapunov([[0, 1], [-1, -1]], -np.diag([0, 1]))
    assert found.expect(lambda x: jnp.outer(x, x)) == pytest.approx(covariance, abs=0.005)
    assert found.density([0.3, 0]) == pytest.approx(stats.multivariate_normal(cov=covariance).pdf([0.3, 0]), rel=0.01)


def test_law_that_loses_some_paths_is_refused():
    with pytest.raises(hk.ProblemError, match="process ends"):
        law([hk.Axis("x", -1, 2, "exit")], drift=lambda x: x * (1 - x))


def test_households_with_diffusing_income_spend_what_they_earn():
    problem = hk.Problem(
        states=[hk.Axis("assets", 0, 30, "constrain"), hk.Axis("income", 0.5, 1.5, "reflect")],
        controls=hk.Box(0, np.inf),
        drift=lambda x, u: (x[1] + 0.03 * x[0] - u, 0.3 * (1 - x[1])),
        diffusion=(0, 0.2),
        objective=hk.Maximize(running=lambda x, u: -1 / u, discount_rate=0.05),
    )
    found = hk.stationary_distribution(hk.solve(problem, hk.Grid(points=49)))
    assert found.expect(lambda x, u: u - 0.03 * x[0]) == pytest.approx(1, abs=1e-3)


def test_households_agree_with_simulation():
    solution = solved("huggett")
    found = hk.stationary_distribution(solution)
    paths = hk.simulate(solution.problem, solution.policy, 0.0, paths=2000, duration=600)
    assets = paths.states[:, -1, 0]
    assert found.expect(lambda x, regime: regime) == pytest.approx(0.4)
    assert found.expect(lambda x: x[0]) == pytest.approx(assets.mean(), abs=4 * assets.std() / np.sqrt(2000))
    assert found.expect(lambda x: x[0] < -0.0199) == pytest.approx(np.mean(assets < -0.0199), abs=0.04)
    assert found.expect(lambda x, u: u - 0.03 * x[0]) == pytest.approx(0.14, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("dividends", "process ends"), ("merton", "drifts off.*'wealth'"), ("american-put", "horizon")],
)
def test_no_long_run_law(name, message):
    with pytest.raises(hk.ProblemError, match=message):
        hk.stationary_distribution(solved(name))


def skiba():
    """Growth with a poverty trap. The steady states are 1.29753 and 4.31566, and 2.27834 divides them."""

    def output(capital):
        return jnp.maximum(0.4 * capital**0.3, 0.6 * jnp.maximum(capital - 2, 1e-12) ** 0.3)

    return hk.Problem(
        states=[hk.Axis("capital", 0.2, 10, ends="constrain")],
        controls=hk.Box(0, jnp.inf),
        drift=lambda x, u: output(x) - 0.05 * x - u,
        objective=hk.Maximize(running=lambda x, u: -1 / u, discount_rate=0.05),
    )


def test_several_laws_need_a_start():
    solution = hk.solve(skiba())
    with pytest.raises(hk.ProblemError, match="`start`"):
        hk.stationary_distribution(solution)
    for start, steady in ((2.2, 1.29753), (2.4, 4.31566)):
        found = hk.stationary_distribution(solution, start)
        assert found.expect(lambda x: x[0]) == pytest.approx(steady, abs=2e-3)
        assert found.error < 0.02


@pytest.mark.parametrize(
    "motion",
    [
        {"drift": lambda x: (x[1], x[0] - x[0] ** 3 - x[1])},
        {"drift": lambda x: -x, "diffusion": (0.5, 0.5), "regimes": np.zeros((2, 2))},
    ],
    ids=["two wells", "regimes that never switch"],
)
def test_several_laws_in_a_plane(motion):
    with pytest.raises(hk.ProblemError, match="`start`"):
        law([hk.Axis(name, -2, 2, "reflect") for name in "xv"], **motion)


def test_a_moment_is_infinite_just_where_the_tails_say_so():
    """The law is inverse gamma with shape 3.5 and scale 2.5."""
    found = law([hk.Axis("x", 0.1, 5, scale="log")], drift=lambda x: 1 - x, diffusion=lambda x: np.sqrt(0.8) * x)
    moments = found.expect(lambda x: jnp.array([1, 1, 1, 1, -1]) * x ** jnp.array([1, 2, 3, 4, 5]))
    assert moments[:3] == pytest.approx([1, 2.5 / 1.5, 2.5**2 / 0.75], rel=5e-3)
    assert moments[3:].tolist() == [np.inf, -np.inf]


def test_an_exponential_moment_may_be_infinite():
    found = law([hk.Axis("x", 0, 5, ("reflect", "open"))], drift=-0.5, diffusion=1.0)
    assert found.expect(lambda x: 1e6 + jnp.exp(jnp.array([0.5, 1.1]) * x)) == pytest.approx(
        [1e6 + 2, np.inf], abs=0.01
    )
