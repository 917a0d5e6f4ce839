"""A network of quantiles for `brownian-income`, trained on the statistical HJB loss alone."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hjbkit as hk
from hjbkit.papers.layout import CURED, FALSE, TRUE, Result, panel_row, spread, table

ATOMS = 16
LEVELS = (np.arange(ATOMS) + 0.5) / ATOMS
X = np.linspace(-2, 2, 33)


def on_the_loss(seeds: int, steps: int) -> Result:
    case = hk.gallery.get("brownian-income")
    names = {"the whole loss": 0.0, "without the statistical diffusivity": 1.0}
    figure, panels = panel_row("A network trained on the loss, with the exact quantiles dotted", names, sharey=True)
    assert case.exact_returns is not None
    law = case.exact_returns(X)
    rows = []
    exact = law.ppf(LEVELS[:, None]).T
    train = eqx.filter_jit(functools.partial(_train, case.problem, steps))
    for axes, (name, dropped), ink in zip(panels, names.items(), (CURED, FALSE), strict=True):
        runs = np.array([train(jnp.float32(dropped), jax.random.key(seed)) for seed in range(seeds)])
        axes.plot(X, runs[0] - X[:, None], color=ink, linewidth=1)
        axes.plot(X, exact - X[:, None], ":", color=TRUE, linewidth=1)
        axes.set(xlabel="income", ylabel="return less income")
        errors = np.abs(runs - exact).mean(axis=(1, 2)) / law.std().mean()
        spreads = runs.std(axis=2).mean(axis=1)
        rows.append([name, spread(errors), spread(spreads)])
    headings = ["loss", "mean error per standard deviation", f"spread, exactly {exact.std(axis=1).mean():.2g}"]
    return Result(figure, table("A network trained on the loss: median and range over the seeds", headings, rows))


def _quantiles(network: Any, x: Any) -> Any:
    """Positive gaps keep them from crossing. The linear part carries them past the window."""
    line, layers = network
    outputs = layers(x / 10)
    rising = jnp.cumsum(0.003 + 0.1 * jnp.exp(outputs[1:]))
    return line(x) + 0.1 * outputs[0] + rising - rising.mean()


def _train(problem: hk.Problem, steps: int, dropped: Any, key: Any) -> Any:
    keys = jax.random.split(key, 3)
    network = eqx.nn.Linear(1, "scalar", key=keys[0]), eqx.nn.MLP(1, ATOMS + 1, 16, 1, jnp.tanh, key=keys[1])
    weights, rest = eqx.partition(network, eqx.is_array)
    optimiser = optax.adam(optax.cosine_decay_schedule(2e-2, steps, 0.01))
    imputation = hk.quantile_imputation()

    def loss(weights: Any, key: Any) -> Any:
        quantiles = functools.partial(_quantiles, eqx.combine(weights, rest))
        x = 5 * jax.random.uniform(key, (32, 1), minval=-1)  # paths leave the window, and it has no boundary values
        atoms = jax.lax.stop_gradient(jax.vmap(quantiles)(x))
        found = jax.vmap(lambda x, z: hk.statistical_residual(problem, None, quantiles, imputation, x, z))(x, atoms)
        # Times the spread, the residual has the units of a return, and a wider law earns nothing by flattening it.
        residual = (found.total - dropped * found.statistical) * jax.vmap(quantiles)(x).std(axis=1, keepdims=True)
        return jnp.mean(residual**2)

    def descend(carry: tuple[Any, Any], key: Any) -> tuple[tuple[Any, Any], None]:
        updates, moments = optimiser.update(jax.grad(loss)(carry[0], key), carry[1])
        return (optax.apply_updates(carry[0], updates), moments), None

    weights = jax.lax.scan(descend, (weights, optimiser.init(weights)), jax.random.split(keys[2], steps))[0][0]
    return jax.vmap(functools.partial(_quantiles, eqx.combine(weights, rest)))(X[:, None])
