"""Times every public call and command: python benchmarks/speed.py [group ...]

Each group runs in a new process, so that a first call includes its imports and its compilation. No solver was
tuned on these models.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import best_time, whole_process, window_points

import hjbkit as hk

FISHERY = """import hjbkit as hk
fishery = hk.Problem(
    states=[hk.Axis("stock", 0.05, 2, scale="log")],
    controls=hk.Box(0, 1),
    drift=lambda x, u, params: x * (params["growth"] * (1 - x) - u),
    diffusion=lambda x: 0.2 * x,
    objective=hk.Maximize(running=lambda x, u: u * x[0] - 0.3 * u**2, discount_rate=0.1),
    params={"growth": 0.8},
)
"""


def fishery():
    exec(FISHERY, variables := {})
    return variables["fishery"]


def van_der_pol():
    """Two states, no noise."""
    return hk.Problem(
        states=[hk.Axis("x", -2, 2), hk.Axis("v", -2, 2)],
        controls=hk.Choices([-1, 0, 1]),
        drift=lambda x, u: (x[1], (1 - x[0] ** 2) * x[1] - x[0] + u),
        objective=hk.Minimize(running=lambda x, u: x @ x + 0.2 * u**2, discount_rate=0.5),
    )


def reservoirs(dim):
    """Noisy levels, each of which drains into the next and has a pump."""
    import jax.numpy as jnp

    return hk.Problem(
        states=[hk.Axis(f"level{k}", -1, 1) for k in range(dim)],
        controls=hk.Box(-np.ones(dim), np.ones(dim)),
        drift=lambda x, u: u + 0.5 * jnp.tanh(jnp.roll(x, 1) - x),
        diffusion=np.full(dim, 0.3),
        objective=hk.Minimize(running=lambda x, u: jnp.sum(jnp.sqrt(0.1 + x**2) + u**2), discount_rate=1),
    )


def shown(seconds):
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


def timed(name, call, repeats=1):
    """Prints the first call's time, and the least of a few later ones, each a mean of `repeats`."""
    first, result = best_time(call, repeats=1)
    warm = best_time(lambda: [call() for _ in range(repeats)], budget=2)[0] / repeats
    print(f"| {name} | {shown(first)} | {shown(warm)} |", flush=True)
    return result


def read(name, solution, paths, duration):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    problem, file = solution.problem, Path(tempfile.mkdtemp(), "solution.nc")
    x = np.resize(window_points(problem, 2**16), (10**6, len(problem.states)))
    states = iter(np.resize(x[:1000], (10**5, x.shape[1])))
    timed(f"{name}: one `policy`", lambda: solution.policy(next(states)), 1000)
    timed(f"{name}: one `value`", lambda: solution.value(next(states)), 200)
    timed(f"{name}: 1,000,000 `value`", lambda: solution.value(x))
    for query in ("policy", "gradient", "error", "residual"):
        timed(f"{name}: 10,000 `{query}`", lambda query=query: getattr(solution, query)(x[:10_000]))
    timed(
        f"{name}: `simulate` {paths:,} paths for {duration}",
        lambda: hk.simulate(problem, solution.policy, x[0], paths=paths, duration=duration, record=False),
    )
    timed(f"{name}: `verify`", lambda: hk.verify(solution))
    timed(f"{name}: `plot`", lambda: plt.close(solution.plot()))
    timed(f"{name}: `save`", lambda: solution.save(file))
    timed(f"{name}: `load`", lambda: hk.load(file, problem))
    file.unlink()
    file.parent.rmdir()


def commands():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fishery.py").write_text(FISHERY, encoding="utf-8")
        solve = ["-m", "hjbkit", "solve", f"{folder}/fishery.py", "--out", folder]
        for name, arguments in {
            "`hjbkit --help`": ["-m", "hjbkit", "--help"],
            "`hjbkit list`": ["-m", "hjbkit", "list"],
            "a script that solves fishery": ["-c", FISHERY + "print(hk.solve(fishery).value(1.0))"],
            "`hjbkit solve fishery.py --no-figures`": [*solve, "--no-figures"],
            "`hjbkit solve fishery.py --returns`": [*solve, "--returns"],
            "`hjbkit solve car-on-hill`": ["-m", "hjbkit", "solve", "car-on-hill", "--out", folder],
        }.items():
            runs = [whole_process(*arguments)[:2] for _ in range(1 if "car" in name else 3)]
            print(f"| {name} | {shown(min(runs)[0])} | {min(runs)[1]:.1f} GB |", flush=True)


def small():
    problem = timed("fishery: `Problem`", fishery)
    solution = timed("fishery: `solve`", lambda: hk.solve(problem))
    variants = [problem.replace(params={"growth": growth}) for growth in np.linspace(0.5, 1, 10)]
    timed("fishery: `sweep` of 10 `params`", lambda: hk.sweep(variants))
    timed("fishery: `evaluate`", lambda: hk.evaluate(problem, 0.3))
    timed("fishery: `stationary_distribution`", lambda: hk.stationary_distribution(solution))
    returns = timed("fishery: `return_distribution`", lambda: hk.return_distribution(solution))
    timed("fishery: 10,000 `cvar`", lambda: returns.cvar(np.linspace(0.1, 2, 10_000), 0.05))
    levels = (np.arange(16) - 7.5) / 4
    statistics, imputation, z = (lambda x: x + levels), hk.quantile_imputation(), np.linspace(0, 2, 1000)
    timed(
        "fishery: 1,000 `statistical_residual`",
        lambda: hk.statistical_residual(problem, solution.policy, statistics, imputation, 1.0, z),
    )
    read("fishery", solution, 10_000, 10)


def large():
    problem = van_der_pol()
    read("van der Pol", timed("van der Pol: `solve`", lambda: hk.solve(problem)), 1, 10)
    problem = reservoirs(2)
    solution = timed("2 reservoirs: `solve`", lambda: hk.solve(problem))
    timed("2 reservoirs: `return_distribution`", lambda: hk.return_distribution(solution))


def networks():
    problem = reservoirs(12)
    read("12 reservoirs", timed("12 reservoirs: `Neural`", lambda: hk.solve(problem)), 1000, 2)
    problem, solver = van_der_pol(), hk.ResidualGradient(steps=10_000)
    timed("van der Pol: `ResidualGradient`, 10,000 steps", lambda: hk.solve(problem, solver))


def learning():
    problem, random = fishery(), np.random.default_rng(0)
    env = timed("fishery: `make_env`", lambda: hk.make_env(problem, 100, duration=1e4))
    env.reset(seed=0)
    timed("fishery: `step`, new action", lambda: env.step(random.random(1) / 2), 1000)
    timed("fishery: `step`, same action", lambda: env.step([0.2]), 1000)
    states, controls = van_der_pol().states, hk.Box(-1, 1)
    for rows in (10**4, 10**6):
        x, u = random.uniform(-2, 2, (rows, 2)), random.uniform(-1, 1, rows)
        move = np.column_stack([x[:, 1], (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0] + u + 3 * random.normal(size=rows)])
        log = {"x": x, "u": u, "reward": -0.01 * u**2, "dt": 0.01, "next_x": x + 0.01 * move, "terminated": False}
        timed(
            f"van der Pol: `identify`, {rows:,} rows",
            lambda log=log: hk.identify(log, states=states, controls=controls, discount_rate=0.5),
        )
    env = hk.make_env(problem, 10)
    timed(
        "fishery: `learn`, 10,000 steps",
        lambda: hk.learn(env, states=problem.states, dt=0.1, discount_rate=0.1, steps=10_000),
    )


if __name__ == "__main__":
    groups = {group.__name__: group for group in (commands, small, large, networks, learning)}
    if len(sys.argv) == 2:
        groups[sys.argv[1]]()
    else:
        began = time.perf_counter()
        print("| call | first | warm |\n|---|---|---|", flush=True)
        for name in sys.argv[1:] or groups:
            subprocess.run([sys.executable, __file__, name], check=True)
        print(f"\nin all {time.perf_counter() - began:.0f} s")
