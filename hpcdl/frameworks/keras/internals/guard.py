"""Tries the private API on a toy, since a release that changed it could otherwise give wrong numbers in silence."""

import functools
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, keras, tf
from hpcdl.frameworks.keras.internals import layers, meta_variables, updates
from hpcdl.frameworks.keras.internals.passes import Passes


@functools.cache
def check() -> None:
    try:
        failed = [trial.__name__ for trial in (_deferring, _calling, _passes, _clipping) if not trial()]
    except Exception as error:
        failed = [f"{type(error).__name__}: {error}"]
    if failed:
        raise HpcdlError(
            f"partitions cannot be used with Keras {keras.__version__} and TensorFlow {tf.__version__}, whose "
            f"internals are not as this hpcdl expects ({failed[0].strip('_')}). It is tested with Keras 3.16"
        )


def _deferring() -> bool:
    initializer = keras.initializers.RandomUniform(seed=1)
    with meta_variables.deferred() as pending:
        variable = keras.Variable(initializer, (2,), name="trial")
    with meta_variables.standing_in([(variable, tf.ones(2))]):
        stood_in = np.array_equal(variable + 1, [2, 2])
    return len(pending) == 1 and stood_in and np.array_equal(tf.abs(variable.value), abs(initializer((2,))))


def _calling() -> bool:
    layers.training_spreads()
    with layers.calling(True):
        return not np.all(keras.layers.Dropout(0.9, seed=1, name="trial")(tf.ones(50)))


def _passes() -> bool:
    def forward(x: Tensor) -> tuple[Any, Any, dict[str, Tensor]]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        return y, lambda given: tape.gradient(y, x, given["y"]), {"y": y}

    passes = Passes(forward, "graph")
    (_, first), (_, second) = passes(tf.constant(3.0)), passes(tf.constant(5.0))
    return [float(backward({"y": tf.constant(2.0)})) for backward in (first, second)] == [12, 20]


def _clipping() -> bool:
    optimizer, weight = keras.optimizers.SGD(1.0, global_clipnorm=1.0, name="trial"), keras.Variable(0.0, name="trial")
    with updates.over_all_stages(optimizer, lambda own: own + 16):
        optimizer.apply([backend.as_tensor(3.0)], [weight])
    return bool(np.isclose(weight.numpy(), -0.6))
