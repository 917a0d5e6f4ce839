"""The built-in networks. Each maps the inputs of one state to one number."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from hjbkit.model.space import Space
from hjbkit.runtime.arrays import Array

FEW_FACES = 8


class ValueNetwork(eqx.Module):
    """Three SiLU layers, with short cuts for the shapes that values take.

    Near an equilibrium a value is quadratic. Across the states it is often a sum of ridges, so the first
    layer is wide and feeds the output too. With exits it is the best of several ways out, which a soft
    maximum over the faces can follow in any dimension, and near an exit it may change like the root of the
    distance. Each matrix holds its bias as its last column.
    """

    first: Array
    second: Array
    third: Array
    head: Array
    quadratic: Array
    faces: Array  # (exit faces, inputs + 1): how near each is, which is not learnt
    face_gains: Array
    sharpness: Array

    @classmethod
    def new(
        cls, space: Space, inputs: int, noisy: bool, ridges: np.ndarray, random: np.random.Generator
    ) -> ValueNetwork:
        wide = int(np.clip(32 * np.ceil(inputs / 13), 64, 512))
        deep = 64
        sides, axes, _ = space.faces("exit").nonzero()
        faces = np.zeros((len(axes), inputs + 1))
        faces[np.arange(len(axes)), axes] = 2 * sides - 1
        faces[:, -1] = -1
        # Noise rounds a root off, and would be thrown about by its curvature.
        roots = len(faces) * (len(faces) <= FEW_FACES and not noisy)
        features = 2 * inputs + bool(len(faces)) + roots

        def layer(outputs: int, inputs: int, gain: float) -> np.ndarray:
            return np.hstack([random.normal(0, gain / np.sqrt(inputs), (outputs, inputs)), np.zeros((outputs, 1))])

        first = layer(wide, features, 2.0)
        first[:, inputs : 2 * inputs] *= 0.3
        along = np.vstack([ridges, -ridges])[:wide]
        first[: len(along)] = np.pad(4 * along, [(0, 0), (0, features + 1 - space.dim)])
        first[:, -1] = random.uniform(-1, 1, wide)
        weights = (
            first,
            layer(deep, wide, 1.4),
            layer(deep, deep, 1.4),
            np.zeros((1, features + wide + deep + 1)),
            np.zeros((inputs, inputs)),
            faces,
            np.zeros(2 * len(faces)),
            np.zeros(1),
        )
        return cls(*(jnp.asarray(weight, jnp.float32) for weight in weights))

    def __call__(self, inputs: Array) -> Array:
        features = [inputs, inputs**2 - 1 / 3]
        if len(self.faces):
            nearness = _affine(jax.lax.stop_gradient(self.faces), inputs)
            gains, offsets = self.face_gains.reshape(2, -1)
            softness = 0.03 * jnp.exp(3 * self.sharpness)
            nearest = softness * jax.nn.logsumexp((nearness * jnp.exp(gains) + 0.3 * offsets) / softness)
            features.append(3 * nearest.reshape(1) + 1)
            if self.first.shape[1] - 1 > sum(map(len, features)):
                features.append(2 * jnp.sqrt(jnp.maximum(1e-3 - nearness, 1e-9)) - 2)
        seen = jnp.concatenate(features)
        ridges = jax.nn.silu(_affine(self.first, seen))
        deep = jax.nn.silu(_affine(self.third, jax.nn.silu(_affine(self.second, ridges))))
        ends = np.cumsum([len(seen), len(ridges)])
        on_seen, on_ridges, on_deep = jnp.split(self.head[0], ends)
        short_cuts = on_seen @ seen + on_ridges @ ridges + inputs @ self.quadratic @ inputs / len(inputs) ** 0.5
        return short_cuts + _affine(on_deep, deep)


class SigmoidLayer(eqx.Module):
    """The 1999 network: a weighted sum of sigmoids of affine functions."""

    input_weights: Array  # (hidden, inputs + 1)
    output_weights: Array

    def __call__(self, inputs: Array) -> Array:
        return jnp.sum(self.output_weights * jax.nn.sigmoid(_affine(self.input_weights, inputs)))


def _affine(matrix: Array, vector: Array) -> Array:
    return matrix[..., :-1] @ vector + matrix[..., -1]
