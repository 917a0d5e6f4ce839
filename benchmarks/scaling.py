"""Time and memory of whole processes, and of single calls: python benchmarks/scaling.py"""

import functools
import tempfile
from pathlib import Path

from measure import best_time, whole_process, window_points

import hjbkit as hk

WALLED = "p.replace(states=[hk.Axis(a.name, -1, 1, 'reflect') for a in p.states])"
GRIDS = [
    *(("cart-pole", "", "p", points) for points in (17, 23, 31)),
    *(("car-on-hill", "", "p", points) for points in (301, 551, 1001)),
    *(("log-cosh", "dim=3", WALLED, points) for points in (29, 64)),
    ("lqg", "dim=3", WALLED, 64),
    ("lqg", "dim=3", "p", 42),
]

with tempfile.TemporaryDirectory() as folder:
    print("| command | s | GB |\n|---|---|---|")
    for command in (
        ["--help"],
        ["solve", "merton", "--no-figures", "--out", folder],
        ["solve", "car-on-hill", "--out", folder],
    ):
        seconds, memory, _ = whole_process("-m", "hjbkit", *command)
        print(
            f"| hjbkit {' '.join(command[:3]).removesuffix(' --out')} | {seconds:.2f} | {memory:.2f} |",
            flush=True,
        )

    print("\n| problem | points | nodes | process s | GB |\n|---|---|---|---|---|")
    for name, options, problem, points in GRIDS:
        code = f"import hjbkit as hk; p = hk.gallery.get({name!r}, {options}).problem; "
        seconds, memory, nodes = whole_process(
            "-c", code + f"print(hk.solve({problem}, hk.Grid(points={points})).report.size)"
        )
        label = f"{name} {options}{', walls' * (problem == WALLED)}"
        print(f"| {label} | {points} | {int(nodes):,} | {seconds:.1f} | {memory:.2f} |", flush=True)

    print("\n| call, warm, in ms | car-on-hill | noisy-pendulum |\n|---|---|---|")
    columns = []
    for name in ("car-on-hill", "noisy-pendulum"):
        problem, file = hk.gallery.get(name).problem, Path(folder, "solution.nc")
        solution, x = hk.solve(problem), window_points(problem, 2**20)
        calls = {
            "build the problem": functools.partial(hk.gallery.get, name),
            "one value": functools.partial(solution.value, x[0]),
            "one control": functools.partial(solution.policy, x[0]),
            "2^20 values": functools.partial(solution.value, x),
            "2^20 controls": functools.partial(solution.policy, x),
            "simulate 1,024 starts": functools.partial(
                hk.simulate, problem, solution.policy, x[:1024], record=False
            ),
            "save": functools.partial(solution.save, file),
            "load": functools.partial(hk.load, file),
        }
        columns.append([f"{1e3 * best_time(call, budget=15)[0]:.3g}" for call in calls.values()])
    for row in zip(calls, *columns, strict=True):
        print("|", " | ".join(row), "|")
