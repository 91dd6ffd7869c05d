"""Times a training step on two stages, on two replicas and on one core. It needs two idle cores.

python -m benchmarks pipeline_resnet110|pipeline_vgg16 [--batch N] [--microbatches N] [--steps N] [--cut LAYER ...]
"""

import argparse
import json
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import need_two_cores
from benchmarks.pipeline.common import MODELS, images, run_ranks
from benchmarks.results import at_least, at_most, report_ratio
from hpcdl.train.control import StopRequest
from hpcdl.train.task import Task

AT_ONCE = {"resnet110": 128, "vgg16": 256}
"""The samples that an uncut model takes in one pass: enough to reach its full speed."""


def time_variants(options):
    """On each of two ranks. The variants take turns, and a rank that has no part in one sleeps."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[world.rank]})
    from hpcdl.frameworks import keras
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.learner import Setup
    from hpcdl.train.loop import Training
    from hpcdl.train.mpi_group import MpiGroup

    def meet():
        request = world.Ibarrier()
        while not request.Test():
            time.sleep(0.002)

    def start(name, ranks, keys):
        folder = options.folder / name
        folder.mkdir(exist_ok=True)
        common = {"data": str(options.folder / "data" / "out"), "model": f"{MODELS}:{options.model}", "xla": False}
        spec = common | {"inputs": "x", "targets": "y", "checkpoint_every": 10**9} | keys
        group = MpiGroup(world if len(ranks) == 2 else MPI.COMM_SELF)
        setup = Setup(TrainSpec.model_validate(spec), Task("train", spec, folder, folder), group)
        training = Training.in_one_group(keras, setup, StopRequest(None))
        batch = next(training.batches.training())
        training.step(batch)
        return training, batch, group

    logging.basicConfig(format="%(message)s")
    logging.getLogger("hpcdl.frameworks.keras.pipeline").setLevel(logging.INFO)
    cut, whole = {"batch_size": options.batch, "microbatches": options.microbatches}, AT_ONCE[options.model]
    variants = {"two stages": ([0, 1], cut | {"partitions": 2})}
    variants |= {f"two stages, cut at {name}": ([0, 1], cut | {"partitions": [name]}) for name in options.cut}
    if not options.no_replicas:
        variants["two replicas"] = ([0, 1], {"batch_size": 2 * whole})
    variants["one core"] = ([0], {"batch_size": whole})
    started = {name: start(name, *variant) for name, variant in variants.items() if world.rank in variant[0]}

    times = {name: [] for name in variants}
    first_uncut = next(name for name in variants if "stages" not in name)
    for _ in range(options.steps):
        for name in variants:
            if name == first_uncut and name in started:
                training, batch, _ = started[name]
                training.step(batch)  # to page in the heap again, which the stages in this process have given back
            meet()
            own = None
            if name in started:
                training, batch, group = started[name]
                begun, waited = time.perf_counter(), group.seconds
                training.step(batch)
                seconds = time.perf_counter() - begun
                own = seconds, seconds - (group.seconds - waited)
            meet()
            times[name].append([entry for entry in world.allgather(own) if entry])
            if world.rank == 0:
                print(f"{name}: step and work of each rank, in s: {np.round(times[name][-1], 2).tolist()}", flush=True)
    if world.rank == 0:
        summarize(times, {name: keys["batch_size"] for name, (_, keys) in variants.items()}, options)


def summarize(times, batches, options):
    steps = {name: [max(seconds for seconds, _ in ranks) for ranks in turns] for name, turns in times.items()}
    print(f"{options.model}: batch {options.batch} in {options.microbatches} micro-batches, {options.steps} steps")
    print(json.loads((options.folder / "two stages" / "layout.json").read_text()))
    rates = {name: batches[name] / statistics.median(seconds) for name, seconds in steps.items()}
    balance = {}
    for name, seconds in steps.items():
        line = f"{name}: {rates[name]:.1f} samples/s, {rates[name] / rates['one core']:.2f} x one core"
        line += f"; steps of {batches[name]} took {', '.join(f'{one:.2f}' for one in seconds)} s"
        if "stages" in name:
            work = [statistics.median(ranks[stage][1] for ranks in times[name]) for stage in range(2)]
            line += f"; stages work {work[0]:.2f} and {work[1]:.2f} s"
            balance[name] = max(work), statistics.mean(work)
        print(line)
    turns = np.divide(steps["one core"], steps["two stages"]) * batches["two stages"] / batches["one core"]
    pair, note = (rates["two stages"], rates["one core"]), f"turns: {', '.join(f'{turn:.2f}' for turn in turns)}"
    report_ratio("Two stages over one core", pair, "samples/s", at_least(1.6), note)
    if "two replicas" in rates:
        report_ratio("Two replicas over one core", (rates["two replicas"], rates["one core"]), "samples/s")
    report_ratio("The slower stage over the mean", balance["two stages"], "s", at_most(1.1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=AT_ONCE)
    parser.add_argument("--batch", type=int, default=768)
    parser.add_argument("--microbatches", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--cut", nargs="*", default=[], help="other cuts to time beside the balancer's")
    parser.add_argument("--no-replicas", action="store_true")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        time_variants(options)
        return
    need_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        images(Path(folder), max(options.batch, 2 * AT_ONCE[options.model]))
        run_ranks(2, "-m", __spec__.name, *sys.argv[1:], "--folder", folder)


if __name__ == "__main__":
    main()
