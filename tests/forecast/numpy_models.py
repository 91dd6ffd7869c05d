"""A user's model for the NumPy learner. Each value of its output depends on one of its input, in any batch."""

import os

import numpy as np

from tests.numpy_framework import Network, Sgd


class Damped(Network):
    """Appends a byte for each sample that it predicts to the file that COUNT_FILE names."""

    def __init__(self):
        super().__init__([1, 1], Sgd(0.0))

    def predict(self, x):
        if "COUNT_FILE" in os.environ:
            with open(os.environ["COUNT_FILE"], "a") as file:
                file.write("." * len(x))
        return np.float32(0.8) * x

    def loss_and_gradients(self, x, y):
        return 0.0, {name: np.zeros_like(self.values[name]) for name in self.learned}
