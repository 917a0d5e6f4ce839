"""A solution as a labelled dataset."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from hjbkit.solution.solution import Solution


def to_dataset(solution: "Solution") -> xr.Dataset:
    space = solution.outline.space
    along = [
        np.exp(y) if log else y for y, log in zip(solution.representation.nodes(), space.logs, strict=True)
    ]
    x = np.stack(np.meshgrid(*along, indexing="ij"), axis=-1)

    def free(name: str) -> str:
        """An axis keeps its name, whatever it is called."""
        return free(name + "_") if name in space.names else name

    variables = {
        free("value"): (space.names, solution.value(x)),
        free("error"): (space.names, solution.error(x)),
    }
    if (shape := solution.outline.control_shape) != (0,):
        variables[free("policy")] = (
            space.names + (free("control"),) * len(shape),
            solution.policy.tabulated(x),
        )
    attributes = {"method": solution.report.method, "estimated_error": solution.report.error}
    return xr.Dataset(variables, dict(zip(space.names, along, strict=True)), attributes)
