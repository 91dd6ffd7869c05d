"""A group's connection to the coordinator. All its ranks call each method, and only the leader talks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcdl.faults import fault_point
from hpcdl.train.group import Group
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.cluster_spec import COORDINATOR, ClusterSpec
from hpcdl.train.param_server.coordinator import REGROUP, NextRequest
from hpcdl.train.param_server.coordinator_state import Snapshot
from hpcdl.train.param_server.rpc import Connection, Message, Speaker


class Regroup(Exception):
    """The chief is lost, or a group has come back. It is raised on every rank of every group, by its next request."""


@dataclass(frozen=True)
class Handover:
    """The chief's last snapshot, as the groups get it after a regrouping."""

    sync_interval: int
    state: dict[str, Any]
    history: list[dict[str, Any]]
    overwritten: list[str]
    """The variables that callbacks have changed since the snapshot."""
    arrays: Mapping[str, np.ndarray]
    """The earlier values of those variables, and the snapshot's own arrays. Only the chief gets them."""
    newcomers: list[int]
    rewinds: bool
    """Whether the groups had gone on from the snapshot, so that the chief restores it as a new chief would."""


class CoordinatorClient:
    """The requests that a group can make of the coordinator. All values must be plain JSON."""

    def __init__(self, cluster: ClusterSpec, number: int, group: Group, incarnation: int = 0) -> None:
        self.cluster, self.number, self._group = cluster, number, group
        self._speaker = Speaker(number, incarnation)
        self._connection = self.connection(COORDINATOR) if group.leads else None
        self._count = 0
        self._peers = group
        self.is_member = not incarnation
        """Whether the group takes part. One that comes back gets ready alone, and only then asks to be admitted."""
        self._follow_chief(0 if self.is_member else None)

    def connection(self, name: str) -> Connection:
        return Connection(self.cluster, name, self._speaker)

    def mark_chief_of(self, peers: Group) -> None:
        """Keeps `chief` set on the leader of `peers`, the ranks of one stage, while this group has the chief."""
        self._peers, peers.chief = peers, self.has_chief and peers.leads

    def next_turn(self, request: NextRequest, metrics: Mapping[str, np.ndarray]) -> tuple[Turn, Message]:
        """Reports a round and asks for the next.

        With the last turn, the chief's answer has the sync interval's sums.
        """
        answer = self._ask(Message("next", request.model_dump(), named=metrics))
        turn = answer.fields["turn"]
        return Turn(**turn | {"batches": range(*turn["batches"])}), answer

    def broadcast(
        self, value: Any = None, arrays: Mapping[str, np.ndarray] | None = None
    ) -> tuple[Any, Mapping[str, np.ndarray]]:
        """Waits for all groups. Returns the chief's value on every rank, and its arrays on the other leaders."""
        if not self.is_member:
            return self._group.broadcast(value), {}
        answer = self._meet("broadcast", *((value, arrays) if self._group.chief else (None, None)))
        return answer.fields["value"], answer.named

    def gather(self, value: Any) -> list[Any]:
        """Returns all leaders' values in the chief's group, and an empty list elsewhere."""
        return list(self._meet("gather", value).fields["value"])

    def end_welcome(self) -> None:
        """Tells the coordinator that the groups which have come back now know the state of the training."""
        self._meet("welcome", None)

    def adjourn(self) -> None:
        """Holds the last meeting, after which the servers and relays end."""
        self._meet("adjourn", None)
        if self._connection:
            self._connection.close()

    def chiefs_choices(self) -> dict[str, Any] | None:
        """What the chief's learner has chosen by timing, if it has begun."""
        choices: dict[str, Any] | None = self._ask(Message("choices", {})).fields["choices"]
        return choices

    def assemble(self) -> Handover | None:
        """Joins a regrouping, after `Regroup` or to be admitted. Returns None if the training had not begun."""
        answer = self._ask(Message("assemble", {}))
        self.is_member = True
        self._follow_chief(answer.fields["chief"])
        fields = answer.fields["handover"]
        newcomers, rewinds = answer.fields["newcomers"], answer.fields["rewinds"]
        return Handover(**fields, arrays=answer.named, newcomers=newcomers, rewinds=rewinds) if fields else None

    # These two are called by the chief alone.

    def store_snapshot(self, snapshot: Snapshot, arrays: Mapping[str, np.ndarray]) -> None:
        assert self._connection
        self._connection.ask(Message("snapshot", vars(snapshot), named=arrays))

    def note_overwritten(self, values: Mapping[str, np.ndarray]) -> None:
        assert self._connection
        self._connection.ask(Message("overwrite", {}, named=values))

    def _follow_chief(self, number: int | None) -> None:
        self.has_chief = number == self.number
        for group in (self._group, self._peers):
            group.chief = self.has_chief and group.leads
        logging.getLogger("hpcdl").setLevel(logging.INFO if self._group.chief else logging.ERROR)

    def _meet(self, way: str, value: Any, arrays: Mapping[str, np.ndarray] | None = None) -> Message:
        self._count += 1
        fault_point("group.meeting", rank=self._group.job_rank, way=way, number=self._count)
        return self._ask(Message("meet", {"way": way, "value": value}, named=arrays or {}))

    def _ask(self, request: Message) -> Message:
        """Sends a request from the leader, and gives all ranks the answer. Only the leader's has the arrays."""
        answer = self._connection.ask(request) if self._connection else Message("", {})
        kind, fields = self._group.broadcast((answer.kind, answer.fields))
        if kind == REGROUP:
            raise Regroup
        return Message(kind, fields, named=answer.named)
