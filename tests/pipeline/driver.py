"""`driver.py JOBS.json`: many trainings in one MPI launch, each on its own few ranks, to start TensorFlow only once.

A job leaves `outcome.json` in its folder. With `fit` it is done by plain `model.fit`, for comparison.
`nodes.json` there gives each of its ranks a staged copy, and those with the same copy are on one node.
"""

import json
import logging
import os
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from hpcdl.frameworks import keras as framework
from hpcdl.frameworks.keras import precision
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals import meta_variables
from hpcdl.spec.train import TrainSpec
from hpcdl.train.control import StopRequest
from hpcdl.train.learner import Setup
from hpcdl.train.loop import Training
from hpcdl.train.mpi_group import MpiGroup
from hpcdl.train.predict import Prediction
from hpcdl.train.task import Task
from hpcdl.usercode import load_function


def fit(task, group):
    spec = task.spec

    def arrays(split):
        samples = open_dataset(spec["data"], split)[spec.get("order", {}).get(split, slice(None))]
        x, y, weights = (
            keras.tree.map_structure(samples.get, spec.get(key)) for key in ("inputs", "targets", "weights")
        )
        return x, y, weights

    precision.use_policy(None)
    keras.utils.set_random_seed(spec["seed"])
    model = load_function(spec["model"])(**spec.get("args", {}))
    x, y, weights = arrays("train")
    options = {key: spec[key] for key in ("batch_size", "epochs", "shuffle")}
    options["validation_data"] = arrays("val") if "val" in open_dataset(spec["data"]).splits else None
    options["callbacks"] = load_function(spec["callbacks"])() if "callbacks" in spec else None
    history = model.fit(x, y, sample_weight=weights, verbose=0, **options).history
    model.save(task.out / "model.keras")
    return {name: np.array(values).tolist() for name, values in history.items()}


def train(task, group):
    """How many numbers of the weights and of the optimizer each rank has memory for."""
    training = Training.in_one_group(
        framework, Setup(TrainSpec.model_validate(task.spec), task, group), StopRequest(task.stop)
    )
    training.run()
    model = training.context.learner.replica.model
    held = [
        [v for v in part if not meta_variables.is_absent(v.value)]
        for part in (model.weights, model.optimizer.variables)
    ]
    return group.all_gather([sum(v.numpy().size for v in part if len(v.shape)) for part in held])


def predict(task, group):
    Prediction(framework, task, group, StopRequest(task.stop)).run()


def resume_earlier(task, group):
    """From the last checkpoint but one, as if the last had been torn."""
    if group.leads:
        max((task.earlier[0] / "checkpoints").glob("*.json")).unlink()
    return train(task, group)


def gradients(task, group):
    return load_function(f"{Path(__file__).with_name('random_graphs.py')}:compare")(group, task.spec["seeds"])


def move_to_node(file, rank):
    for name in ("HPCDL_NODE", "HPCDL_DATA"):
        os.environ.pop(name, None)
        if file.exists():
            os.environ[name] = json.loads(file.read_text())[rank]


def meet(ranks, tag):
    """Without spinning, since ranks wait for each other's earlier jobs."""
    world = MPI.COMM_WORLD
    requests = [world.isend(None, rank, tag) for rank in ranks] + [world.irecv(source=r, tag=tag) for r in ranks]
    while not MPI.Request.Testall(requests):
        time.sleep(0.02)
    return MpiGroup(world.Create_group(world.group.Incl(ranks)))


logging.basicConfig()
jobs = json.loads(Path(sys.argv[1]).read_text())
for tag, (action, folder, ranks) in enumerate(jobs):
    if MPI.COMM_WORLD.rank in ranks:
        move_to_node(Path(folder, "nodes.json"), ranks.index(MPI.COMM_WORLD.rank))
        group, started = meet(ranks, tag), time.process_time()
        try:
            outcome = globals()[action](Task.read(Path(folder, "task.json")), group)
        except HpcdlError as error:
            outcome = str(error)
        if group.leads:
            Path(folder, "outcome.json").write_text(json.dumps(outcome))
            print(f"{Path(folder).name}: {time.process_time() - started:.1f} s of CPU on its first rank", flush=True)
meet(list(range(MPI.COMM_WORLD.size)), len(jobs))
