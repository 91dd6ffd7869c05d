"""Next year's temperature map from those of the last few years, in Keras."""

import keras
from keras import layers, ops


def build(shapes, width=8, learning_rate=0.003):
    """The forecast is the mean of the past years, plus a correction from how each of them departed from it.

    The network sees only departures, so it also works in a climate that is warmer than any it was trained on.
    """
    past = keras.Input(shapes["past"], name="past")
    years_last = layers.Permute((2, 3, 1))(past)
    mean = ops.mean(years_last, axis=-1, keepdims=True)
    # Years differ about a tenth as much as places do, and the maps were standardized over both.
    departures = layers.Rescaling(10.0)(years_last - mean)
    hidden = layers.Conv2D(width, 3, padding="same", activation="tanh")(departures)
    correction = layers.Conv2D(1, 3, padding="same", kernel_initializer="zeros")(hidden)
    forecast = layers.Reshape(shapes["next"], name="next")(mean + layers.Rescaling(0.1)(correction))

    model = keras.Model(past, forecast)
    model.compile(keras.optimizers.Adam(learning_rate), "mse")
    return model
