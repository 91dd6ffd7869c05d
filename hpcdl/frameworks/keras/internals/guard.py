"""Self-tests of the private API, since a release of Keras that changed it could give wrong numbers in silence."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, losses
from hpcdl.frameworks.keras.backend import Tensor, keras, tf
from hpcdl.frameworks.keras.internals import (
    access,
    compiled,
    layers,
    meta_variables,
    optimizer_steps,
    runtime,
    script_hooks,
    updates,
)
from hpcdl.frameworks.keras.internals.passes import Passes
from hpcdl.frameworks.keras.patching import wrapping
from hpcdl.spec.train import TrainSpec


def check_training(spec: TrainSpec) -> None:
    _check("a train step cannot run", _watching, _reducing, _compiling, _layers, _kernels)
    if spec.lr_scaling or spec.larc:
        _check("lr_scaling and larc cannot be used", _tuning)


def check_pipeline() -> None:
    _check("partitions cannot be used", _deferring, _calling, _passes, _clipping)


def check_script() -> None:
    """Tests what a script needs. It makes no metric and draws no random number, which the script would notice."""
    _check("a script cannot run data-parallel", _watching, _reducing, _layers, _building)


@functools.cache
def _check(refusal: str, *trials: Callable[[], bool]) -> None:
    for trial in trials:
        try:
            if trial():
                continue
            cause = ""
        except Exception as error:
            cause = f": {type(error).__name__}: {error}"
        raise HpcdlError(
            f"{refusal} with Keras {keras.__version__} and TensorFlow {tf.__version__}, whose internals are not as "
            f"this hpcdl expects ({trial.__name__.strip('_')}{cause}). It is tested with Keras 3.16"
        )


def _watching() -> bool:
    read, written = (keras.Variable(0.0, name="trial") for _ in range(2))
    with access.watching(reads=True) as used, access.watching() as changed:
        written.assign(read + 1)
    ids = [id(backend.storage(variable)) for variable in (written, read)]
    return list(changed) == ids[:1] and used.keys() == set(ids)


def _reducing() -> bool:
    """Tests the correction of losses.

    On a quarter of a batch that has half of its mask and weights, these losses are 6, 2 and 2 uncorrected.
    """
    true, predicted, masked = tf.zeros((4, 1)), tf.constant([[1.0], [2.0], [3.0], [0.0]]), tf.fill((4, 1), 2.0)
    layers.set_mask(masked, tf.constant([True, True, False, False]))
    cases = [("sum", predicted, None), ("sum_over_batch_size", masked, None)]
    cases += [("mean_with_sample_weight", predicted, tf.constant([1.0, 1.0, 1.0, 0.0]))]
    with losses.corrected(0.25, lambda divisor: tf.constant(0.5)):
        found = [keras.losses.MeanAbsoluteError(how)(true, values, weights) for how, values, weights in cases]
    return np.allclose(np.array(found, float), [24, 4, 4], 0.02)


def _compiling() -> bool:
    inputs, x = keras.Input((1,), name="x"), tf.ones((2, 1))
    model = keras.Model({"x": inputs}, {"y": keras.layers.Identity(name="same")(inputs)}, name="trial")
    loss = keras.losses.MeanAbsoluteError()
    model.compile(None, {"y": loss}, jit_compile=False)
    value = compiled.compute_loss(model, ({"x": x}, {"y": 4 * x}, {"y": x}, None), True)
    compiled.track_loss(model, value, 2)
    return (
        (float(value), compiled.tracked_samples(model)) == (3, 2)
        and compiled.losses_by_output(model) == [(("y",), loss)]
        and list(layers.input_structure(model)) == ["x"]
    )


def _layers() -> bool:
    layer = keras.layers.BatchNormalization(name="trial")
    return (
        layers.all_layers(layer) == [layer]
        and layers.takes_training(layer)
        and layers.plain_settings(layer)["trainable"] is True
    )


def _building() -> bool:
    layer, seen = keras.layers.Dense(1, kernel_initializer="zeros", name="trial"), []

    def build(method: Callable[..., None], *arguments: Any) -> None:
        seen.append(layer.built)
        method(*arguments)
        seen.append(layer.built)

    with wrapping((*script_hooks.LAYER_BUILD, build)):
        layer(tf.ones((1, 1)))
    return seen == [False, True]


def _kernels() -> bool:
    runtime.uses_onednn()  # either answer can be right, but there must be one
    return True


def _tuning() -> bool:
    """Tests the hooks in an optimizer.

    The weight of 2 decays by a quarter, and then moves by the rate of 0.5 times the gradient times 2.
    """
    optimizer, weight = keras.optimizers.SGD(1.0, weight_decay=0.5, name="trial"), keras.Variable(2.0, name="trial")
    optimizer_steps.override_rate(optimizer, lambda update: tf.cast(update, "float32") + 0.5)
    optimizer_steps.adjust_gradients(optimizer, lambda gradient, variable, rate: gradient * variable)
    optimizer.apply([tf.constant(1.0, weight.dtype)], [weight])
    return bool(np.isclose(weight.numpy(), 0.5)) and int(optimizer_steps.calls(optimizer).numpy()) == 1


def _deferring() -> bool:
    initializer = keras.initializers.RandomUniform(seed=1)
    with meta_variables.deferred() as pending:
        variable = keras.Variable(initializer, (2,), name="trial")
    with meta_variables.substituting([(variable, tf.ones(2))]):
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
