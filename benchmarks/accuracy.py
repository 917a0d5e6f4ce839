"""The gallery's true and estimated errors: python benchmarks/accuracy.py"""

import numpy as np
from measure import relative_error, window_points

import hjbkit as hk

SMOOTH = ["growth", "noisy-pendulum", "merton", "dividends", "perpetual-put", "lqg", "log-cosh"]
VARIANTS = [("lqg", {"dim": 3}), ("lqg", {"horizon": 1}), ("log-cosh", {"dim": 3})]
CAR = {
    (-0.5, 0): 0.40036, (0, 0): 0.37904, (0, 2): 0.68395, (0.5, 1): 0.75987,
    (0.8, 0): 0.78567, (-0.8, 2): 0.61848, (-0.9, -2): -0.97169, (0.9, 3.5): -0.67080,
}  # fmt: skip
PUT = {36: 4.486674, 40: 2.319574, 44: 1.112962}

print("| problem | tol | points | true error | estimate | first s | warm s |\n" + "|---" * 7 + "|")
NAMES = hk.gallery.names()[: hk.gallery.names().index("han-jentzen-e")]
runs = [(name, {}, None) for name in NAMES] + [(*variant, None) for variant in VARIANTS]
for name, options, tol in runs + [(name, {}, 1e-5) for name in [*SMOOTH, "american-put"]]:
    case = hk.gallery.get(name, **options)
    first, solution = (hk.solve(case.problem, hk.Grid(tol=tol)) for _ in range(2))
    report, x, true = solution.report, window_points(case.problem), ""
    if case.exact_value:
        true = f"{relative_error(solution.value(x), case.exact_value(x)):.1e}"
    if known := {"car-on-hill": CAR, "american-put": PUT}.get(name):
        true = f"{np.abs(solution.value(list(known)) - list(known.values())).max():.1e} at known points"
    if name == "car-on-hill":
        earned = hk.simulate(case.problem, solution.policy, list(CAR)).returns[:, 0]
        true += f"; policy loses {np.max(list(CAR.values()) - earned):.3f}"
    label = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
    size = f"{report.points[0]}^{len(report.points)}"
    times = f"{first.report.seconds:.1f} | {report.seconds:.2f}"
    print(f"| {label} | {tol or ''} | {size} | {true} | {report.error:.1e} | {times} |", flush=True)
