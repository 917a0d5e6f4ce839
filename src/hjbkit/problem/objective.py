"""What is earned or paid."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from hjbkit.errors import ProblemError
from hjbkit.problem.arguments import KnownKeywords, as_finite, as_positive

type Payoff = Callable[..., Any] | float | None


@dataclass(frozen=True, kw_only=True)
class Objective(KnownKeywords):
    sign: ClassVar[float]

    running: Payoff = None
    exit: Payoff = None
    stop: Payoff = None
    final: Payoff = None
    horizon: float | None = None
    discount_rate: Callable[..., Any] | float | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if self.horizon is not None:
            object.__setattr__(self, "horizon", as_positive("`horizon`", self.horizon))
        elif self.final is not None:
            raise ProblemError("`final` is paid at the horizon, so it needs `horizon`.")
        given = (self.discount_rate is not None) + (self.gamma is not None)
        if given == 2 or not (given or self.horizon):
            raise ProblemError(
                "Give exactly one of `discount_rate` and `gamma` = exp(-discount_rate). "
                "For an undiscounted problem write discount_rate=0."
            )
        if self.gamma is not None and not 0 < as_finite("`gamma`", self.gamma) <= 1:
            raise ProblemError(f"`gamma`, the discount over unit time, must be in (0, 1], not {self.gamma}.")
        if not callable(self.rate) and self.rate < 0:
            raise ProblemError(
                f"`discount_rate` must be zero or positive, not {self.rate:g}. Only a function may be negative."
            )

    @property
    def rate(self) -> Any:
        """The discount rate, however it was given: a number or a model function."""
        if callable(self.discount_rate):
            return self.discount_rate
        if self.gamma is None:
            return as_finite("`discount_rate`", 0 if self.discount_rate is None else self.discount_rate)
        return abs(math.log(self.gamma))


class Maximize(Objective):
    """Earn `running(x, u)` per unit time, and `exit(x)` at an exit face or the target.

    With `stop(x)` the process may be ended at will for that payoff, and `final(x)` is paid at the
    `horizon`. A payoff is a model function or a number; one left out is zero. Give `discount_rate` or
    `gamma`, unless there is a horizon. `discount_rate` may be a model function too.
    """

    sign = 1.0


class Minimize(Objective):
    """As `Maximize`, for costs. Results keep the sign of costs."""

    sign = -1.0


def as_rate(discount_rate: Any) -> float:
    """For the verbs that take no function."""
    return Maximize(discount_rate=as_finite("`discount_rate`", discount_rate)).rate
