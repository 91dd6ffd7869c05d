"""The coordinator, at which the groups' leaders get their batches and meet. It never sees a gradient.

A lost group is removed, and the rest notice nothing. When the chief is lost, or a group has come back, the groups are
told to regroup instead: they assemble, and go on from the chief's last snapshot. The servers' weights and the
dispatching of batches never go back. If the data is shared out over the nodes, a lost group's batches wait for it.

The time that a request takes does not grow with the number of groups, unless it ends a wait of all of them.
"""

import time
from typing import Any, Literal

from hpcdl.train.param_server.batch_dispatcher import SyncInterval, Turn
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.coordinator_state import ChiefState, IntervalTotals, Snapshot
from hpcdl.train.param_server.helper_connections import HelperConnections
from hpcdl.train.param_server.membership import Membership
from hpcdl.train.param_server.rpc import Listener, Malformed, Message, RequestFields

REGROUP = "regroup"
_CHECK_EVERY = 0.1
_WAKE_CHIEF_EVERY, _WAKE_ALL_EVERY = 1.0, 60.0
"""The seconds between the empty rounds of groups that are done with their own data.

The chief's group needs them to report progress and ask for checkpoints, and the others so that they do not time out.
"""


class NextRequest(RequestFields):
    """A group's request for its next round."""

    sync_interval: SyncInterval
    pause: bool
    scalar_overrides: dict[str, float]
    """The variables that callbacks have set in this sync interval, to be passed on to the other groups."""
    tally: dict[str, int]
    """The counts of the round that the group has finished."""


class MeetRequest(RequestFields):
    """A group's arrival at a collective of all groups."""

    way: Literal["gather", "broadcast", "welcome", "adjourn"]
    value: Any


class Coordinator:
    """Serves the groups' leaders, on a thread of the first server."""

    def __init__(self, cluster: ClusterSpec, listener: Listener) -> None:
        self._cluster, self._listener, self._membership = cluster, listener, Membership(cluster)
        listener.incarnations = self._membership.incarnations
        self._chief_state: ChiefState | None = None
        self._intervals: dict[int, IntervalTotals] = {}
        self._waiting: dict[int, Message] = {}
        """Each group's request that has not been answered."""
        self._met: set[int] = set()
        self._way = ""
        """The kind of the meeting that the groups in `_met` have come to."""
        self._assembled: set[int] = set()
        self._regrouping = False
        self._unassembled: set[int] = set()
        """The members that a regrouping still waits for."""
        self._rewinds = False
        """Whether the regrouping began between snapshots, so that even a chief that stays must go back."""
        self._helpers = HelperConnections(cluster)
        self._next_check = self._wake_chief_at = self._wake_all_at = 0.0

    def serve(self) -> None:
        handlers = {"next": self._next, "meet": self._meet, "assemble": self._assemble, "choices": self._choices}
        self._listener.serve(
            handlers | {"snapshot": self._store_snapshot, "overwrite": self._overwrite}, tick=self._check_groups
        )
        self._helpers.close()

    def _next(self, message: Message) -> None:
        request, group = message.parse(NextRequest), self._member(message)
        sync_interval = request.sync_interval
        totals = self._intervals.get(sync_interval.number) or self._new_interval(sync_interval)
        if sync_interval != totals.dispatcher.sync_interval:
            raise Malformed(f"group {group} is in another sync interval than the rest")
        totals.enter(group, request.tally, message.named)
        self._intervals[sync_interval.number] = totals
        self._receive(group, message, ends_a_round=bool(request.tally))
        totals.scalar_overrides |= request.scalar_overrides
        if self._regrouping:
            totals.dispatcher.finish(group)
            self._answer(group, kind=REGROUP)
            return
        # Those who wait to join are let in at the next snapshot.
        if request.pause or (self._assembled and self._is_training(sync_interval)):
            totals.dispatcher.pause()
        self._send_turns(totals, totals.dispatcher.ask(group))
        self._admit_needed_groups()

    def _new_interval(self, sync_interval: SyncInterval) -> IntervalTotals:
        self._membership.needs_absent |= bool(sync_interval.own_batches)
        finished = self._chief_state.own_batches if self._chief_state and self._is_training(sync_interval) else ()
        return IntervalTotals(self._cluster.groups, self._membership.members, sync_interval, finished)

    def _is_training(self, sync_interval: SyncInterval) -> bool:
        return self._chief_state is not None and sync_interval.number == self._chief_state.sync_interval

    def _admit_needed_groups(self) -> None:
        """Regroups if the members can do no more without a group that has come back. A validation then begins again."""
        for totals in self._intervals.values() if self._assembled and not self._regrouping else ():
            dispatcher = totals.dispatcher
            if dispatcher.awaits_absent and self._is_training(dispatcher.sync_interval):
                dispatcher.pause()
                self._send_turns(totals, dispatcher.dispatch())
            if dispatcher.awaits_absent:
                self._rewinds = True
                self._regroup()

    def _send_turns(self, totals: IntervalTotals, turns: dict[int, Turn]) -> None:
        for group, turn in turns.items():
            if turn.batches:
                self._membership.note_round(group, training=self._is_training(totals.dispatcher.sync_interval))
            batches = [turn.batches.start, turn.batches.stop, turn.batches.step]
            summary, arrays = totals.summary() if group == self._membership.chief and not turn.batches else ({}, {})
            self._answer(
                group,
                {"turn": vars(turn) | {"batches": batches}, "scalar_overrides": totals.scalar_overrides} | summary,
                arrays,
            )

    def _meet(self, message: Message) -> None:
        request, group = message.parse(MeetRequest), self._member(message)
        if self._met and request.way != self._way:
            raise Malformed(f"group {group} is at another meeting than the rest")
        self._receive(group, message)
        if self._regrouping:
            self._answer(group, kind=REGROUP)
        else:
            self._met.add(group)
            self._way = request.way
            self._end_meeting()

    def _end_meeting(self) -> None:
        membership = self._membership
        if membership.chief is None or len(self._met) < len(membership.members):
            return
        met, self._met = {group: self._waiting[group] for group in sorted(self._met)}, set()
        chief, way = met[membership.chief], self._way
        if way == "adjourn":
            self._report()  # the supervisor waits for the members to end
        for group, one in met.items():
            if way == "gather":
                self._answer(group, {"value": [each.fields["value"] for each in met.values()] if one is chief else []})
            else:
                self._answer(group, {"value": chief.fields["value"]}, None if one is chief else chief.named)
        if way == "welcome":
            membership.newcomers.clear()
        elif way == "adjourn":
            self._helpers.end_all()
            self._listener.close()

    def _store_snapshot(self, message: Message) -> None:
        snapshot = message.parse(Snapshot)
        self._require_chief(message)
        self._chief_state = ChiefState(snapshot, message.named, self._chief_state)
        self._forget_intervals()
        if snapshot.admits and self._assembled:
            self._regroup()
        self._listener.reply(message.sender, {})

    def _overwrite(self, message: Message) -> None:
        message.parse(RequestFields)
        self._require_chief(message)
        if self._chief_state:
            self._chief_state.note(message.named)
        self._listener.reply(message.sender, {})

    def _choices(self, message: Message) -> None:
        message.parse(RequestFields)
        self._listener.reply(message.sender, {"choices": self._chief_state and self._chief_state.state.get("choices")})

    def _forget_intervals(self) -> None:
        """Forgets all sync intervals but the one that a regrouping would go on with."""
        kept = self._chief_state.sync_interval if self._chief_state else None
        self._intervals = {number: totals for number, totals in self._intervals.items() if number == kept}

    def _regroup(self) -> None:
        if self._regrouping:
            return
        self._regrouping, self._met, self._unassembled = True, set(), set(self._membership.members)
        for group in self._waiting.keys() - self._assembled:
            self._answer(group, kind=REGROUP)

    def _assemble(self, message: Message) -> None:
        message.parse(RequestFields)
        if message.speaker and message.speaker.incarnation > self._membership.incarnations[message.speaker.group]:
            # It was quicker than the supervisor's news of its loss.
            self._lose({message.speaker.group: message.speaker.incarnation})
        group = self._speaker(message)
        if group in self._membership.members and not self._regrouping:
            raise Malformed(f"group {group} was not told to regroup")
        self._receive(group, message)
        self._assembled.add(group)
        self._unassembled.discard(group)
        self._admit_needed_groups()
        self._finish_regrouping()

    def _finish_regrouping(self) -> None:
        membership = self._membership
        if not self._regrouping or membership.is_deserted or self._unassembled:
            return
        # Before the first snapshot the members start again. The others go on waiting, unless their data is needed.
        admitted = self._assembled - membership.members if self._chief_state or membership.needs_absent else set()
        membership.admit(admitted)
        if not self._chief_state:
            membership.newcomers.clear()
        self._regrouping, self._assembled = False, self._assembled - membership.members
        self._forget_intervals()
        for totals in self._intervals.values():
            totals.dispatcher.begin_again(membership.members)
            totals.scalar_overrides = {}
        self._helpers.admit(admitted)
        self._report()
        state = self._chief_state
        fields: dict[str, Any] = {"chief": membership.chief, "newcomers": sorted(membership.newcomers)}
        fields["rewinds"], self._rewinds = self._rewinds, False
        chiefs, arrays = state.handover() if state else (None, {})
        others = state and state.handover_for_others()
        for group in sorted(membership.members):
            if group == membership.chief:
                self._answer(group, fields | {"handover": chiefs}, arrays)
            else:
                self._answer(group, fields | {"handover": others})

    def _check_groups(self) -> None:
        if time.monotonic() < self._next_check or not self._listener.is_open:
            return
        self._next_check = time.monotonic() + _CHECK_EVERY
        membership = self._membership
        if lost := {
            group: incarnation
            for group, incarnation in self._cluster.lost_groups().items()
            if incarnation > membership.incarnations[group]
        }:
            self._lose(lost)
        if silent := membership.too_silent():
            waiting_for_round = self._helpers.waiting_for_round(silent.keys())
            membership.excuse(waiting_for_round)
            membership.mark_overdue(
                {group: seconds for group, seconds in silent.items() if group not in waiting_for_round}
            )
        self._send_empty_rounds()
        self._report()

    def _send_empty_rounds(self) -> None:
        now, chief = time.monotonic(), self._membership.chief
        if now < self._wake_chief_at or chief is None or self._regrouping or not self._membership.needs_absent:
            return
        groups, self._wake_chief_at = [chief], now + _WAKE_CHIEF_EVERY
        if now >= self._wake_all_at:
            groups, self._wake_all_at = list(self._waiting), now + _WAKE_ALL_EVERY
        for totals in self._intervals.values():
            self._send_turns(totals, totals.dispatcher.empty_rounds(groups))

    def _report(self) -> None:
        if status := self._membership.new_status():
            self._cluster.write_status(status)

    def _lose(self, incarnations: dict[int, int]) -> None:
        for group, incarnation in incarnations.items():
            self._membership.lose(group, incarnation)
            self._waiting.pop(group, None)
            self._met.discard(group)
            self._assembled.discard(group)
            self._unassembled.discard(group)
            for totals in self._intervals.values():
                totals.dispatcher.lose(group)
        self._helpers.lose(incarnations)
        if self._membership.chief is None:
            self._regroup()
        if self._regrouping:
            self._finish_regrouping()
            return
        for totals in self._intervals.values():
            self._send_turns(totals, totals.dispatcher.dispatch())
        self._admit_needed_groups()
        self._end_meeting()

    def _speaker(self, message: Message) -> int:
        if not message.speaker or message.speaker.incarnation != self._membership.incarnations[message.speaker.group]:
            raise Malformed("it comes from no launch that is known here")
        if message.speaker.group in self._waiting:
            raise Malformed(f"group {message.speaker.group} is waiting already")
        return message.speaker.group

    def _member(self, message: Message) -> int:
        if (group := self._speaker(message)) not in self._membership.members:
            raise Malformed(f"group {group} has not been let in")
        return group

    def _require_chief(self, message: Message) -> None:
        if (group := self._member(message)) != self._membership.chief:
            raise Malformed(f"group {group} is not the chief's")
        self._membership.excuse([group])

    def _receive(self, group: int, message: Message, *, ends_a_round: bool = False) -> None:
        self._waiting[group] = message
        self._membership.hear(group, ends_a_round=ends_a_round)

    def _answer(self, group: int, fields: dict[str, Any] | None = None, arrays: Any = None, kind: str = "ok") -> None:
        self._listener.send(self._waiting.pop(group).sender, Message(kind, fields or {}, named=arrays or {}))
        self._membership.excuse([group])
