"""Cases with continuous controls and no noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import hjbkit as hk
from hjbkit.gallery.case import Case, on_states


def obstacle_course() -> Case:
    radius = 0.4
    goal = 0.7
    reach = 0.1

    def time(x: Any, y: Any) -> Any:
        distance = np.maximum(np.hypot(x, y), radius)
        # The angle about the obstacle that is left between the two tangents.
        arc = np.abs(np.arctan2(y, -x)) - np.arccos(radius / distance) - np.arccos(radius / goal)
        around = np.sqrt(distance**2 - radius**2) + radius * arc + np.sqrt(goal**2 - radius**2)
        shortest = np.where(arc > 0, around, np.hypot(x + goal, y))
        return np.where(np.hypot(x, y) <= radius, np.inf, np.maximum(shortest - reach, 0))

    problem = hk.Problem(
        states=[hk.Axis("x", -1, 1, ends="constrain"), hk.Axis("y", -1, 1, ends="constrain")],
        controls=hk.Ball(1, 2),
        drift=lambda x, u: u,
        obstacle=lambda x: jnp.hypot(x[0], x[1]) - radius,
        target=lambda x: jnp.hypot(x[0] + goal, x[1]) - reach,
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )
    return Case(problem, on_states(time, 2))


def growth() -> Case:
    share = 0.3
    depreciation = 0.05
    rate = 0.05
    propensity = (rate + depreciation * (1 - share)) / share

    problem = hk.Problem(
        states=[hk.Axis("capital", 0.1, 10, ends="constrain")],
        controls=hk.Box(0, np.inf),
        drift=lambda x, u: x**share - depreciation * x - u,
        objective=hk.Maximize(running=lambda x, u: u ** (1 - share) / (1 - share), discount_rate=rate),
    )
    return Case(problem, on_states(lambda k: propensity**-share * (k ** (1 - share) / (1 - share) + 1 / rate), 1))
