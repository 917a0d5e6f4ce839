"""Random problems with exact answers: python benchmarks/random_problems.py [count] [first seed] [family ...]"""

import sys
from pathlib import Path

import numpy as np

import hjbkit as hk

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exact_problems import FAMILIES, draw, true_error

count, first = map(int, [*sys.argv[1:3], *["2000", "0"][len(sys.argv[1:3]) :]])
print("| family | problems | refused | silently wrong | worst error | worst error per report | median s |")
print("|---" * 7 + "|")
for number, family in enumerate(FAMILIES):
    if sys.argv[3:] and family.__name__ not in sys.argv[3:]:
        continue
    seeds = [seed for seed in range(first, first + count) if seed % len(FAMILIES) == number]
    rows = []
    for seed in seeds:
        case = draw(seed)
        try:
            solution = hk.solve(case.problem)
        except hk.Error as refusal:
            print(f"seed {seed} is refused: {refusal!s:.150}", file=sys.stderr)
            continue
        error, report = true_error(case, solution), solution.report
        rows.append((error, error / report.error, report.seconds))
        if not error <= min(3 * report.error, 1e-3):
            print(f"seed {seed} is off by {error:.1e} and reports {report.error:.1e}", file=sys.stderr)
    errors, ratios, seconds = np.array(rows or [[np.nan] * 3]).T
    counts = f"{len(seeds)} | {len(seeds) - len(rows)} | {np.sum(~(ratios <= 3))}"
    figures = f"{errors.max():.1e} | {ratios.max():.2f} | {np.median(seconds):.2f}"
    print(f"| {family.__name__} | {counts} | {figures} |", flush=True)
