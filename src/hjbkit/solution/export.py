"""A solution as a labelled dataset."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from hjbkit.solution.solution import Solution


def to_dataset(solution: "Solution") -> xr.Dataset:
    outline, found = solution.outline, solution.representation
    space = outline.space

    def free(name: str) -> str:
        """An axis keeps its name, whatever it is called."""
        return free(name + "_") if name in space.names else name

    along = [np.exp(y) if log else y for y, log in zip(found.nodes(), space.logs, strict=True)]
    coordinates = {
        free("t"): found.times,
        free("regime"): np.arange(space.regimes),
        **dict(zip(space.names, along, strict=True)),
    }
    t, regime, *_ = np.meshgrid(*coordinates.values(), indexing="ij", sparse=True)
    where, dims = (np.stack(np.meshgrid(*along, indexing="ij"), axis=-1), t, regime), tuple(coordinates)
    variables = {free("value"): (dims, solution.value(*where)), free("error"): (dims, solution.error(*where))}
    if outline.control_shape != (0,):
        variables[free("policy")] = (
            dims + (free("control"),) * len(outline.control_shape),
            solution.policy.tabulated(*where),
        )
    if "stop" in outline.probes:
        variables[free("should_stop")] = dims, solution.should_stop(*where)
    dataset = xr.Dataset(
        variables, coordinates, {"method": solution.report.method, "estimated_error": solution.report.error}
    )
    return dataset.squeeze([dim for dim in dims[:2] if dataset.sizes[dim] == 1], drop=True)
