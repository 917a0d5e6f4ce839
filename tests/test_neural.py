import contextlib
import functools
import logging
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import assert_accurate, window_points

import hjbkit as hk
from hjbkit.model.space import State
from hjbkit.neural.checkpoint import Checkpoint

LINE = np.linspace(0, 1, 201)


@functools.cache
def three_peaks():
    return hk.solve(hk.gallery.get("three-peaks").problem, hk.Neural())


def test_three_peaks_finds_the_true_value():
    solution, exact = three_peaks(), hk.gallery.get("three-peaks").exact_value
    assert np.abs(solution.value(LINE) - exact(LINE)).max() <= 0.02
    assert_accurate(solution, exact, 0.03)
    assert solution.report.verified
    assert np.mean(np.abs(solution.value(LINE) - exact(LINE)) <= 3 * solution.error(LINE)) > 0.8
    x = [0.1, 0.3, 0.7, 0.9]
    np.testing.assert_array_equal(solution.policy(x), [-1, 1, -1, 1])
    np.testing.assert_array_equal(jax.jit(solution.policy)(jnp.array(x)), [-1, 1, -1, 1])


def test_a_checkpoint_of_version_1_still_resumes():
    solver = hk.Neural(network=eqx.nn.MLP(1, "scalar", 4, 1, jax.nn.silu, key=jax.random.key(0)))
    with jax.enable_x64(True):
        training = solver._training(hk.gallery.get("brownian-income").problem.model)
        progress = Checkpoint(Path(__file__).parent / "files/checkpoint-v1.nc", training).resume()
        value = training.critic(progress).value(State.of(np.array([[-1.0, 1.0]])))
    assert progress.schedule.is_over
    np.testing.assert_allclose(value, [-0.9, 1.1], atol=0.05)


def test_interrupted_run_resumes_to_the_very_same_network(tmp_path, caplog):
    problem, path = three_peaks().problem, tmp_path / "training.nc"

    def interrupt(record):
        if record.getMessage().startswith("stage 7"):
            raise KeyboardInterrupt
        return True

    log = logging.getLogger("hjbkit")
    caplog.set_level(logging.INFO, "hjbkit")
    log.addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            hk.solve(problem, hk.Neural(checkpoint=path))
    finally:
        log.removeFilter(interrupt)
    kept = path.read_bytes()
    for other, seed in ((problem, 1), (problem.replace(gamma=0.6), 0)):
        with pytest.raises(hk.ProblemError, match="no checkpoint of this problem"):
            hk.solve(other, hk.Neural(seed=seed, checkpoint=path))
    with contextlib.suppress(hk.AccuracyError):  # a hurried run must not spoil the file
        hk.solve(problem, hk.Neural(checkpoint=path, seconds=1e-6))
    assert path.read_bytes() == kept
    caplog.clear()
    np.testing.assert_array_equal(hk.solve(problem, hk.Neural(checkpoint=path)).value(LINE), three_peaks().value(LINE))
    assert "round 16," not in caplog.text


def test_spent_budget_raises_with_the_best_solution():
    with pytest.raises(hk.AccuracyError, match="more `seconds`") as caught:
        hk.solve(three_peaks().problem, hk.Neural(seconds=1e-6))
    solution = caught.value.solution
    assert solution.report.verified is False
    assert "cut short" in solution.report.method
    assert_accurate(solution, hk.gallery.get("three-peaks").exact_value, np.inf)


def test_file_needs_the_problem_only_for_the_policy(tmp_path):
    solution, path = three_peaks(), tmp_path / "network.nc"
    solution.save(path)
    bare = hk.load(path)
    assert bare.report == solution.report
    for query in ("value", "gradient", "error"):
        np.testing.assert_array_equal(getattr(bare, query)(LINE), getattr(solution, query)(LINE))
    assert len(bare.plot().axes) == 1
    assert set(bare.to_xarray()) == {"value", "error"}
    with pytest.raises(hk.ProblemError, match="need the model's code"):
        bare.policy(0.3)
    np.testing.assert_array_equal(hk.load(path, solution.problem).policy(LINE), solution.policy(LINE))


def test_ten_dimensions_by_default():
    case = hk.gallery.get("log-cosh", dim=10)
    solution, x = hk.solve(case.problem), window_points(case.problem, 64)
    assert_accurate(solution, case.exact_value, 0.005)
    best = np.stack([(case.exact_value(x - move) - case.exact_value(x + move)) / 2e-5 for move in 1e-5 * np.eye(10)], 1)
    assert np.linalg.norm(solution.policy(x) - best) <= 0.03 * np.linalg.norm(best)
    assert solution.to_xarray().policy.shape == (1024, 10)
    labels = [axes.get_ylabel() for axes in solution.plot("policy", at={"x1": 0.5}).axes]
    assert labels == ["x3", "x3", "u[1]", "u[2]"]
    plt.close("all")


def test_agrees_with_the_grid_on_stopping_regimes_and_a_horizon():
    problem = hk.gallery.get("american-put").problem.replace(
        diffusion=lambda x, regime: (0.15 + 0.25 * regime) * x, regimes=[[-1, 1], [2, -2]]
    )
    solution, grid = hk.solve(problem, hk.Neural()), hk.solve(problem)
    for when in ({"regime": 0}, {"regime": 1}, {"regime": 1, "t": 0.7}):
        assert_accurate(solution, functools.partial(grid.value, **when), 0.01, **when)
    np.testing.assert_array_equal(solution.should_stop([15, 25, 38, 45]), [True, True, False, False])


def test_own_network_evaluates_a_policy_between_a_wall_and_an_exit(tmp_path):
    problem = hk.Problem(
        states=[hk.Axis("angle", -np.pi, np.pi, ends="periodic"), hk.Axis("depth", 0, 1, ends=("reflect", "exit"))],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: (2.0, u),
        diffusion=(0.0, 0.5),
        objective=hk.Minimize(running=lambda x, u: u**2 + x[1], exit=lambda x: jnp.cos(x[0]), discount_rate=1),
    )

    def policy(x):
        return jnp.sin(x[0])

    def network(activation=jax.nn.silu, inputs=3):
        return eqx.nn.MLP(inputs, 1, 32, 2, activation, key=jax.random.key(0))

    with pytest.raises(hk.ProblemError, match="maps 3 inputs"):
        hk.evaluate(problem, policy, hk.Neural(network=network(inputs=2)))
    solution, x = hk.evaluate(problem, policy, hk.Neural(network=network())), window_points(problem, 16)
    assert_accurate(solution, hk.evaluate(problem, policy).value, 0.01)
    solution.save(tmp_path / "own.nc")
    np.testing.assert_array_equal(hk.load(tmp_path / "own.nc", network=network()).value(x), solution.value(x))
    for wrong in (None, network(jnp.tanh)):
        with pytest.raises(hk.ProblemError, match="network"):
            hk.load(tmp_path / "own.nc", network=wrong)


def test_bad_settings():
    for settings in ({"seed": -1}, {"seconds": 0}, {"checkpoint": 3}, {"second": 3}):
        with pytest.raises(hk.ProblemError, match=next(iter(settings))):
            hk.Neural(**settings)
