"""Trainings in software of their own, and on GPUs that the framework cannot use."""

import json
import os
import subprocess

import pytest

from tests.environments import make_venv
from tests.images import APPTAINER_ARGS, find_apptainer
from tests.training import losses, write_training

pytestmark = pytest.mark.slow

TORCH_MODEL = """
import sys, torch

def build(width):
    print("Python", *sys.version_info[:2], sys.prefix)
    return torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
"""


def write_torch_training(project, keys):
    pytest.importorskip("torch")
    write_training(project)
    project.write("model.py", TORCH_MODEL)
    project.edit("xla: false", "loss: mse")
    project.edit("resources: {nodes: 2}", keys)


def test_a_keras_training_runs_in_a_venv_of_its_own(project):
    make_venv(project.folder / "env", without=["parsl", "typer", "optuna", "torch"])
    write_training(project)
    project.edit("import keras", "import keras, only_in_venv", "model.py")
    project.edit("resources: {nodes: 2}", "resources: {nodes: 2}\n    software: {venv: env}")
    project.run("fit", "--set", "epochs=1")
    assert len(losses(project.out("fit"))) == 1
    assert "<dt>device</dt>" in (project.dir / "report.html").read_text()


def test_a_training_that_cannot_use_the_gpus_it_asked_for_fails_before_its_first_step(project, slurm_with_gpus, faults):
    write_torch_training(project, "resources: {gpus: 1}")
    faults.arm("train.step", "raise")
    output = project.run("fit", "--site", slurm_with_gpus.site, code=1)
    assert "the step asked for GPUs, but cannot use them: " in output
    assert not faults.fired("train.step")


def test_doctor_loads_the_framework_in_a_steps_software(project, slurm_with_gpus):
    make_venv(project.folder / "env", without=["tensorflow", "keras"])
    write_torch_training(project, "resources: {cores: 1}\n    software: {venv: env}")
    arguments = ["doctor", "w.yaml", "fit", "--site", slurm_with_gpus.site]
    output = project.cli(*arguments)
    assert "the venv env" in output
    assert "and sums over 2 ranks" in output
    project.edit("{cores: 1}", "{gpus: 1}")
    output = project.cli(*arguments, code=1)
    assert "cores and 1 GPUs" in output
    assert "FAILED  devices" in output


@pytest.mark.skipif("HPCDL_TEST_TORCH_IMAGE" not in os.environ, reason="`make containers` builds the image")
def test_a_training_in_an_image_loses_a_rank_and_ends_with_the_unbroken_runs_weights(
    project, slurm_with_gpus, faults, monkeypatch
):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{find_apptainer().parent}")
    image = os.environ["HPCDL_TEST_TORCH_IMAGE"]
    argv = [find_apptainer(), "exec", *APPTAINER_ARGS, "--cwd", "/", image, "python3", "-c", "import hpcdl"]
    assert "No module named 'hpcdl'" in subprocess.run(argv, capture_output=True, text=True, timeout=60).stderr
    write_torch_training(project, f"resources: {{nodes: 2, cores: 1}}\n    software: {{container: {image}}}")
    keys = {"extends": str(slurm_with_gpus.site), "container_args": APPTAINER_ARGS}
    site = project.write("site.yaml", json.dumps(keys))
    project.run("fit", "--site", site, "--dir", "unbroken")
    faults.arm("train.step", rank=1, step=27)
    project.run("fit", "--site", site)
    (attempt,) = project.attempts("fit")
    assert faults.fired("train.step")
    assert (attempt["restarts"], len(attempt["nodes"])) == (1, 2)
    assert "Python 3 12 /opt/env" in project.cli("logs", project.dir, "fit")
    torch = pytest.importorskip("torch")
    broken, unbroken = (
        torch.load(run / "steps/fit/out/model.pt") for run in (project.dir, project.folder / "unbroken")
    )
    assert broken.keys() == unbroken.keys()
    assert all(torch.equal(broken[name], unbroken[name]) for name in broken)
