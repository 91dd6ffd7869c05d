"""One launch of a group, from its start or its return to the end of the training."""

import os

from hpcdl.faults import fault_point
from hpcdl.frameworks.keras.pipeline.across import CutGroupTraining
from hpcdl.spec.train import TrainSpec
from hpcdl.train.control import StopRequest
from hpcdl.train.group import Group
from hpcdl.train.param_server.cluster_spec import INCARNATION_VARIABLE, ClusterSpec
from hpcdl.train.param_server.coordinator_client import CoordinatorClient, Regroup
from hpcdl.train.param_server.loop import GroupTraining
from hpcdl.train.task import Task


def take_part(task: Task, group: Group, stop: StopRequest, cluster: ClusterSpec, number: int) -> None:
    incarnation = int(os.environ.get(INCARNATION_VARIABLE, 0))
    fault_point("group.start", rank=group.job_rank, incarnation=incarnation)
    coordinator = CoordinatorClient(cluster, number, group, incarnation)
    loop = CutGroupTraining if TrainSpec.model_validate(task.spec).stages > 1 else GroupTraining
    training = loop(task, group, stop, coordinator) if incarnation else None
    must_assemble = bool(incarnation)
    while True:
        try:
            handover = coordinator.assemble() if must_assemble else None
            if training and handover:
                training.take_up(handover)
            else:
                training = loop(task, group, stop, coordinator)
            training.run()
            return
        except Regroup:
            must_assemble = True
