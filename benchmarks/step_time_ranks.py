"""One rank of the step benchmark: `step_time_ranks.py hpcdl|horovod MODEL FOLDER STEPS`.

It takes turns between its variants, so that all see the same machine, and writes their step times to FOLDER.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from mpi4py import MPI
from step_time_limit import limit

WORLD = MPI.COMM_WORLD
WARM_UP = 3


def limits_with_other_kernels(name, onednn):
    """In a child on this rank's core, since a process has only one kind of kernels."""
    command = [sys.executable, Path(__file__).with_name("step_time_limit.py"), name]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int(onednn))}
    child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step(mode):
        print(mode, file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return {f"limit, {label(xla, onednn)}": partial(step, "XLA" if xla else "graph") for xla in (False, True)}


def label(xla, onednn):
    return ("XLA" if xla else "graph") + ", oneDNN" * onednn


def hpcdl_variants(name, folder):
    from hpcdl.frameworks import keras
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.control import StopRequest
    from hpcdl.train.learner import Setup
    from hpcdl.train.loop import Training
    from hpcdl.train.task import EXIT_RELAUNCH, NeedsNewProcesses, Task
    from tests.train.launches import supervisor

    def training(xla):
        model = f"{Path(__file__).with_name('step_time_models.py')}:build"
        spec = {"data": str(folder / name), "model": model, "args": {"name": name}, "inputs": "x", "targets": "y"}
        spec |= {"batch_size": 32 * WORLD.size, "epochs": 10**6, "xla": xla, "checkpoint_every": "1h"}
        files = {name: supervisor() / name for name in ("progress", "stop")}
        task = Task("train", spec, folder, folder / f"work-{xla}", **files, can_relaunch=xla == "auto")
        setup = Setup(TrainSpec.model_validate(spec), task, keras.world())
        return Training.in_one_group(keras, setup, StopRequest(task.stop))

    try:
        chosen = training("auto")
    except NeedsNewProcesses:
        MPI.Finalize()
        os._exit(EXIT_RELAUNCH)
    xla, onednn = (chosen.context.learner.choices[key] for key in ("xla", "onednn"))
    batch, variants = next(chosen.batches.training()), limits_with_other_kernels(name, not onednn)
    for uses_xla, made, mark in ((xla, chosen, " (auto's choice)"), (not xla, training(not xla), "")):
        variants[f"limit, {label(uses_xla, onednn)}"] = limit(name, uses_xla, batch.data[:2])
        variants[f"hpcdl, {label(uses_xla, onednn)}{mark}"] = partial(made.step, batch)
    return variants


def horovod_variants(name, folder):
    import horovod.tensorflow as hvd
    import numpy as np
    import tensorflow as tf
    from step_time_models import ROWS, SHAPES, build

    hvd.init()
    rng = np.random.default_rng(WORLD.rank)
    x, y = (tf.constant(rng.normal(size=(ROWS, *shape)), "float32") for shape in (SHAPES[name], (1,)))

    def loss_and_tape(model):
        with tf.GradientTape() as tape:
            return tf.reduce_mean(tf.square(model(x, training=True) - y)), tape

    def documented():
        model = build(name)

        @tf.function
        def step():
            loss, tape = loss_and_tape(model)
            gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
            model.optimizer.apply_gradients(zip(gradients, model.trainable_variables))  # noqa: B905 (Python 3.9)
            return loss

        return lambda: float(step())

    def around_xla():
        """Horovod's operations do not compile for CPUs, so XLA gets what comes before and after them."""
        model = build(name)
        model.optimizer.build(model.trainable_variables)

        @tf.function(jit_compile=True)
        def differentiate():
            loss, tape = loss_and_tape(model)
            return loss, tape.gradient(loss, model.trainable_variables)

        @tf.function(jit_compile=True)
        def update(gradients):
            model.optimizer.apply_gradients(zip(gradients, model.trainable_variables))  # noqa: B905

        @tf.function
        def step():
            loss, gradients = differentiate()
            update([hvd.allreduce(gradient) for gradient in gradients])
            return loss

        return lambda: float(step())

    if "MALLOC_MMAP_MAX_" not in os.environ:
        return {"Horovod, defaults": documented()}
    variants = {"Horovod, tuned, graph": documented(), "limit in TF 2.15, graph": limit(name, False, (x, y))}
    if name == "mlp":
        variants |= {"Horovod, tuned, XLA": around_xla(), "limit in TF 2.15, XLA": limit(name, True, (x, y))}
    return variants


def main(system, name, folder, steps):
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[WORLD.rank]})
    variants = {"hpcdl": hpcdl_variants, "horovod": horovod_variants}[system](name, Path(folder))
    times = {variant: [] for variant in variants}
    for _ in range(WARM_UP + int(steps)):
        for variant, step in variants.items():
            WORLD.Barrier()
            started = time.perf_counter()
            step()
            # A step has ended when the slower rank has ended it.
            times[variant].append(max(WORLD.allgather(time.perf_counter() - started)))
    if WORLD.rank == 0:
        Path(folder, "times.json").write_text(json.dumps({variant: all[WARM_UP:] for variant, all in times.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
