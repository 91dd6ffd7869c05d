"""What the loop and the feed do about rollouts, whatever the framework."""

import json

import numpy as np
import pytest

from hpcdl import open_dataset
from hpcdl.data.feed import Chains, Feed, by_step
from hpcdl.data.rollout import Rollout
from tests.training import write_numpy_training


def write(project, keys):
    write_numpy_training(project)
    project.edit("x: {source: x, normalize: standardize}, y: {source: y}", "x: {source: y}, y: {source: y, shift: 1}")
    project.edit("xla: false", keys)


def test_a_target_that_feeds_no_input_is_found_before_anything_runs(project):
    write(project, "rollout: 2")
    project.edit("x: {source: y}", "x: {source: x}")
    assert "steps.fit.train.rollout: the target 'y' feeds no input" in project.cli("validate", "w.yaml", code=2)


@pytest.mark.slow
def test_early_stopping_waits_for_the_rollout_to_grow(project, numpy_learner):
    write(project, "rollout: {1: 1, 4: 5}\n      early_stopping: {patience: 2, min_delta: 100}")
    project.edit("epochs: 3", "epochs: 9")
    project.run()
    lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]
    found = [(line["rollout"], line["seen"], line["val_seen"]) for line in lines]
    assert found == [(1, 319, 75)] * 3 + [(5, 315, 75)] * 2


def test_all_steps_of_a_rollout_are_augmented_alike(series):
    def shifted(sample, rng):
        return sample | {"sun": sample["sun"] + rng.normal()}

    dataset = open_dataset(series)
    rollout = Rollout(dataset, ["past", "sun"], ["next"])
    feed = Feed(dataset, ["sun"], 0, [0], shifted, Chains(rollout.starts(3), 3, rollout.later, ["sun"]))
    (share,) = feed.epoch(20, seed=3)
    steps = enumerate(by_step(share.arrays))
    added = np.array([step["sun"] - dataset[share.indices + number]["sun"] for number, step in steps])
    assert added.shape == (3, 9, 2) and len(set(added[0, :, 0])) == 9
    np.testing.assert_allclose(added, added[[0, 0, 0]])
