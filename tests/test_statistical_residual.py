import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaincc, ndtr
from scipy import stats

import hjbkit as hk

INCOME, DUFRESNE = (hk.gallery.get(name).problem for name in ("brownian-income", "dufresne"))
X, STD = np.array([0.5, 1.0]), np.sqrt(0.125)
Z = np.array([[0.4], [0.9], [1.3]])


def normal(s, z):
    return ndtr((z - s[0]) / s[1])


def test_true_law_leaves_nothing_and_its_parts_are_the_diffusivities():
    found = hk.statistical_residual(INCOME, None, lambda x: (x[0] + 0.1, STD), normal, X, Z)
    score = (Z - X - 0.1) / STD
    np.testing.assert_allclose([found.total, found.spatial], 0, atol=1e-12)
    np.testing.assert_allclose(found.statistical, -0.125 * score * stats.norm.pdf(score) / STD**2)


def test_split_depends_on_the_statistics_and_the_total_does_not():
    plain, logged = (
        hk.statistical_residual(
            DUFRESNE, None, statistic, lambda s, z, scale=scale: gammaincc(4.125, scale(s[0]) / z), X, Z
        )
        for statistic, scale in ((lambda x: x, lambda s: 3.125 * s), (jnp.log, lambda s: 3.125 * jnp.exp(s)))
    )
    np.testing.assert_allclose([plain.total, logged.total, plain.spatial], 0, atol=1e-9)
    np.testing.assert_allclose(logged.spatial + logged.statistical, plain.statistical)
    assert np.abs(logged.spatial).min() > 1e-3


def test_switches_of_regime():
    def beta(s, z):  # Beta(2, 1) in regime 1, and Beta(1, 2) in regime 0
        return jnp.where(s[0] > 0, z**2, 2 * z - z**2)

    problem = hk.gallery.get("on-off").problem
    right, wrong = (
        hk.statistical_residual(
            problem.replace(regimes=[[-1, 1], [rate, -rate]]),
            None,
            lambda x, regime: regime,
            beta,
            0.5,
            0.3,
            regime=[0, 1],
        ).total
        for rate in (1, 2)
    )
    np.testing.assert_allclose([*right, wrong[0]], 0, atol=1e-12)
    assert wrong[1] == pytest.approx(2 * 0.3 * 0.7)


def test_time_costs_and_a_policy():
    problem = hk.Problem(
        states=[hk.Axis("x", -2, 2)],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: u,
        diffusion=0.5,
        objective=hk.Minimize(running=lambda x, u: u**2, final=lambda x: x[0], horizon=1),
    )

    def statistics(x, t):
        return x[0] + (0.3 + 0.09) * (1 - t), 0.5 * jnp.sqrt(1 - t)

    right, wrong = (hk.statistical_residual(problem, u, statistics, normal, X, Z, t=0.4).total for u in (0.3, 0.6))
    assert np.abs(right).max() < 1e-12
    assert np.abs(wrong).max() > 0.1


@pytest.mark.parametrize("strategy", ["quantile", "categorical"])
def test_residual_vanishes_as_the_statistics_multiply(strategy):
    def size(n):
        support = np.linspace(-1, 3, n)
        if strategy == "quantile":
            parts = (lambda x: x + 0.1 + STD * stats.norm.ppf((np.arange(n) + 0.5) / n), hk.quantile_imputation())
        else:
            parts = (lambda x: jax.nn.softmax(-4 * (support - x - 0.1) ** 2), hk.categorical_imputation(support))
        found = hk.statistical_residual(INCOME, None, *parts, X, Z)
        assert strategy == "quantile" or np.abs(found.statistical).max() < 1e-12
        return np.abs(found.total).mean()

    assert size(128) < size(16) / 5


def test_gradient_descent_finds_the_law():
    def loss(weights):
        found = hk.statistical_residual(INCOME, None, lambda x: (x[0] + weights[0], weights[1]), normal, X, Z)
        return jnp.mean(found.total**2)

    weights, slope = jnp.array([0.0, 0.45]), jax.jit(jax.grad(loss))
    for _ in range(400):
        weights -= 0.1 * slope(weights)
    assert weights == pytest.approx([0.1, STD], abs=1e-3)


def test_bad_input():
    with pytest.raises(hk.ProblemError, match="must give one number"):
        hk.statistical_residual(INCOME, None, lambda x: (x[0], 1.0), lambda s, z: s, X, Z)
    with pytest.raises(hk.ProblemError, match="NaN at income="):
        hk.statistical_residual(INCOME, None, lambda x: (jnp.sqrt(-x[0]), 1.0), normal, X, Z)
    with pytest.raises(hk.ProblemError, match="rising order"):
        hk.categorical_imputation([1, 0])
