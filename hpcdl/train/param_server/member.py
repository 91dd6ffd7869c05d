"""One launch of a group, from its start or its return to the end of the training."""

import os
from dataclasses import replace

from hpcdl.faults import fault_point
from hpcdl.train.context import Context
from hpcdl.train.control import Stopped, StopRequest
from hpcdl.train.framework import Framework
from hpcdl.train.learner import Setup
from hpcdl.train.loop import Training
from hpcdl.train.param_server.cluster_spec import INCARNATION_VARIABLE, ClusterSpec
from hpcdl.train.param_server.coordinator_client import CoordinatorClient, Regroup
from hpcdl.train.param_server.dispatched_batches import DispatchedBatches
from hpcdl.train.strategies.table import ACROSS_GROUPS


class Member:
    """The loop of one group among several, with the parts that it is composed of."""

    def __init__(self, framework: Framework, setup: Setup, stop: StopRequest, coordinator: CoordinatorClient) -> None:
        self._coordinator = coordinator
        if not coordinator.is_member:
            setup = replace(setup, choices=coordinator.chiefs_choices())  # to time them again would delay the return
        context = Context(framework, setup, lambda value: coordinator.broadcast(value)[0])
        self.strategy = ACROSS_GROUPS[setup.spec.strategy](context, coordinator)
        if coordinator.is_member:
            self.strategy.replication.start()
        self._batches = DispatchedBatches(context, coordinator, self.strategy, stop)
        self.training = Training(context, self._batches, self.strategy, stop)

    def run(self) -> None:
        try:
            self.training.run()
        except Stopped:
            self._leave()
            raise
        self._leave()

    def _leave(self) -> None:
        self._coordinator.adjourn()
        self._batches.close()
        self.strategy.servers.close()


def take_part(framework: Framework, setup: Setup, stop: StopRequest, cluster: ClusterSpec, number: int) -> None:
    """Trains as the group with this number, and joins each regrouping on the way."""
    incarnation = int(os.environ.get(INCARNATION_VARIABLE, 0))
    fault_point("group.start", rank=setup.group.job_rank, incarnation=incarnation)
    coordinator = CoordinatorClient(cluster, number, setup.group, incarnation)
    member = Member(framework, setup, stop, coordinator) if incarnation else None
    must_assemble = bool(incarnation)
    while True:
        try:
            handover = coordinator.assemble() if must_assemble else None
            if member and handover:
                member.strategy.failover.restore(handover)
            else:
                member = Member(framework, setup, stop, coordinator)
            member.run()
            return
        except Regroup:
            must_assemble = True
