"""A solution as a labelled dataset."""

from typing import Any

import numpy as np
import xarray as xr

from hjbkit.runtime.settings import float64
from hjbkit.solution.answers import Answers

MOST_MESHED, SCATTERED = 4, 1024
"""With more states than that, the dataset has this many scattered points in place of a mesh."""


@float64
def to_dataset(solution: Answers) -> xr.Dataset:
    outline = solution.outline
    found = solution.representation
    space = outline.space

    def free(name: str) -> str:
        """An axis keeps its name, whatever it is called."""
        return free(name + "_") if name in space.names else name

    coordinates: dict[str, Any] = {free("t"): found.times, free("regime"): np.arange(space.regimes)}
    if space.dim <= MOST_MESHED:
        along = [np.exp(y) if log else y for y, log in zip(found.nodes(), space.logs, strict=True)]
        coordinates |= dict(zip(space.names, along, strict=True))
        x = np.stack(np.meshgrid(*along, indexing="ij"), axis=-1)
        dims = tuple(coordinates)
    else:
        x = space.to_user(space.sample(SCATTERED)).T
        dims = (*coordinates, free("point"))
        coordinates |= {name: (dims[-1], column) for name, column in zip(space.names, x.T, strict=True)}
    t, regime = (coordinates[dims[k]].reshape(-1, *[1] * (x.ndim - k)) for k in (0, 1))
    where = x, t, regime
    variables = {free("value"): (dims, solution.value(*where)), free("error"): (dims, solution.error(*where))}
    if outline.control_shape != (0,) and found.knows_policy:
        variables[free("policy")] = (
            dims + (free("control"),) * len(outline.control_shape),
            solution.policy.tabulated(*where),
        )
    if "stop" in outline.probes and found.knows_policy:
        variables[free("should_stop")] = dims, solution.should_stop(*where)
    dataset = xr.Dataset(
        variables, coordinates, {"method": solution.report.method, "estimated_error": solution.report.error}
    )
    return dataset.squeeze([dim for dim in dims[:2] if dataset.sizes[dim] == 1], drop=True)
