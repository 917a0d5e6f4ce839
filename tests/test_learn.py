import gymnasium
import numpy as np
import pytest

import hjbkit as hk
from hjbkit.papers.wiltzer2022 import frequency
from hjbkit.papers.wiltzer2022.temporal_difference import Settings

CAR = [hk.Axis("position", -1.2, 0.6), hk.Axis("velocity", -0.07, 0.07)]


def mean_return(env, act, episodes):
    total = 0.0
    for seed in range(episodes):
        seen, over = env.reset(seed=1000 + seed)[0], False
        while not over:
            action = act(seen)
            assert env.action_space.contains(action)
            seen, reward, terminated, truncated, _ = env.step(action)
            total, over = total + reward, terminated or truncated
    return total / episodes


@pytest.mark.parametrize("hertz", [10, 500])
def test_a_diffusions_value_and_law_are_learned_at_any_frequency(hertz):
    errors = frequency.tasks()["noisy regulator"].learned(hertz, 300, seed=0)
    assert errors.value < 0.15
    assert errors.law < 0.15


def test_mountain_car_is_explored_to_its_goal(tmp_path):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("MountainCar-v0"))
    solution = hk.learn(env, states=CAR, dt=1, discount_rate=0.01, steps=8000)
    log = solution.transitions
    assert len(log["dt"]) == sum(env.length_queue) + env.episode_lengths == 8000
    assert max(env.length_queue) == 200, "some episodes were truncated"
    assert log["next_x"][log["terminated"], 0].min() >= 0.5
    assert mean_return(env, solution.act, 10) > -115
    solution.save(tmp_path / "car.nc")
    assert hk.load(tmp_path / "car.nc").policy([-0.5, 0.02]) == solution.policy([-0.5, 0.02]) == 2


def test_pendulum_is_swung_up_through_its_observations():
    env = gymnasium.make("Pendulum-v1")
    solution = hk.learn(
        env,
        states=[hk.Axis("angle", -np.pi, np.pi, ends="periodic"), hk.Axis("speed", -8, 8)],
        observe=lambda seen: (np.arctan2(seen[1], seen[0]), seen[2]),
        dt=0.05,
        discount_rate=0.5,
        steps=2000,
    )
    assert env.action_space.contains(solution.policy([1.0, 0.0]))
    assert mean_return(env, solution.act, 20) > -200


def test_error_covers_the_luck_of_the_lotteries():
    case = hk.gallery.get("two-lotteries")
    problem, x = case.problem, np.linspace(0, 1, 41)
    solution = hk.learn(
        hk.make_env(problem, 20), states=problem.states, dt=0.05, discount_rate=problem.objective.rate, steps=6000
    )
    assert np.abs(solution.value(x) - case.exact_value(x)).mean() < 3 * solution.error(x).mean() < 0.6
    np.testing.assert_allclose(
        hk.return_distribution(solution).std([0.1, 0.8]), case.exact_returns([0.1, 0.8]).std(), rtol=0.2
    )


def test_a_failing_environment_loses_no_experience():
    def observe(seen, calls=iter(range(40))):  # noqa: B008
        return seen + 0 * next(calls)

    with pytest.raises(StopIteration) as raised:
        hk.learn(gymnasium.make("MountainCar-v0"), states=CAR, observe=observe, dt=1, discount_rate=0.01, steps=500)
    assert len(raised.value.transitions["x"]) == 39
    assert set(raised.value.transitions["u"].ravel()) <= {0, 1, 2}


def test_the_rivals_learn_at_a_low_frequency():
    for task in frequency.tasks().values():
        errors = task.by_temporal_differences(Settings(1, 16, 0.1, 30.0, 0.3, 0.0), 10, 20_000, seed=0)
        assert errors.value_by_range < 0.1
        errors = task.by_temporal_differences(Settings(16, 16, 0.03, 30.0, 0.3, 0.0), 10, 20_000, seed=0)
        assert errors.law < 0.5


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Pendulum-v1", {}, "The observation has 3 numbers, but `states` has 2 axes.*`observe`"),
        ("MountainCar-v0", {"steps": 10}, "`steps` must be at least 100"),
        ("MountainCar-v0", {"states": [hk.Axis(name, 0, 1) for name in "abcde"]}, "up to 4 states"),
        ("MountainCar-v0", {"observe": lambda seen: seen * np.nan}, "NaN in row 0"),
    ],
)
def test_refusals(name, changes, message):
    settings = {"states": [hk.Axis("a", 0, 1), hk.Axis("b", 0, 1)], "dt": 1, "discount_rate": 0.1, "steps": 500}
    with pytest.raises(hk.ProblemError, match=message):
        hk.learn(gymnasium.make(name), **settings | changes)
