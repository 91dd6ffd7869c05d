"""The tutorial and the how-tos, followed word for word: `follow` checks a page's output, and the tests its prose."""

import json
import math
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.environments import make_venv
from tests.guides import DOCS, INSTALLATION, expect, follow, run
from tests.images import APPTAINER_ARGS, build_image, find_apptainer

slow = pytest.mark.slow
ON_THE_CLUSTER = "8. Run on the cluster"


def results(project, run, step):
    return json.loads((project.folder / "runs" / run / "steps" / step / "out/results.json").read_text())


def error(project, run, target):
    return results(project, run, "score")["errors"][target]["rmse"]


def predicted(project, run, name):
    with h5py.File(project.folder / "runs" / run / "steps/score/out/predictions.h5") as file:
        return file[name][()]


@slow
@pytest.mark.parametrize(
    ("other", "factor"), [("With Keras", 1.25), ("With PyTorch", math.inf)], ids=["torch", "keras"]
)
def test_the_tutorial_up_to_its_first_job_on_a_cluster(project, other, factor):
    """The page has PyTorch's numbers, so of Keras's only the final error is checked."""
    follow("tutorial.md", project.folder, without=[other, ON_THE_CLUSTER], factor=factor)
    assert "resuming after epoch 2" in run("hpcdl logs runs/spectra fit", project.folder)
    assert not (project.folder / "runs/two").exists()
    assert error(project, "spectra", "temperature") < 5_200 / 5


@pytest.mark.skipif(not INSTALLATION, reason="`make guides` runs it")
def test_the_whole_tutorial_on_slurm(project, slurm):
    follow("tutorial.md", project.folder, without=["With Keras"])
    assert error(project, "two", "temperature") == pytest.approx(error(project, "spectra", "temperature"), rel=0.01)


@slow
def test_forecast(project):
    follow("how-to/forecast.md", project.folder)
    leads = results(project, "ocean", "forecast")["leads"]["next"]
    assert np.all(np.array(leads["rmse"]) < np.minimum(leads["persistence"], leads["climatology"]))


@slow
def test_surrogate(project):
    follow("how-to/surrogate.md", project.folder)
    assert error(project, "pendulum", "swing") < predicted(project, "pendulum", "swing").std(axis=0).mean() / 5


@slow
def test_graphs(project):
    follow("how-to/graphs.md", project.folder)
    assert error(project, "clusters", "energy") < predicted(project, "clusters", "energy").std() / 5


@slow
def test_shared_gpu(project):
    follow("how-to/shared-gpu.md", project.folder, without=["Submit it"])
    scripts = run("hpcdl run workflow.yaml --site campus.yaml --dry-run", project.folder)
    assert "--exclusive" not in scripts
    assert scripts.count("--gres") == 1
    assert results(project, "trial", "fit")["device"] == "cpu"


@pytest.fixture
def pytorch_image(project, tmp_path, monkeypatch):
    """A tiny image, into which Apptainer mounts this Python and its PyTorch, without hpcdl."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{find_apptainer().parent}")
    if APPTAINER_ARGS:
        monkeypatch.setenv("APPTAINER_USERNS", "1")
    venv = make_venv(tmp_path / "env", without=["keras", "mpi", "optuna", "parsl", "tensorflow", "typer"])
    monkeypatch.setenv("APPTAINER_BIND", ",".join({f"{venv}:/opt/env", sys.prefix, sys.base_prefix, "/usr"}))
    (project.folder / "pytorch.sif").symlink_to(build_image(tmp_path))


@slow
def test_container(project, pytorch_image):
    follow("how-to/container.md", project.folder, without=["Build the image"])


@slow
def test_ensembles_and_searches(project):
    follow("how-to/ensembles-and-searches.md", project.folder)
    assert error(project, "tuned", "y") < np.load(project.folder / "data.npz")["y"].std() / 5


@slow
def test_large_jobs(project):
    follow("how-to/large-jobs.md", project.folder, without=["On the cluster"])
    recommended, trained = results(project, "trial", "size")["recommended"], results(project, "trial", "fit")
    assert (trained["batch_size"], trained["epoch"]) == (recommended["batch_size"], recommended["epochs"])


@slow
def test_failures(project):
    follow("how-to/failures.md", project.folder)


def test_every_how_to_has_its_test_and_is_in_the_index():
    pages = sorted(DOCS.glob("how-to/*.md"))
    assert len(pages) >= 8
    for page in pages:
        assert f'follow("how-to/{page.name}"' in Path(__file__).read_text()
        assert f"(docs/how-to/{page.name})" in (DOCS.parent / "README.md").read_text()


@pytest.mark.parametrize("shown", ["loss 0.7 in 2s", "loss 0.5 in 2s\n9 samples", "8 samples\nloss 0.5 in 2s", "loss"])
def test_output_that_differs_from_a_pages_is_noticed(shown):
    output = "loss 0.52 in 1m30s\n8 samples\n"
    expect("loss 0.5 in 2s\n…\n8 sam…", output, factor=1.25)
    with pytest.raises(AssertionError):
        expect(shown, output, factor=1.25)
