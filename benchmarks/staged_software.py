"""Counts the path calls that a rank makes on the shared file system, with and without staged software.

python -m benchmarks staged_software
"""

import argparse
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import h5py
import numpy as np
from packaging.requirements import Requirement

from benchmarks.results import at_most, report_text

HPCDL = str(Path(sys.executable).with_name("hpcdl"))
FOR_ANY_TRAINING = ("numpy", "h5py", "xxhash", "pydantic", "pyzmq")
OF_THE_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/var/run")
MODEL = """
import torch

def build(shapes):
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
"""

_PATH_CALL = re.compile(r'^\w+\((?:\w+<(?P<folder>[^>]*)>, )?"(?P<path>[^"]+)"(?:.* = \d+<(?P<opened>/[^>]*)>)?')
_NEW_TASK = re.compile(r"^(?:clone3?|v?fork)\(.* = (\d+)$")
_STUB = re.compile(r'^execve\("[^"]*/python[^"/]*", \["[^"]*", "-I", "-S", "[^"]*rank_stub\.py".* = 0$')
_RANK = re.compile(r'^execve\(.*"-m", "hpcdl\.train",.* = 0$')


def copy_packages(names: Iterable[str], venv: Path) -> Path:
    """Makes a virtual environment from copies of these installed packages and of those that they need."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True, timeout=60)
    packages, waiting, copied = next(venv.glob("lib/*/site-packages")), list(names), set()
    while waiting:
        distribution = importlib.metadata.distribution(waiting.pop())
        if distribution.name in copied:
            continue
        copied.add(distribution.name)
        needs = map(Requirement, distribution.requires or ())
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
        for file in distribution.files or ():
            if {"tests", "include"}.isdisjoint(file.parts) and os.path.exists(file.locate()):
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), packages / file)
    return packages


def write_training(folder: Path, **train: object) -> None:
    """One step on two nodes, on synthetic data, with the `model.py` and the venv `env` of the folder."""
    x = np.random.default_rng(0).normal(size=(20, 6)).astype("float32")
    with h5py.File(folder / "data.h5", "w") as file:
        file["x"], file["y"] = x, x[:, :1]
    dataset = {"convert": {"files": "data.h5", "fields": {"x": {"source": "x"}, "y": {"source": "y"}}}}
    train |= {"data": "$(steps.dataset.out)", "model": "model.py:build", "inputs": "x", "targets": "y"}
    fit = {"train": train | {"epochs": 1, "batch_size": 20}, "software": {"venv": "env"}, "resources": {"nodes": 2}}
    (folder / "w.yaml").write_text(json.dumps({"steps": {"dataset": dataset, "fit": fit}}))


def shared_calls(folder: Path, staged: bool, environ: Mapping[str, str]) -> list[list[str]]:
    """Runs the folder's workflow. For each rank, the calls on the shared file system from its start to its end."""
    (folder / "site.yaml").write_text(json.dumps({"extends": "local", "stage_software": staged}))
    with tempfile.TemporaryDirectory() as tier, tempfile.TemporaryDirectory() as traces:
        strace = ["strace", "-ff", "-y", "-qq", "-s4096", "--seccomp-bpf", "-etrace=%file,%process", f"-o{traces}/t"]
        run = [HPCDL, "run", "w.yaml", "--site", "site.yaml", "--dir", "staged" if staged else "unstaged"]
        environ = {name: value for name, value in environ.items() if name != "PYTHONPATH"} | {"TMPDIR": tier}
        result = subprocess.run([*strace, *run], cwd=folder, env=environ, capture_output=True, text=True, timeout=500)
        if result.returncode or "could not be staged" in result.stdout:
            raise RuntimeError(result.stdout + result.stderr)
        tasks = defaultdict(list, {file.suffix[1:]: file.read_text().splitlines() for file in Path(traces).iterdir()})

    def with_descendants(task: str) -> list[str]:
        children = (found[1] for line in tasks[task] if (found := _NEW_TASK.match(line)))
        return [*tasks[task], *(line for child in children for line in with_descendants(child))]

    started = [with_descendants(task) for task, lines in list(tasks.items()) if any(map(_STUB.match, lines))]
    ranks = [lines for lines in started if any(map(_RANK.match, lines))]
    return [[line for line in lines if _is_shared(line, folder, Path(tier))] for lines in ranks]


def _is_shared(line: str, working_folder: Path, tier: Path) -> bool:
    if line.startswith("getcwd") or not (call := _PATH_CALL.match(line)):
        return False
    path = Path(os.path.normpath(call["opened"] or Path(call["folder"] or working_folder, call["path"])))
    return not (tier.is_relative_to(path) or any(map(path.is_relative_to, (tier, *OF_THE_SYSTEM))))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not shutil.which("strace"):
        sys.exit("this benchmark needs strace")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        copy_packages([*FOR_ANY_TRAINING, "torch"], folder / "env")
        (folder / "model.py").write_text(MODEL)
        write_training(folder, loss="mse")
        for staged in (False, True):
            counts = sorted(map(len, shared_calls(folder, staged, os.environ)))
            what = f"A PyTorch rank's calls on the shared file system, software {'staged' if staged else 'in place'}"
            aim = at_most(300).judge(counts[-1], "") if staged else ""
            report_text(what, f"{counts[-1]:,} (the other rank: {counts[0]:,})", aim)


if __name__ == "__main__":
    main()
