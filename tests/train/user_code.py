"""Models, callbacks and augmentations as users write them, mistakes included."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
from keras import callbacks as cb
from keras import layers, ops
from mpi4py import MPI

RANK = MPI.COMM_WORLD.rank
STRENGTH = keras.Variable(0.0, trainable=False)


def plain(shapes, rate=0.05, loss="mse", metrics=()):
    model = keras.Sequential([keras.Input(shapes["x"]), layers.Dense(6, activation="tanh"), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(rate, 0.5), loss, metrics=list(metrics))
    return model


def stateful_everywhere():
    """Has dropout, batch norm, a sharded optimizer and a variable that the model does not know of."""
    STRENGTH.assign(0.0)
    hidden = [layers.Dense(512, activation="tanh"), layers.Dropout(0.3), layers.Dense(512), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(2)])
    model.compile("adam", lambda y, p: ops.square(y - p) + STRENGTH * ops.abs(p), metrics=["mae"])
    return model


def jitter(sample, rng):
    return sample | {"x": sample["x"] + rng.normal(0, 0.1, 5)}


def jitter_and_signal(sample, rng):
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGUSR1)
    return jitter(sample, rng)


def broken_on_one_rank(sample, rng):
    return sample | {"x": sample["x"] * (1 / (RANK - 1))}


class Anneal(cb.Callback):
    def __init__(self):
        super().__init__()
        self.losses = []

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(logs["loss"])
        STRENGTH.assign_add(0.01 * np.random.random())
        logs["mean_loss"] = float(np.mean(self.losses))


def remembering():
    """Only the first epoch counts as an improvement, so all of them act on what they remember of it."""
    return [
        Anneal(),
        cb.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        cb.ReduceLROnPlateau(min_delta=1e3, patience=2, factor=0.5),
    ]


def writing():
    folder = Path(os.environ["CALLBACK_FOLDER"])

    def note(epoch, logs):
        with (folder / "epochs.txt").open("a") as file:
            file.write(f"{epoch}\n")

    return [
        cb.LambdaCallback(on_epoch_end=note),
        cb.CSVLogger(folder / "log.csv"),
        cb.ModelCheckpoint(folder / "worst-{epoch}.weights.h5", "loss", 0, True, True, "max"),
        cb.EarlyStopping(min_delta=1e3, patience=3, restore_best_weights=True),
    ]


class LinearDecay(cb.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.05 * (1 - epoch / self.params["epochs"])


def by_length():
    return LinearDecay()


def freezing():
    return [Freeze()]


class Freeze(cb.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[0].trainable = False


class Poison(cb.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.optimizer.learning_rate = float("nan")


def poisoning():
    return [Poison()]


def masks():
    """Each bias moves only if some rank's dropout lets it through."""
    model = keras.Sequential([keras.Input((5,)), layers.Dense(2000), layers.Dropout(0.5)])
    model.compile("sgd", lambda y, p: ops.mean(p, axis=-1))
    return model


def batch_norm():
    model = keras.Sequential([keras.Input((5,)), layers.BatchNormalization(momentum=0.5), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def whole_batch_loss(shapes):
    return plain(shapes, loss=lambda y, p: ops.sqrt(ops.sum(ops.square(y - p))))


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst


def worst_metric(shapes):
    return plain(shapes, metrics=[Worst()])


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    return OwnStep([layers.Dense(2)])


def uncompiled():
    return keras.Sequential([layers.Dense(2)])


class Shift(layers.Layer):
    """Never registered, so Keras alone cannot load it."""

    def call(self, x):
        return x + 1


def heads(custom=False):
    x = keras.Input((5,), name="features")
    hidden = Shift()(x) if custom else x
    outputs = {"value": layers.Dense(2)(hidden), "kind": layers.Dense(3, "softmax")(hidden)}
    model = keras.Model({"features": x}, outputs | {"flag": layers.Dense(1)(hidden)})
    binary = keras.losses.BinaryCrossentropy(from_logits=True) if custom else "binary_crossentropy"
    model.compile(
        keras.optimizers.SGD(0.1), {"value": "mse", "kind": "sparse_categorical_crossentropy", "flag": binary}
    )
    return model


def overflowing():
    model = keras.Sequential(
        [keras.Input((5,)), keras.layers.Dense(2, bias_initializer=keras.initializers.Constant(9))]
    )
    model.compile(keras.optimizers.SGD(3e38), "mse")
    return model
