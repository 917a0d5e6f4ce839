"""`sweep`: many problems, here or on any executor."""

import functools
import pickle
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import jax
import numpy as np

from hjbkit.errors import AccuracyError, Error, ProblemError
from hjbkit.problem.problem import Problem, require_problem
from hjbkit.runtime.memory import sharers
from hjbkit.runtime.processes import in_fresh_process, is_forked
from hjbkit.runtime.progress import log
from hjbkit.runtime.threads import CORES
from hjbkit.solution.solution import Solution
from hjbkit.solving.verbs import Solver, require_solver, solve


def sweep(problems: Iterable[Problem], solver: Solver | None = None, *, executor: Any = None) -> list[Solution | Error]:
    """Solve each problem. One that fails leaves an `hk.Error` in its place, which names its parameters.

    `executor` is any of `concurrent.futures`, or a Dask client. Without one, they are solved here in turn.
    """
    if not isinstance(problems, Iterable):
        raise ProblemError(f"`problems` must be a list of hk.Problem, not a {type(problems).__name__}.")
    problems = [require_problem(problem) for problem in problems]
    futures = []
    require_solver(solver)
    if getattr(solver, "checkpoint", None) is not None:
        raise ProblemError("One `checkpoint` cannot serve many problems. Leave it out of a sweep.")
    if not (executor is None or (hasattr(executor, "submit") and not isinstance(executor, type))):
        raise ProblemError(f"`executor` must be a running executor or a Dask client, not {executor!r:.80}.")

    def begin(problem: Problem) -> Callable[[], Solution | Error]:
        if executor is None:
            return functools.partial(solve, problem, solver)
        workers = min(_workers(executor), len(problems))
        if isinstance(executor, ThreadPoolExecutor):
            futures.append(executor.submit(_solve_sharing, workers, problem, solver))
            return futures[-1].result
        futures.append(future := executor.submit(_work, cloudpickle.dumps((workers, problem, solver))))
        return lambda: _received(pickle.loads(future.result()), problem, solver)

    try:
        begun = [_outcome(begin, problem) for problem in problems]
        results = []
        for k, (problem, finish) in enumerate(zip(problems, begun, strict=True)):
            result = finish if isinstance(finish, Error) else _outcome(finish)
            results.append(_labelled(result, k, problem) if isinstance(result, Error) else result)
            log.info("problem %d of %d", k + 1, len(problems))
        return results
    except KeyboardInterrupt:
        for future in futures:
            future.cancel()
        raise


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as cause:
        traceback.clear_frames(cause.__traceback__)  # they hold the solver's arrays
        if isinstance(cause, Error):
            return cause
        failure = Error(f"{type(cause).__name__}: {cause}")
        failure.__cause__ = cause
        return failure


def _labelled(error: Error, index: int, problem: Problem) -> Error:
    def brief(leaf: Any) -> Any:
        return leaf.tolist() if np.size(leaf) <= 8 else f"array of shape {leaf.shape}"

    params = "" if problem.params is None else f"params={jax.tree.map(brief, problem.params)!r:.500} and "
    rate = "a function" if callable(problem.objective.rate) else f"{problem.objective.rate:g}"
    error.args = (f"Problem {index}, with {params}discount_rate={rate}: {error}",)
    error.params = problem.params  # type: ignore[attr-defined]
    return error


def _received(result: Any, problem: Problem, solver: Solver | None) -> Any:
    """A worker imports a module's function anew, and so may have solved it with other globals."""
    solution = getattr(result, "solution", result)
    if isinstance(solution, Solution) and solution.outline.difference(problem):
        return solve(problem, solver)
    return _attached(result, problem)


def _attached(result: Any, problem: Problem | None) -> Any:
    """A solution travels without its problem, which the sender has."""
    if isinstance(result, AccuracyError):
        result.solution = _attached(result.solution, problem)
    return result.with_problem(problem) if isinstance(result, Solution) else result


def _workers(executor: Any) -> int:
    """On one machine. A Dask client does not say, and starts one for each core by default."""
    return getattr(executor, "_max_workers", CORES)


def _solve_sharing(workers: int, problem: Problem, solver: Solver | None) -> Solution:
    with sharers.set(workers):
        return solve(problem, solver)


def _work(job: bytes) -> bytes:
    if is_forked():
        return in_fresh_process(_work, job)
    return cloudpickle.dumps(_attached(_outcome(lambda: _solve_sharing(*pickle.loads(job))), None))
