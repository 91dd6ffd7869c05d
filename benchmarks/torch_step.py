"""Times a PyTorch training step: hpcdl, the same step without communication, and DistributedDataParallel.

    python -m benchmarks torch_step [--model mlp|cnn] [--steps N] [--gpu]

On CPUs it needs two idle cores, and also times an epoch against Lightning's Trainer. With --gpu it times one rank on a
GPU against a bare loop.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.machine import ONE_THREAD, ROOT, need_two_cores
from benchmarks.results import at_least, at_most, report_ratio
from benchmarks.strategies.common import synthetic
from benchmarks.torch_models import ROWS, SHAPES
from hpcdl.train.task import rank_environment

EPOCH_STEPS = 20


def time_variants(variants, name, data, steps, ranks, environment):
    """Each variant's median in milliseconds. Those of one call take turns in the same processes."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    launcher = [mpiexec, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "benchmarks.torch_step_ranks", name, data, str(steps), *variants]
    done = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    times = json.loads(Path(data).with_name("times.json").read_text())
    for label, seconds in times.items():
        print(f"{name}, {label}: median {statistics.median(seconds) * 1e3:.1f} ms, least {min(seconds) * 1e3:.1f} ms")
    return {label: statistics.median(seconds) * 1e3 for label, seconds in times.items()}


def on_cpus(name, data, steps):
    tuned, title = ONE_THREAD | rank_environment(2, 2), name.upper()
    ms = time_variants(["hpcdl", "alone", "tuned_ddp", "stock_ddp"], name, data, steps, 2, tuned)
    ms |= time_variants(["hpcdl_epoch", "lightning_epoch"], name, data, max(2, steps // 10), 2, tuned)
    is_large = name == "mlp"
    report_ratio(
        f"{title}: a step over one without communication",
        (ms["hpcdl"], ms["alone"]),
        "ms",
        at_most(1.3 if is_large else 1.1),
    )
    report_ratio(
        f"{title}: stock DDP over hpcdl", (ms["stock_ddp"], ms["hpcdl"]), "ms", at_least(2.2) if is_large else None
    )
    report_ratio(
        f"{title}: hand-tuned DDP over hpcdl", (ms["tuned_ddp"], ms["hpcdl"]), "ms", at_least(1.3) if is_large else None
    )
    report_ratio(
        f"{title}: an epoch of Lightning's Trainer over hpcdl's", (ms["lightning_epoch"], ms["hpcdl_epoch"]), "ms"
    )


def on_gpu(name, data, steps):
    ms = time_variants(["hpcdl_epoch", "bare_epoch"], name, data, steps, 1, rank_environment(1, 2))
    pair = ms["hpcdl_epoch"] / EPOCH_STEPS, ms["bare_epoch"] / EPOCH_STEPS
    report_ratio(f"{name.upper()}: a step on a GPU over a bare loop's", pair, "ms", at_most(1.05))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, action="append")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args(arguments)
    if not options.gpu:
        need_two_cores()
    for name in options.model or SHAPES:
        rng, samples = np.random.default_rng(0), EPOCH_STEPS * ROWS * (1 if options.gpu else 2)
        x, y = (rng.standard_normal((samples, *shape), "float32") for shape in (SHAPES[name], (1,)))
        with tempfile.TemporaryDirectory() as temporary:
            (on_gpu if options.gpu else on_cpus)(
                name, synthetic(Path(temporary, "data"), validated=False, x=x, y=y), options.steps
            )


if __name__ == "__main__":
    main()
