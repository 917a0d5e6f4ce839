"""The problems whose solutions are kept in tests/files, and the questions that are put to them.

Each file was written by the release of its format version, and `<name>.json` holds that release's answers.
"""

import jax.numpy as jnp
import numpy as np

import hjbkit as hk


def car():
    """Exits, walls, and the rival controls of a policy that looks ahead."""
    return hk.gallery.get("car-on-hill").problem


def course():
    """A ball of controls, a target, an obstacle and constraints."""
    return hk.gallery.get("obstacle-course").problem


def put():
    """A horizon and stopping, on a log axis with padding."""
    return hk.gallery.get("american-put").problem


def everything():
    """Bounds that move, regimes, a random exit payoff, time, `params`, correlated noise and an angle."""
    return hk.Problem(
        states=[hk.Axis("θ", -np.pi, np.pi, "periodic"), hk.Axis("stock", 0, 2, ("exit", "open"))],
        controls=hk.Box(lambda x: -1 - 0.1 * jnp.cos(x[0]), 1.0),
        drift=lambda x, u, regime, params: (u, params["growth"] * regime - 0.3 * x[1]),
        diffusion=[[0.3, 0.1], [0.0, 0.4]],
        regimes=[[-0.5, 0.5], [1.0, -1.0]],
        objective=hk.Minimize(
            running=lambda x, u, t: u**2 + (1 + t) * jnp.cos(x[0]),
            exit=lambda x, quantile: 2 * quantile,
            final=lambda x: jnp.tanh(x[1]),
            horizon=0.5,
            discount_rate=0.1,
        ),
        params={"growth": 0.4},
    )


def braking():
    """Open faces, a constraint and states that cannot keep it, on a mesh of continuous controls."""
    return hk.Problem(
        states=[hk.Axis("gap", 0, 2, ("constrain", "open")), hk.Axis("speed", -2, 2)],
        controls=hk.Box(-1, 1),
        drift=lambda x, u: (x[1], u),
        objective=hk.Minimize(running=lambda x, u: (x[0] - 1) ** 2 + u**2, discount_rate=1),
    )


POINTS = {car: 41, course: 21, put: 25, everything: 7, braking: 17}


def answers(solution):
    """At scattered states, times and regimes."""
    random, axes = np.random.default_rng(0), solution.outline.states
    x = np.column_stack([random.uniform(axis.low, axis.high, 24) for axis in axes])
    t = random.uniform(0, np.nan_to_num(solution.outline.horizon, posinf=0), 24)
    regime = random.integers(solution.outline.regimes, size=24)
    queries = ["value", "gradient", "error", "policy", "should_stop"]
    return {name: np.asarray(getattr(solution, name)(x, t, regime), float).tolist() for name in queries}
