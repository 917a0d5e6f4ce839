import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import solved, window_points
from jax.scipy.special import ndtri
from scipy import linalg, stats

import hjbkit as hk
from hjbkit.papers.wiltzer2022.experiments import quantile_system

LEVELS = (np.arange(1000)[:, None] + 0.5) / 1000


@functools.cache
def returns_of(name):
    return hk.return_distribution(solved(name))


def distance(returns, x, quantiles, **when):
    """Wasserstein's, on average, per average standard deviation. `quantiles` has the shape (levels, states)."""
    return np.abs(returns.quantile(x, LEVELS, **when) - quantiles).mean() / quantiles.std(axis=0).mean()


@pytest.mark.parametrize("name", ["two-lotteries", "brownian-income", "dufresne", "first-passage", "on-off"])
def test_known_law(name):
    returns, x, regime = returns_of(name), window_points(solved(name).problem, 64), int(name == "on-off")
    law = hk.gallery.get(name).exact_returns(x, regime)
    error, spread = distance(returns, x, law.ppf(LEVELS), regime=regime), law.std().mean()
    assert error < min(0.005, 3 * returns.report.error)
    assert np.abs(returns.cvar(x, 0.05, regime=regime) - law.ppf(0.05 * LEVELS).mean(axis=0)).mean() < 0.02 * spread
    assert np.abs(returns.std(x, regime=regime) - law.std()).mean() < 0.005 * spread
    assert np.abs(returns.cdf(x, law.ppf(0.3), regime=regime) - 0.3).mean() < 0.005
    assert np.abs(returns.mean(x, regime=regime) - law.mean()).max() < 1e-3 * spread
    quantiles = returns.quantile(x, [[1e-9], *LEVELS, [1 - 1e-9]], regime=regime)
    assert np.diff(quantiles, axis=0).min() >= -1e-12
    if name in ("first-passage", "on-off"):
        assert 0 <= quantiles.min() <= quantiles.max() <= 1


@pytest.mark.parametrize(
    ("name", "x", "quantiles"),
    [
        ("brownian-income", 1, [0.518456, 1.1, 1.681544]),
        ("dufresne", 1, [0.394006, 0.823043, 2.171342]),
        ("on-off", 0.5, [0.125687, 0.538469, 0.912517]),
    ],
)
def test_gallery_laws_give_the_published_quantiles(name, x, quantiles):
    assert hk.gallery.get(name).exact_returns(x, 1).ppf([0.05, 0.5, 0.95]) == pytest.approx(quantiles, abs=2e-6)


def test_atom_keeps_its_mass():
    case = hk.gallery.get("first-passage", drift=0.5)
    returns, x = hk.return_distribution(hk.solve(case.problem)), np.linspace(0.1, 3, 30)
    law = case.exact_returns(x)
    assert case.exact_returns(1).cdf(0) == pytest.approx(0.632121, abs=1e-6)
    assert np.abs(returns.cdf(x, 0.01 * law.std()) - law.cdf(0.01 * law.std())).max() < 0.02
    assert distance(returns, x, law.ppf(LEVELS)) < 0.005


def test_law_jumps_with_the_policy():
    returns, x = returns_of("two-lotteries"), np.linspace(0.2, 0.225, 501)
    left = returns.solution.policy(x) < 0
    wrong = np.abs(returns.std(x) - np.where(left, 0.3**x, np.sqrt(2) * 0.3 ** (1 - x))) > 2e-3
    assert left.any() and not left.all()
    assert np.abs(returns.std(x)[:, None] - np.c_[0.3**x, np.sqrt(2) * 0.3 ** (1 - x)]).min(axis=1).max() < 2e-3
    assert wrong.sum() <= 6


def test_discrete_lottery_that_a_deadline_may_cut_off():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "exit")],
        drift=1.0,
        objective=hk.Maximize(exit=lambda x, quantile: jnp.where(quantile < 0.02, -10, 1), horizon=1),
    )
    returns = hk.return_distribution(hk.solve(problem, hk.Grid(points=65)), tol=0.5)
    assert returns.mean(0.9, t=0.2) == pytest.approx(0.78, abs=1e-6)
    assert returns.cdf(0.9, [-10.01, 0, 1], t=0.2) == pytest.approx([0, 0.02, 1], abs=0.003)
    assert returns.cvar(0.9, 0.05, t=0.2) == pytest.approx(-3.4, abs=0.03)
    spread = returns.std(np.linspace(0.45, 0.6, 100), t=0.53)
    assert set(np.round(spread, 1)) == {0, 1.5}


def test_noise_of_size_zero_is_a_point_mass():
    returns = hk.return_distribution(hk.solve(solved("brownian-income").problem.replace(diffusion=0.0)), tol=0.01)
    assert returns.quantile(1, [0.01, 0.99]) == pytest.approx(1.1, abs=1e-4)


def test_noise_that_comes_later_carries_paths_far_out():
    problem = solved("brownian-income").problem.replace(
        drift=lambda x: -x, diffusion=lambda x, t: 4 * jnp.exp(-((t - 2) ** 2) * 4), horizon=4, discount_rate=0
    )
    t = np.linspace(0, 4, 2001)
    std = np.sqrt(np.trapezoid((4 * np.exp(-4 * (t - 2) ** 2) * (1 - np.exp(t - 4))) ** 2, t))
    returns = hk.return_distribution(hk.solve(problem), tol=0.03)
    assert distance(returns, [0.0], stats.norm(0, std).ppf(LEVELS)) < 0.03


def test_atoms_of_a_breakdown_stay_put_on_both_sides_of_a_divide():
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, ends="exit")],
        drift=lambda x, regime: jnp.where(x > 0.13, 1, -1) * (regime == 0),
        regimes=[[-0.5, 0.5], [0, 0]],
        objective=hk.Maximize(exit=lambda x: jnp.where(x > 0, 5, -2), discount_rate=0.1),
    )
    returns, prize, broken = hk.return_distribution(hk.solve(problem)), 5 * np.exp(-0.05), 1 - np.exp(-0.25)
    assert returns.cdf(0.5, [-0.02, 0.02, prize - 0.02, prize + 0.02]) == pytest.approx(
        [0, broken, broken, 1], abs=0.03
    )
    assert returns.quantile(0.1, 0.999) == pytest.approx(0, abs=0.02)


def test_weak_discount():
    problem = solved("brownian-income").problem.replace(drift=lambda x: -x, discount_rate=0.001)
    law = stats.norm(0, 0.5 / 1.001 / np.sqrt(0.002))
    assert distance(hk.return_distribution(hk.solve(problem)), [0.0], law.ppf(LEVELS)) < 0.01


def test_certain_return_is_a_point_mass():
    returns, x = returns_of("three-peaks"), np.linspace(0, 1, 11)
    value = returns.solution.value(x)
    np.testing.assert_array_equal(returns.quantile(x, [[0.01], [0.99]]), [value, value])
    np.testing.assert_array_equal([returns.std(x), returns.cdf(x, value - 1e-9), returns.cdf(x, value) - 1], 0)


def test_stopping_agrees_with_the_law_of_the_stopping_time():
    returns, x = hk.return_distribution(solved("perpetual-put"), tol=0.02), np.array([33, 40, 60.0])
    discount = hk.gallery.get("first-passage", drift=0.2).exact_returns(np.log(x / 30) / 0.2)
    assert distance(returns, x, 10 * discount.ppf(LEVELS) ** (0.06 / 0.5)) < 0.02
    assert returns.quantile(29, [0.01, 0.99]) == pytest.approx(11, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "x", "dt", "duration"), [("dividends", [1.0], 0.02, 60), ("noisy-pendulum", [0.0, 0.0], 0.025, 15)]
)
def test_agrees_with_simulation(name, x, dt, duration):
    solution = solved(name)
    paths = hk.simulate(solution.problem, solution.policy, x, paths=20_000, dt=dt, duration=duration, record=False)
    assert distance(returns_of(name), [x], np.quantile(paths.returns, LEVELS)) < 0.02


def test_cost_with_a_horizon_correlated_noise_and_a_given_policy():
    noise = np.array([[0.3, 0.1, 0.2], [0.0, 0.4, 0.1]])
    problem = hk.Problem(
        states=[hk.Axis("a", -1, 1), hk.Axis("b", -1, 1)],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: (u, 0.0),
        diffusion=noise,
        objective=hk.Minimize(running=lambda x: x[0], final=lambda x: x[1], horizon=2),
    )
    returns = hk.return_distribution(hk.evaluate(problem, 0.5), tol=0.02)
    (aa, ab), (_, bb) = noise @ noise.T
    for t, left in ((0, 2), (1.3, 0.7)):
        law = stats.norm(0.2 * left + left**2 / 4 - 0.5, np.sqrt(aa * left**3 / 3 + ab * left**2 + bb * left))
        assert distance(returns, [[0.2, -0.5]], law.ppf(LEVELS), t=t) < 0.01
        assert returns.cvar([0.2, -0.5], 0.05, t) == pytest.approx(law.ppf(1 - 0.05 * LEVELS).mean(), abs=0.02)
    assert returns.std([0.2, -0.5], t=2) == 0


def test_random_exit_payoff_behind_noise_and_a_wall():
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, ends=("reflect", "exit"))],
        diffusion=1.0,
        objective=hk.Minimize(running=1.0, exit=lambda x, quantile: -jnp.log1p(-quantile), discount_rate=0),
    )
    returns = hk.return_distribution(hk.solve(problem))
    # From the wall, the time to the exit is a sum of exponential times with these means.
    means = np.append(8 / (np.pi * np.arange(1, 200, 2)) ** 2, 1)
    drawn = np.random.default_rng(0).exponential(size=(200_000, len(means))) @ means + 2 - means.sum()
    assert distance(returns, [0.0], np.quantile(drawn, LEVELS)) < 0.01
    assert distance(returns, [1.0], stats.expon.ppf(LEVELS)) < 0.005


def test_network_in_ten_dimensions():
    case, units = hk.gallery.get("lqg", dim=10), np.eye(10)
    motion, noise = 0.1 * units + 0.5 * np.eye(10, k=1) - 0.3 * np.eye(10, k=-1), case.problem.diffusion
    quadratic = linalg.solve_continuous_are(motion - units / 4, units, units, units)
    constant = 2 * np.trace(noise.T @ quadratic @ noise)
    solution = hk.Solution.from_function(case.problem, lambda x: x @ quadratic @ x + constant)
    returns, x = hk.return_distribution(solution), window_points(case.problem, 2)
    paths = hk.simulate(case.problem, lambda x: -quadratic @ x, x, paths=8000, dt=0.01, duration=14, record=False)
    assert distance(returns, x, np.quantile(paths.returns, LEVELS[:, 0], axis=1)) < 0.05
    assert np.diff(returns.quantile(window_points(case.problem), LEVELS[::20]), axis=0).min() > 0


class TestRepresentations:
    @pytest.mark.parametrize(("form", "sizes"), [(hk.Quantiles, (4, 8, 16)), (hk.Categorical, (21, 61, 181))])
    def test_error_falls_with_the_size_and_is_reported(self, form, sizes):
        x, errors = np.linspace(-2, 2, 33), []
        for size in sizes:
            returns = hk.return_distribution(solved("brownian-income"), form(size))
            errors.append(distance(returns, x, stats.norm(x + 0.1, np.sqrt(0.125)).ppf(LEVELS)))
            assert errors[-1] < 2 * returns.report.error < 10 * errors[-1]
            assert returns.mean(x) == pytest.approx(x + 0.1, abs=1e-4)
        assert errors[0] > 2 * errors[1] > 4 * errors[2]

    def test_support_must_hold_the_mass(self):
        returns = hk.return_distribution(solved("on-off"), hk.Categorical(11, 0, 1))
        assert set(np.round(10 * returns.sample(0.5, 200), 9)) <= set(range(11))
        with pytest.raises(hk.ProblemError, match="cuts off up to"):
            hk.return_distribution(solved("on-off"), hk.Categorical(11, 0, 0.8))


def test_queries_broadcast_sample_and_trace():
    returns = returns_of("dufresne")
    assert returns.quantile([1, 2, 3], [[0.1], [0.9]]).shape == (2, 3)
    drawn = returns.sample([1, 2], 5000, seed=1)
    assert stats.kstest(drawn[1], hk.gallery.get("dufresne").exact_returns(2).cdf).pvalue > 0.01
    assert abs(np.corrcoef(drawn)[0, 1]) < 0.05
    traced = jax.jit(lambda x: returns.cvar(x, 0.05))(jnp.array([1.0, 9.0]))
    np.testing.assert_allclose(traced, [returns.cvar(1, 0.05), np.nan], rtol=1e-5)
    np.testing.assert_allclose(
        jax.jit(lambda z: returns.cdf(1, z))(jnp.array([-np.inf, 0.823043])), [0, 0.5], atol=0.002
    )
    assert returns.std([]).shape == returns.residual([]).shape == (0,)
    many = np.geomspace(0.2, 5, 20_000)
    np.testing.assert_allclose(returns.quantile(many, 0.5)[::4999], returns.quantile(many[::4999], 0.5))


@pytest.mark.parametrize("name", ["three-peaks", "two-lotteries", "noisy-pendulum"])
def test_file_and_figure(name, tmp_path):
    returns = returns_of(name)
    returns.save(tmp_path / "returns.nc")
    loaded, x = hk.load(tmp_path / "returns.nc"), window_points(returns.solution.problem, 16)
    assert (loaded.report, loaded.representation) == (returns.report, returns.representation)
    np.testing.assert_array_equal(loaded.quantile(x, 0.1), returns.quantile(x, 0.1))
    np.testing.assert_array_equal(loaded.error(x), returns.error(x))
    at = {axis.name: place for axis, place in zip(returns.solution.problem.states, x[0], strict=True)}
    density = next(axes for axes in loaded.plot(at=at).axes if axes.get_ylabel() == "density")
    assert density.lines[-1].get_xdata()[0] == pytest.approx(returns.cvar(x[0], 0.05))
    plt.close("all")


def test_files_of_version_1_still_open():
    folder = Path(__file__).parent / "files"
    assert hk.load(folder / "on-off-returns-v1.nc").quantile(0.5, 0.5, regime=1) == pytest.approx(0.538469, abs=0.003)
    assert hk.load(folder / "point-mass-v1.nc").quantile(0.1, 0.3) == pytest.approx(0.5**0.1, abs=2e-3)
    both = hk.load(folder / "networks-v1.nc")
    assert both.solution.value([0.5, 0, 0, 0, 0]) == pytest.approx(0.6, abs=0.02)
    assert both.quantile([0.5, 0, 0, 0, 0], 0.95) == pytest.approx(1.181544, abs=0.03)


def test_slides_quantile_system_is_exact_without_noise_and_collapses_with_it():
    *_, without, with_noise = (line.split("|")[2:4] for line in quantile_system().table.splitlines())
    assert max(map(float, [*without, with_noise[1]])) < 0.005
    assert float(with_noise[0]) > 0.5


def test_infinite_variance_is_reported_as_such():
    problem = hk.gallery.get("dufresne").problem.replace(diffusion=lambda x: 1.6 * x)
    returns = hk.return_distribution(hk.solve(problem), tol=0.05)
    assert returns.std(1) == np.inf
    assert returns.quantile(1, 0.5) == pytest.approx(
        stats.invgamma(1 + 2 / 1.6**2, scale=2 / 1.6**2).median(), rel=0.02
    )


def test_bad_input():
    returns = returns_of("on-off")
    for level in (0, 1, 95, np.nan):
        with pytest.raises(hk.ProblemError, match="strictly between 0 and 1"):
            returns.quantile(0.5, level)
    with pytest.raises(hk.ProblemError, match="outside the window"):
        returns.cdf(2, 0.5)
    with pytest.raises(hk.ProblemError, match=r"hk\.Quantiles"):
        hk.return_distribution(solved("on-off"), "quantiles")
    with pytest.raises(hk.AccuracyError, match="out of reach"):
        hk.return_distribution(solved("on-off"), hk.Quantiles(3), tol=1e-3)
    cauchy = solved("two-lotteries").problem.replace(
        exit=lambda x, quantile: 1 + ndtri(quantile) ** 2 + jnp.tan(np.pi * (quantile - 0.5))
    )
    with pytest.raises(hk.ProblemError, match="no finite mean"):
        hk.return_distribution(hk.solve(cauchy, hk.Grid(points=17)))


@pytest.mark.parametrize("name", ["dufresne", "on-off"])
def test_own_residual_is_small_and_that_of_another_problem_is_not(name):
    returns, problem = returns_of(name), solved(name).problem
    x = window_points(problem, 8)
    other = hk.Solution(problem.replace(discount_rate=1.5), returns.solution.representation, returns.solution.report)
    wrong = hk.ReturnDistribution(other, returns.law, returns.representation, returns.report)
    assert returns.residual(x).mean() < 0.3 * wrong.residual(x).mean()
    assert returns.residual(x, [[0.5], [0.7]]).shape == (2, 8)
