"""Trainings that meet faults on the local site."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hpcdl.train import checkpoint
from tests.training import write_numpy_training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("numpy_learner")]

TROUBLE = """
import itertools, os, pathlib, time
calls = itertools.count()

def stall_and_then_spoil(sample, rng):
    stalled = pathlib.Path("stalled")
    if os.environ["RANK"] == "1" and next(calls) == 500:
        if not stalled.exists():
            stalled.touch()
            time.sleep(600)
        sample["x"] = sample["x"] * float("nan")
    return sample
"""


def test_a_stall_is_got_over_and_a_nan_is_not(project):
    write_numpy_training(project)
    project.write("trouble.py", TROUBLE)
    project.edit("      xla: false", "      xla: false\n      augment: trouble.py:stall_and_then_spoil")
    project.edit("  fit:\n", "  fit:\n    hang_timeout: 8s\n")
    assert "No checkpoint was overwritten" in project.run("fit", "--set", "epochs=9", code=1)
    (attempt,) = project.attempts("fit")
    (hang,) = attempt["failures"]
    assert (hang["cause"], attempt["outcome"], attempt["cause"]) == ("hang", "error", "nan")
    assert "made no progress for 8s after 'epoch" in hang["message"]
    log = Path(attempt["log"]).read_text()
    assert re.search(r"^\[0\] .* in _epoch$", log, re.M) and re.search(r"^\[1\] .* in stall_and_then_spoil$", log, re.M)
    _, newest = checkpoint.latest(project.dir.glob("steps/fit/versions/*/work/checkpoints"), 9)
    assert newest.position.epoch >= 2 and all(np.isfinite(array).all() for array in newest.arrays.values())
    project.assert_nothing_left()


def test_a_short_seeded_chaos(project):
    kinds = ["freeze_rank", "tear_checkpoint", "damage_staged_shard", "kill_driver", "kill_supervisor", "fill_disk"]
    argv = [
        sys.executable,
        "-m",
        "benchmarks.recovery.chaos",
        "sync",
        "--framework",
        "numpy",
        "--seed",
        "1",
        "--faults",
        str(len(kinds)),
        "--only",
        *kinds,
    ]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 faults, all survived" in done.stdout and "equal bit for bit" in done.stdout
