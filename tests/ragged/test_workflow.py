"""Ragged samples through the command line: in a search, and then across groups with its best rate."""

import json
import shutil

import pytest

from tests.ragged import torch_models

pytestmark = pytest.mark.slow


def test_a_search_and_a_training_across_groups(project, graphs):
    shutil.copy(torch_models.__file__, project.folder / "model.py")
    train = {"data": graphs, "model": "model.py:Network", "inputs": ["x", "edges", "x_batch", "weight"]}
    train |= {"collate": "concat", "targets": ["force"], "loss": "mse", "batch_size": 3, "epochs": 4}
    search = {"train": train, "space": {"optimizer.lr": {"choice": [1e-6, 0.02]}}, "trials": 2}
    across = {"strategy": "hybrid", "groups": 2, "optimizer": "$(steps.tune.results.best.optimizer)"}
    steps = {"tune": {"search": search}, "fit": {"train": train | across, "resources": {"nodes": 2}}}
    project.workflow(json.dumps({"steps": steps}))
    project.run()
    assert json.loads((project.out("tune") / "results.json").read_text())["best"]["params"] == {"optimizer.lr": 0.02}
    first, *_, last = map(json.loads, (project.out("fit") / "metrics.jsonl").read_text().splitlines())
    assert sum(last["group_samples"]) == 13 and last["val_loss"] < first["val_loss"]
