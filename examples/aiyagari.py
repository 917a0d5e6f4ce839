"""The Aiyagari equilibrium: the interest rate at which households save what firms invest.

Only `params` changes between solves, so nothing is compiled again.
"""

import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq

import hjbkit as hk

CAPITAL_SHARE, DEPRECIATION, IMPATIENCE = 1 / 3, 0.05, 0.05
PRODUCTIVITY = np.array([0.5, 1.5])  # equally likely, so that one unit of labour is supplied


def capital_demand(interest):
    return (CAPITAL_SHARE / (interest + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))


def prices(interest):
    return {"interest": interest, "wage": (1 - CAPITAL_SHARE) * capital_demand(interest) ** CAPITAL_SHARE}


def saving(x, u, regime, params):
    return params["wage"] * jnp.array(PRODUCTIVITY)[regime] + params["interest"] * x - u


household = hk.Problem(
    states=[hk.Axis("assets", 0, 100, ends="constrain")],
    controls=hk.Box(0, np.inf),
    drift=saving,
    regimes=[[-0.3, 0.3], [0.3, -0.3]],
    objective=hk.Maximize(running=lambda x, u: -1 / u, discount_rate=IMPATIENCE),
    params=prices(0.03),
)


def population(interest):
    return hk.stationary_distribution(hk.solve(household.replace(params=prices(interest))))


def equilibrium():
    return brentq(lambda r: population(r).expect(lambda x: x[0]) - capital_demand(r), 0.01, 0.049, xtol=1e-7)


if __name__ == "__main__":
    interest = equilibrium()
    print(f"interest {interest:.3%}, capital {capital_demand(interest):.3f}")
