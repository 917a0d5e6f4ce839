import jax
import numpy as np
import optax
import pytest

import hjbkit as hk
from hjbkit.model.space import State
from hjbkit.neural.residual_gradient import squared_residual, training_states
from hjbkit.papers.munos1999.experiments import generalised_solution


def papers_gradient(problem, inputs, outputs, x):
    """Section 3, with the bias as the last input weight. Also says which of its two rules applies."""
    log_gamma, extended = np.log(problem.objective.gamma), np.append(x, 1)
    sigma = 1 / (1 + np.exp(-inputs @ extended))
    bell = sigma * (1 - sigma)
    value, slope = outputs @ sigma, (outputs * bell) @ inputs[:, :-1]
    f = max((np.array(problem.drift(x, u)) for u in problem.controls.values), key=lambda f: slope @ f)
    by_output, by_input = sigma, np.outer(outputs * bell, extended)
    exit_payoff = float(problem.objective.exit(x))
    if abs(x[0]) == 1 and not -slope @ f / log_gamma > exit_payoff:
        return "boundary", (value - exit_payoff) * by_input, (value - exit_payoff) * by_output
    along = inputs[:, :-1] @ f
    mixed = (outputs * bell)[:, None] * (np.outer(along * (1 - 2 * sigma), extended) + np.append(f, 0))
    residual = value * log_gamma + slope @ f
    return ("interior", residual * (by_input * log_gamma + mixed), residual * (by_output * log_gamma + along * bell))


def test_gradient_is_the_papers_update_rule():
    problem, random, rules = hk.gallery.get("car-on-hill").problem, np.random.default_rng(0), set()
    with jax.enable_x64(True):
        critic = hk.ResidualGradient(hidden=7).blank(problem.model, random)
        gradient = jax.jit(jax.grad(squared_residual, allow_int=True))
        for position in [-1, 1, -1, 1, 1, 1, 0.3, -0.6]:
            x = np.array([position, random.uniform(-3, 3)])
            rule, *expected = papers_gradient(problem, *map(np.asarray, critic.weights), x)
            rules.add((abs(position) == 1, rule))
            for found, wanted in zip(gradient(critic, State.of(x[:, None])).weights, expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-12)
    assert rules == {(True, "boundary"), (True, "interior"), (False, "interior")}


def test_boundary_share():
    y = training_states(hk.gallery.get("three-peaks").problem.model, 0.3, 20000, np.random.default_rng(0)).y
    assert [np.mean(y == 0), np.mean(y == 1)] == pytest.approx([0.15, 0.15], abs=0.01)


def test_it_finds_the_false_solution_and_says_so(tmp_path):
    problem, x = hk.gallery.get("three-peaks").problem, np.linspace(0, 1, 201)
    solution = hk.solve(problem, hk.ResidualGradient())
    assert np.abs(solution.value(x) - generalised_solution([x])).max() < 0.05
    assert np.median(np.abs(solution.residual(x))) < 0.03
    assert solution.report.verified is False
    assert "FAILED" in str(solution.report)
    solution.save(tmp_path / "false.nc")
    np.testing.assert_array_equal(hk.load(tmp_path / "false.nc").value(x), solution.value(x))


def test_with_enough_noise_it_finds_the_value():
    problem, x = hk.gallery.get("three-peaks").problem.replace(diffusion=1.0), np.linspace(0, 1, 201)
    adam = optax.adam(optax.cosine_decay_schedule(2e-2, 5000, 0.01))
    solution = hk.solve(problem, hk.ResidualGradient(steps=5000, optimizer=adam, batch=64))
    assert np.abs(solution.value(x) - hk.solve(problem).value(x)).max() < 0.02


def test_divergence_and_bad_settings():
    with pytest.raises(hk.ConvergenceError, match="learning_rate"):
        hk.solve(hk.gallery.get("three-peaks").problem, hk.ResidualGradient(learning_rate=1e3))
    for settings in ({"hidden": 0}, {"boundary_share": 1.5}, {"optimizer": "adam"}, {"step": 3}):
        with pytest.raises(hk.ProblemError, match=next(iter(settings))):
            hk.ResidualGradient(**settings)
