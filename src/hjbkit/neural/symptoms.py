"""What ends training early: signs that the problem has no answer, or that the network has lost it."""

from typing import NamedTuple

import jax
import numpy as np

from hjbkit.dynamics.guided import typical_time
from hjbkit.errors import ConvergenceError, ProblemError
from hjbkit.model.space import Space
from hjbkit.neural.schedule import Schedule
from hjbkit.neural.targets import TrainingTargets
from hjbkit.neural.units import Units

OVERFLOW = float(np.finfo(np.float32).max)
"""The network works in single precision."""


class Survey(NamedTuple):
    """The usable targets in the window."""

    values: np.ndarray
    paces: np.ndarray

    @classmethod
    def of(cls, space: Space, targets: TrainingTargets) -> Survey:
        space, y, (usable, values, paces, efforts) = jax.device_get(
            (space, targets.state.y, (targets.usable, targets.value, targets.pace, targets.effort))
        )
        if np.median(efforts) > 1e15:
            raise _no_maximum()
        kept = usable & space.holds(y)
        if not (kept.any() and np.abs(values[kept]).max() < OVERFLOW):
            raise _diverged()
        early = kept & (np.arange(len(kept)) < len(kept) // 4)  # later steps crowd where the paths lead
        return cls(values[early if early.any() else kept], paces[kept])

    def require_a_maximum(self, units: Units) -> None:
        """In the end, drag must not be all that holds the control back."""
        if typical_time(self.paces, np.inf) * units.pace_limit < 1.05:
            raise _no_maximum()


def require_convergence(schedule: Schedule) -> None:
    size = np.abs(schedule.watched)
    if not (np.isfinite(schedule.loss) and size.max() < OVERFLOW):
        raise _diverged()
    if schedule.is_restless and np.abs(schedule.change).mean() > 5e-3 * size.mean():
        raise ConvergenceError(
            f"After {schedule.rounds} rounds the value has reached a size of {size.max():.3g} and is still moving. "
            "The gain or the cost is endless, or takes very long to add up. Raise `discount_rate`, or give a `horizon`."
        )


def _diverged() -> ConvergenceError:
    return ConvergenceError(
        "Training diverged. Check that the value is finite: the discount must outweigh any growth of the payoff. "
        "A network of your own must be smooth, and give no NaN."
    )


def _no_maximum() -> ProblemError:
    return ProblemError(
        "The best control runs off to infinity, so the Hamiltonian has no maximum. Bound the control, or give it "
        "a cost that grows faster than its effect."
    )
