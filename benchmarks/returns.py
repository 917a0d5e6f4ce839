"""Return distributions against known laws, simulation and Monte Carlo: python benchmarks/returns.py

Monte Carlo is a hand-written Numba loop on all cores, with exact or second-order steps, from 65 states (17^2 in two
dimensions). Its error falls like the root of the paths, so a short run gives the time that 0.5% would take.
"""

import numba
import numpy as np
from measure import best_time, window_points
from scipy import linalg, stats

import hjbkit as hk

LEVELS = (np.arange(1000)[:, None] + 0.5) / 1000
GOAL, PATHS = 0.005, 4000
SPRING = np.array([[0.0, 1.0], [-1.0, -0.5]])
OSCILLATOR = hk.Problem(
    states=[hk.Axis("x", -2, 2), hk.Axis("v", -2, 2)],
    drift=lambda x: SPRING @ x,
    diffusion=(0.0, 0.5),
    objective=hk.Maximize(running=lambda x: x[0], discount_rate=0.5),
)


def oscillator_law(x, regime=0):
    slope = linalg.solve(0.5 * np.eye(2) - SPRING.T, [1, 0])
    return stats.norm(x @ slope, 0.5 * abs(slope[1]))


@numba.njit(fastmath=True)
def one_return(kind, x, v, dt):
    """The trapezoid rule, up to where the discount leaves 0.1%. Most of that is then added as its mean."""
    rate = 1.0 if kind < 2 else 0.5
    total, weight, fade, root = 0.0, dt / 2, np.exp(-rate * dt), np.sqrt(dt)
    for step in range(int(7 / rate / dt)):
        kick = root * np.random.standard_normal()
        total += weight * x
        weight = (dt if step == 0 else weight) * fade
        if kind == 0:
            x += 0.1 * dt + 0.5 * kick
        elif kind == 1:
            x *= np.exp(0.8 * kick - 0.32 * dt)
        elif kind == 2:
            before, x = x, x - 0.5 * dt + kick
            if x < 0 or np.random.random() < np.exp(-2 * before * x / dt):
                return np.exp(-rate * dt * (step + before / (before + abs(x))))
        else:
            x += v * dt / 2
            v = (v * (1 - dt / 4) - x * dt + 0.5 * kick) / (1 + dt / 4)
            x += v * dt / 2
    total *= np.tanh(rate * dt / 2) / (rate * dt / 2)  # which makes it exact for a constant
    return 0.0 if kind == 2 else total + (kind < 2) * weight / dt * x


@numba.njit(parallel=True)
def monte_carlo(kind, starts, dt, paths):
    returns = np.empty((len(starts), paths))
    for k in numba.prange(len(starts)):
        for path in range(paths):
            returns[k, path] = one_return(kind, starts[k, 0], starts[k, -1], dt)
    return returns


def distance(quantiles, law):
    return np.abs(quantiles - law.ppf(LEVELS)).mean() / law.std().mean()


def rival_seconds(kind, x, exact):
    """With the longest step whose own bias leaves half the goal."""
    few = x[len(x) // 3 :: len(x) // 3][:2]
    for dt in 0.4 * 0.7 ** np.arange(12):
        drawn = monte_carlo(kind, few, dt, 1_000_000)
        bias = distance(np.quantile(drawn, LEVELS[:, 0], axis=1), exact(few))
        if bias < 0.6 * GOAL:
            break
    seconds, drawn = best_time(lambda: monte_carlo(kind, x, dt, PATHS), repeats=2)
    noise = distance(np.quantile(drawn, LEVELS[:, 0], axis=1), exact(x))
    return seconds * (noise / GOAL) ** 2, dt


def known_laws():
    print("| problem | distance | estimate | 5% CVaR | first s | warm s | Monte Carlo s | ratio |\n" + "|---" * 8 + "|")
    names = ["brownian-income", "dufresne", "first-passage", "oscillator", "on-off", "two-lotteries", "first-passage"]
    for kind, name in enumerate(names):
        case = None if kind == 3 else hk.gallery.get(name, **({"drift": 0.5} if kind == 6 else {}))
        problem, exact = (case.problem, case.exact_returns) if case else (OSCILLATOR, oscillator_law)
        solution, x = hk.solve(problem), window_points(problem, 512)[: 65 if case else 289]
        first, law = hk.return_distribution(solution).report.seconds, exact(x)
        seconds, returns = best_time(lambda solution=solution: hk.return_distribution(solution))
        tail = np.abs(returns.cvar(x, 0.05) - law.ppf(0.05 * LEVELS).mean(axis=0)).mean() / law.std().mean()
        errors = f"{distance(returns.quantile(x, LEVELS), law):.1e} | {returns.report.error:.1e} | {tail:.1e}"
        rival, dt = rival_seconds(kind, x, exact) if kind < 4 else (0, 0)
        race = f"{rival:.2g} (step {dt:.2g}) | {rival / seconds:.0f}" if rival else "|"
        print(
            f"| {name}{' with drift 0.5' * (kind == 6)} | {errors} | {first:.1f} | {seconds:.2g} | {race} |", flush=True
        )


def against_simulation():
    print("\n| problem | distance from 30,000 paths | estimate | s |\n" + "|---" * 4 + "|")
    runs = [
        ("merton", {}, 0.1, 200),
        ("dividends", {}, 0.02, 70),
        ("noisy-pendulum", {}, 0.01, 16),
        ("lqg", {"dim": 10}, 0.02, 14),
    ]
    for name, options, dt, duration in runs:
        problem = hk.gallery.get(name, **options).problem
        solution, x = hk.solve(problem), window_points(problem, 2)[1:]
        returns = hk.return_distribution(solution)
        drawn = hk.simulate(problem, solution.policy, x, paths=30_000, dt=dt, duration=duration, record=False).returns
        gap = np.abs(returns.quantile(x, LEVELS) - np.quantile(drawn, LEVELS[:, 0], axis=1)).mean() / drawn.std()
        print(f"| {name} | {gap:.1e} | {returns.report.error:.1e} | {returns.report.seconds:.1f} |", flush=True)


if __name__ == "__main__":
    known_laws()
    against_simulation()
