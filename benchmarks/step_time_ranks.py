"""One rank of the step benchmark: `step_time_ranks.py hpcdl|horovod MODEL FOLDER STEPS`.

It takes turns between its variants, so that all see the same machine, and writes their step times to FOLDER.
"""

import json
import os
import sys
import time
from pathlib import Path

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
WARM_UP = 3


def limit(name, xla, data):
    """Keras's own step as one compiled function, on this rank's share, with no communication at all."""
    import tensorflow as tf
    from step_time_models import build

    step = tf.function(build(name).train_step, jit_compile=xla)
    return lambda: float(step(data)["loss"])


def hpcdl_variants(name, folder):
    from hpcdl.train.control import StopRequest
    from hpcdl.train.loop import Training
    from hpcdl.train.mpi_group import MpiGroup
    from hpcdl.train.task import Task

    def training(xla):
        model = f"{Path(__file__).with_name('step_time_models.py')}:build"
        spec = {"data": str(folder / name), "model": model, "args": {"name": name}, "inputs": "x", "targets": "y"}
        spec |= {"batch_size": 32 * WORLD.size, "epochs": 10**6, "xla": xla, "checkpoint_every": "1h"}
        task = Task("train", spec, folder, folder / "work", progress=folder / "progress", stop=folder / "stop")
        made = Training(task, MpiGroup.world(), StopRequest(task.stop))
        return made, made.parts.wiring.batch(next(made.parts.feed.epoch(spec["batch_size"])))

    chosen, batch = training("auto")
    xla = chosen.parts.replica.mode == "xla"
    other, _ = training(not xla)
    variants = {}
    for uses_xla, made in ((xla, chosen), (not xla, other)):
        label = "XLA" if uses_xla else "graph"
        variants[f"limit, {label}"] = limit(name, uses_xla, batch.data[:2])
        variants[f"hpcdl, {label}" + (" (auto's choice)" if made is chosen else "")] = lambda m=made: m.step(batch)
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
    times = {label: [] for label in variants}
    for _ in range(WARM_UP + int(steps)):
        for label, step in variants.items():
            WORLD.Barrier()
            started = time.perf_counter()
            step()
            # A step has ended when the slower rank has ended it.
            times[label].append(max(WORLD.allgather(time.perf_counter() - started)))
    if WORLD.rank == 0:
        Path(folder, "times.json").write_text(json.dumps({label: all[WARM_UP:] for label, all in times.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
