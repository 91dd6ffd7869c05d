"""Runs a task on this rank: a training in one group or across groups, or a prediction."""

import importlib
import logging
import os
import warnings

from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import TrainSpec
from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.framework import load_framework
from hpcdl.train.learner import Setup
from hpcdl.train.loop import Training
from hpcdl.train.members import first_model
from hpcdl.train.outputs import read_card
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE, ClusterSpec
from hpcdl.train.predict import Prediction
from hpcdl.train.task import EXIT_RELAUNCH, EXIT_STOPPED, NeedsNewProcesses, Task


def preload(task: Task) -> None:
    """Imports what the task needs, but starts no MPI and takes no device."""
    if task.kind == "train":
        spec = TrainSpec.model_validate(task.spec)
        load_framework(framework_of(spec)).preload(spec.device, task)
    else:
        card = read_card(first_model(task.spec["model"]))
        load_framework(card["framework"]).preload(card["spec"].get("device", "auto"), task)
    importlib.import_module("hpcdl.train.param_server.member" if task.cluster else "hpcdl.control.client")


def perform(task: Task, stop: StopRequest) -> int:
    """Runs the task, and returns the exit code, which is the same on all ranks."""
    spec = TrainSpec.model_validate(task.spec) if task.kind == "train" else None
    framework = load_framework(framework_of(spec) if spec else read_card(first_model(task.spec["model"]))["framework"])
    cluster = ClusterSpec.read(task.cluster) if task.cluster else None
    number = int(os.environ[GROUP_VARIABLE]) if cluster else 0
    group = framework.world(cluster.ranks_of(number).start, sum(cluster.group_sizes)) if cluster else framework.world()
    stop.listen()
    logging.getLogger("hpcdl").setLevel(logging.INFO if group.chief else logging.ERROR)
    if not group.chief:
        warnings.simplefilter("ignore")
    code = 0
    try:
        if not spec:
            Prediction(framework, task, group, stop).run()
        elif task.measure:
            from hpcdl.train.sizing.measure import measure

            measure(framework, Setup(spec, task, group, cluster.groups if cluster else 1), stop, cluster, number)
        elif cluster:
            from hpcdl.train.param_server.member import take_part

            take_part(framework, Setup(spec, task, group, cluster.groups), stop, cluster, number)
        else:
            Training.in_one_group(framework, Setup(spec, task, group), stop).run()
    except Stopped:
        code = EXIT_STOPPED
    except NeedsNewProcesses as need:
        code = EXIT_RELAUNCH
        if group.leads:
            task.ask_for_environment(need.environment)
    # No rank may leave before the leader's files are whole, since the supervisor acts on the first exit.
    group.barrier()
    return code
