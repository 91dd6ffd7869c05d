"""Searches through the command line, with real ranks."""

import json

import pytest

from hpcdl.train.framework import STAND_IN_VARIABLE
from tests.clusters import wait_until
from tests.search.searches import trials_in, trials_so_far, workers, write_search
from tests.training import losses, weights

pytestmark = pytest.mark.slow

FINAL = """
  final:
    train: $(steps.tune.results.best.train)
"""
KERAS_MODEL = """
import os
import keras

keras.config.set_epsilon(keras.config.epsilon() * 2)

def build(shapes, width, turn):
    with open("builds", "a") as file:
        print(os.getpid(), keras.config.epsilon(), keras.config.dtype_policy().name, file=file)
    model = keras.Sequential([keras.Input(shapes["x"]), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05 * keras.config.epsilon() / 2e-7), "mse")
    keras.mixed_precision.set_global_policy("float64")
    return model
"""


def test_killed_twice_and_then_extended_no_trial_is_lost_or_repeated(project, faults, numpy_learner):
    write_search(project)
    project.write("w.yaml", (project.folder / "w.yaml").read_text() + FINAL)

    faults.arm("search.epoch", "freeze", trial=0, epoch=5)
    project.start("run", "w.yaml", "tune")
    wait_until(lambda: faults.fired("search.epoch"), "the first trial's fifth epoch")
    project.kill_all()

    faults.arm("search.recording", "freeze", ended=4)
    project.start("run", "w.yaml", "tune")
    wait_until(lambda: faults.fired("search.recording"), "the end of the fifth trial")
    project.kill_all()
    assert "resuming after" in project.cli("logs", project.dir, "tune", "--item", "0")
    (record,) = project.dir.glob("steps/tune/versions/*/out/trials.jsonl")
    before = record.read_text()
    record.write_text(before + '{"format": 1, "trial": 4, "par')

    project.run("tune")
    eight = (project.out("tune") / "trials.jsonl").read_text()
    assert eight.startswith(before) and before.count("\n") == 4
    rates = [trial["params"]["args.rate"] for trial in trials_in(project.out("tune"))]
    built = [float(line.split()[-1]) for line in project.lines("builds")]
    assert len(set(rates)) == 8
    assert built == [rates[number] for number in (0, 0, 1, 2, 3, 4, 4, 5, 6, 7)]
    assert workers(project) == [0, 1, 1, 1, 1, 1, 2, 2, 2, 2]

    faults.arm("train.step", "freeze", step=2)
    driver = project.start("run", "w.yaml", "--set", "trials=12")
    wait_until(lambda: faults.fired("train.step"), "the ninth trial")
    frozen = project.wait_until_frozen()
    project.warn("tune", frozen)
    assert "search.trials changed from 8 to 12" in project.finish(driver)
    assert project.outcomes("tune") == ["killed", "killed", "ok", "walltime", "ok"]
    assert "resuming after" in project.cli("logs", project.dir, "tune", "--item", "8")
    project.cli("clean", project.dir, "--yes")
    out = project.out("tune")
    trials = trials_in(out)
    assert (out / "trials.jsonl").read_text().startswith(eight)
    assert [trial["trial"] for trial in trials] == list(range(12))
    assert len({trial["params"]["args.rate"] for trial in trials}) == 12
    assert len(project.lines("builds")) == 10 + 5 + 1
    assert {(trial["state"], trial["epochs"]) for trial in trials} >= {("complete", 6), ("pruned", 1)}

    best = json.loads((out / "results.json").read_text())["best"]
    assert best["value"] == min(trial["value"] for trial in trials if trial["state"] == "complete")
    assert best["args"] == {"width": 4, "rate": trials[best["trial"]]["params"]["args.rate"]}
    # It ran after other trials in their process, and `final` in a new one.
    assert best["trial"] not in (0, 4, 8)
    assert (losses(project.out("final")), weights(project.out("final"))) == (
        losses(out / "best"),
        weights(out / "best"),
    )
    project.assert_nothing_left()


def test_a_trial_finds_keras_as_a_new_process_would(project):
    write_search(project, "args.turn: {choice: [1, 2]}", "halving: false")
    project.write("model.py", KERAS_MODEL)
    project.run("--set", "epochs=2")
    assert workers(project) == [0, 0]
    assert [line.split()[1:] for line in project.lines("builds")] == [["2e-07", "float32"]] * 2
    first, second = (project.out("tune") / "trials" / name for name in ("0000", "0001"))
    assert (losses(second), weights(second)) == (losses(first), weights(first))


def test_failed_trials_are_recorded_and_a_worker_is_replaced_only_if_need_be(project, numpy_learner):
    write_search(project, "args.fate: {choice: [diverge, ok, leak, greedy, segfault]}", "halving: false")
    assert "2 complete, 1 crashed, 1 nan, 1 oom" in project.run("--set", "epochs=2")
    trials = trials_in(project.out("tune"))
    assert [trial["state"] for trial in trials] == ["nan", "complete", "complete", "oom", "crashed"]
    assert "MemoryError" in trials[3]["message"]
    assert "signal 11" in trials[4]["message"]
    # A death by a signal may have been an accident, so that trial had a second try.
    assert workers(project) == [0, 0, 0, 1, 2, 3]
    assert not list(project.dir.glob("steps/tune/**/checkpoints/*"))
    project.assert_nothing_left()


def test_five_crashes_at_the_start_stop_the_search_and_so_does_a_misspelt_metric(project, numpy_learner):
    write_search(project, "args.width: {int: [1, 8]}", "metric: val_los")
    output = project.run(code=1, env={"KERAS_BACKEND": "jax", STAND_IN_VARIABLE: ""})
    assert "the first 5 trials all crashed" in output and "KERAS_BACKEND is jax" in output
    (record,) = project.dir.glob("steps/tune/versions/*/work/crashed-1.jsonl")
    assert len(record.read_text().splitlines()) == 5

    assert "the training has no number 'val_los'; did you mean 'val_loss'?" in project.run(code=1)
    assert "epoch 1/6" in project.cli("logs", project.dir, "tune", "--item", "0", "--attempt", "2")
    assert (trials_so_far(project), workers(project)) == ([], [0])
    project.assert_nothing_left()


def test_trials_on_two_ranks_are_pruned_in_step_and_across_groups(project, numpy_learner):
    write_search(project, "{strategy: {choice: [local_sgd, sync]}, targets: {choice: [y, far]}}", "ranks: 2")
    project.run("--set", "nodes=2", "--set", "epochs=3")
    trials = trials_in(project.out("tune"))
    assert [trial["nodes"] for trial in trials] == [["n1", "n2"]] * 4
    assert [(trial["state"], trial["epochs"]) for trial in trials][1::2] == [("pruned", 1)] * 2
    assert trials[0]["state"] == "complete"
    lines = [json.loads((project.out("tune") / f"trials/000{n}/metrics.jsonl").read_text()) for n in (1, 3)]
    assert ["group_samples" in line for line in lines] == [True, False]
    assert max(workers(project)) == 3
    project.assert_nothing_left()


def test_a_lost_node_costs_no_trial_and_leaves_the_other_slots_alone(project, slurm, numpy_learner):
    write_search(project, "args.width: {int: [1, 4]}", "halving: false")
    project.edit("    counter.builds += 1", "    while os.path.exists('hold'):\n        time.sleep(0.1)", "model.py")
    project.edit("import ctypes, os", "import ctypes, os, time", "model.py")
    project.write("hold", "")
    driver = project.start("run", "w.yaml", "--site", slurm.site, "--set", "nodes=2", "--set", "epochs=2")
    wait_until(lambda: len(project.lines("builds")) == 2 or driver.poll() is not None, "two trials", 240)
    assert driver.poll() is None, project.finish(driver)
    first, second = project.attempts("tune")[0]["nodes"]
    slurm.control("kill-node", second)
    wait_until(lambda: project.attempts("tune")[0]["restarts"], "the loss to be noticed", 240)
    (project.folder / "hold").unlink()
    project.finish(driver)
    trials = trials_in(project.out("tune"))
    assert [(trial["trial"], trial["state"], trial["nodes"]) for trial in trials] == [
        (number, "complete", [first]) for number in range(4)
    ]
    assert project.outcomes("tune") == ["ok"]
    assert (len(workers(project)), len(set(workers(project)))) == (5, 2)
