"""Draws the pictures of the README and the gallery: python docs/pictures.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import hjbkit as hk

DOCS = Path(__file__).parent

code = re.search(r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
exec(code.split("solution.plot")[0], variables := {})
variables["solution"].plot("value", "policy", "trajectories").savefig(DOCS / "swing-up.png", dpi=80)

names = [name for name in hk.gallery.names() if name != "han-jentzen-e"]
figure, panels = plt.subplots(4, 6, figsize=(15, 9.4), layout="constrained")
for axes, name in zip(panels.flat, names, strict=False):
    problem = hk.gallery.get(name, **{"dim": 2} if name in ("lqg", "log-cosh", "cube-exit") else {}).problem
    states = problem.states
    solution = hk.solve(problem, hk.Grid(points=(257, 129, 33, 15)[len(states) - 1]))
    shown = states[-2:] if name == "cart-pole" else states[:2]
    lines = {a.name: (np.geomspace if a.scale == "log" else np.linspace)(a.low, a.high, 200) for a in shown}
    x = np.stack(np.meshgrid(*(lines.get(a.name, 0.0) for a in states), indexing="ij"), axis=-1)
    if len(states) == 1:
        for regime in range(problem.space.regimes):
            axes.plot(x, solution.value(x, regime=regime))
        axes.set_xscale(states[0].scale)
        axes.minorticks_off()
    else:
        axes.pcolormesh(*lines.values(), solution.value(x).squeeze().T)
        axes.set_ylabel(shown[1].name)
    axes.set(title=name, xlabel=shown[0].name)
for axes in panels.flat[len(names) :]:
    axes.remove()
figure.savefig(DOCS / "gallery.png", dpi=75)
