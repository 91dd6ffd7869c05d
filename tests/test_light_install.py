"""hpcdl without TensorFlow, Keras and MPI, as requirements-light.txt installs it."""

import os
import subprocess
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.environments import make_venv

ROOT = Path(__file__).parents[1]
HEAVY = ("keras", "tensorflow", "mpi")


def test_the_light_requirements_are_the_others():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    light = [line for line in (ROOT / "requirements-light.txt").read_text().splitlines() if not line.startswith("#")]
    assert light == [requirement for requirement in declared if not requirement.startswith(HEAVY)]


@pytest.mark.slow
def test_conversion_staging_and_ranks_work_without_them(project):
    python = make_venv(project.folder / "env", without=HEAVY) / "bin/python"
    with h5py.File(project.folder / "x.h5", "w") as file:
        file["x"] = np.zeros((20, 1), "f4")
    project.write("read.py", "import hpcdl, os, sys; print(os.environ['RANK'], len(hpcdl.open_dataset(sys.argv[1])))")
    project.workflow("""
        steps:
          data: {convert: {files: x.h5, fields: {x: {source: x}}, split: {train: 1}}}
          read: {run: python read.py $(self.data), data: $(steps.data.out), ranks: 2, resources: {nodes: 2}, show: true}
          fails: {run: 'if [ $RANK = 1 ]; then exit 3; fi; sleep 600', ranks: 2, after: read}
    """)
    environ = {**os.environ, "PYTHONPATH": str(ROOT), "PATH": os.defpath}
    argv = [python, "-m", "hpcdl", "run", "w.yaml"]
    result = subprocess.run(argv, cwd=project.folder, env=environ, capture_output=True, text=True, timeout=120)
    assert "[0] 0 20" in result.stdout, result.stderr
    assert "[1] 1 20" in result.stdout
    assert "rank 1 of the command, on n1, exited with code 3" in result.stderr
    project.assert_nothing_left()
