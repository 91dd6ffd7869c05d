"""Groups that are killed, frozen or blocked while the others train on, through the command line, on synthetic data."""

import itertools
import json
from functools import partial

import h5py
import numpy as np
import pytest

from tests.clusters import wait_until

pytestmark = pytest.mark.slow

TRAIN, VAL = 128, 32
WORKFLOW = """
steps:
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x}, y: {source: y}}
      split: {train: 0.8, val: 0.2}
  fit:
    train: {data: $(steps.dataset.out), model: user.py:build, callbacks: user.py:Decay, augment: pace.py:pace,
            inputs: x, targets: y, epochs: 100000, batch_size: 16, xla: false, OPTIONS}
"""
PACE = """
import os
import time

# A group that comes back waits here, so that the others train some epochs without it.
while int(os.environ.get("HPCDL_GROUP_INCARNATION", 0)) and os.path.exists("hold"):
    time.sleep(0.05)

def pace(sample, rng):
    time.sleep(0.008)
    if os.path.exists(block := f"block-{os.environ.get('HPCDL_GROUP')}"):
        os.rename(block, "blocked")
        wait_for_ever()
    return sample

def wait_for_ever():
    time.sleep(1000)
"""
# Either Decay would be wrong if its state, or what it has assigned, were lost or applied twice.
NUMPY = """
from pathlib import Path

from tests.numpy_framework import RATE, Network, Sgd

def build(shapes):
    return Network([*shapes["x"], 1], Sgd(0.05, momentum=0.5))

class Decay:
    def on_train_begin(self, model, logs):
        self.first, self.calls = float(model.values[RATE]), 0

    def on_epoch_end(self, model, epoch, logs):
        self.calls += 1
        model.write({RATE: model.values[RATE] * 0.999})
        logs |= {"calls": self.calls, "decay": float(model.values[RATE]) / self.first}
        model.stop_training = Path("enough").exists()
"""
KERAS = """
from pathlib import Path

import keras
from keras import ops

class Seen(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.ones_like(y_true))

def build(shapes):
    model = keras.Sequential([keras.Input(shapes["x"]), keras.layers.Dense(4), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=[Seen(name="seen")])
    return model

class Decay(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.first, self.calls = float(self.model.optimizer.learning_rate), 0

    def on_epoch_end(self, epoch, logs=None):
        self.calls += 1
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate) * 0.999
        logs |= {"calls": self.calls, "decay": float(self.model.optimizer.learning_rate) / self.first}
        self.model.stop_training = Path("enough").exists()
"""


class Training:
    def __init__(self, project, options, code=NUMPY, **step):
        self.project = project
        x = np.random.default_rng(0).normal(size=(TRAIN + VAL, 4)).astype("float32")
        with h5py.File(project.folder / "data.h5", "w") as file:
            file["x"], file["y"] = x, x @ np.array([[1], [-2], [0.5], [0]], "float32")
        project.write("user.py", code)
        project.write("pace.py", PACE)
        project.write("hold", "")
        lines = [WORKFLOW.replace("OPTIONS", options), *(f"    {key}: {value}\n" for key, value in step.items())]
        project.workflow("".join(lines))
        self.process = project.start("run", "w.yaml")

    def log(self):
        return "".join(file.read_text() for file in self.project.dir.glob("steps/fit/attempts/*/output.log"))

    def wait_for(self, words, times=1):
        wait_until(lambda: self.log().count(words) >= times or self.process.poll() is not None, words, 240)
        assert self.log().count(words) >= times, self.project.all_logs()

    def wait_for_epochs(self, more):
        self.wait_for("/100000 loss", self.log().count("/100000 loss") + more)

    def let_back(self, has_struck, words, times=1):
        """Lets the lost group return once the rest have trained a whole epoch without it."""
        wait_until(lambda: has_struck() or self.process.poll() is not None, "the fault", 240)
        assert has_struck(), self.project.all_logs()
        self.wait_for_epochs(3)
        (self.project.folder / "hold").unlink()
        self.wait_for(words, times)
        self.project.write("hold", "")

    def finish(self, restarts):
        """Checks all that no failure may change, and returns each epoch's samples by group."""
        project = self.project
        project.write("enough", "")
        project.finish(self.process)
        project.assert_nothing_left()
        (attempt,) = project.attempts("fit")
        assert (attempt["outcome"], attempt["restarts"]) == ("ok", restarts), project.all_logs()
        lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]
        for epoch, line in enumerate(lines, 1):
            assert (line["epoch"], line["calls"], line["decay"]) == (epoch, epoch, pytest.approx(0.999**epoch, 1e-4))
            assert (sum(line["group_samples"]), line["seen"], line["val_seen"]) == (TRAIN, TRAIN, VAL)
        assert lines[-1]["val_loss"] < 1e-3 * lines[0]["loss"]
        assert list((project.out("fit") / "checkpoints").glob(f"{len(lines):06d}-00000000-*.json"))
        return [line["group_samples"] for line in lines]


def spells(samples):
    """Which groups trained, for each run of epochs in which those were the same."""
    working = (tuple(group for group, count in enumerate(counts) if count) for counts in samples)
    return [groups for groups, _ in itertools.groupby(working)]


def test_the_chief_is_lost_at_the_start_in_between_and_at_the_end_and_the_other_group_trains_on(
    project, faults, numpy_learner
):
    faults.arm("group.meeting", rank=0, number=3)  # the servers have just been given the first weights
    training = Training(project, "strategy: hybrid, groups: 2", resources="{nodes: 3}")  # ranks 0 and 1, and rank 2
    training.let_back(partial(faults.fired, "group.meeting"), "has rejoined")
    # First the new chief, whose callback has just changed the rate. Then the same group, which is no longer the chief's.
    for count, point in enumerate(("group.epoch", "group.validation"), 2):
        training.wait_for_epochs(1)
        faults.arm(point, rank=2)
        training.let_back(partial(faults.fired, point), "has rejoined", count)
    faults.arm("group.meeting", rank=0, way="adjourn")  # the outputs are written
    samples = training.finish(restarts=4)
    assert faults.fired("group.meeting")
    assert "resuming" not in training.log() and training.log().count("takes over") == 2
    assert [groups for groups in spells(samples) if len(groups) == 1] == [(1,), (0,), (0,)]


def test_lockstep_with_relays_outlives_a_frozen_group_a_blocked_one_and_a_server(project, faults, numpy_learner):
    options = "strategy: local_sgd, period: 1, groups: 2, servers: 2, relays: 1, checkpoint_every: 6"
    training = Training(project, options, resources="{nodes: 2}", hang_timeout="10s")
    training.wait_for_epochs(2)
    faults.arm("checkpoint.arrays", "freeze")
    # The frozen rank is woken to show its stacks, and may train on for a moment until it is killed.
    training.let_back(lambda: "takes over" in training.log(), "group 0 has rejoined")
    training.wait_for_epochs(2)
    project.write("block-0", "")
    training.let_back((project.folder / "blocked").exists, "group 0 has rejoined", 2)
    assert "in wait_for_ever" in training.log() and "resuming" not in training.log()
    training.wait_for_epochs(3)
    (metrics,) = project.dir.glob("steps/fit/versions/*/out-1/metrics.jsonl")
    so_far = [json.loads(line)["group_samples"] for line in metrics.read_text().splitlines()[:-1]]
    assert spells(so_far) == [(0, 1), (1,), (0, 1), (1,), (0, 1)]
    faults.arm("server.update", server=0)
    training.wait_for("resuming after")
    training.wait_for_epochs(2)
    samples = training.finish(restarts=3)
    assert faults.fired("checkpoint.arrays") and faults.fired("server.update")
    assert samples[-1] == [TRAIN / 2] * 2


@pytest.mark.parametrize("stages", [1, 2])
def test_keras_callbacks_and_metrics_outlive_the_chief(project, faults, stages):
    faults.arm("group.epoch", rank=0, epoch=2)
    options = f"strategy: hybrid, groups: 2, partitions: {stages}"
    training = Training(project, options, KERAS, resources=f"{{nodes: 2, ranks_per_node: {stages}}}")
    training.let_back(partial(faults.fired, "group.epoch"), "group 0 has rejoined")
    training.wait_for_epochs(2)
    samples = training.finish(restarts=1)
    assert "resuming" not in training.log() and training.log().count("takes over") == 1
    assert spells(samples)[-2:] == [(1,), (0, 1)]
