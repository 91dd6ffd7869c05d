"""A model whose speed depends on TensorFlow's kernels as a test wants it to, whatever the CPU."""

import os
import time
from pathlib import Path

import keras
import tensorflow as tf

from hpcdl.frameworks.keras.internals.runtime import uses_onednn


class Waiting(keras.Layer):
    def __init__(self, seconds, **options):
        super().__init__(**options)
        self.seconds = seconds

    def call(self, x, training=False):
        if training and self.seconds:
            tf.numpy_function(lambda: time.sleep(self.seconds), [], [])
        return x


def build(shapes, notes, first=0.5, other=0.0, breaks=False):
    """A step waits `first` seconds with the kernels of the first build, which `notes` lists with all the others."""
    with open(notes, "a") as file:
        print(f"{os.getpid()} {uses_onednn()}", file=file, flush=True)
    is_first = Path(notes).read_text().split()[1] == str(uses_onednn())
    if breaks and not is_first:
        raise ValueError("no such kernel")
    layers = [keras.layers.Dense(4, "tanh"), Waiting(first if is_first else other), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(shapes["x"]), *layers])
    model.compile("adam", "mse", jit_compile=False)
    model.layers[1].supports_jit = False
    return model


def one_step():
    class Stopping(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    return [Stopping()]
