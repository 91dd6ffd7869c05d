"""One workflow with every kind of step. Every released commit must be able to run it, so it takes no newer keys."""

import h5py
import numpy as np

# An epoch has 12 batches, the last one short.
WORKFLOW = """
params: {epochs: 2}
steps:
  items:
    foreach: {i: {range: 6}}
    cores: 2
    env: {FACTOR: 10}
    run: echo $(item.i) >> ran; expr $(item.i) '*' $FACTOR + 1 > $(self.out)/value
  gather:
    run: cat $(steps.items.out)/*/value > $(self.out)/values
    inputs: part0.h5
  shards:
    convert:
      files: part*.h5
      fields: {x: {source: x, map: "model.py:double", normalize: minmax}}
      shard_size: 256
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x, normalize: standardize}, y: {source: y}}
      split: {train: 0.8, val: 0.2}
  short:
    train:
      <<: &training
        data: $(steps.dataset.out)
        model: model.py:build
        callbacks: model.py:callbacks
        inputs: x
        targets: y
        epochs: 3
        batch_size: 16
        lr_scaling: {rule: sqrt, base_batch: 8, warmup_epochs: 1.5}
        checkpoint_every: 4
        xla: false
      args: {rate: 0.01}
      epochs: $(params.epochs)
  search:
    search:
      train: *training
      space: {args.rate: {choice: [0.01, 0.003, 0.02]}}
      sampler: grid
      halving: false
  sync:
    train: {<<: *training, lr_decay: cosine}
    resources: {nodes: 2}
  hybrid:
    train: {<<: *training, lr_decay: linear, strategy: hybrid, groups: 2, max_staleness: 0}
    resources: {nodes: 2}
  pipeline:
    train: {<<: *training, lr_decay: cosine, partitions: [second], microbatches: 2}
    resources: {nodes: 2}
  script:
    train: {script: script.py}
    resources: {nodes: 2}
  score:
    predict: {model: $(steps.sync.out), data: $(steps.dataset.out), split: val}
"""

MODEL = """
import hpcdl

with open("imported", "a") as file:
    print(getattr(hpcdl, "INSTALLED", "the checkout"), file=file)

def double(x):
    return 2 * x

def build(rate=0.01):
    import keras
    from keras import layers

    model = keras.Sequential([
        keras.Input((6,)),
        layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2),
        layers.Dense(8, "tanh", name="second"), layers.Dropout(0.1), layers.Dense(1),
    ])
    model.compile(keras.optimizers.Adam(rate), "mse", metrics=["mae"])
    return model

def callbacks():
    import keras

    class Slower(keras.callbacks.Callback):
        # If a resume lost the count, the rate and so the weights would differ.
        count = 0

        def on_epoch_end(self, epoch, logs=None):
            self.count += 1
            rate = self.model.optimizer.learning_rate
            rate.assign(rate * 0.8**self.count)
            print(f"trained epoch {epoch + 1}", flush=True)

    return [Slower()]
"""

SCRIPT = """
import h5py, keras
from model import build, callbacks

keras.utils.set_random_seed(0)
with h5py.File("data.h5") as file:
    x, y = file["x"][:], file["y"][:]
build().fit(x, y, batch_size=32, epochs=4, validation_split=0.2, callbacks=callbacks(), verbose=0)
"""


def write_workflow(project):
    x = np.random.default_rng(0).normal(size=(235, 6)).astype("float32")
    with h5py.File(project.folder / "data.h5", "w") as file:
        file["x"], file["y"] = x, x[:, :1] * x[:, 1:2]
    for number in range(6):
        with h5py.File(project.folder / f"part{number}.h5", "w") as file:
            file["x"] = x[10 * number : 10 * number + 10]
    project.write("model.py", MODEL)
    project.write("script.py", SCRIPT)
    project.workflow(WORKFLOW)
