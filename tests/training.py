"""A small training on synthetic data, for the tests of whole runs."""

import io
import json
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from hpcdl.train.framework import STAND_IN_VARIABLE

ON_NUMPY = {
    STAND_IN_VARIABLE: "tests.numpy_framework",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
}

WORKFLOW = """
params: {epochs: 3, width: 8}
steps:
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x, normalize: standardize}, y: {source: y}}
      split: {train: 0.8, val: 0.2}
    resources: {nodes: 1}
  fit:
    train:
      data: $(steps.dataset.out)
      model: model.py:build
      args: {width: $(params.width)}
      inputs: x
      targets: y
      epochs: $(params.epochs)
      batch_size: 16
      checkpoint_every: 5
      xla: false
    resources: {nodes: 2}
  score:
    predict: {model: $(steps.fit.out), data: $(steps.dataset.out), split: val}
"""

MODEL = """
import keras
from layers import hidden

def build(shapes, width):
    model = keras.Sequential([keras.Input(shapes["x"]), hidden(width), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model
"""

NUMPY_MODEL = """
from layers import hidden
from tests.numpy_framework import Adam, Network

def build(shapes, width):
    size, activation = hidden(width)
    return Network([*shapes["x"], size, 1], Adam(0.01), activation, decay=0.9)
"""


@pytest.fixture
def numpy_learner(monkeypatch):
    """All that the test starts trains and predicts with tests/numpy_framework.py."""
    for name, value in ON_NUMPY.items():
        monkeypatch.setenv(name, value)


def write_training(project):
    x = np.random.default_rng(0).normal(size=(400, 6)).astype("float32")
    with h5py.File(project.folder / "data.h5", "w") as file:
        file["x"], file["y"] = x, x[:, :1] * x[:, 1:2]
    project.write("model.py", MODEL)
    project.write("layers.py", "import keras\ndef hidden(width):\n    return keras.layers.Dense(width, 'tanh')")
    project.workflow(WORKFLOW)


def write_numpy_training(project):
    """The same workflow, for a test with the fixture `numpy_learner`."""
    write_training(project)
    project.write("model.py", NUMPY_MODEL)
    project.write("layers.py", "def hidden(width):\n    return width, 'tanh'")


def weights(out):
    """The bytes of every array in the model's file, the optimizer's included."""
    if (out / "model.npz").exists():
        with np.load(out / "model.npz") as saved:
            return {name: array.tobytes() for name, array in saved.items()}
    arrays = {}
    with zipfile.ZipFile(out / "model.keras") as model, h5py.File(io.BytesIO(model.read("model.weights.h5"))) as file:
        file.visititems(lambda name, item: arrays.update({name: item[()].tobytes()} if hasattr(item, "shape") else {}))
    assert arrays
    return arrays


def losses(out):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [(line["epoch"], line["loss"], line["val_loss"]) for line in lines]
