"""Problems that played no part in choosing the neural solver's settings."""

import itertools

import jax.numpy as jnp
import numpy as np

import hjbkit as hk
from hjbkit.gallery.case import Case


def basket_put(dim=8):
    """A perpetual put on the geometric mean of correlated prices, which itself moves as one price does."""
    rate, sizes = 0.06, np.linspace(0.15, 0.35, dim)
    covariance = np.outer(sizes, sizes) * (0.5 + 0.5 * np.eye(dim))
    root, variance = np.linalg.cholesky(covariance), covariance.mean()
    growth = rate - np.mean(sizes**2) / 2
    power = -(growth + np.sqrt(growth**2 + 2 * rate * variance)) / variance
    edge = 40 * power / (power - 1)
    problem = hk.Problem(
        states=[hk.Axis(f"s{k + 1}", 15, 80, scale="log") for k in range(dim)],
        drift=lambda x: rate * x,
        diffusion=lambda x: x[:, None] * root,
        objective=hk.Maximize(stop=lambda x: jnp.maximum(40 - jnp.exp(jnp.log(x).mean()), 0), discount_rate=rate),
    )

    def value(x):
        mean = np.exp(np.log(x).mean(axis=-1))
        return np.where(mean < edge, 40 - mean, (40 - edge) * (mean / edge) ** power)

    return Case(problem, value)


def saturated_ring(dim=20):
    """Manufactured: a cost that is no sum of ridges, with bounded controls and noise that varies."""
    form = np.eye(dim) + 0.4 * (np.roll(np.eye(dim), 1, 0) + np.roll(np.eye(dim), 1, 1))

    def free(x):
        return jnp.sin(2 * jnp.roll(x, 1)) / 2 - x / 4

    def noise(x):
        return 0.3 + 0.1 * jnp.cos(3 * x)

    def running(x, u):
        cost = jnp.sqrt(1 + x @ form @ x)
        slope = form @ x / cost
        best = jnp.clip(-slope, -0.2, 0.2)
        change = slope @ (free(x) + best) + noise(x) ** 2 @ (1 - slope**2) / cost / 2
        return cost - change + (u @ u - best @ best) / 2

    problem = hk.Problem(
        states=[hk.Axis(f"x{k + 1}", -1, 1) for k in range(dim)],
        controls=hk.Box(np.full(dim, -0.2), 0.2),
        drift=lambda x, u: free(x) + u,
        diffusion=noise,
        objective=hk.Minimize(running=running, discount_rate=1),
    )
    return Case(problem, lambda x: np.sqrt(1 + np.sum(x @ form * x, axis=-1)))


def three_fullers():
    """Three independent masses: six states, eight choices, no noise and no discount."""
    one = hk.gallery.get("fuller").exact_value
    problem = hk.Problem(
        states=[hk.Axis(f"{name}{k}", -1, 1) for name in "xv" for k in range(3)],
        controls=hk.Choices(list(itertools.product([-1, 1], repeat=3))),
        drift=lambda x, u: jnp.concatenate([x[3:], u]),
        objective=hk.Minimize(running=lambda x: x[:3] @ x[:3], discount_rate=0),
    )
    return Case(problem, lambda x: sum(one(x[..., [k, k + 3]]) for k in range(3)))
