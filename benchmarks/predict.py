"""Times a prediction on one rank and on two, each with one thread.

python -m benchmarks predict [--samples N] [--turns N]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import ONE_THREAD, ROOT, need_two_cores
from benchmarks.results import at_least, report_ratio
from benchmarks.strategies.common import synthetic
from hpcdl.train.control import StopRequest
from hpcdl.train.framework import load_framework
from hpcdl.train.predict import Prediction
from hpcdl.train.task import Task, rank_environment

SHAPE, WIDTH, BATCH = (1, 64, 64), 64, 16


def network():
    from torch import nn

    widths = [1, WIDTH, WIDTH, WIDTH]
    hidden = [layer for at in range(3) for layer in (nn.Conv2d(*widths[at : at + 2], 3, padding=1), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Conv2d(WIDTH, 1, 1))


def on_a_rank(file):
    """As `python -m hpcdl.train`, and notes the seconds from the loaded model to the finished output, also of CPU."""
    task, framework = Task.read(file), load_framework("torch")
    group = framework.world()
    prediction = Prediction(framework, task, group, StopRequest(None))
    group.barrier()
    started, used = time.perf_counter(), time.process_time()
    prediction.run()
    times = [time.perf_counter() - started, max(group.all_gather(time.process_time() - used))]
    if group.leads:
        file.with_name("seconds").write_text(json.dumps(times))


def launch(folder, kind, spec, ranks, *module):
    """The seconds of the whole launch."""
    (folder / "out").mkdir(parents=True)
    Task(kind, spec, folder / "out", folder / "work").write(folder / "task.json")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", *module, str(folder / "task.json")]
    environment = os.environ | ONE_THREAD | rank_environment(ranks, 2) | {"WORLD_SIZE": str(ranks)}
    started = time.perf_counter()
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--task", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        return on_a_rank(options.task)
    need_two_cores()
    maps = np.random.default_rng(0).standard_normal((options.samples, *SHAPE), "float32")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        few, data = (synthetic(folder / str(len(x)), validated=False, x=x, y=-x) for x in (maps[:BATCH], maps))
        train = {"data": few, "model": "benchmarks.predict:network", "inputs": "x", "targets": "y", "loss": "mse"}
        launch(folder / "fit", "train", train | {"batch_size": BATCH}, 1, "hpcdl.train")
        spec = {"model": str(folder / "fit" / "out"), "data": data, "format": "netcdf"}
        whole, working, busiest = ({1: [], 2: []} for _ in range(3))
        for turn in range(options.turns):
            for ranks in whole:
                own = folder / f"turn-{turn}-{ranks}"
                whole[ranks].append(launch(own, "predict", spec, ranks, "benchmarks.predict", "--task"))
                for times, seconds in zip((working, busiest), json.loads((own / "seconds").read_text()), strict=True):
                    times[ranks].append(seconds)
    for what, times, aim in (
        ("One rank over two", working, at_least(1.7)),
        ("… in the CPU time of the busiest rank", busiest, None),
        ("… with their start", whole, None),
    ):
        report_ratio(what, (statistics.median(times[1]), statistics.median(times[2])), "s", aim)


if __name__ == "__main__":
    main()
