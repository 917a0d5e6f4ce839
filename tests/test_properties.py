"""What must hold for any problem, tried on seeded random ones."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_earns

import hjbkit as hk

GRID = hk.Grid(points=129)
X = np.linspace(-1, 1, 21)


def drift(x, u, params):
    z = (x[0] - params["shift"]) / params["unit"]
    return params["unit"] * (params["a"][0] * jnp.sin(3 * z) - z / 2 + u) / params["second"]


def running(x, u, params):
    z, a = (x[0] - params["shift"]) / params["unit"], params["a"]
    payoff = jnp.cos(4 * a[1] * z + a[2]) - params["effort"] * u**2 + params["bonus"] * jnp.exp(-(z**2))
    return params["money"] * payoff / params["second"]


def random_problem(seed, noisy, kind=hk.Maximize, most=1.0, **changes):
    generator = np.random.default_rng(seed)
    ends = tuple(generator.choice(["open", "exit", "reflect"], 2))
    p = {
        "a": generator.uniform(-1, 1, 4),
        "shift": 0,
        "unit": 1,
        "second": 1,
        "money": 1,
        "bonus": 0,
        "effort": 0.5 * noisy,
    } | changes

    def diffusion(x, params):
        return params["unit"] * (0.4 + 0.2 * params["a"][3]) / jnp.sqrt(params["second"])

    return hk.Problem(
        states=[hk.Axis("x", p["shift"] - p["unit"], p["shift"] + p["unit"], ends)],
        controls=hk.Box(-most, most),
        drift=drift,
        diffusion=diffusion if noisy else None,
        objective=kind(running=running, exit=0.3 * p["money"], discount_rate=0.8 / p["second"]),
        params=p,
    )


pytestmark = pytest.mark.parametrize(("seed", "noisy"), [(0, True), (1, True), (2, True), (3, False), (4, False)])


def test_units_and_shifts_change_nothing(seed, noisy):
    plain = hk.solve(random_problem(seed, noisy), GRID)
    other = hk.solve(random_problem(seed, noisy, shift=5e4, unit=1e3, second=3600, money=1e-5), GRID)
    assert other.value(5e4 + 1e3 * X) / 1e-5 == pytest.approx(plain.value(X), abs=1e-5)


def test_minimize_mirrors_maximize(seed, noisy):
    cost = hk.solve(random_problem(seed, noisy, hk.Minimize, money=-1), GRID)
    assert -cost.value(X) == pytest.approx(hk.solve(random_problem(seed, noisy), GRID).value(X), abs=1e-10)


@pytest.mark.parametrize("more", [{"bonus": 0.05}, {"most": 1.3}])
def test_more_payoff_or_more_controls_never_hurt(seed, noisy, more):
    plain, richer = (hk.solve(random_problem(seed, noisy, **change), GRID) for change in ({}, more))
    assert np.all(richer.value(X) >= plain.value(X) - plain.error(X) - richer.error(X))
    assert np.any(richer.value(X) > plain.value(X))


def test_value_is_what_its_policy_earns(seed, noisy):
    assert_earns(hk.solve(random_problem(seed, noisy)), [-0.7, 0.4], slack=5e-3, paths=1000, duration=12)
