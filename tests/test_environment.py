import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hjbkit as hk


def env_of(name, frequency, **options):
    return hk.make_env(hk.gallery.get(name).problem, frequency, **options)


def episode(env, action, seed=0, **start):
    seen, _ = env.reset(seed=seed, options=start)
    rewards, terminated, truncated = [], False, False
    while not (terminated or truncated):
        seen, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
    return seen, np.array(rewards), terminated, info


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["two-lotteries", "huggett", "american-put", "obstacle-course"])
def test_passes_gymnasiums_checker(name):
    env = env_of(name, 20)
    check_env(env)
    env.reset(seed=1)
    assert env.observation_space.contains(env.step(env.action_space.sample())[0])


@pytest.mark.parametrize("frequency", [3, 1000])
def test_pays_the_undiscounted_total_and_the_exit(frequency):
    seen, rewards, terminated, info = episode(env_of("three-peaks", frequency), 1, state=0.2501)
    assert (seen[0], terminated, info) == (1, True, {"ended_by": "exit"})
    assert len(rewards) == np.ceil(0.7499 * frequency)
    assert rewards.sum() == pytest.approx(0.2 * np.log(2) + 1, abs=3e-3)


def test_costs_are_negated_and_a_time_limit_truncates():
    seen, rewards, terminated, _ = episode(env_of("fuller", 10, duration=2), 1, state=[0, 0])
    assert (len(rewards), terminated) == (20, False)
    np.testing.assert_allclose([*seen, rewards.sum()], [2, 2, -(2**5) / 20], rtol=1e-6)


def test_noise_has_the_models_law_and_starts_fill_the_window():
    env = env_of("brownian-income", 4, duration=1)
    env.reset(seed=0)
    starts = np.array([env.reset()[0][0] for _ in range(400)])
    ends = np.array([episode(env, 0, seed, state=0.0)[0][0] for seed in range(400)])
    np.testing.assert_allclose(np.quantile(starts, [0, 0.5, 1]), [-2, 0, 2], atol=0.3)
    np.testing.assert_allclose([ends.mean(), ends.std()], [0.1, 0.5], atol=0.08)


def test_steps_computed_ahead_and_a_pickled_copy_follow_one_path(monkeypatch):
    env, actions = env_of("dividends", 100), [[0.0]] * 30 + [[1.0]] * 70
    env.reset(seed=3, options={"state": 5})
    path = [env.step(action)[0] for action in actions]
    monkeypatch.setattr("hjbkit.learning.environment.AHEAD", 1)
    env.reset(seed=3, options={"state": 5})
    again = [env.step(action)[0] for action in actions[:50]]
    copy = pickle.loads(pickle.dumps(env))
    np.testing.assert_allclose(again + [copy.step(action)[0] for action in actions[50:]], path, rtol=1e-12)
    assert np.diff(path, axis=0).std() == pytest.approx(0.1, rel=0.25)


def test_stopping_and_the_horizon():
    env = env_of("american-put", 20)
    assert episode(env, 1, state=30)[1:] == (pytest.approx([10]), True, {"ended_by": "stop"})
    seen, rewards, _, info = episode(env, 0, state=20)
    assert (len(rewards), seen[1], info["ended_by"]) == (20, 1, "horizon")
    assert rewards.sum() == pytest.approx(40 - seen[0])


def test_a_broken_constraint_pays_a_finite_penalty():
    env = env_of("huggett", 20)
    _, rewards, terminated, info = episode(env, [5.0], state=0.1)
    assert (terminated, info["ended_by"], rewards[-1]) == (True, "constraint", env.ruin)
    assert -np.inf < env.ruin < -200


def test_refusals():
    env = env_of("two-lotteries", 10)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(hk.ProblemError, match="from 0 to 1, not -1"):
        env.step(-1)
    with pytest.raises(hk.ProblemError, match="`frequency` must be positive"):
        env_of("two-lotteries", 0)
