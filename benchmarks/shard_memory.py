"""The memory of a rank that trains a model of 1 GB with Adam: alone, and as one of four with `shard`.

    python -m benchmarks shard_memory [--width N]

It needs about 9 GB of memory and 8 GB of disk.
"""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.pipeline.common import dataset, run_ranks
from benchmarks.results import at_most, report
from hpcdl.train.task import Task

LAYERS, RANKS, STEPS, BATCH = 16, 4, 3, 32


def build(shapes):
    from torch import nn

    (width,) = shapes["x"]
    return nn.Sequential(*(layer for _ in range(LAYERS) for layer in (nn.Linear(width, width), nn.Tanh())))


def take_peak():
    """The largest resident size since the last call, in MB."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def on_rank(file):
    from hpcdl.frameworks import torch
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.control import StopRequest
    from hpcdl.train.learner import Setup
    from hpcdl.train.loop import Training

    task, group = Task.read(file), torch.world()
    training = Training.in_one_group(torch, Setup(TrainSpec.model_validate(task.spec), task, group), StopRequest(None))
    step, peaks = training.step, {"start": take_peak(), "steps": 0}

    def measured(batch):
        step(batch)
        peaks["steps"] = max(peaks["steps"], take_peak())

    training.step = measured
    training.run()
    if ranks := group.gather(peaks | {"end": take_peak()}):
        file.with_name("peaks.json").write_text(json.dumps({key: max(own[key] for own in ranks) for key in ranks[0]}))


def peaks(folder, data, ranks, epochs):
    """The most that any rank has: at the `start`, in its `steps`, and at the `end`, as it saves."""
    spec = {"data": data, "model": f"{__file__}:build", "inputs": "x", "targets": "x", "loss": "mse", "shard": True}
    spec |= {"optimizer": "Adam", "batch_size": BATCH, "epochs": epochs, "checkpoint_every": 10**9, "device": "cpu"}
    (folder / "out").mkdir(parents=True)
    Task("train", spec, folder / "out", folder / "work").write(folder / "task.json")
    run_ranks(ranks, "-m", __spec__.name, "--task", folder / "task.json", idle_cores=False)
    shutil.rmtree(folder / "out")
    found = json.loads((folder / "peaks.json").read_text())
    print(f"{ranks} ranks, to epoch {epochs}:", ", ".join(f"{key} {size:,.0f} MB" for key, size in found.items()))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--task", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        on_rank(options.task)
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = dataset(folder, x=np.random.default_rng(0).random((STEPS * BATCH, options.width), "float32"))
        sharded = [peaks(folder / "run", data, RANKS, epochs) for epochs in (1, 2)]
        shutil.rmtree(folder / "run")
        alone = peaks(folder / "run", data, 1, 1)
    training = max(launch["steps"] for launch in sharded)
    bare = 4 * 4 * LAYERS * options.width * (options.width + 1) / 1e6
    note = f"{training:,.0f} / {alone['steps']:,.0f} MB; {training / bare:.0%} of the bare state"
    report("A sharded rank over an unsharded one, in training", 100 * training / alone["steps"], "%", at_most(40), note)
    peak, whole = max(size for launch in sharded for size in launch.values()), max(alone.values())
    report("… at their peaks, from start to end", 100 * peak / whole, "%", note=f"{peak:,.0f} / {whole:,.0f} MB")


if __name__ == "__main__":
    main()
