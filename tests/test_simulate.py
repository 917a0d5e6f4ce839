import jax.numpy as jnp
import numpy as np
import pytest

import hjbkit as hk

GROWTH = hk.Problem(
    states=[hk.Axis("x", 0.5, 2, "exit")],
    drift=lambda x: x,
    objective=hk.Minimize(running=lambda x: x[0], exit=lambda x: 3 * x[0], discount_rate=0.5),
)


def walker(ends, **rest):
    objective = hk.Maximize(running=lambda x: x[0], discount_rate=1)
    return hk.Problem(
        states=[hk.Axis("x", 0, 1, ends)],
        controls=hk.Choices([-1, 0, 1]),
        drift=lambda x, u: u,
        objective=objective,
        **rest,
    )


def test_exit_is_located_inside_the_step_at_fourth_order():
    exact = 2 * (np.sqrt(2) - 1) + 6 / np.sqrt(2)
    runs = [hk.simulate(GROWTH, None, 1.0, dt=dt) for dt in (0.2, 0.05)]
    coarse, fine = (abs(run.returns[0] - exact) for run in runs)
    assert fine < 1e-6 and coarse > 100 * fine
    assert runs[1].end_time == pytest.approx([np.log(2)], abs=1e-7)
    assert runs[1].ended_by.tolist() == ["exit"]
    assert runs[1].states[0, -1, 0] == 2


def test_a_path_that_only_grazes_a_face_ends():
    problem = hk.Problem(
        states=[hk.Axis("height", -5, 0.4999, "exit"), hk.Axis("speed", -5, 5)],
        drift=lambda x: (x[1], -1),
        objective=hk.Maximize(exit=1, discount_rate=0),
    )
    assert hk.simulate(problem, None, [0, 1], dt=0.37).end_time == pytest.approx([1 - np.sqrt(2e-4)])


def test_target_ends_the_path_and_a_start_inside_it_pays_at_once():
    problem = walker("open", target=lambda x: 0.7 - x[0]).replace(running=None, exit=2)
    paths = hk.simulate(problem, 1, [0.2, 0.9], dt=0.13)
    assert paths.returns[:, 0] == pytest.approx([2 * np.exp(-0.5), 2])
    assert paths.ended_by.tolist() == [["target"], ["target"]]


def test_wall_holds_the_path_back():
    assert hk.simulate(walker("reflect"), 1, 0.25).returns == pytest.approx([1.25 - np.exp(-0.75)], abs=1e-5)


def test_constraint_is_kept_by_a_policy_that_stops_on_it_and_broken_by_one_that_does_not():
    careful = hk.simulate(walker("constrain"), lambda x: jnp.where(x[0] < 1, 1, 0), 0.25, dt=0.07)
    assert careful.returns == pytest.approx([1.25 - np.exp(-0.75)], abs=1e-5)
    careless = hk.simulate(walker("constrain"), 1, 0.25, dt=0.07)
    assert (careless.returns[0], careless.ended_by[0]) == (-np.inf, "constraint")
    assert careless.end_time == pytest.approx([0.75])


def test_obstacle_ends_the_path_with_an_infinite_loss():
    paths = hk.simulate(walker("open", obstacle=lambda x: jnp.abs(x[0] - 0.6) - 0.1), 1, 0.0)
    assert (paths.returns[0], paths.ended_by[0]) == (-np.inf, "obstacle")
    assert paths.end_time == pytest.approx([0.5])


def test_angle_wraps():
    paths = hk.simulate(walker("periodic"), 1, 0.5, duration=2.25)
    assert paths.states[0, -1] == pytest.approx([0.75])
    assert paths.states.min() >= 0 and paths.states.max() <= 1


def test_long_runs_are_thinned_and_stay_aligned_with_their_times():
    starts = np.linspace(0, 1, 300).reshape(3, 100)
    paths = hk.simulate(walker("open"), lambda x: -1, starts, paths=2, dt=1e-3, duration=9.9995)
    assert paths.returns.shape == paths.ended_by.shape == (3, 100, 2)
    assert 1000 < len(paths.times) <= 2049 and paths.times[-1] == pytest.approx(9.9995)
    np.testing.assert_allclose(paths.states[:, :, 1, :, 0], starts[..., None] - paths.times, atol=1e-9)
    assert np.all(paths.controls == -1)


def test_chunks_that_end_at_different_times_are_joined():
    starts = np.linspace(1.99, 0.51, 600)
    paths = hk.simulate(GROWTH, None, starts, dt=2e-4)
    np.testing.assert_allclose(
        paths.states[:, 0, :, 0], np.minimum(np.outer(starts, np.exp(paths.times)), 2), rtol=1e-9
    )
    assert hk.simulate(GROWTH, None, starts, record=False).states is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": lambda x: 1 if x[0] > 0 else -1}, "`policy` uses a Python `if`"),
        ({"policy": lambda x: (1, 1)}, "`policy` must return one number"),
        ({"policy": lambda x: 0 * jnp.sqrt(0.7003 - x[0]) + 1}, r"`policy` returns NaN at x=0\.70"),
        ({"policy": None}, "needs a policy"),
        ({"x0": 2.0}, "outside the window"),
        ({"dt": 0}, "`dt` must be positive"),
        ({"paths": 0}, "`paths` must be at least 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(hk.ProblemError, match=message):
        hk.simulate(walker("exit"), **{"policy": 1, "x0": 0.5} | arguments)


def brownian(ends, objective, **rest):
    return hk.Problem(states=[hk.Axis("x", 0, 1, ends)], diffusion=1.0, objective=objective, **rest)


def assert_mean(samples, expected, slack):
    assert samples.mean() == pytest.approx(expected, abs=4 * samples.std() / np.sqrt(samples.size) + slack)


@pytest.mark.parametrize("region", [{"ends": "exit"}, {"ends": "open", "target": lambda x: 0.5 - jnp.abs(x[0] - 0.5)}])
def test_exits_between_long_steps_are_not_missed(region):
    """Looking only at the ends of these steps would give a mean time of 0.34."""
    paths = hk.simulate(
        brownian(objective=hk.Minimize(running=1, discount_rate=0), **region),
        None,
        0.5,
        paths=20000,
        dt=0.02,
        record=False,
    )
    assert_mean(paths.returns, 0.25, slack=0.003)


def test_reflection_is_exact_for_long_steps():
    problem = brownian(("reflect", "open"), hk.Maximize(final=lambda x: x[0], horizon=1))
    paths = hk.simulate(problem, None, 0.0, paths=20000, dt=0.25)
    assert_mean(paths.returns, np.sqrt(2 / np.pi), slack=0)
    assert set(paths.ended_by) == {"horizon"} and paths.times.tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_seed_fixes_the_paths_and_no_two_are_alike():
    problem = brownian("open", hk.Maximize(final=lambda x: x[0], horizon=1))
    first, again, other = (hk.simulate(problem, None, [0.5, 0.5], paths=300, seed=s).returns for s in (1, 1, 2))
    assert np.array_equal(first, again) and len(np.unique([first, other])) == 1200


def test_random_exit_payoff_is_drawn():
    problem = walker("exit").replace(running=None, exit=lambda x, quantile: quantile**2, discount_rate=0)
    returns = hk.simulate(problem, 1, 0.5, paths=4000, dt=0.1).returns
    assert np.quantile(returns, [0.2, 0.9]) == pytest.approx([0.04, 0.81], abs=0.03)


def test_a_growing_payoff_is_followed_until_it_fades():
    problem = hk.Problem(
        states=[hk.Axis("x", 1, 2, scale="log")],
        drift=lambda x: 0.04 * x,
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=0.05),
    )
    assert hk.simulate(problem, None, 1.5).returns == pytest.approx([150], rel=1e-3)


def test_a_thin_obstacle_is_not_stepped_over():
    assert hk.simulate(walker("open", obstacle=lambda x: jnp.abs(x[0] - 0.6123) - 1e-5), 1, 0.0, dt=0.1).ended_by == [
        "obstacle"
    ]


@pytest.mark.parametrize(
    ("controls", "asked", "applied"), [(hk.Box([-1, -1], [1, 2]), [5, 5], [1, 2]), (hk.Ball(1, 2), [3, 4], [0.6, 0.8])]
)
def test_a_policy_is_held_to_the_control_set(controls, asked, applied):
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "reflect")],
        controls=controls,
        objective=hk.Maximize(running=lambda x, u: u.sum(), discount_rate=1),
    )
    paths = hk.simulate(problem, asked, 0.5)
    assert paths.controls[0, 0] == pytest.approx(applied)
    assert paths.returns == pytest.approx([sum(applied)])
    assert hk.evaluate(problem, asked, hk.Grid(points=5)).value(0.5) == pytest.approx(sum(applied))


def test_a_policy_must_pick_among_the_choices():
    with pytest.raises(hk.ProblemError, match=r"returns 3\.0 .* not among the `Choices`"):
        hk.simulate(walker("exit"), 3, 0.5)


def test_regimes_may_switch_far_faster_than_the_steps():
    generator = 1e5 * np.array([[-1, 1, 0], [0, -2, 2], [4, 0, -4]])
    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, "reflect")],
        regimes=generator,
        objective=hk.Maximize(running=lambda x, regime: 1.0 * regime, discount_rate=1),
    )
    assert_mean(hk.simulate(problem, None, 0.5, paths=8, record=False).returns, 4 / 7, slack=1e-3)


def test_a_step_over_many_switches_keeps_their_variance():
    """A speed of ±1 that flips at the rate λ spreads like a Brownian motion with the variance t / λ."""
    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        drift=lambda x, regime: 2.0 * regime - 1,
        regimes=1e3 * np.array([[-1, 1], [1, -1]]),
        objective=hk.Maximize(final=lambda x: x[0] ** 2, horizon=10),
    )
    for dt in (0.001, 0.02):
        assert_mean(hk.simulate(problem, None, 0.0, paths=2000, dt=dt, record=False).returns, 0.01, slack=1e-4)
