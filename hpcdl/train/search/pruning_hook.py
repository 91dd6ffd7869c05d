"""Holds a trial at each rung until the supervisor has compared it with the others."""

from typing import Any

from hpcdl.control.key import Key
from hpcdl.errors import suggest
from hpcdl.faults import fault_point
from hpcdl.train.control import StopRequest
from hpcdl.train.search.channel import Assignment, Mailbox, TrialEvent


class PruningHook(StopRequest):
    """A stop request that is also set when a trial is pruned.

    To the loop, a pruned trial looks like one whose time is up, so every strategy can be pruned.
    """

    def __init__(self, key: Key, mailbox: Mailbox) -> None:
        super().__init__(key)
        self._mailbox = mailbox
        self.begin(Assignment(0, "", "", "", []))

    def begin(self, order: Assignment) -> None:
        self._order, self._rungs, self._is_pruned = order, list(order.rungs), False
        self.metric_error = ""
        """Why the trial's metric cannot be used, or ""."""

    def was_told_to_stop(self) -> bool:
        return super().asked(leader=True)

    def asked(self, *, leader: bool) -> bool:
        return self._is_pruned or super().asked(leader=leader)

    def after_epoch(self, history: list[dict[str, Any]]) -> None:
        fault_point("search.epoch", trial=self._order.trial, epoch=len(history))
        metric = self._order.metric
        numbers = [name for name, value in history[-1].items() if isinstance(value, int | float | None)]
        if metric and metric not in numbers:
            self._is_pruned, self.metric_error = (
                True,
                f"the training has no number '{metric}'{suggest(metric, numbers)}",
            )
        # A rung lies behind if the job ended before its verdict came.
        while self._rungs and self._rungs[0] <= len(history) and not self._is_pruned:
            rung = self._rungs.pop(0)
            self._mailbox.send(TrialEvent("rung", [line.get(metric) for line in history[:rung]]))
            self._is_pruned = not self._mailbox.verdict(rung, self.was_told_to_stop)
