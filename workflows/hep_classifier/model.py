"""The calorimeter network of Kurth et al. 2017, and an LSTM on the jets, after Anderson et al. 2017."""

import keras
import numpy as np
from keras import layers


def cnn(shapes, widths, learning_rate):
    stack = [keras.Input(shapes["image"])]
    for width in widths:
        stack += [layers.Conv2D(width, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    return _classifier([*stack[:-1], layers.GlobalAveragePooling2D()], learning_rate)


def lstm(shapes, units, learning_rate):
    """Padding is 0 also after normalization, so the mask finds it."""
    return _classifier([keras.Input(shapes["jets"]), layers.Masking(), layers.LSTM(units)], learning_rate)


def _classifier(stack, learning_rate):
    model = keras.Sequential([*stack, layers.Dense(1, "sigmoid")])
    auc = keras.metrics.AUC(name="auc")
    model.compile(keras.optimizers.Adam(learning_rate), "binary_crossentropy", weighted_metrics=[auc])
    return model


def turn(sample, rng):
    """The detector is periodic in phi."""
    return {**sample, "image": np.roll(sample["image"], rng.integers(sample["image"].shape[1]), axis=1)}
