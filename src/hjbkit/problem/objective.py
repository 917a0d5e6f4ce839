"""What is earned or paid."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from hjbkit.errors import ProblemError
from hjbkit.problem.numbers import as_finite

Payoff: TypeAlias = Callable[..., Any] | float | None


@dataclass(frozen=True, kw_only=True)
class Objective:
    sign: ClassVar[float]

    running: Payoff = None
    exit: Payoff = None
    discount_rate: float | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if (self.discount_rate is None) == (self.gamma is None):
            raise ProblemError(
                "Give exactly one of `discount_rate` and `gamma` = exp(-discount_rate). "
                "For an undiscounted problem write discount_rate=0."
            )
        if self.gamma is not None and not 0 < as_finite("`gamma`", self.gamma) <= 1:
            raise ProblemError(f"`gamma`, the discount over unit time, must be in (0, 1], not {self.gamma}.")
        if self.rate < 0:
            raise ProblemError(f"`discount_rate` must be zero or positive, not {self.rate:g}.")

    @property
    def rate(self) -> float:
        """The discount rate, however it was given."""
        if self.gamma is None:
            return as_finite("`discount_rate`", self.discount_rate)
        return abs(math.log(self.gamma))


class Maximize(Objective):
    """Earn `running(x, u)` per unit time, and `exit(x)` at an exit face or the target.

    A payoff is a model function or a number; one left out is zero. Give `discount_rate` or `gamma`.
    """

    sign = 1.0


class Minimize(Objective):
    """As `Maximize`, for costs. Results keep the sign of costs."""

    sign = -1.0
