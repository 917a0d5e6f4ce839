import functools
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from scipy.stats import qmc

import hjbkit as hk

matplotlib.use("agg")
SLOW = Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines()


def pytest_itemcollected(item):
    """The tests in slow.txt run only with `-m slow`, or `-m ""` for all."""
    if item.nodeid.removeprefix("tests/") in SLOW:
        item.add_marker("slow")


GROWTH = 0.7


def reads_a_global(x):
    return GROWTH


def window_points(problem, count=1024):
    """Sobol points of the window, uniform in each axis's own scale."""
    unit = qmc.Sobol(len(problem.states), seed=0).random(count)
    return np.column_stack(
        [
            a.low * (a.high / a.low) ** s if a.scale == "log" else a.low + (a.high - a.low) * s
            for a, s in zip(problem.states, unit.T, strict=True)
        ]
    )


def true_error(solution, exact, **when):
    """The error that `report.error` estimates; `exact` takes states (n, d)."""
    x = window_points(solution.problem, 4096)
    expected, found = np.asarray(exact(x)), solution.value(x, **when)
    assert np.mean(np.isfinite(expected) != np.isfinite(found)) < 0.02
    both = np.isfinite(expected) & np.isfinite(found)
    scale = np.ptp(expected[both]) or np.abs(expected[both]).max()
    return np.abs(found[both] - expected[both]).mean() / scale


def assert_accurate(solution, exact, tolerance=1e-3, **when):
    error = true_error(solution, exact, **when)
    assert error <= tolerance
    assert np.isfinite(solution.report.error)
    assert error <= 3 * solution.report.error + 1e-7, "the estimate is too hopeful"


def assert_earns(solution, x, slack=0.0, paths=4000, **options):
    """The value lies within four standard errors, plus `slack`, of what its policy earns."""
    returns = hk.simulate(solution.problem, solution.policy, x, paths=paths, record=False, **options).returns
    when = {name: options[name] for name in ("t", "regime") if name in options}
    assert np.all(np.abs(returns.mean(-1) - solution.value(x, **when)) <= 4 * returns.std(-1) / np.sqrt(paths) + slack)


@functools.cache
def solved(name, points=None):
    return hk.solve(hk.gallery.get(name).problem, hk.Grid(points=points))


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_code():
    """Linux limits a process's memory maps, and several hundred compiled models would use them up."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows whenever JAX compiles."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
