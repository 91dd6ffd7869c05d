"""`scale` steps with real ranks. How near the predicted times are is measured in benchmarks/sizing.py."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcdl
from hpcdl.train.sizing.records import MeasurementRequest
from tests.train.launches import Launch

pytestmark = pytest.mark.slow

TRAIN = {"data": "$(steps.dataset.out)", "model": "models.py:numpy_map", "inputs": "x", "targets": "y"}


def write(project, *, width=20, noise=2.0, train=(), step=(), later=(), **scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4096, width)).astype("float32")
    with h5py.File(project.folder / "data.h5", "w") as file:
        file["x"], file["y"] = x, x + noise * rng.normal(size=x.shape).astype("float32")
    shutil.copy(Path(__file__).with_name("models.py"), project.folder)
    fields = {"x": {"source": "x"}, "y": {"source": "y"}}
    scale = {"train": TRAIN | {"batch_size": 16, "epochs": 2} | dict(train), "nodes": [1, 2], "steps": 3} | scale
    steps = {
        "dataset": {"convert": {"files": "data.h5", "fields": fields, "split": {"train": 0.9, "val": 0.1}}},
        "size": {"scale": scale, **dict(step)},
    }
    project.workflow(json.dumps({"steps": steps | dict(later)}))


def results(project, step="size"):
    return json.loads((project.out(step) / "results.json").read_text())


def exact_noise_scale(project):
    """At zero weights, a sample's gradient is y (x, 1)ᵀ times a constant."""
    batch = next(iter(hpcdl.open_dataset(project.out("dataset"), "train").batches(4096)))
    x, y = np.pad(batch["x"], ((0, 0), (0, 1)), constant_values=1).astype(float), batch["y"].astype(float)
    signal = np.square(y.T @ x / len(x)).sum()
    return (np.mean(np.square(x).sum(axis=1) * np.square(y).sum(axis=1)) - signal) / signal


def test_a_later_step_trains_as_recommended_and_a_wider_prediction_measures_nothing_again(project, numpy_learner):
    chosen = {key: f"$(steps.size.results.recommended.{key})" for key in ("batch_size", "epochs", "nodes", "walltime")}
    fit = {
        "train": TRAIN | {key: chosen[key] for key in ("batch_size", "epochs")},
        "resources": {key: chosen[key] for key in ("nodes", "walltime")},
    }
    write(project, later={"fit": fit}, up_to=64)
    assert "2 nodes, 2 ranks" in project.run("--dry-run")
    output = project.run()
    found = results(project)
    recommended = found["recommended"]
    assert f"recommends nodes: {recommended['nodes']}, batch_size: {recommended['batch_size']}" in output
    assert "virtual nodes share one machine" in output
    assert recommended["nodes"] <= 2
    trained = results(project, "fit")
    assert (trained["batch_size"], trained["epoch"]) == (recommended["batch_size"], recommended["epochs"])

    timed = [(row["strategy"], row["nodes"], row["batch_size"]) for row in found["measured"]]
    assert timed == [
        ("sync", 1, 16),
        ("sync", 1, 4),
        ("sync", 1, 1),
        ("sync", 2, 32),
        ("sync", 2, 2),
        ("hybrid", 2, 16),
    ]
    assert sum(row["steps"] for row in found["measured"][:3]) <= 231, "a scheduler may refuse steps beyond the end"
    assert found["fit"]["gradient_bytes"] == 4 * 21 * 20
    assert [(row["nodes"], row["extrapolated"]) for row in found["predictions"]["sync"]] == [
        (2**power, power > 1) for power in range(7)
    ]
    assert [row["groups"] for row in found["predictions"]["hybrid"]] == [2, 4, 8, 8, 8, 8]
    noise = found["noise_scale"]
    assert noise["estimate"] == pytest.approx(exact_noise_scale(project), rel=0.2)
    assert noise["after_steps"] == 2 * 231 // 10
    assert found["largest_useful_batch"] == pytest.approx(noise["estimate"], abs=1)
    page = (project.dir / "report.html").read_text()
    assert all(text in page for text in ("Predictions for hybrid", "64*", 'class="area', found["assumptions"][0]))

    compared = project.cli("compare", project.dir, project.dir)
    assert "recommended.nodes" in compared and "predictions" not in compared

    project.edit('"up_to": 64', '"up_to": 100')
    assert "scale.up_to changed from 64 to 100" in project.run("size")
    wider = results(project)
    assert wider["measured"] == found["measured"]
    assert wider["predictions"]["sync"][-1]["nodes"] == 100

    project.edit('"steps": 3', '"steps": 20')
    assert "scale.steps is no longer 3" in project.run("--dry-run")
    project.edit('"steps": 20', '"steps": 3')
    assert "the site changed" in project.run("--dry-run", "--site", project.site())
    project.edit('"scale":', '"resources": {"ranks_per_node": 2}, "scale":')
    assert "resources.ranks_per_node is new" in project.run("--dry-run")
    project.edit('"ranks_per_node": 2', '"queue": "a100"')
    assert "resources.queue is new" in project.run("--dry-run")


def test_a_killed_rank_and_a_time_limit_cost_only_the_unfinished_measurement(project, numpy_learner, faults):
    write(project, nodes=[1, 2, 3], hybrid=False)
    faults.arm("scale.step", "freeze", ranks=2, rank=0, step=2)
    driver = project.start("run", "w.yaml")
    frozen = project.wait_until_frozen()
    (first,) = project.dir.glob("steps/size/versions/*/work/sync-1x1.json")
    measured = first.read_text()
    faults.arm("scale.step", ranks=3, rank=1, step=2)
    project.warn("size", frozen)
    project.finish(driver)
    assert faults.fired("scale.step")
    assert project.outcomes("size") == ["walltime", "ok"]
    assert first.read_text() == measured
    found = results(project)
    assert sorted({row["nodes"] for row in found["measured"]}) == [1, 2, 3]
    assert list(found["predictions"]) == ["sync"]


def test_a_model_that_fails_under_hybrid_is_still_sized_for_sync(project, numpy_learner):
    write(project, train={"augment": "fragile.py:augment"})
    code = "import os\ndef augment(sample, rng):\n    assert 'HPCDL_GROUP' not in os.environ\n    return sample"
    project.write("fragile.py", code)
    assert "hybrid is not predicted" in project.run()
    assert list(results(project)["predictions"]) == ["sync"]


@pytest.mark.parametrize(
    "train, message",
    [
        ({"batch_size": 2000}, "needs a batch of 4,000, and the train split has only 3,686 samples"),
        ({"args": {"rate": 1e9}}, "lower the learning rate"),
    ],
)
def test_what_cannot_be_timed_is_named(project, numpy_learner, train, message):
    write(project, train=train)
    assert message in project.run(code=1)


@pytest.mark.parametrize(
    "train",
    [
        {"model": "models.py:torch_map", "loss": "mse", "optimizer": {"name": "SGD", "lr": 0}}
        | {"shard": ["Linear"], "clip_norm": 1},
        {"model": "models.py:keras_map", "framework": "keras", "xla": False},
    ],
    ids=["torch", "keras"],
)
def test_the_noise_scale_is_right_when_no_rank_has_the_whole_gradient(project, train):
    """The weight is so large that Keras's ranks each sum and update a slice of it. Only the first launch is made."""
    write(project, width=512, noise=0.0)
    project.run("dataset")
    spec = TRAIN | train | {"data": str(project.out("dataset")), "model": str(project.folder / train["model"])}
    request = MeasurementRequest(shares=[16, 1], steps=3, noise_after=2, choices={"onednn": True})
    launch = Launch.of(project.folder / "launch", spec, measure=request.model_dump())
    done = launch.run(2)
    assert done.returncode == 0, done.stdout
    measured = launch.record("out/measurement.json")
    assert measured["noise"]["estimate"] == pytest.approx(exact_noise_scale(project), rel=0.2)
    assert [timing["validation"] > 0 for timing in measured["timings"]] == [True, True]
    assert measured["most_servers"] == (1 if "clip_norm" in train else None)
    assert not measured["has_statistics"]
    assert measured["choices"].get("onednn", "framework" not in train), "Keras keeps what the first launch chose"


def test_one_job_on_slurm_times_every_count(project, numpy_learner, slurm):
    write(project, nodes=[1, 2, 3], up_to=8)
    project.run("--site", slurm.site)
    found = results(project)
    assert project.outcomes("size") == ["ok"]
    assert {(row["strategy"], row["nodes"]) for row in found["measured"]} == {
        *(("sync", nodes) for nodes in (1, 2, 3)),
        ("hybrid", 3),
    }
    assert [row["nodes"] for row in found["predictions"]["sync"] if row["extrapolated"]] == [4, 8]
    assert "virtual nodes" not in str(found.get("warnings"))
