"""PyTorch models through the command line."""

import json
import os

import numpy as np
import pytest

import hpcdl
from tests.conftest import STARTUP
from tests.pytorch import plain
from tests.pytorch.plain import CODE
from tests.workflow.examples import error_of_the_untrained_demo

WORKFLOW = """
steps:
  fit: &fit
    train:
      data: DATA
      model: models.py:Scheduled
      args: {schedule: step, dropout: 0.3}
      inputs: x
      targets: y
      epochs: 3
      batch_size: 8
      checkpoint_every: 4
    resources: {nodes: 3}
  killed: *fit
  score:
    predict: {model: $(steps.killed.out), data: DATA, split: val}
"""


def write(project, dataset, text=WORKFLOW):
    project.write("models.py", CODE.read_text())
    project.workflow(text.replace("DATA", dataset))


def without(project, *packages):
    """The variables under which these cannot be imported. A try is noted in the file `imported`."""
    for name in packages:
        note = f"print({name!r}, file=open({str(project.folder / 'imported')!r}, 'a'))"
        project.write(
            f"absent/{name}.py", f"{note}\nraise ModuleNotFoundError('No module named {name}', name={name!r})"
        )
    return {"PYTHONPATH": os.pathsep.join([str(project.folder / "absent"), STARTUP])}


def results(project, step):
    return json.loads((project.out(step) / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("missing", [[], ["mpi4py"]], ids=["mpi", "gloo"])
def test_a_rank_that_is_killed_in_mid_epoch_changes_no_bit(project, dataset, faults, missing):
    write(project, dataset)
    env = without(project, "tensorflow", "keras", "ml_dtypes", *missing)
    project.run("fit", env=env)
    faults.arm("train.step", step=10, rank=1)
    project.run(env=env)
    assert faults.fired("train.step") and project.outcomes("killed") == ["ok"]
    assert "resuming after step" in project.cli("logs", project.dir, "killed")
    assert plain.difference(plain.weights(project.out("killed")), plain.weights(project.out("fit"))) == 0
    assert results(project, "killed")["val_loss"] == results(project, "fit")["val_loss"]
    assert results(project, "score")["errors"]["y"]["rmse"] ** 2 == pytest.approx(
        results(project, "fit")["val_loss"], 1e-4
    )
    assert not {"tensorflow", "keras"} & set(project.lines("imported"))
    assert "val_loss" in (project.dir / "report.html").read_text()
    project.assert_nothing_left()


@pytest.mark.slow
def test_a_lost_chief_is_replaced_and_the_schedule_goes_on(project, dataset, faults):
    write(project, dataset)
    project.edit("schedule: step", "schedule: epoch")
    project.edit("epochs: 3", "epochs: 3\n      strategy: downpour\n      max_staleness: 0")
    project.edit("nodes: 3", "nodes: 2")
    faults.arm("group.pushed", rank=0, epoch=2)
    project.run("fit")
    assert faults.fired("group.pushed") and "group 1 takes over" in project.cli("logs", project.dir, "fit")
    lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]
    assert [line["learning_rate"] for line in lines] == [0.01, 0.005, 0.0025]
    assert [sum(line["group_samples"]) for line in lines] == [41] * 3 and lines[-1]["val_loss"] < lines[0]["val_loss"]


@pytest.mark.slow
def test_a_search_varies_the_learning_rate(project, dataset):
    search = """
    steps:
      tune:
        search:
          train: {data: DATA, model: "models.py:mlp", inputs: x, targets: y, loss: mse, optimizer: SGD, epochs: 4}
          space: {optimizer.lr: {choice: [1e30, 1e-4, 0.3]}}
          sampler: grid
          halving: false
        resources: {nodes: 1}
      final:
        train: $(steps.tune.results.best.train)
        resources: {nodes: 1}
    """
    write(project, dataset, search)
    assert "2 complete, 1 nan" in project.run()
    assert results(project, "tune")["best"]["train"]["optimizer"] == {"name": "SGD", "lr": 0.3}
    assert plain.difference(plain.weights(project.out("final")), plain.weights(project.out("tune") / "best")) == 0
    samples = {"x": np.ones((1, 5))}
    best, final = (
        hpcdl.load_model(out).predict(samples) for out in (project.out("tune") / "best", project.out("final"))
    )
    assert np.array_equal(best["y"], final["y"])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_the_demo_forecasts_in_pytorch(project, request, where):
    site = request.getfixturevalue("slurm").site if where == "slurm" else where
    project.cli("init", "climate_forecast", ".")
    crowded = {"OMP_NUM_THREADS": "1"}  # the nodes share this machine's cores
    project.cli("run", "workflow.yaml", "--set", "framework=torch", "--site", site, "--dir", project.dir, env=crowded)
    assert results(project, "forecast")["errors"]["next"]["rmse"] <= 0.72 and (project.out("fit") / "model.pt").exists()
    assert results(project, "forecast")["errors"]["next"]["rmse"] < 0.995 * error_of_the_untrained_demo(project)
    assert len(project.attempts("fit")[0]["nodes"]) == 2


def test_a_missing_torch_is_named(project, dataset):
    write(project, dataset)
    project.edit("nodes: 3", "nodes: 1")
    output = project.run("fit", code=1, env=without(project, "torch"))
    assert "has no torch. Install it with: pip install torch" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("xla: false", "w.yaml:4: steps.fit.train.xla: xla is for Keras models"),
        ("partitions: 3", "partitions is for Keras models"),
        ("callbacks: models.py:mlp", "callbacks is for Keras models"),
        ("loss: msee", "did you mean 'mse'?"),
        ("loss: models.py:quartik", "has no function 'quartik'"),
        ("loss: [mse, mae]", "there are 1 targets, but 2 entries"),
        ("metrics: [mae, acuracy]", "did you mean 'accuracy'?"),
        ("early_stopping: {patiense: 2}", "did you mean 'patience'?"),
        ("framework: keras\n      clip_norm: 1", "clip_norm is for PyTorch"),
    ],
)
def test_keys_that_do_not_fit_are_refused_before_anything_is_imported(project, dataset, keys, words):
    write(project, dataset, WORKFLOW.replace("    train:\n", f"    train:\n      {keys}\n"))
    assert words in project.cli("validate", "w.yaml", code=2, env=without(project, "torch", "keras", "tensorflow"))
    assert project.lines("imported") == []
