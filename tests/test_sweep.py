import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import conftest
import jax.numpy as jnp
import numpy as np
import pytest
from distributed import Client

import hjbkit as hk

GRID, X = hk.Grid(points=65), np.linspace(-1, 1, 5)


def income(growth, rate=1.0):
    """Its value is x / rate + growth / rate², and it is infinite without a discount."""
    return hk.Problem(
        states=[hk.Axis("x", -1, 1)],
        drift=lambda x, params: params["growth"],
        diffusion=0.3,
        objective=hk.Maximize(running=lambda x: x[0], discount_rate=rate),
        params={"growth": growth},
    )


def assert_sweeps(executor):
    problems = [income(0.1), income(0.25, rate=0), income(0.4)]
    first, failed, last = hk.sweep(problems, GRID, executor=executor)
    np.testing.assert_allclose([first.value(X), last.value(X)], [X + 0.1, X + 0.4], atol=1e-3)
    assert last.problem is problems[2]
    assert np.abs(last.residual(X)).max() < 1e-2
    assert isinstance(failed, hk.Error)
    assert str(failed).startswith("Problem 1, with params={'growth': 0.25} and discount_rate=0: ")


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        yield client


def test_here_and_in_threads():
    assert_sweeps(None)
    with ThreadPoolExecutor(2) as pool:
        assert_sweeps(pool)


def test_on_a_dask_cluster(client):
    assert_sweeps(client.get_executor())
    assert_sweeps(client)


def test_on_forked_processes_from_a_script_without_a_main_guard():
    script = """
import concurrent.futures, multiprocessing, hjbkit as hk
paid = hk.Maximize(running=lambda x: x[0], discount_rate=2)
problem = hk.Problem(states=[hk.Axis("x", 0, 1, "reflect")], diffusion=1.0, objective=paid)
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    pool.submit(int).result()
    print(*(solution.value(0.5).round(3) for solution in hk.sweep([problem] * 2, executor=pool)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100) == "0.25 0.25\n"


def test_functions_travel_as_they_were_and_one_that_cannot_fails_alone(client, monkeypatch):
    lock, base, problems = threading.Lock(), income(0.0), []
    for growth in (0.1, 0.4):
        problems.append(base.replace(drift=lambda x: growth))  # noqa: B023
    monkeypatch.setattr(conftest, "GROWTH", 0.3)
    problems += [base.replace(drift=conftest.reads_a_global), base.replace(drift=lambda x: 0.0 * bool(lock))]
    *solutions, failed = hk.sweep(problems, GRID, executor=client)
    np.testing.assert_allclose([solution.value(0.0) for solution in solutions], [0.1, 0.4, 0.3], atol=1e-3)
    assert "cannot be sent" in str(failed)


def test_numbers_written_in_a_function_compile_nothing(compilations):
    hk.solve(income(0.0).replace(drift=lambda x: 0.2 - 0.1 * jnp.abs(x) ** 1.5), GRID)
    compilations.clear()
    still = hk.solve(income(0.0).replace(drift=lambda x: 0.3 - 1e-9 * jnp.abs(x) ** 1.1), GRID)
    assert not compilations
    assert still.value(0.0) == pytest.approx(0.3, abs=1e-3)


def test_a_missed_tolerance_keeps_its_solution_and_solutions_pickle(client):
    (missed,) = hk.sweep([income(0.1)], hk.Grid(points=9, tol=1e-15), executor=client)
    assert isinstance(missed, hk.AccuracyError)
    copy = pickle.loads(pickle.dumps(missed.solution))
    assert copy.value(0.0) == missed.solution.value(0.0) == pytest.approx(0.1, abs=0.01)
    assert copy.problem.params == {"growth": 0.1}


def test_refusals():
    with pytest.raises(hk.ProblemError, match=r"list of hk\.Problem"):
        hk.sweep(income(0.1))
    with pytest.raises(hk.ProblemError, match="running executor"):
        hk.sweep([income(0.1)], executor=ThreadPoolExecutor)
