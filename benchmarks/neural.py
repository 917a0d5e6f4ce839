"""`Neural` with its defaults, over seeds: python benchmarks/neural.py [--seeds 5] [case ...]

A case is a gallery name, perhaps with a number (log-cosh:50, han-jentzen-e:20), or a function of held_out.py.
Each cell gives the median and the worst over the seeds. Only the first seed compiles.
"""

import argparse
import sys

import held_out
import numpy as np
from measure import relative_error, window_points

import hjbkit as hk

CASES = [
    *("three-peaks", "car-on-hill", "merton", "dividends", "perpetual-put", "cube-exit:10", "cube-exit:50"),
    *(f"{name}:{dim}" for name in ("lqg", "log-cosh") for dim in (10, 50, 100)),
    *(f"han-jentzen-e:{strength}" for strength in (1, 20, 50)),
    *("basket_put", "saturated_ring", "three_fullers"),
]


def scorer(label):
    """The problem, and a function from a solution to its named scores."""
    name, _, number = label.partition(":")
    options = {"strength" if name == "han-jentzen-e" else "dim": int(number)} if number else {}
    case = getattr(held_out, name)(**options) if "_" in name else hk.gallery.get(name, **options)
    problem, x = case.problem, window_points(case.problem, 1024)
    dim, exact = x.shape[1], case.exact_value or hk.solve(problem).value
    if name == "cube-exit":  # uniform in the distance from the centre
        x *= np.linspace(0, 1, len(x))[:, None] / np.abs(x).max(axis=1, keepdims=True)
    truth = exact(x)

    def scores(solution):
        misfit = np.abs(solution.value(x) - truth)
        found = {"error": relative_error(solution.value(x), truth), "estimate": solution.report.error}
        if name == "three-peaks":
            found["largest"] = misfit.max()
        if name == "car-on-hill":
            earned = hk.simulate(problem, solution.policy, x[:512], duration=8, record=False).returns[:, 0]
            found |= {"mean": misfit.mean(), "regret": np.mean(truth[:512] - earned)}
        if name in ("lqg", "log-cosh"):
            slopes = np.stack([exact(x[:64] + h) - exact(x[:64] - h) for h in 1e-4 * np.eye(dim)], 1) / 2e-4
            best = -slopes / (2 if name == "lqg" else 1)
            found["control"] = np.linalg.norm(solution.policy(x[:64]) - best) / np.linalg.norm(best)
        if name == "han-jentzen-e":
            origin = np.zeros(dim)
            costs = hk.simulate(problem, solution.policy, origin, paths=4096, dt=0.002, record=False).returns
            found["at the origin"] = abs(solution.value(origin) / exact(origin) - 1)
            found["simulated"] = abs(costs.mean() / exact(origin) - 1)
            found["its standard error"] = costs.std() / len(costs) ** 0.5 / exact(origin)
        return found

    return problem, scores


def row(label, seeds):
    (problem, scores), runs, seconds, passed = scorer(label), [], [], 0
    for seed in range(seeds):
        try:
            solution = hk.solve(problem, hk.Neural(seed=seed, progress=False))
        except hk.AccuracyError as error:
            solution = error.solution
        runs.append(scores(solution))
        seconds.append(solution.report.seconds)
        passed += solution.report.verified
        shown = ", ".join(f"{name} {score:.2g}" for name, score in runs[-1].items())
        print(f"{label}, seed {seed}: {solution.report.method}, {seconds[-1]:.0f} s, {shown}", file=sys.stderr)
    cells = {name: [run[name] for run in runs] for name in runs[0]}
    error, estimate, *others = (
        f"{name} " * (k > 1) + f"{np.median(cell):.2g} / {max(cell):.2g}"
        for k, (name, cell) in enumerate(cells.items())
    )
    times = f"{seconds[0]:.0f} | {np.median(seconds[1:] or np.nan):.0f}"
    return f"| {label} | {error} | {estimate} | {'; '.join(others)} | {passed} of {seeds} | {times} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    print("| case | error | estimate | other errors | verified | first s | warm s |\n" + "|---" * 7 + "|")
    for label in arguments.cases:
        print(row(label, arguments.seeds), flush=True)
