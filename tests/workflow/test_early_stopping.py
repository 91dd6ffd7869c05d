"""`early_stopping`, and weights that turn infinite, through the command line on the NumPy learner."""

import json

import numpy as np
import pytest

from hpcdl.train import checkpoint
from tests.search.searches import trials_in, write_search
from tests.training import write_numpy_training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("numpy_learner")]

HYBRID = ["strategy: hybrid", "groups: 2"]
STRATEGIES = pytest.mark.parametrize("options", [[], HYBRID], ids=["sync", "hybrid"])
CALLBACKS = """
import numpy as np
from tests.numpy_framework import RATE

class Spoil:
    '''The second epoch is the best.'''

    def on_epoch_begin(self, model, epoch, logs):
        if epoch == 2:
            model.write({"weights/bias1": 50, RATE: 1e-4})

    def on_epoch_end(self, model, epoch, logs):
        np.savez(f"epoch{epoch + 1}.npz", **model.values)

class Overflow:
    '''Behind tanh, an infinite bias leaves every loss finite.'''

    def on_epoch_end(self, model, epoch, logs):
        if epoch == 1:
            model.write({"weights/bias0": np.full(8, np.inf)})

class OverflowInTheBestEpoch(Overflow):
    def on_epoch_begin(self, model, epoch, logs):
        if epoch == 2:
            model.write({"weights/bias0": np.zeros(8), "weights/bias1": 50})

class OverflowAtTheEnd:
    def on_train_end(self, model, logs):
        model.write({"weights/bias0": np.full(8, np.inf)})
"""


def write(project, callback, *options):
    write_numpy_training(project)
    project.write("callbacks.py", CALLBACKS)
    project.edit("Adam(0.01), activation, decay=0.9", "Adam(0.003), activation", "model.py")
    project.edit("xla: false", "\n      ".join([f"callbacks: callbacks.py:{callback}", *options]))


def assert_the_second_epoch_is_kept(project):
    out = project.out("fit")
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5]
    results = json.loads((out / "results.json").read_text())
    assert results.items() >= (lines[1] | {"epochs_trained": 5}).items()
    with np.load(out / "model.npz") as model, np.load(project.folder / "epoch2.npz") as best:
        names = [name for name in best if name.startswith("weights/")]
        assert names and all((model[name] == best[name]).all() for name in names)
    error = json.loads((project.out("score") / "results.json").read_text())["errors"]["y"]["rmse"]
    assert error**2 == pytest.approx(lines[1]["val_loss"], rel=1e-4)
    project.assert_nothing_left()


@STRATEGIES
def test_the_training_ends_with_the_best_epochs_model_and_results(project, options):
    write(project, "Spoil", "early_stopping: {patience: 3}", *options)
    assert "best epoch 2/9" in project.run("--set", "epochs=9")
    assert_the_second_epoch_is_kept(project)
    project.run("--set", "epochs=12")
    assert "val_loss" not in project.cli("logs", project.dir, "fit")
    assert_the_second_epoch_is_kept(project)


@pytest.mark.parametrize(
    ("options", "point", "details", "words"),
    [
        ([], "train.step", {"step": 72, "rank": 0}, "resuming after step"),
        (HYBRID, "server.update", {"update": 76}, "resuming after step"),
        (HYBRID, "group.validation", {"rank": 0, "epoch": 2}, "takes over"),
        (HYBRID, "group.epoch", {"rank": 0, "epoch": 4}, "takes over"),
        (HYBRID, "group.meeting", {"rank": 0, "way": "adjourn"}, "takes over after epoch 5"),
    ],
    ids=["rank", "server", "chief in the best epoch", "chief later", "chief at the end"],
)
def test_the_best_epoch_outlives_a_kill(project, faults, options, point, details, words):
    lockstep = ["max_staleness: 0"] * (point == "group.validation")  # or the chief might get nothing to validate
    write(project, "Spoil", "early_stopping: {patience: 3}", *options, *lockstep)
    faults.arm(point, **details)
    project.run("--set", "epochs=9")
    assert faults.fired(point) and project.attempts("fit")[0]["restarts"] == 1
    assert words in project.all_logs() + project.cli("logs", project.dir, "fit")
    assert_the_second_epoch_is_kept(project)


@STRATEGIES
def test_a_misspelt_metric_is_named_and_not_tried_again(project, options):
    write(project, "Spoil", "early_stopping: {metric: val_los}", *options)
    assert "early_stopping: the training has no number 'val_los'; did you mean 'val_loss'?" in project.run(code=1)
    assert [(one["outcome"], one["restarts"]) for one in project.attempts("fit")] == [("error", 0)]
    project.assert_nothing_left()


def test_a_trials_value_is_its_best_epochs(project):
    """The second trial runs out of patience in the very epoch in which it is pruned."""
    write_search(project, "args.rate: {choice: [0.05, 0.01, 0.06]}", "halving: {first: 3}")
    project.write("callbacks.py", CALLBACKS)
    project.edit("xla: false", "early_stopping: {patience: 1}\n        callbacks: callbacks.py:Spoil")
    project.run("--set", "epochs=9")
    trials = trials_in(project.out("tune"))
    assert [(trial["trial"], trial["epochs"]) for trial in trials] == [(0, 3), (1, 3), (2, 3)]
    assert trials[0]["state"] == "complete"
    for trial in trials:
        assert trial["value"] == trial["curve"][1] < trial["curve"][2]
    best = json.loads((project.out("tune") / "results.json").read_text())["best"]
    assert best["value"] == min(trial["value"] for trial in trials)
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("callback", "options"),
    [
        ("Overflow", []),
        ("Overflow", HYBRID),
        ("OverflowInTheBestEpoch", ["early_stopping: {metric: loss}"]),
        ("OverflowAtTheEnd", []),
    ],
    ids=["sync", "hybrid", "best epoch", "last hook"],
)
def test_infinite_weights_are_neither_saved_nor_published(project, callback, options):
    write(project, callback, *options)
    project.edit("checkpoint_every: 5", "checkpoint_every: 15")  # none at the end of the second epoch
    assert "the weights have turned infinite" in project.run(code=1)
    assert [(one["cause"], one["restarts"]) for one in project.attempts("fit")] == [("nan", 0)]
    assert not project.out("fit").exists() and not list(project.dir.rglob("model.npz"))
    saved = [checkpoint.read(path) for path in project.dir.glob("steps/fit/**/checkpoints/[!.]*.json")]
    assert saved and all(np.isfinite(array).all() for one in saved for array in one.arrays.values())
    project.assert_nothing_left()
