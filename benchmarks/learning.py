"""`learn` on Gymnasium's environments and across control frequencies, and Stable-Baselines3 beside it.

python benchmarks/learning.py [gymnasium | frequency | baselines] [--only NAME] [--seeds 5]
"""

import argparse
import time

import gymnasium
import numpy as np

import hjbkit as hk

ENVIRONMENTS = {
    "Pendulum-v1": {
        "states": [hk.Axis("angle", -np.pi, np.pi, ends="periodic"), hk.Axis("speed", -8, 8)],
        "observe": lambda seen: (np.arctan2(seen[1], seen[0]), seen[2]),
        "dt": 0.05,
        "discount_rate": 0.2,
        "steps": 4000,
    },
    "CartPole-v1": {
        "states": [
            hk.Axis("position", -2.4, 2.4),
            hk.Axis("speed", -3, 3),
            hk.Axis("angle", -0.21, 0.21),
            hk.Axis("spin", -3, 3),
        ],
        "dt": 0.02,
        "discount_rate": 0.5,
        "steps": 5000,
    },
    "MountainCar-v0": {
        "states": [hk.Axis("position", -1.2, 0.6), hk.Axis("velocity", -0.07, 0.07)],
        "dt": 1.0,
        "discount_rate": 0.01,
        "steps": 30_000,
    },
}


def score(name, act, episodes=100):
    env, total = gymnasium.make(name), 0.0
    for episode in range(episodes):
        seen, over = env.reset(seed=10_000 + episode)[0], False
        while not over:
            seen, reward, terminated, truncated, _ = env.step(act(seen))
            total, over = total + reward, terminated or truncated
    return total / episodes


def on_gymnasium(only, seeds):
    for name in [only] if only else ENVIRONMENTS:
        for seed in range(seeds):
            solution = hk.learn(gymnasium.make(name), **ENVIRONMENTS[name], seed=seed)
            print(f"| {name} | {seed} | {score(name, solution.act):.1f} | {solution.report.seconds:.0f} s |")


def across_frequencies(only, seeds):
    from hjbkit.papers.wiltzer2022 import frequency

    tasks = frequency.tasks() | {"three-peaks": frequency.Task.of(hk.gallery.get("three-peaks").problem)}
    for name in [only] if only else tasks:
        for hertz in (10, 1000):
            for seed in range(seeds):
                began = time.perf_counter()
                errors = tasks[name].learned(hertz, 200 if name == "three-peaks" else 1000, seed)
                print(f"| {name} | {hertz} | {seed} | {errors} | {time.perf_counter() - began:.0f} s |")


def baselines(only, seeds):
    """SAC on the pendulum with the settings of RL Baselines3 Zoo, scored as training goes on."""
    from stable_baselines3 import SAC

    for seed in range(seeds):
        agent, seconds = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, device="cpu"), 0.0
        for stop in (4000, 6000, 20_000):
            began = time.perf_counter()
            agent.learn(stop - agent.num_timesteps, reset_num_timesteps=False)
            seconds += time.perf_counter() - began
            mean = score("Pendulum-v1", lambda seen, agent=agent: agent.predict(seen, deterministic=True)[0])
            print(f"| SAC | {seed} | {stop:,} | {mean:.1f} | {seconds:.0f} s |")


if __name__ == "__main__":
    parts = {"gymnasium": on_gymnasium, "frequency": across_frequencies, "baselines": baselines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    parts[given.part](given.only, given.seeds)
