"""Ready cases, most with known answers."""

import importlib
import inspect
from typing import Any

from hjbkit.errors import ProblemError, unknown_word
lazy from hjbkit.gallery.case import Case

# Each case is the function of the same name in its module. Listing them here needs no JAX.
_CASES = {
    "three-peaks": ("deterministic", "One state, and infinitely many false solutions of the HJB equation"),
    "car-on-hill": ("deterministic", "Swing an underpowered car to the top and arrive slowly"),
    "double-integrator": ("deterministic", "Bring a pushed mass to a target soonest"),
    "fuller": ("deterministic", "Undiscounted, with infinitely many switches on the way to rest"),
    "dubins-car": ("deterministic", "Three states: least time to a disc with a bounded turning rate"),
    "cart-pole": ("deterministic", "Four states: keep a pole up and its cart on the track"),
    "obstacle-course": ("continuous", "Least time around a disc, in any direction"),
    "growth": ("continuous", "Neoclassical growth: consume now or invest"),
    "noisy-pendulum": ("stochastic", "A smooth manufactured solution, with noise on the speed alone"),
    "merton": ("stochastic", "Consumption and portfolio choice"),
    "dividends": ("stochastic", "Pay out a surplus, and risk ruin"),
    "perpetual-put": ("stochastic", "When to exercise a put that never expires"),
    "american-put": ("stochastic", "The same put with a year to run"),
    "huggett": ("stochastic", "Saving under two income regimes and a borrowing limit"),
    "vasicek-bond": ("stochastic", "A bond under an interest rate that moves, and is negative in places"),
    "lqg": ("any_dimension", "Linear motion, quadratic cost, correlated noise (options: dim, horizon)"),
    "log-cosh": ("any_dimension", "A manufactured cost that is not quadratic (option: dim)"),
    "cube-exit": ("any_dimension", "Leave a cube soonest; the reciprocal is a false solution (option: dim)"),
    "han-jentzen-e": ("any_dimension", "Steer a diffusion to the origin in 100 dimensions (options: dim, strength)"),
    "two-lotteries": ("known_returns", "Walk to one of two random prizes; the law jumps with the choice"),
    "brownian-income": ("known_returns", "An income that diffuses, whose present value is normal"),
    "dufresne": ("known_returns", "A lognormal dividend, whose present value has a heavy tail"),
    "first-passage": ("known_returns", "A prize on first reaching zero (option: drift)"),
    "on-off": ("known_returns", "A payment that switches on and off, whose present value has a beta law"),
}


def names() -> list[str]:
    return list(_CASES)


def summary(name: str) -> str:
    return _entry(name)[1]


def get(name: str, **options: Any) -> Case:
    """The case's `.problem`, and its `.exact_value` if one is known."""
    build = getattr(importlib.import_module(f"{__name__}.{_entry(name)[0]}"), name.replace("-", "_"))
    offered = list(inspect.signature(build).parameters)
    for option in options.keys() - offered:
        raise ProblemError(f"{name!r} has no option {option!r}; its options are: {', '.join(offered) or 'none'}.")
    return build(**options)


def _entry(name: str) -> tuple[str, str]:
    if name not in names():
        raise unknown_word("The gallery name", name, _CASES)
    return _CASES[name]
