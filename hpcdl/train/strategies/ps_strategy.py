"""What the strategies that work across groups share: weights whose true copy is on parameter servers.

The groups train in sync intervals. Between those they meet, and all that needs one state happens there: validation,
callbacks and checkpoints. The chief, at first the leader of group 0, does what the leader does in one group.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.faults import fault_point
from hpcdl.train.context import Context
from hpcdl.train.learner import Divisibility, LoadedBatch
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.failover import Failover
from hpcdl.train.param_server.layout import BufferLayout
from hpcdl.train.param_server.ps_client import ServerClient
from hpcdl.train.param_server.pushes import Rule
from hpcdl.train.param_server.replication import Replication
from hpcdl.train.strategies.base import Strategy


class ParameterServerStrategy(Strategy):
    """The base of the strategies across groups.

    A round is some calls of `step` and one of `exchange`. By default, steps use the group's own optimizer.
    """

    weight_rule: Rule
    statistics_rule: Rule

    def __init__(self, context: Context, coordinator: CoordinatorClient) -> None:
        self._context, self._coordinator = context, coordinator
        self._spec, self._learner = spec, learner = context.spec, context.learner
        self._groups = coordinator.cluster.groups
        self._peers = learner.variables.group
        """The ranks of the group that hold this stage. Their leader talks to the stage's servers."""
        coordinator.mark_chief_of(self._peers)
        if spec.max_lead == 0 and self._groups > 1 and not learner.loss_is_mean_over_samples:
            learner.warnings.append(
                "the loss is a sum, or a mean over a mask or weights, or over ragged rows. Each group reduces its own "
                f"batch, so the result is not that of one process with {self._groups} times the batch"
            )
        self._served = {weight.name for weight in learner.weights}
        self.layout = BufferLayout(learner.weights, self.weight_rule, self.statistics_rule)
        self._flat = learner.flat_weights([buffer.weights for buffer in self.layout.buffers])
        each = coordinator.cluster.servers // spec.stages
        shares = self.layout.cut(each, self._divisibility())
        self.servers = ServerClient(coordinator, self._peers, self.layout, shares, each * learner.stage)
        self.servers.set_up()
        self._received: list[np.ndarray] = []
        """The servers' weights, as they last arrived."""
        self._settled = True
        self._samples = 0
        """The samples of the present round."""
        self._seen = 0
        """How many updates the servers had made when this group last heard from them."""
        self.replication = Replication(context, coordinator, self)
        self.failover = Failover(context, coordinator, self)

    @abstractmethod
    def _exchange(self, turn: Turn) -> None:
        """Pushes the round's result to the servers, and takes their answer."""

    def _divisibility(self) -> Divisibility:
        return "item"

    @property
    def has_chief(self) -> bool:
        return self._coordinator.has_chief

    def step(self, batch: LoadedBatch) -> float:
        loss = self._learner.backward(batch, self._context.position)
        self._learner.step()
        self._samples += batch.total
        return loss

    def from_chief(self, value: Any) -> Any:
        return self._coordinator.broadcast(value)[0]

    def agree(self, save: bool, stop: bool) -> tuple[bool, bool]:
        save, stop = self.from_chief([save, any(self._coordinator.gather(stop))])
        return save, stop

    def call(self, hook: str, *arguments: Any) -> None:
        if hook != "on_epoch_begin" or not self.failover.epoch_has_begun:
            self.replication.call(hook, *arguments)

    def settle(self, *, with_optimizer: bool = False) -> None:
        if not self._settled:
            self._pull()
            self._settled = True
        if with_optimizer:
            self.fetch_optimizer()

    def after_restore(self) -> None:
        seeds = self.from_chief(self._learner.seeds())
        if not self.has_chief:
            self._learner.seed_from(seeds)
        self.replication.publish_all()

    def end_epoch(self) -> None:
        fault_point("group.epoch", rank=self._context.group.job_rank, epoch=self._context.position.epoch)
        self.failover.store_snapshot(is_within_epoch=False)

    def exchange(self, turn: Turn) -> int:
        """Ends a round. Returns its staleness: the updates that the servers made between its start and its own."""
        self._exchange(turn)
        seen, self._seen, self._samples = self._seen, self.servers.news["updates"], 0
        return self._learner.of_first_learning_stage(self._seen - 1 - seen)

    def sit_out(self, turn: Turn) -> None:
        """Ends a round in lockstep in which this group had no samples."""
        zeros, unused = [np.zeros_like(buffer) for buffer in self._received], sorted(self._served)
        self._take(self.servers.push(zeros, turn.together, weight=0, share=1 / turn.peers, unused=unused))
        self._seen = self.servers.news["updates"]

    def refresh(self) -> None:
        """Pulls the servers' weights before a round for which the group had to wait."""
        self._pull()

    def restart(self) -> None:
        """Pulls the servers' weights after the chief has replaced them."""
        self._pull()

    def become_chief(self) -> None:
        self.servers.set_up()

    def go_on(self) -> None:
        """Prepares a sync interval of training."""
        self.settle()
        self._settled = False

    def serves(self, name: str, shape: Sequence[int]) -> bool:
        """Whether the other groups get this variable from the servers, or have no use for it."""
        return name in self._served

    def put(self, changed: Sequence[str]) -> bool:
        """Sends the servers what they hold of `changed`, from the chief. Returns whether that includes weights."""
        if weights := not self._served.isdisjoint(changed):
            self.servers.put(self._flat.read())
        return weights

    def _pull(self) -> None:
        self._take(self.servers.pull())
        self._seen = self.servers.news["updates"]

    def _take(self, buffers: list[np.ndarray]) -> None:
        self._received = buffers
        self._flat.write(buffers, hand_over=self.weight_rule == "optimizer")
