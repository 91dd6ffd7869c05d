"""A training on synthetic data that is run through the command line, and the means to watch and harm it."""

import contextlib
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import psutil

import hpcdl
from tests.support import is_agent, outermost

HPCDL = str(Path(sys.executable).with_name("hpcdl"))
SAMPLES, BATCH = 3200, 16
STEPS_PER_EPOCH = SAMPLES * 9 // 10 // BATCH

_DAWDLE = """
import os, time

def dawdle(sample, rng):
    if os.path.exists("slow"):
        time.sleep(0.005)
    return sample
"""
_KERAS = """
import keras

def build(shapes, width=8):
    model = keras.Sequential([keras.Input(shapes["x"]), keras.layers.Dense(width, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse")
    return model
"""
_TORCH = """
from torch import nn

def build(shapes):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
"""
_NUMPY = """
from tests.numpy_framework import Network, Sgd

def build(shapes):
    return Network([*shapes["x"], 8, 1], Sgd(0.01, momentum=0.5), decay=0.9, noise=0.1)
"""
MODEL_OF = {"keras": _DAWDLE + _KERAS, "torch": _DAWDLE + _TORCH, "numpy": _DAWDLE + _NUMPY}
KEYS_OF = {
    "keras": {"xla": False},
    "torch": {"loss": "mse", "optimizer": {"name": "SGD", "lr": 0.01, "momentum": 0.5}},
    "numpy": {"xla": False},
}


def wait_for(condition, what, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.2)
    return result


class Training:
    def __init__(self, folder, site, train, resources, model=MODEL_OF["keras"], framework_keys=KEYS_OF["keras"]):
        self.folder, self.dir, self.faults = folder, folder / "run", folder / "faults"
        self.site = site
        self.faults.mkdir(parents=True)
        self.environ = {**os.environ, "RECOVERY_BENCHMARK": str(folder), "HPCDL_FAULTS": str(self.faults)}
        self.drivers = []
        x = np.random.default_rng(0).normal(size=(SAMPLES, 6)).astype("float32")
        with h5py.File(folder / "data.h5", "w") as file:
            file["x"], file["y"] = x, np.tanh(x[:, :1] - x[:, 1:2]) + 0.1 * x[:, 2:3] ** 2
        (folder / "model.py").write_text(model)
        (folder / "site.yaml").write_text(json.dumps(site))
        fields = {"x": {"source": "x"}, "y": {"source": "y"}}
        convert = {"files": "data.h5", "fields": fields, "split": {"train": 0.9, "val": 0.1}}
        basics = {"data": "$(steps.data.out)", "model": "model.py:build", "inputs": "x", "targets": "y"}
        fit = {"train": {**basics, "batch_size": BATCH, **framework_keys, **train}, "resources": resources}
        (folder / "workflow.yaml").write_text(json.dumps({"steps": {"data": {"convert": convert}, "fit": fit}}))

    def start_driver(self, *options):
        argv = [HPCDL, "run", "workflow.yaml", "--site", "site.yaml", "--dir", "run", *options]
        if (self.dir / "plan.json").exists():
            argv = [HPCDL, "run", "run", *options]
        with open(self.folder / "driver.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.drivers.append(subprocess.Popen(argv, cwd=self.folder, env=self.environ, **streams))
        wait_for((self.dir / "plan.json").exists, "the plan")
        return self.drivers[-1]

    def status(self):
        return hpcdl.status(self.dir)

    def attempts(self):
        return self.status()["steps"]["fit"]["attempts"]

    def attempt_folder(self):
        return Path(self.attempts()[-1]["log"]).parent

    def progress(self):
        """Of the job that is running, or nothing."""
        with contextlib.suppress(IndexError, FileNotFoundError):
            if self.attempts()[-1]["outcome"] is None:
                return json.loads((self.attempt_folder() / "progress.json").read_text())
        return {}

    def processes(self, *words, wanted=bool):
        """Those of this training whose command line holds these words in a row."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                line = process.cmdline()
                is_meant = any(tuple(line[at : at + len(words)]) == words for at in range(len(line)))
                if is_meant and process.environ().get("RECOVERY_BENCHMARK") == str(self.folder) and wanted(process):
                    found.append(process)
        return found

    def ranks(self, *, standby=False):
        """Those at work have the dataset mapped. A standby that waits offers itself to be killed for memory."""
        found = []
        for process in sorted(self.processes("-m", "hpcdl.train"), key=lambda process: process.pid):
            with contextlib.suppress(OSError):
                file, sign = ("oom_score_adj", "1000") if standby else ("maps", ".h5")
                if sign in Path(f"/proc/{process.pid}/{file}").read_text():
                    found.append(process)
        return found

    def agents(self):
        """Those that are processes of their own, and are not frozen."""
        return outermost(
            self.processes("-I", "-S", "-c", wanted=lambda one: is_agent(one) and one.status() != "stopped")
        )

    def supervisor(self):
        (supervisor,) = outermost(self.processes("fit", self.attempt_folder().name.partition("-")[2]))
        return supervisor

    def end(self):
        if self.site["extends"] == "slurm":  # or else a queued successor would go on
            subprocess.run([HPCDL, "cancel", self.dir], capture_output=True, timeout=300)
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for driver in self.drivers:
            driver.wait(10)

    def weights(self):
        """Every array of the model's file, which for Keras includes the optimizer's."""
        arrays, out = {}, self.dir / "steps/fit/out"
        if (out / "model.npz").exists():
            with np.load(out / "model.npz") as saved:
                return dict(saved)
        if (out / "model.pt").exists():
            import torch

            return {name: tensor.numpy() for name, tensor in torch.load(out / "model.pt", weights_only=True).items()}
        with zipfile.ZipFile(out / "model.keras") as model:
            model.extract("model.weights.h5", self.folder)
        with h5py.File(self.folder / "model.weights.h5") as file:
            file.visititems(lambda name, item: arrays.update({name: item[()]} if hasattr(item, "shape") else {}))
        return arrays

    def metrics(self):
        return [json.loads(line) for line in (self.dir / "steps/fit/out/metrics.jsonl").read_text().splitlines()]
