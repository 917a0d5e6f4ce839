"""What the benchmarks share: the error measure, and timing in and out of process."""

import os
import subprocess
import sys
import time

import numpy as np
from scipy.stats import qmc


def window_points(problem, count=4096):
    unit = qmc.Sobol(len(problem.states), seed=0).random(count)
    low, high, log = np.array([(a.low, a.high, a.scale == "log") for a in problem.states]).T
    return np.where(log, low * np.abs(high / np.where(log, low, 1)) ** unit, low + (high - low) * unit)


def relative_error(found, exact):
    """The mean absolute error over the range, where both are finite."""
    both = np.isfinite(found) & np.isfinite(exact)
    return np.abs(found[both] - exact[both]).mean() / np.ptp(exact[both])


def best_time(call, repeats=5, budget=3.0):
    """The least of a few runs, and the result."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def whole_process(*arguments):
    """Seconds and peak gigabytes of a new Python process, and what it printed."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output
