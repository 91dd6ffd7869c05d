"""A user's models and callbacks for the NumPy learner."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from tests.numpy_framework import RATE, Adam, Network, Sgd


def wide():
    """Its first kernel is large enough to be cut between two servers."""
    return Network([5, 300, 2], Adam(0.003), decay=0.75)


class Quadratic(Network):
    """Its output is its bias, so its loss is a quadratic around the mean of the batch's targets."""

    def __init__(self, rate=0.5):
        super().__init__([5, 2], Sgd(rate))
        self.write({"weights/bias0": np.ones(2)})

    def loss_and_gradients(self, x, y):
        return super().loss_and_gradients(0 * x, y)


def mean_of_inputs():
    return Network([5, 2], Sgd(0.01), decay=0.5)


def mean_of_ones():
    return Network([5, 2], Sgd(0.01), decay=0.9)


def ones(sample, rng):
    """Every batch has the mean 1, so the moving mean tells how many batches have reached it."""
    return sample | {"x": np.ones_like(sample["x"])}


def slow_in_last_group(sample, rng):
    time.sleep(0.4 * (os.environ.get("HPCDL_GROUP") == "2"))
    return sample


class SignalOnce:
    def on_train_batch_end(self, model, batch, logs):
        marker = Path(os.environ["RECORD_FOLDER"], "signalled")
        if batch == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGUSR1)


class Replace:
    def on_epoch_end(self, model, epoch, logs):
        if epoch == 0:
            model.write({"weights/bias0": [7, -7], RATE: 0})
