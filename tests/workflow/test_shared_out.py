"""Groups on a synthetic dataset that is too large for a node, through the command line, with the NumPy learner."""

import json
import re

import h5py
import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from tests.clusters import wait_until

pytestmark = pytest.mark.slow

TRAIN, VAL = 100, 25
DATASET = """
steps:
  dataset:
    convert:
      files: data.h5
      fields: {x: {source: x}, y: {source: y}, bulk: {source: bulk}}
      split: {train: 0.8, val: 0.2}
      shard_size: 400kB
"""
STEP = """
  {name}:
    train: {{data: $(steps.dataset.out), inputs: x, targets: y, {train}}}
    stage: nvme
    resources: {resources}
"""
USER = """
import os
import time

from tests.numpy_framework import Network, Sgd

def learning():
    return Network([4, 3, 1], Sgd(0.05, momentum=0.5))

def still():
    return Network([4, 1], Sgd(0.0))

def slow_in_group_1(sample, rng):
    time.sleep(0.003 * (os.environ.get("HPCDL_GROUP") == "1"))
    return sample

def slow_until_told(sample, rng):
    open("training", "a").close()
    time.sleep(0 if os.path.exists("fast") else 0.3)
    return sample

class Count:
    def on_train_begin(self, model, logs):
        self.validations = 0

    def on_test_begin(self, model, logs):
        self.validations += 1

    def on_epoch_end(self, model, epoch, logs):
        logs["validations"] = self.validations
"""


@pytest.fixture
def write(project, numpy_learner):
    """Three shards to train on, with 35, 35 and 30 samples, and one to validate. A node has room for two."""
    rng = np.random.default_rng(0)
    with h5py.File(project.folder / "data.h5", "w") as file:
        file["x"], file["y"] = rng.normal(size=(125, 4)).astype("float32"), rng.normal(size=(125, 1)).astype("float32")
        file["bulk"] = rng.random((125, 1250))
    project.write("user.py", USER)
    project.site(storage={"nvme": {"scope": "node", "capacity": "0.9MB"}})

    def write(**steps):
        lines = (STEP.format(name=name, train=train, resources=nodes) for name, (train, nodes) in steps.items())
        project.workflow(DATASET + "".join(lines))

    return write


def history(project, step):
    return [json.loads(line) for line in (project.out(step) / "metrics.jsonl").read_text().splitlines()]


def model(project, step):
    with np.load(project.out(step) / "model.npz") as saved:
        return dict(saved)


def logs(project, step):
    return "".join(file.read_text() for file in project.dir.glob(f"steps/{step}/attempts/*/*.log"))


def assert_each_sample_counts_once(project, step, lines):
    """The model does not learn, so an epoch's loss is known, and any sample in the place of another would change it."""
    assert "each with its own part" in logs(project, step)
    kernel = model(project, step)["weights/kernel0"]
    for split, prefix, count in (("train", "", TRAIN), ("val", "val_", VAL)):
        samples = open_dataset(project.out("dataset"), split)[:]
        loss = np.square(samples["x"] @ kernel - samples["y"]).mean()
        for line in lines:
            assert (line[f"{prefix}seen"], line[f"{prefix}loss"]) == (count, pytest.approx(loss, rel=1e-6))


def test_lockstep_equals_sync_with_groups_that_share_a_node_or_hold_nothing(project, write):
    """The last round of an epoch has one sample, so two groups sit it out."""
    common, lockstep = "model: user.py:learning, epochs: 2", "batch_size: 3, max_staleness: 0, checkpoint_every: 20"
    write(
        sync=(f"{common}, batch_size: 9", "{nodes: 2, ranks_per_node: 2}"),
        hybrid=(f"{common}, {lockstep}, strategy: hybrid, groups: 3, relays: 2", "{nodes: 2, ranks_per_node: 2}"),
        empty=("model: user.py:still, epochs: 2, batch_size: 5, strategy: local_sgd, max_staleness: 1", "{nodes: 4}"),
    )
    project.run("--site", "site.yaml")
    for name, value in model(project, "sync").items():
        np.testing.assert_allclose(model(project, "hybrid")[name], value, atol=1e-5)
    for line, expected in zip(history(project, "hybrid"), history(project, "sync"), strict=True):
        for metric in ("loss", "seen", "val_loss", "val_seen"):
            assert line[metric] == pytest.approx(expected[metric], rel=1e-5)
        assert (sum(line["group_samples"][:2]), line["group_samples"][2]) == (65, 35)
    assert_each_sample_counts_once(project, "empty", lines := history(project, "empty"))
    assert lines[0]["group_samples"] == [35, 35, 30, 0]


def test_lost_groups_go_on_with_their_own_data_while_the_others_wait_for_it(project, write, faults):
    train = "model: user.py:still, callbacks: user.py:Count, augment: user.py:slow_in_group_1, strategy: hybrid"
    write(fit=(f"{train}, groups: 2, epochs: 4, batch_size: 4", "{nodes: 2}"))
    faults.arm("group.pushed", rank=1, epoch=1)
    faults.arm("group.validation", rank=1, epoch=2)  # the chief stays, and has to forget that this validation began
    faults.arm("group.epoch", rank=0, epoch=3)
    project.run("--site", "site.yaml")
    assert all(map(faults.fired, ("group.pushed", "group.validation", "group.epoch")))
    assert logs(project, "fit").count("has rejoined") == 3 and "resuming" not in logs(project, "fit")
    assert_each_sample_counts_once(project, "fit", lines := history(project, "fit"))
    assert [(line["validations"], line["group_samples"]) for line in lines] == [(n, [65, 35]) for n in range(1, 5)]


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_checkpoint_knows_how_far_each_group_was_and_other_parts_are_warned_of(project, write, faults, nodes):
    train = "model: user.py:still, augment: user.py:slow_in_group_1, strategy: downpour, epochs: 2, batch_size: 2"
    write(fit=(f"{train}, checkpoint_every: 20", "{nodes: 2}"))
    faults.arm("train.step", "raise", step=48)
    assert "fault injected" in project.start("run", "w.yaml", "--site", "site.yaml").communicate(timeout=120)[0]
    project.edit("nodes: 2", f"nodes: {nodes}")
    output = project.run("--site", "site.yaml")
    assert re.search(r"resuming after step \d+ of epoch 1", logs(project, "fit"))
    assert ("that epoch repeats some samples and misses others" in output) == (nodes == 3)
    assert_each_sample_counts_once(project, "fit", history(project, "fit")[nodes == 3 :])


def test_a_lost_nodes_shards_go_to_a_spare_and_then_to_the_nodes_that_are_left(project, write, slurm):
    train = "model: user.py:still, augment: user.py:slow_until_told, strategy: hybrid, groups: 3, servers: 1"
    write(fit=(f"{train}, epochs: 4, batch_size: 4, checkpoint_every: 9", "{nodes: 3, spare_nodes: 1, min_nodes: 2}"))
    project.site(extends=str(slurm.site), heartbeat_timeout="20s", storage={"nvme": {"capacity": "0.9MB"}})
    project.run("dataset")
    driver = project.start("run", "w.yaml", "--site", "site.yaml")
    project.wait_for_file("training")
    (file,) = project.dir.glob("steps/fit/versions/*/out-1/layout.json")
    layout, (host, *_, spare) = json.loads(file.read_text()), project.attempts("fit")[0]["nodes"]
    victim = next(node for (node,) in layout["groups"] if node not in (host, *layout["servers"]))
    slurm.control("kill-node", victim)
    wait_until(lambda: "has rejoined" in logs(project, "fit"), "the group to come back", 150)
    wait_until(lambda: list(file.parents[1].glob("work/checkpoints/000001-*.json")), "a checkpoint after epoch 1", 150)
    slurm.control("kill-node", spare)
    wait_until(lambda: project.attempts("fit")[0]["restarts"] == 2, "the second loss", 150)
    project.write("fast", "")
    project.finish(driver)
    (attempt,) = project.attempts("fit")
    assert [failure["node"] for failure in attempt["failures"]] == [victim, spare]
    lines = history(project, "fit")
    assert [len(lines[number]["group_samples"]) for number in (0, -1)] == [3, 2]
    inexact = re.findall(r"shared out anew after step \d+ of epoch (\d+)", logs(project, "fit"))
    assert_each_sample_counts_once(project, "fit", [line for line in lines if str(line["epoch"]) not in inexact])
