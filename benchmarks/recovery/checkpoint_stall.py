"""Measures how long a checkpoint of a 100 MB model holds training up, beside a memory copy of its state.

    python -m benchmarks checkpoint_stall

It needs two idle cores.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import ONE_THREAD, need_two_cores
from benchmarks.recovery.trainings import Training
from benchmarks.results import at_most, report_ratio
from hpcdl.train.task import Task, rank_environment

MODEL = """
import keras

def build(shapes):
    layers = [keras.layers.Dense(width, "tanh") for width in (2890, 2890, 2890, 2890, 1)]
    model = keras.Sequential([keras.Input(shapes["x"]), *layers])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    return model
"""
EVERY, SAVES = 16, 9


def copy_time(size):
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    times = []
    for _ in range(9):
        started = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def on_rank(folder):
    from hpcdl.frameworks import keras
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train import loop
    from hpcdl.train.control import Stopped, StopRequest
    from hpcdl.train.learner import Setup

    starts, may_write = [], threading.Event()

    class Timed(loop.Training):
        """The loop saves between two steps, so a step is timed from its start to that of the next."""

        def step(self, batch):
            done = len(starts)
            starts.append(time.perf_counter())
            assert done < EVERY or self.context.saved_at == (0, done - done % EVERY), "no checkpoint was saved when due"
            if len(starts) == EVERY * (SAVES + 2):
                raise Stopped
            # What the writer takes from the steps beside it is counted apart.
            if len(starts) % EVERY == 0:
                may_write.clear()
                self.context.saver._pool.submit(may_write.wait, 60)
            super().step(batch)
            if len(starts) % EVERY:
                may_write.set()

    group = keras.world()
    keys = {"inputs": "x", "targets": "y", "batch_size": 16, "checkpoint_every": EVERY}
    spec = {"data": str(folder / "run/steps/data/out"), "model": f"{folder}/model.py:build", **keys}
    task = Task("train", spec, folder, folder / f"work{group.size}")
    training = Timed.in_one_group(keras, Setup(TrainSpec.model_validate(spec), task, group), StopRequest(None))
    try:
        training.run()
    except Stopped:
        variables = training.context.learner.variables
        size = sum(array.nbytes for array in variables.read(variables.shapes()).values())
    copy = copy_time(size)
    # A row is the step that saves and those up to the next one. The first row also grows the heap.
    rows = np.reshape(np.diff(starts)[2 * EVERY - 1 :], (SAVES, EVERY))
    excess = rows - np.median(rows[:, -4:], axis=1, keepdims=True)
    stall, in_all = np.median(excess[:, :2].sum(axis=1)), np.median(excess.sum(axis=1))
    if group.chief:
        print(f"a step takes {np.median(rows) * 1e3:.0f} ms")
        ranks = "one rank" if group.size == 1 else f"{group.size} ranks"
        what = f"The stall over a copy of {size / 1e6:.0f} MB, {ranks}"
        report_ratio(what, (stall * 1e3, copy * 1e3), "ms", at_most(2))
        report_ratio("… with what the writer takes from later steps", (in_all * 1e3, copy * 1e3), "ms")


def main():
    need_two_cores()
    with tempfile.TemporaryDirectory() as name:
        Training(Path(name), {"extends": "local"}, {}, {}, MODEL).start_driver("data").wait(120)
        for ranks in (1, 2):
            argv = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, "-m", "mpi4py"]
            environ = {**os.environ, **ONE_THREAD, **rank_environment(ranks, 2)}
            subprocess.run([*argv, __file__, "--folder", name], env=environ, check=True, timeout=600)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_rank(options.folder) if options.folder else main()
