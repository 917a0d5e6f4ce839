"""Spreading batches over all of JAX's devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def devices() -> list[Any]:
    """All that this process has, or the one that the user has made the default."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def spread(batches: Any) -> Any:
    """Under a trace: share the last axis of each array out among the devices."""
    if len(devices()) == 1:
        return batches
    mesh = Mesh(np.array(devices()), ["lanes"])
    return jax.tree.map(
        lambda batch: jax.lax.with_sharding_constraint(
            batch, NamedSharding(mesh, PartitionSpec(*[None] * (batch.ndim - 1), "lanes"))
        ),
        batches,
    )


def collected(results: Any) -> Any:
    """Off several devices, so that code which uses them runs on one and is compiled once."""
    return results if len(devices()) == 1 else jax.device_get(results)
