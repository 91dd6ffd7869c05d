"""Does a task on this rank."""

import logging
import os
import warnings

from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.group import Group
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE, ClusterSpec
from hpcdl.train.task import EXIT_STOPPED, Task


def perform(task: Task, stop: StopRequest) -> int:
    """The exit code, which is the same on all ranks."""
    stop.listen()
    cluster = ClusterSpec.read(task.cluster) if task.cluster else None
    number = int(os.environ[GROUP_VARIABLE]) if cluster else 0
    group = Group.world(cluster.ranks_of(number).start, sum(cluster.group_sizes)) if cluster else Group.world()
    logging.getLogger("hpcdl").setLevel(logging.INFO if group.chief else logging.ERROR)
    # Loaded only now, so that a launcher that does not match MPI is reported without waiting for TensorFlow.
    from hpcdl.train.loop import Training
    from hpcdl.train.predict import Prediction

    if not group.chief:
        warnings.simplefilter("ignore")
    code = 0
    try:
        if cluster:
            from hpcdl.train.param_server.member import take_part

            take_part(task, group, stop, cluster, number)
        else:
            (Training if task.kind == "train" else Prediction)(task, group, stop).run()
    except Stopped:
        code = EXIT_STOPPED
    # No rank may leave before the leader's files are whole, since the supervisor acts on the first exit.
    group.barrier()
    return code
