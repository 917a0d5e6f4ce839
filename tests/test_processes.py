"""What needs a process of its own: several devices, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import time

import pytest

SEVERAL_DEVICES = """
import jax, numpy as np, hjbkit as hk
from hjbkit.neural import training
from hjbkit.dynamics import simulation

used = []

def watched(function):
    def call(*arguments):
        result = function(*arguments)
        used.append(jax.tree.leaves(result)[0].sharding)
        return result
    return call

simulation.walk_on, training.gather = watched(simulation.walk_on), watched(training.gather)
case = hk.gallery.get("brownian-income")

def returns():
    return hk.simulate(case.problem, None, 1.0, paths=1000, duration=1).returns

spread = returns()
assert len({device for sharding in used for device in sharding.device_set}) == 3
with jax.default_device(jax.devices()[1]):
    assert np.array_equal(returns(), spread)

used.clear()
x, solution = np.linspace(-2, 2, 9), hk.solve(case.problem, hk.Neural())
assert all(len(sharding.device_set) == 3 for sharding in used) and used
assert np.abs(solution.value(x) - case.exact_value(x)).max() < 0.03
"""


def test_simulate_and_neural_use_every_device():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], env=os.environ | settings, check=True, timeout=300)


INTERRUPTED = """
import jax, hjbkit as hk

def announce(event, *_, fun_name="", **__):
    if event.endswith("mlir_module_duration") and fun_name == "jit(gather)":
        print("compiling", flush=True)
    if event.endswith("backend_compile_duration") and fun_name == "jit(gather)":
        print("compiled", flush=True)

jax.monitoring.register_event_duration_secs_listener(announce)
try:
    hk.solve(hk.gallery.get("cube-exit", dim=6).problem)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_does_not_wait_for_the_compiler():
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"compiling\n"
        time.sleep(0.2)
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == b"interrupted\n"
        assert child.wait(60) == 0
