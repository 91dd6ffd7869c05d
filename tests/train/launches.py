"""Starts real ranks, as the supervisor does, and reads what they leave."""

import atexit
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from hpcdl.control.server import ControlServer
from hpcdl.train.task import Task, rank_environment

HERE = Path(__file__).parent
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))


@functools.cache
def supervisor():
    """The root of the values that this process's launches share."""
    folder = tempfile.mkdtemp(prefix="hpcdl-control-")
    atexit.register(shutil.rmtree, folder)
    return ControlServer(Path(folder, "control.json")).root


def environment(ranks):
    threads = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
    # As if the ranks outnumbered the cores, because other tests run beside them.
    return rank_environment(ranks + 1, 1) | dict(os.environ) | threads | {"WORLD_SIZE": str(ranks)}


def mpi(ranks, *arguments, **variables):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.run(command, env=environment(ranks) | variables, timeout=540, **options)


@dataclass
class Launch:
    folder: Path

    @classmethod
    def of(cls, folder, spec, kind="train", work=None, earlier=(), **keys):
        (folder / "out").mkdir(parents=True)
        keys |= {name: supervisor() / folder / name for name in ("progress", "stop")}
        Task(kind, spec, folder / "out", work or folder / "work", tuple(earlier), **keys).write(folder / "task.json")
        return cls(folder)

    @property
    def out(self):
        return self.folder / "out"

    @property
    def work(self):
        return Task.read(self.folder / "task.json").work

    @property
    def progress(self):
        return Task.read(self.folder / "task.json").progress.get()

    def stop(self):
        Task.read(self.folder / "task.json").stop.put(True)

    def run(self, ranks, **variables):
        return mpi(ranks, "-m", "hpcdl.train", self.folder / "task.json", **variables)

    def record(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def outcome(self):
        return self.record("outcome.json")

    def history(self, *, timing=False):
        lines = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return lines if timing else [{k: v for k, v in line.items() if "second" not in k} for line in lines]

    def weights(self):
        if (self.out / "model.npz").exists():
            with np.load(self.out / "model.npz") as saved:
                return dict(saved)
        with zipfile.ZipFile(self.out / "model.keras") as archive:
            return read_weights(io.BytesIO(archive.read("model.weights.h5")))


def run_together(ranks, launches, **variables):
    tasks = [launch.folder / "task.json" for launch in launches]
    result = mpi(ranks, "-m", "mpi4py", HERE / "many_tasks.py", *tasks, **variables)
    assert result.returncode == 0, result.stdout
    return result.stdout


@contextmanager
def plain_fits(specs, folder):
    """Trains with `model.fit` in the background. Gives a function that waits for the weights and history of a spec."""
    (folder / "specs").write_text(json.dumps(specs))
    command = [sys.executable, HERE / "fit_reference.py", folder / "specs", folder]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment(1), stdout=log, stderr=log)

    def of(name):
        assert process.wait(540) == 0, (folder / "log").read_text()
        return read_weights(folder / f"{name}.weights.h5"), json.loads((folder / f"{name}.json").read_text())

    try:
        yield of
    finally:
        process.kill()
        process.wait()


def read_weights(file):
    """The model's and the optimizer's variables, by their paths in a Keras weights file."""
    arrays = {}
    with h5py.File(file) as weights:
        weights.visititems(lambda name, item: arrays.update({name: item[()]}) if hasattr(item, "shape") else None)
    return {name: array for name, array in arrays.items() if "metrics" not in name}


def largest_difference(first, second):
    assert first and first.keys() == second.keys()
    return max(float(np.max(np.abs(first[name].astype(float) - second[name]))) for name in first)


def user(name):
    return f"{HERE / 'user_code.py'}:{name}"


def spec_for(dataset, model, **keys):
    return {"data": dataset, "model": user(model), "inputs": "x", "targets": "y", "batch_size": 8, "xla": False} | keys
