"""Lets a training across groups go on when its chief is lost, or when a group comes back.

Before each sync interval and after each epoch, the chief sends the coordinator a snapshot of what only it knows.
After a regrouping all groups go on from that snapshot, with the servers' weights as they are.
"""

import logging
import shutil
from typing import TYPE_CHECKING

from hpcdl.faults import fault_point
from hpcdl.train import checkpoint, outputs
from hpcdl.train.checkpoint import Position
from hpcdl.train.context import Context, LoopState
from hpcdl.train.param_server.coordinator_client import CoordinatorClient, Handover
from hpcdl.train.param_server.coordinator_state import Snapshot

if TYPE_CHECKING:
    from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy

log = logging.getLogger(__name__)

_METRICS = "metrics/"


class Failover:
    """Sends the chief's snapshots, and restores the last one after a regrouping."""

    def __init__(self, context: Context, coordinator: CoordinatorClient, strategy: "ParameterServerStrategy") -> None:
        self._context, self._coordinator, self._strategy = context, coordinator, strategy
        self._was_chief, self._lines_sent = coordinator.has_chief, 0
        self.sync_interval = 0
        """The number of the next sync interval."""
        self.epoch_has_begun = False
        """Whether the training was restored between `on_epoch_begin` and the end of the first sync interval."""

    def store_snapshot(self, *, is_within_epoch: bool) -> None:
        context, learner = self._context, self._context.learner
        self.epoch_has_begun = False
        if not self._coordinator.has_chief:
            return
        sums, history = learner.metric_sums(), context.loop.history
        if not context.group.chief:
            return
        state, arrays = context.chiefs_state(with_start=True)
        state |= {
            "position": context.position,
            "is_within_epoch": is_within_epoch,
            "loop": {key: value for key, value in vars(context.loop).items() if key != "history"},
            "hooks": self._strategy.replication.shared_hooks,
            "choices": learner.choices,
            "warnings": learner.warnings,
        }
        first, self._lines_sent = self._lines_sent, len(history)
        snapshot = Snapshot(
            sync_interval=self.sync_interval,
            admits=is_within_epoch,
            state=state,
            first_line=first,
            lines=history[first:],
        )
        self._coordinator.store_snapshot(snapshot, arrays | {_METRICS + name: value for name, value in sums.items()})

    def restore(self, handover: Handover) -> None:
        """Makes the loop go on from the chief's last snapshot."""
        context, strategy, state = self._context, self._strategy, handover.state
        self.sync_interval, self._lines_sent = handover.sync_interval, len(handover.history)
        context.position = Position(*state["position"])
        context.loop = LoopState(**state["loop"], history=handover.history)
        self.epoch_has_begun = state["is_within_epoch"] and not context.position.step
        strategy.settle()
        strategy.restart()
        if self._coordinator.has_chief and not self._was_chief:
            self._become_chief()
            self._restore_chief(handover)
        elif self._coordinator.has_chief and handover.rewinds:
            context.saver.wait()
            self._restore_chief(handover)
        context.learner.callbacks.hooks |= set(state["hooks"])
        context.learner.callbacks.stop_training = context.loop.ended
        if handover.overwritten:
            strategy.settle(with_optimizer=True)
            strategy.replication.assign({n: a for n, a in handover.arrays.items() if n in handover.overwritten})
            strategy.replication.publish(handover.overwritten)
        if handover.newcomers:
            strategy.replication.welcome(handover.newcomers)
        for number in handover.newcomers:
            log.info("group %d has rejoined after %s", number, context.describe_position())

    def _become_chief(self) -> None:
        context, number, self._was_chief = self._context, self._coordinator.number, True
        fault_point("group.chief", rank=context.group.job_rank)
        log.info("the chief was lost, so group %d takes over after %s", number, context.describe_position())
        self._strategy.become_chief()

    def _restore_chief(self, handover: Handover) -> None:
        context, learner, group = self._context, self._context.learner, self._context.group
        context.open_records()
        learner.warnings[:] = handover.state["warnings"]
        learner.callbacks.become_chief(context.spec.epochs, context.steps)
        arrays = handover.arrays
        learner.set_metric_sums({n.removeprefix(_METRICS): a for n, a in arrays.items() if n.startswith(_METRICS)})
        found = None
        if group.chief:
            context.restore_chiefs_state(handover.state, arrays, "the lost chief's state")
            # The lost chief may have got further with the outputs than with its snapshots.
            shutil.rmtree(context.task.out / checkpoint.FOLDER, ignore_errors=True)
            (context.task.out / outputs.METRICS_FILE).unlink(missing_ok=True)
            outputs.append_metrics(context.task.out, context.loop.history)
            found = checkpoint.latest(context.folders, context.spec.epochs, lazily=True)
            context.saver.whole = [found[0]] if found else []
        context.saved_at = Position(*group.broadcast(found[1].position if found else Position()))
