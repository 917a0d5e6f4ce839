"""Training time to an error of 1% on log-cosh in ten dimensions: python benchmarks/residual_race.py

The rival is a network trained on the HJB residual, with the control derived by hand. Compilation and scoring
are not timed, for either side. Its fastest setting counts.
"""

import functools
import itertools
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import relative_error, window_points

import hjbkit as hk

DIM, GOAL, LONGEST = 10, 0.01, 20.0
CASE = hk.gallery.get("log-cosh", dim=DIM)
X = window_points(CASE.problem, 1024)
TRUTH, STEPS = CASE.exact_value(X), 100
ADAM = optax.scale_by_adam()


def residual(network, x):
    slope, bend = jax.linearize(jax.grad(network), x)
    laplacian = jnp.trace(jax.vmap(bend)(jnp.eye(DIM)))
    return CASE.problem.objective.running(x, 0 * x) - slope @ slope / 2 + laplacian / 8 - network(x)


@eqx.filter_jit
def descend(network, moments, rate, reach, key):
    """Paths leave the window, and there is no boundary condition, so states are drawn from a wider normal law."""
    weights, rest = eqx.partition(network, eqx.is_array)

    def loss(weights, x):
        return jnp.mean(jax.vmap(functools.partial(residual, eqx.combine(weights, rest)))(x) ** 2)

    def step(carry, key):
        gradients = jax.grad(loss)(carry[0], reach * jax.random.normal(key, (128, DIM)))
        ways, moments = ADAM.update(gradients, carry[1])
        return (jax.tree.map(lambda weight, way: weight - rate * way, carry[0], ways), moments), None

    weights, moments = jax.lax.scan(step, (weights, moments), jax.random.split(key, STEPS))[0]
    return eqx.combine(weights, rest), moments


def rival(depth, activation, rate, reach, limit):
    network = eqx.nn.MLP(DIM, "scalar", 64, depth, getattr(jax.nn, activation), key=jax.random.key(0))
    moments, seconds, least = ADAM.init(eqx.filter(network, eqx.is_array)), 0.0, np.inf
    for call in itertools.count():
        began = time.perf_counter()
        arguments = jnp.float32(rate / (1 + call / 30)), jnp.float32(reach), jax.random.key(call)
        network, moments = jax.block_until_ready(descend(network, moments, *arguments))
        seconds += (time.perf_counter() - began) * (call > 0)
        least = min(least, relative_error(np.asarray(jax.vmap(network)(X)), TRUTH))
        if least <= GOAL or seconds > limit:
            break
    return seconds, least


def ours():
    """The least budget that meets the goal. The time includes the verification."""
    for seconds in (0.5, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12):  # the first compiles
        solution = hk.solve(CASE.problem, hk.Neural(seconds=seconds, tol=1e9, progress=False))
        if (error := relative_error(solution.value(X), TRUTH)) <= GOAL:
            break
    return seconds, solution.report.seconds, error


if __name__ == "__main__":
    print("| solver | s | error |\n|---|---|---|")
    print("| Neural | {} of training, {:.1f} with verification | {:.2g} |".format(*ours()), flush=True)
    limit = LONGEST
    for setting in itertools.product((1, 2), ("softplus", "silu"), (1e-2, 3e-2), (0.7, 1.1)):
        seconds, error = rival(*setting, limit)
        limit = min(limit, seconds) if error <= GOAL else limit
        print(
            f"| residual {setting} | {seconds:.1f}{' (missed)' * int(error > GOAL)} | {error:.2g} |",
            flush=True,
        )
