"""A user's models and callbacks for the tests across groups."""

import os
import signal
from pathlib import Path

import keras
from keras import callbacks as cb
from keras import layers, ops


class Point(layers.Layer):
    """Its output is its weight, so a squared error is a quadratic around the mean of the batch's targets."""

    def build(self, shape):
        self.w = self.add_weight(shape=(2,), initializer="ones")

    def call(self, x):
        return self.w + 0 * x[:, :2]


def quadratic(rate=0.5, momentum=0.0, pull=1.0):
    model = keras.Sequential([keras.Input((5,)), Point()])
    model.compile(keras.optimizers.SGD(rate, momentum), lambda y, p: ops.sum(ops.square(p - pull * y), axis=-1) / 2)
    return model


def batch_norm():
    """Normalizes the inputs themselves, so that its statistics can be worked out from the data."""
    model = keras.Sequential([keras.Input((5,)), layers.BatchNormalization(momentum=0.5), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


class SignalOnce(cb.Callback):
    def on_train_batch_end(self, batch, logs=None):
        marker = Path(os.environ["RECORD_FOLDER"], "signalled")
        if batch == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGUSR1)


def signalling():
    return [SignalOnce()]


class Halt(cb.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.0


def halting():
    return [Halt()]
