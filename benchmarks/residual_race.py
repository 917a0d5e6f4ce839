"""Training time to an error of 1% on log-cosh in ten dimensions: python benchmarks/residual_race.py

The rival is a network trained on the HJB residual, with the control derived by hand. Compilation and scoring
are not timed, for either side. Its fastest setting counts.
"""

import functools
import itertools
import os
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


def plain_jax(depth, activation, rate, reach, limit):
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


def deepxde(depth, activation, rate, reach, limit):
    """The same network, states and optimiser, on PyTorch."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde
    import torch

    running, random = (jax.jit(jax.vmap(lambda x: CASE.problem.objective.running(x, 0 * x))), np.random.default_rng(0))

    def equation(x, value, source):
        slope = torch.autograd.grad(value.sum(), x, create_graph=True)[0]
        laplacian = sum(dde.grad.hessian(value, x, i=k, j=k) for k in range(DIM))
        return source - (slope**2).sum(1, keepdim=True) / 2 + laplacian / 8 - value

    class Normal(dde.geometry.Hypercube):
        def random_points(self, n, **_):
            return np.float32(reach * random.normal(size=(n, DIM)))

    class Score(dde.callbacks.Callback):
        seconds, least, began = 0.0, np.inf, None

        def on_epoch_end(self):
            if self.model.train_state.step % STEPS == 0:
                self.seconds += time.perf_counter() - (self.began or time.perf_counter())
                self.least = min(self.least, relative_error(self.model.predict(np.float32(X))[:, 0], TRUTH))
                self.model.stop_training = self.least <= GOAL or self.seconds > limit
                self.began = time.perf_counter()

    dde.config.set_random_seed(0)
    data = dde.data.PDE(
        Normal([-1] * DIM, [1] * DIM), equation, [], 128, train_distribution="pseudo",
        auxiliary_var_function=lambda x: np.array(running(x))[:, None],
    )  # fmt: skip
    network = dde.nn.FNN([DIM, *[64] * depth, 1], getattr(torch.nn.functional, activation), "Glorot uniform")
    model, score = dde.Model(data, network), Score()
    model.compile("adam", lr=rate, decay=("inverse time", 30 * STEPS, 1.0), verbose=0)
    model.train(
        iterations=10**6, display_every=10**6, callbacks=[dde.callbacks.PDEPointResampler(period=1), score], verbose=0
    )
    return score.seconds, score.least


def ours():
    """The least budget that meets the goal, and the warm time of the whole call, which verifies too."""
    for seconds in (1e-3, 0.1, 0.2, 0.3, 0.5, 1, 2, 4, 8):
        solution = hk.solve(CASE.problem, hk.Neural(seconds=seconds, tol=1e9, progress=False))
        if (error := relative_error(solution.value(X), TRUTH)) <= GOAL:
            break
    return seconds, solution.report.seconds, error


if __name__ == "__main__":
    print("| solver | s | error |\n|---|---|---|")
    print("| Neural | {} of training, {:.1f} with verification | {:.2g} |".format(*ours()), flush=True)
    for rival in (plain_jax, deepxde):
        runs = []
        for setting in itertools.product((1, 2), ("softplus", "silu"), (3e-2, 1e-2), (0.7, 1.1)):
            limit = min([LONGEST, *(seconds for seconds, error, _ in runs if error <= GOAL)])
            runs.append((*rival(*setting, limit), setting))
        seconds, error, setting = min(runs, key=lambda run: (max(run[1], GOAL), run[0]))
        print(f"| {rival.__name__} {setting} | {seconds:.1f} | {error:.2g} |", flush=True)
