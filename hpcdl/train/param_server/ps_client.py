"""A group's lines to the servers. All its ranks call each method, and only the leader talks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Variable
from hpcdl.train.group import Group
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.layout import BufferLayout, Part
from hpcdl.train.param_server.rpc import Connection, Message


class ServerClient:
    def __init__(
        self, coordinator: CoordinatorClient, group: Group, layout: BufferLayout, shares: list[list[Part]], first: int
    ) -> None:
        """`first` is the number of the server that has the first share."""
        self._cluster, self._number = cluster, number = coordinator.cluster, coordinator.number
        self._connect = coordinator.line
        self._group, self._layout, self._shares = group, layout, dict(enumerate(shares, first))
        self._first = first
        servers = [f"server {server}" for server in self._shares]
        nearest = [f"relay {cluster.relay_of(number)}"] * len(shares) if cluster.relays else servers
        self._lines = [self._connect(name) for name in nearest] if group.leads else []
        self._asked = list(self._shares) if group.leads else []
        self._direct: list[Connection] = []
        self._holdings: list[list[list[int]]] = []
        self.news: dict[str, Any] = {"updates": 0}
        """What the first server said with its last answer."""

    def pull(self) -> list[np.ndarray]:
        return self._collect([Message("pull", {"server": server}) for server in self._asked])

    def push(self, buffers: Sequence[np.ndarray], *, together: int, weight: float, share: float) -> list[np.ndarray]:
        """The servers' answers, as buffers. Only the leader's `buffers` are read."""
        fields = {"groups": [self._number], "together": together, "weight": float(weight), "share": share}
        return self._collect([Message("push", fields | {"server": n}, self._parts(buffers, n)) for n in self._asked])

    def close(self) -> None:
        for line in (*self._lines, *self._direct):
            line.close()

    def _collect(self, requests: list[Message]) -> list[np.ndarray]:
        # Groups begin with different servers, so that they do not all queue at the first.
        order = sorted(range(len(requests)), key=lambda server: (server - self._number) % len(requests))
        for server in order:
            self._lines[server].send(requests[server])
        buffers, news = self._layout.empty(), self.news
        for server in order:
            answer = self._lines[server].receive()
            news = answer.fields if server == 0 else news
            for part, array in zip(self._parts(buffers, self._first + server), answer.arrays, strict=True):
                part[:] = array
        self.news = self._group.broadcast(news)
        for buffer in buffers:
            self._group.broadcast_in_place(buffer)
        return buffers

    def _parts(self, buffers: Sequence[np.ndarray], server: int) -> list[np.ndarray]:
        return [buffers[part.buffer][part.items] for part in self._shares[server]]

    # The rest does nothing except on the chief.

    def set_up(self, decays: Mapping[int, np.ndarray]) -> None:
        """`decays` are those of the buffers with that rule."""
        self._direct = [self._connect(f"server {n}") for n in self._shares] if self._group.chief else []
        setups = [
            Message(
                "setup",
                {"server": server, "spans": [part.span.model_dump() for part in parts]},
                [decays[part.buffer][part.items] for part in parts if part.span.rule == "decay"],
            )
            for server, parts in self._shares.items()
        ]
        self._holdings = [answer.fields["slots"] for answer in self._ask_each(setups)]
        for relay in range(self._cluster.relays if self._group.chief else 0):
            line = self._connect(f"relay {relay}")
            for setup in setups:
                line.ask(Message("setup", setup.fields))
            line.close()

    def put(self, buffers: Sequence[np.ndarray]) -> None:
        self._ask_each([Message("put", {"server": n}, self._parts(buffers, n)) for n in self._shares if self._direct])

    def get_slots(self, slots: Mapping[int, Variable]) -> None:
        """Fills these of the optimizer's variables. Where all servers have one, the first server's counts."""
        held = self._held(slots)
        answers = self._ask_each([Message("get slots", {"numbers": [entry[0] for entry in own]}) for own in held])
        values = {number: np.array(slots[number].numpy()) for number in {entry[0] for own in held for entry in own}}
        for own, answer in reversed(list(zip(held, answers, strict=True))):
            for (number, start, stop), array in zip(own, answer.arrays, strict=True):
                values[number].reshape(-1)[start:stop] = array
        for number, value in values.items():
            slots[number].assign(value)

    def put_slots(self, slots: Mapping[int, Variable]) -> None:
        def request(own: list[list[int]]) -> Message:
            arrays = [
                np.ravel(backend.view(backend.snapshot(slots[number])))[start:stop] for number, start, stop in own
            ]
            return Message("put slots", {"numbers": [entry[0] for entry in own]}, arrays)

        self._ask_each([request(own) for own in self._held(slots)])

    def _held(self, slots: Mapping[int, Variable]) -> list[list[list[int]]]:
        return [[entry for entry in holdings if entry[0] in slots] for holdings in self._holdings]

    def _ask_each(self, requests: list[Message]) -> list[Message]:
        for line, request in zip(self._direct, requests, strict=False):
            line.send(request)
        return [line.receive() for line in self._direct]
