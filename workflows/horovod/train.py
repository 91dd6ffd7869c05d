"""An ordinary Horovod script for Keras 2, as written for horovodrun. It goes on from its own checkpoint."""

import argparse
import json
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from tensorflow import keras

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
keras.utils.set_random_seed(0)

arrays = np.load(args.data / "spectra.npz")
spectra, position = arrays["spectra"], arrays["position"]
# Every rank must take as many steps as the others.
own = 1024 + hvd.rank() + hvd.size() * np.arange((len(spectra) - 1024) // hvd.size())

model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.legacy.Adam(1e-3)), "mse")
done = tf.Variable(0)
checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer, done=done)
manager = tf.train.CheckpointManager(checkpoint, str(args.out / "checkpoints"), max_to_keep=2)
if manager.latest_checkpoint:
    checkpoint.restore(manager.latest_checkpoint).expect_partial()
    print(f"resuming after epoch {int(done)}", flush=True)


def save(epoch, logs):
    done.assign(epoch + 1)
    manager.save()


callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
if hvd.rank() == 0:
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=save))
model.fit(
    spectra[own],
    position[own],
    batch_size=64,
    shuffle=False,
    initial_epoch=int(done),
    epochs=args.epochs,
    callbacks=callbacks,
    verbose=2 if hvd.rank() == 0 else 0,
)

if hvd.rank() == 0:
    loss = model.evaluate(spectra[:1024], position[:1024], verbose=0)
    (args.out / "results.json").write_text(json.dumps({"val_loss": loss, "ranks": hvd.size()}))
