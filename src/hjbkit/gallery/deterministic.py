"""Cases without noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np

import hjbkit as hk
from hjbkit.gallery.case import Case, on_states

GRAVITY = 9.81


def three_peaks() -> Case:
    def value(x: Any) -> Any:
        return 0.5 ** np.minimum(np.minimum(x, 1 - x), np.maximum(np.abs(x - 0.5) - 0.1, 0))

    problem = hk.Problem(
        states=[hk.Axis("x", 0, 1, ends="exit")],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: u,
        objective=hk.Maximize(
            running=lambda x: jnp.where(jnp.abs(x[0] - 0.5) <= 0.1, np.log(2), 0.0), exit=1.0, gamma=0.5
        ),
    )
    return Case(problem, on_states(value, 1))


def car_on_hill() -> Case:
    def drift(x: Any, u: Any) -> Any:
        position, velocity = x
        slope = jnp.where(position < 0, 2 * position + 1, 1 / jnp.sqrt(1 + 5 * position**2) ** 3)
        return velocity, u / jnp.sqrt(1 + slope**2) - GRAVITY * slope / (1 + slope**2)

    problem = hk.Problem(
        states=[hk.Axis("position", -1, 1, ends="exit"), hk.Axis("velocity", -4, 4, ends="reflect")],
        controls=hk.Choices([-4, 4]),
        drift=drift,
        objective=hk.Maximize(exit=lambda x: jnp.where(x[0] > 0, 1 - jnp.abs(x[1]) / 2, -1.0), gamma=0.6),
    )
    return Case(problem)


def _pushed_mass(**rest: Any) -> hk.Problem:
    return hk.Problem(
        states=[hk.Axis("position", -1, 1), hk.Axis("velocity", -1, 1)],
        controls=hk.Choices([-1, 1]),
        drift=lambda x, u: (x[1], u),
        **rest,
    )


def _least_time(position: Any, velocity: Any, xp: Any) -> Any:
    side = xp.where(position + velocity * xp.abs(velocity) / 2 >= 0, 1.0, -1.0)
    return side * velocity + 2 * xp.sqrt(xp.maximum(side * position + velocity**2 / 2, 0))


def double_integrator() -> Case:
    def value(position: Any, velocity: Any) -> Any:
        return np.exp(-0.5 * np.maximum(_least_time(position, velocity, np) - 0.5, 0))

    problem = _pushed_mass(
        target=lambda x: _least_time(x[0], x[1], jnp) - 0.5, objective=hk.Maximize(exit=1.0, discount_rate=0.5)
    )
    return Case(problem, on_states(value, 2))


def fuller() -> Case:
    switch = np.sqrt((np.sqrt(33) - 1) / 24)
    # The constant that makes the cost continuous across the switching curve x = -switch * v|v|.
    constant = (2 * switch**2 + 4 / 15) / ((0.5 + switch) ** 2.5 - (0.5 - switch) ** 2.5)

    def cost(position: Any, velocity: Any) -> Any:
        side = np.where(position + switch * velocity * np.abs(velocity) >= 0, 1, -1)
        x = side * position
        v = side * velocity
        return x**2 * v + 2 / 3 * x * v**3 + 2 / 15 * v**5 + constant * (x + v**2 / 2) ** 2.5

    problem = _pushed_mass(objective=hk.Minimize(running=lambda x: x[0] ** 2, discount_rate=0))
    return Case(problem, on_states(cost, 2))


def dubins_car() -> Case:
    problem = hk.Problem(
        states=[hk.Axis("x", -2, 2), hk.Axis("y", -2, 2), hk.Axis("heading", -np.pi, np.pi, ends="periodic")],
        controls=hk.Choices([-2, 0, 2]),
        drift=lambda x, u: (jnp.cos(x[2]), jnp.sin(x[2]), u),
        target=lambda x: jnp.hypot(x[0], x[1]) - 0.4,
        objective=hk.Minimize(running=1.0, discount_rate=0),
    )
    return Case(problem)


def cart_pole() -> Case:
    def drift(x: Any, u: Any, params: Any) -> Any:
        _, speed, angle, spin = x
        total = params["cart_mass"] + params["pole_mass"]
        length = params["half_length"]
        share = params["pole_mass"] / total
        sin = jnp.sin(angle)
        cos = jnp.cos(angle)
        push = u / total + share * length * spin**2 * sin
        twist = (GRAVITY * sin - cos * push) / (length * (4 / 3 - share * cos**2))
        return speed, push - share * length * twist * cos, spin, twist

    problem = hk.Problem(
        states=[
            hk.Axis("position", -2.4, 2.4, ends="exit"),
            hk.Axis("speed", -3, 3, ends="exit"),
            hk.Axis("angle", -0.4, 0.4, ends="exit"),
            hk.Axis("spin", -3, 3, ends="exit"),
        ],
        controls=hk.Choices([-10, 0, 10]),
        drift=drift,
        objective=hk.Maximize(
            running=lambda x: 1 - 0.5 * (x[0] / 2.4) ** 2 - 0.5 * (x[2] / 0.4) ** 2, discount_rate=1.0
        ),
        params={"cart_mass": 1.0, "pole_mass": 0.1, "half_length": 0.5},
    )
    return Case(problem)
