"""Two 3-D networks with linear outputs for standardized targets: a small one for CPUs, and MLPerf HPC's CosmoFlow."""

from typing import Any

import keras
import numpy as np
from keras import layers

Shapes = dict[str, tuple[int, ...]]


def small(shapes: Shapes, widths: list[int], dense: list[int], dropout: float, learning_rate: float) -> keras.Model:
    """Convolutions with a kernel and a stride of 2. The dense layers get each one's mean over the tile."""
    density = keras.Input(shapes["density"])
    x, means = layers.Reshape((*shapes["density"][:3], -1))(density), []
    for width in widths:
        # The same as Conv3D(width, 2, strides=2), which can take many times longer on a CPU.
        half = x.shape[1] // 2
        blocks = layers.Permute((1, 3, 5, 2, 4, 6))(layers.Reshape((half, 2, half, 2, half, -1))(x))
        x = layers.Dense(width, "relu")(layers.Reshape((half, half, half, -1))(blocks))
        means.append(layers.GlobalAveragePooling3D()(x))
    # The means differ little between tiles. Unless they are standardized, the training takes several times as long.
    features = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(layers.Concatenate()(means))
    return regression(density, features, shapes, dense, dropout, learning_rate)


def mlperf(shapes: Shapes, widths: list[int], dense: list[int], dropout: float, learning_rate: float) -> keras.Model:
    """Convolutions with a kernel of 3, each with max pooling. The dense layers get all values of the last."""
    density = keras.Input(shapes["density"])
    x = layers.Reshape((*shapes["density"][:3], -1))(density)
    for width in widths:
        # Pooling first gives the same result with an eighth of the activations.
        x = layers.LeakyReLU()(layers.MaxPooling3D()(layers.Conv3D(width, 3, padding="same")(x)))
    return regression(density, layers.Flatten()(x), shapes, dense, dropout, learning_rate)


def regression(
    density: keras.KerasTensor, x: keras.KerasTensor, shapes: Shapes, dense: list[int], dropout: float, rate: float
) -> keras.Model:
    """The compiled model from `density` to the cosmology, with dense layers after the features `x`."""
    for width in dense:
        x = layers.Dropout(dropout)(layers.LeakyReLU()(layers.Dense(width)(x)))
    model = keras.Model(density, layers.Dense(shapes["cosmology"][0])(x))
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def turn(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """One of the cube's 48 rotations and reflections, none of which changes the cosmology."""
    cube = np.moveaxis(sample["density"], (0, 1, 2), rng.permutation(3))
    return {**sample, "density": np.flip(cube, tuple(np.flatnonzero(rng.integers(2, size=3))))}
