"""An Equinox network split into its weights and the rest, which is all that compiled code needs to know."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from hjbkit.errors import ProblemError
from hjbkit.runtime.arrays import Array


@dataclass(frozen=True)
class Skeleton:
    structure: Any
    fixed: tuple[Any, ...]  # the leaves, with None for each weight

    @classmethod
    def of(cls, network: Any) -> tuple[Skeleton, list[Array]]:
        leaves, structure = jax.tree.flatten(network)
        fixed = tuple(None if eqx.is_inexact_array(leaf) else _Kept(leaf) for leaf in leaves)
        return cls(structure, fixed), [jnp.asarray(leaf) for leaf in leaves if eqx.is_inexact_array(leaf)]

    def network(self, weights: list[Array]) -> Any:
        remaining = iter(weights)
        return self.structure.unflatten(next(remaining) if kept is None else kept.leaf for kept in self.fixed)

    def apply(self, weights: list[Array], inputs: Array) -> Array:
        """From inputs (count, lanes) to (lanes,), in the weights' precision."""
        outputs = jax.vmap(self.network(weights))(inputs.T.astype(weights[0].dtype))
        return outputs.reshape(inputs.shape[-1]).astype(inputs.dtype)


@dataclass(frozen=True, eq=False)
class _Kept:
    """A leaf that is not learnt, such as an activation or an array of indices."""

    leaf: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept) and bool(eqx.tree_equal(self.leaf, other.leaf))

    def __hash__(self) -> int:
        return hash(type(self.leaf))


def split_users_network(network: Any, inputs: int) -> tuple[Skeleton, list[Array]]:
    wanted = f"`network` must be an Equinox module that maps {inputs} inputs to one number"
    skeleton, weights = Skeleton.of(network)
    if not callable(network) or not weights:
        raise ProblemError(f'{wanted}, such as eqx.nn.MLP({inputs}, "scalar", 64, 3, jax.nn.silu, key=key).')
    try:
        jax.eval_shape(skeleton.apply, weights, jnp.zeros((inputs, 2)))
    except Exception as error:
        raise ProblemError(
            f"{wanted}: one for each axis, one more for each angle and for time, and one for each regime if "
            f"there are several. It failed with {type(error).__name__}: {error}"
        ) from error
    return skeleton, weights
