"""The sizes that a network's inputs and output are measured in, found from the model and from its paths."""

from typing import NamedTuple

import numpy as np

from hjbkit.dynamics.guided import typical_time
from hjbkit.model.model import Model
from hjbkit.model.scales import Scales
from hjbkit.runtime.arrays import Array

STRAIGHT = 1e-9
"""The `bend` of an output that is linear."""
HEADROOM = 10
"""The pace limit, in typical paces."""


class Units(NamedTuple):
    """V = shift + scale * sinh(bend * output) / bend, for inputs (y - centre) / half_width."""

    centre: Array
    half_width: Array
    shift: Array
    scale: Array
    bend: Array
    time_scale: Array
    pace_limit: Array  # past which an unbounded control meets drag
    foresight: Array  # how many time scales ahead the policy looks for an end of the process or a cliff

    @classmethod
    def guess(cls, model: Model, sizes: Scales) -> Units:
        window = np.asarray(model.space.window)
        time = 1 / max(2 / sizes.crossing_time, float(model.discount_rate), 1 / float(model.horizon))
        numbers = np.array([0, sizes.payoff_size * time or 1, STRAIGHT, time, 3 / time, 0.4])
        return cls(window.mean(axis=0), (window[1] - window[0]) / 2, *numbers)

    def paced(self, paces: np.ndarray) -> Units:
        time = np.float64(typical_time(paces, self.time_scale))
        return self._replace(
            time_scale=time, pace_limit=np.clip(HEADROOM / time, self.pace_limit, 1.5 * self.pace_limit)
        )

    def sized(self, values: np.ndarray, on_log_axes: bool, anew: bool) -> Units:
        """Fitted to these values, or else the same object if it fits well enough and need not be made `anew`."""
        small, large = np.quantile(np.abs(values), [0.1, 0.9])
        if on_log_axes and large > 10 * small:  # a power law, which wants the same relative error throughout
            shift, scale, bend = np.array([0, max(small, large / 300), 1])
        else:
            shift, scale, bend = np.array([values.mean(), max(values.std(), 1e-3 * large) or self.scale, STRAIGHT])
        fits = bend == self.bend and 0.6 < scale / self.scale < 1.6 and abs(shift - self.shift) < scale
        return self if fits and not anew else self._replace(shift=shift, scale=scale, bend=bend)
