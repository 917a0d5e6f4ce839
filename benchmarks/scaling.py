"""Time and memory of large grids: python benchmarks/scaling.py"""

from measure import whole_process

WALLED = "p.replace(states=[hk.Axis(a.name, -1, 1, 'reflect') for a in p.states])"
GRIDS = [
    *(("cart-pole", "", "p", points) for points in (17, 23, 31)),
    *(("car-on-hill", "", "p", points) for points in (301, 551, 1001)),
    *(("log-cosh", "dim=3", WALLED, points) for points in (29, 64)),
    ("lqg", "dim=3", WALLED, 64),
    ("lqg", "dim=3", "p", 42),
]

print("| problem | points | nodes | process s | GB |\n|---|---|---|---|---|")
for name, options, problem, points in GRIDS:
    code = f"import hjbkit as hk; p = hk.gallery.get({name!r}, {options}).problem; "
    seconds, memory, nodes = whole_process(
        "-c", code + f"print(hk.solve({problem}, hk.Grid(points={points})).report.size)"
    )
    label = f"{name} {options}{', walls' * (problem == WALLED)}"
    print(f"| {label} | {points} | {int(nodes):,} | {seconds:.1f} | {memory:.2f} |", flush=True)
