"""The static facts about a model, from which solvers choose their methods."""

import dataclasses
from dataclasses import dataclass

from hjbkit.control.sets import ControlSet, FiniteSet
from hjbkit.model.functions import Functions
from hjbkit.model.space import Space


@dataclass(frozen=True)
class Traits:
    """They follow from the model's structure and from its traced functions, and never from their numbers."""

    noisy: bool
    correlated: bool  # the diffusion is a matrix
    switching: bool  # between regimes
    timed: bool  # by a horizon
    time_varying: bool
    varying_discount: bool
    target: bool
    obstacle: bool
    can_exit: bool
    constrained: bool
    stopping: bool
    random_exit: bool
    closed_loop: bool  # a policy is given
    stop_rule: bool  # and so is where it stops
    steered: bool  # there is a control to choose
    continuous_controls: bool
    moving_bounds: bool
    affine_drift: bool  # provably, in the control

    @classmethod
    def of(cls, space: Space, controls: ControlSet, functions: Functions) -> Traits:
        bounds = [side for side in (functions.low, functions.high) if side]
        return cls(
            noisy=functions.diffusion is not None,
            correlated=functions.diffusion is not None and len(functions.diffusion.shape) == 2,
            switching=functions.regimes is not None,
            timed=functions.final is not None,
            time_varying=any("t" in function.uses for function in functions.present().values()),
            varying_discount=functions.discount_rate is not None,
            target=functions.target is not None,
            obstacle=functions.obstacle is not None,
            can_exit=functions.target is not None or bool(space.faces("exit").any()),
            constrained=functions.obstacle is not None or bool(space.faces("constrain").any()),
            stopping=functions.stop is not None,
            random_exit="quantile" in functions.exit.uses,
            closed_loop=functions.policy is not None,
            stop_rule=functions.stop_rule is not None,
            steered=not isinstance(controls, FiniteSet) or controls.count > 1,
            continuous_controls=controls.continuous,
            moving_bounds=controls.continuous and any(side.uses for side in bounds),
            affine_drift=functions.drift.degree <= 1,
        )

    @property
    def random(self) -> bool:
        """Whether chance moves the state or the regime."""
        return self.noisy or self.switching

    @property
    def has_boundaries(self) -> bool:
        return self.can_exit or self.constrained

    @property
    def endless(self) -> bool:
        return not (self.can_exit or self.stopping or self.timed)

    def __str__(self) -> str:
        return ", ".join(name.replace("_", " ") for name, holds in dataclasses.asdict(self).items() if holds)
