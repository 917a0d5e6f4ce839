"""Warm time to a given error, side by side: python benchmarks/races.py [problem ...]

Every contender climbs one ladder of grid sizes under each of its settings, and its fastest run that
meets the error counts. The cold time is that run as a whole new process.
"""

import itertools
import math
import sys
from pathlib import Path

import contenders
import numpy as np
from measure import best_time, relative_error, whole_process, window_points

import hjbkit as hk

LADDER = [2 * round(4 * 1.25**k) + 1 for k in range(40)]
FOLDER = str(Path(__file__).parent)
LONGEST_RUN = 15.0
ACCURACIES = ["very_high", "high", "medium", "low"]
CHAINS = list(itertools.product(["vi", "mpi", "pi"], [8, 3, 1]))
RACES = {
    "double-integrator": (
        2e-3,
        {"reachability": list(itertools.product(ACCURACIES, ["front", "value"])), "quantecon": CHAINS},
    ),
    "fuller": (1e-4, {"reachability": list(itertools.product(ACCURACIES, ["value"])), "quantecon": CHAINS}),
    "noisy-pendulum": (2e-3, {"textbook": [()]}),
    "huggett": (1e-4, {"textbook": [()]}),
    "merton": (1e-4, {"textbook": [()]}),
}


def fastest(contender, name, settings, x, exact, goal):
    """(seconds, error, arguments) of the best run that meets the goal, or else of the most accurate run."""
    runs = []
    for setting in settings:
        limit = min([LONGEST_RUN, *(seconds for seconds, error, _ in runs if error <= goal)])
        rung = 0
        while True:
            points = LADDER[rung]
            call = getattr(contenders, contender)(name, points, *setting)
            if rung == 0:
                call()  # compiles
            seconds, value = best_time(call, budget=1.0)
            runs.append((seconds, relative_error(value(x), exact), (name, points, *setting)))
            if runs[-1][1] <= goal or seconds > limit / 1.5 or points > 3000 * 10 ** (2 - x.shape[1]):
                break
            rung += max(1, min(4, int(math.log(runs[-1][1] / goal, 1.25) / 4)))  # no order is above four
    return min(runs, key=lambda run: (max(run[1], goal), run[0]))


def race(name):
    goal, peers = RACES[name]
    case = hk.gallery.get(name)
    x = window_points(case.problem)
    # Without a formula, a grid with a thousand times less error stands in.
    exact = case.exact_value(x) if case.exact_value else contenders.hjbkit(name, 8193)()(x)
    ours = None
    for contender, settings in {"hjbkit": [()], **peers}.items():
        seconds, error, arguments = fastest(contender, name, settings, x, exact, goal)
        ours = ours or seconds
        code = f"import sys; sys.path.append({FOLDER!r}); import contenders; contenders.{contender}{arguments}()"
        reached = f"{error:.1e}" + ("" if error <= goal else " (missed)")
        times = f"{seconds:.3g} | {seconds / ours:.3g} | {whole_process('-c', code)[0]:.1f}"
        print(f"| {name} | {goal:.0e} | {contender} {arguments[1:]} | {reached} | {times} |", flush=True)
    seconds, solution = best_time(lambda: hk.solve(case.problem, hk.Grid(tol=goal)))
    error = relative_error(solution.value(x, regime=np.arange(case.problem.space.regimes)[:, None]).ravel(), exact)
    print(
        f"| {name} | {goal:.0e} | hjbkit, given only `tol` | {error:.1e} | {seconds:.3g} | {seconds / ours:.3g} | |",
        flush=True,
    )


if __name__ == "__main__":
    print("| problem | goal | solver | error | warm s | relative | cold s |\n" + "|---" * 7 + "|")
    for name in sys.argv[1:] or RACES:
        race(name)
