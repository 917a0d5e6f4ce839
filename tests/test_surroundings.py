"""Code caches, pickles, threads, forks, containers and the user's own settings."""

import io
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numba.core.caching
import numpy as np
import pytest

import hjbkit as hk
from hjbkit.model.degree import degree
from hjbkit.problem import packing
from hjbkit.runtime import compilation, memory, threads
from hjbkit.runtime.progress import showing_progress

ROOT = Path(__file__).parents[1]


def income(drift=0.1, running=lambda x: x[0]):
    objective = hk.Maximize(running=running, discount_rate=1)
    return hk.Problem(states=[hk.Axis("x", -1, 1)], drift=drift, diffusion=0.3, objective=objective)


def run(script, folder, *options, **settings):
    (folder / "script.py").write_text(script, encoding="utf-8")
    command = [sys.executable, *options, folder / "script.py"]
    return subprocess.check_output(command, text=True, timeout=200, env=os.environ | settings).split()


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_changed_derivative_rule_is_not_taken_for_the_old_one(kind):
    def gradient(slope):
        if kind == "jvp":
            function = jax.custom_jvp(lambda x: x)
            function.defjvp(lambda x, dx: (function(x[0]), slope * dx[0]))
        else:
            function = jax.custom_vjp(lambda x: x)
            function.defvjp(lambda x: (x, None), lambda _, dy: (slope * dy,))
        return hk.Solution.from_function(income(), lambda x: function(x[0])).gradient(0.5).item()

    assert [gradient(2.0), gradient(3.0)] == [2, 3]


def test_an_unchanged_derivative_rule_shares_its_code(compilations):
    income(running=lambda x: jax.nn.softplus(2.5 * x[0]))
    compilations.clear()
    income(running=lambda x: jax.nn.softplus(3.5 * x[0]))
    assert not compilations


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_compiled_code_is_bounded(monkeypatch):
    def maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(compilation, "MOST_PROGRAMS", 8)
    counts = []
    for power in range(4, 36):
        income(running=lambda x: x[0] ** power)  # noqa: B023
        counts.append(maps())
    each = np.median(np.diff(counts))
    assert each > 0 and counts[-1] - counts[7] < 12 * each


def test_a_problem_from_another_python_is_refused(monkeypatch):
    pickled = pickle.dumps(income())
    assert pickle.loads(pickled).objective.running([7.0]) == 7
    with pytest.raises(hk.ProblemError, match="another version of Python"):
        packing.unpack((ROOT / "tests/files/function-of-python-3.13.pickle").read_bytes(), None)
    monkeypatch.setattr(packing, "BYTECODE", b"next")
    with pytest.raises(hk.ProblemError, match="another version of Python"):
        pickle.loads(pickled)


def test_batched_linear_algebra_in_many_threads_does_not_hang():
    lever = np.eye(6) + 0.3 * np.eye(6, k=1)
    problem = hk.Problem(
        states=[hk.Axis(f"x{k}", -1, 1) for k in range(6)],
        controls=hk.Box(-2 * np.ones(6), 2 * np.ones(6)),
        drift=lambda x, u: jnp.linalg.solve(lever + 0 * x, u),
        objective=hk.Minimize(
            running=lambda x, u: 2 * x @ x + jnp.sum(jnp.linalg.solve(lever, u) ** 2), discount_rate=1
        ),
    )
    solution = hk.Solution.from_function(problem, lambda x: x @ x)
    x = np.random.default_rng(0).uniform(-1, 1, (20_000, 6))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(solution.policy, [x] * 4, timeout=120))
    np.testing.assert_allclose(found[-1], -x @ lever.T, atol=1e-3)


VECTOR = """
import gymnasium, hjbkit as hk

problem = hk.gallery.get("double-integrator").problem
if __name__ == "__main__":
    alone = hk.make_env(problem, 10)
    alone.reset(seed=1)
    expected = alone.step(1)[0]
    for context in (None, "fork"):
        envs = gymnasium.vector.AsyncVectorEnv([lambda: hk.make_env(problem, 10)] * 2, context=context)
        envs.reset(seed=0)
        print((envs.step([0, 1])[0][1] == expected).all())
        envs.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_environments_run_in_gymnasiums_workers(tmp_path):
    assert run(VECTOR, tmp_path) == ["True", "True"]


def test_cancelled_work_ends_at_its_next_iteration():
    started, ended = threading.Event(), threading.Event()

    def job(number):
        if not number:
            started.wait(10)
            raise ValueError("the first job failed")
        started.set()
        try:
            for _ in range(1000):
                threads.raise_if_cancelled()
                time.sleep(0.01)
        except KeyboardInterrupt:
            ended.set()

    with pytest.raises(ValueError, match="first job"):
        threads.on_all_cores(job, range(2), threads=2)
    assert ended.wait(10)


def test_kernels_compile_where_nothing_can_be_written(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)

    def double(x):
        return 2 * x

    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double)
    assert compilation.kernel(double)(21) == 42


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/pod/job", {"pod/memory.max": "3000", "pod/job/memory.max": "max"}),
        ("4:memory:/docker/abc\n3:cpu:/", {"memory/memory.limit_in_bytes": "3000"}),
    ],
)
def test_a_containers_memory_limit_is_read(tmp_path, membership, limits):
    for name, text in ({f"sys/fs/cgroup/{k}": v for k, v in limits.items()} | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.container_limits(tmp_path)) == [3000]


def test_sweep_workers_share_the_memory(monkeypatch):
    monkeypatch.setattr(memory, "container_limits", lambda: [1.6e9])
    too_large = hk.Grid(points=10**7)
    assert "limits are 0.8 GB" in str(hk.sweep([income()], too_large)[0])
    with ThreadPoolExecutor(4) as pool:
        assert "limits are 0.2 GB" in str(hk.sweep([income()] * 5, too_large, executor=pool)[0])


def test_the_progress_display_leaves_prints_alone(monkeypatch):
    printed = io.StringIO()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", printed)
    with showing_progress("[red]Solving"):
        print("[/bold] x[i]")
    assert printed.getvalue() == "[/bold] x[i]\n"


def test_strict_promotion_changes_nothing():
    case = hk.gallery.get("dividends")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        solution = hk.solve(case.problem.replace(discount_rate=0.1))
        assert solution.value(1.0) == pytest.approx(7.374286, abs=1e-3)
        assert jax.jit(solution.value)(1.0) == pytest.approx(7.374286, abs=1e-3)
        assert solution.policy(5.0) == jax.jit(solution.policy)(5.0) == 2
        assert solution.residual(1.0) == pytest.approx(0, abs=1e-2)
        assert np.isfinite(hk.simulate(case.problem, solution.policy, 1.0, duration=1).returns).all()


def test_compiler_options_are_for_the_cpu_alone():
    assert "xla_disable_hlo_passes" in compilation.compiler_options("cpu", quick=True)
    assert not compilation.compiler_options("gpu", quick=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, u: jnp.sin(x), 0),
        (lambda x, u: jnp.where(x > 0, u / jnp.exp(x), -u[::-1]) @ x, 1),
        (lambda x, u: jnp.sum(x * u**2), 2),
        (lambda x, u: x / u, np.inf),
        (lambda x, u: jnp.where(u > 0, u, 2 * u), np.inf),
        (lambda x, u: u.astype(int), np.inf),
    ],
)
def test_the_degree_in_the_control_is_read_off_the_program(function, expected):
    assert degree(jax.make_jaxpr(function)(np.ones(2), np.ones(2)), [1]) == expected


def test_run_py_says_what_is_wrong(tmp_path):
    def said(*command):
        done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and "Traceback" not in done.stderr.splitlines()[-2:][0]
        return done.stderr

    (tmp_path / "run.py").write_bytes((ROOT / "run.py").read_bytes())
    as_if_old = "import sys, runpy; sys.version_info = (3, 11); runpy.run_path('run.py')"
    assert "needs Python 3.15" in said("-c", as_if_old)
    (tmp_path / "pyproject.toml").write_text("not a project")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").write_text("version = 3.11.7")
    (tmp_path / ".venv/stale").touch()
    assert "The install failed" in said("run.py", "hjbkit")
    assert not (tmp_path / ".venv/stale").exists()
