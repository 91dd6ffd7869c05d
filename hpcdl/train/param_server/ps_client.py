"""A group's connections to the servers. All its ranks call each method, and only the leader talks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.train.group import Group
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.layout import BufferLayout, Part
from hpcdl.train.param_server.rpc import Connection, Message


class ServerClient:
    """Pushes and pulls the flat buffers of one stage, through the group's relay if there is one."""

    def __init__(
        self, coordinator: CoordinatorClient, group: Group, layout: BufferLayout, shares: list[list[Part]], first: int
    ) -> None:
        """`first` is the number of the server that has the first share."""
        self._cluster, self._number = cluster, number = coordinator.cluster, coordinator.number
        self._connect = coordinator.connection
        self._group, self._layout, self._shares = group, layout, dict(enumerate(shares, first))
        self._first = first
        servers = [f"server {server}" for server in self._shares]
        nearest = [f"relay {cluster.relay_of(number)}"] * len(shares) if cluster.relays else servers
        self._connections = [self._connect(name) for name in nearest] if group.leads else []
        self._asked = list(self._shares) if group.leads else []
        self._to_servers: list[Connection] = []
        self.news: dict[str, Any] = {"updates": 0, "scalars": {}}
        """What the first server said with its last answer: its count of updates, and scalars such as the loss scale."""

    def pull(self) -> list[np.ndarray]:
        return self._collect([Message("pull", {"server": server}) for server in self._asked])

    def push(
        self, buffers: Sequence[np.ndarray], together: int, *, weight: float, share: float, unused: Sequence[str] = ()
    ) -> list[np.ndarray]:
        """Sends the leader's buffers, and returns the servers' answers as buffers on all ranks."""
        fields: dict[str, Any] = {
            "groups": [self._number],
            "together": together,
            "weight": float(weight),
            "share": share,
        }
        fields["unused"] = list(unused)
        return self._collect([Message("push", fields | {"server": n}, self._parts(buffers, n)) for n in self._asked])

    def close(self) -> None:
        for connection in (*self._connections, *self._to_servers):
            connection.close()

    def _collect(self, requests: list[Message]) -> list[np.ndarray]:
        # Groups begin with different servers, so that they do not all queue at the first.
        order = sorted(range(len(requests)), key=lambda server: (server - self._number) % len(requests))
        for server in order:
            self._connections[server].send(requests[server])
        buffers, news = self._layout.empty(), self.news
        for server in order:
            answer = self._connections[server].receive()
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

    def set_up(self) -> None:
        self._to_servers = [self._connect(f"server {n}") for n in self._shares] if self._group.chief else []
        setups = [
            Message(
                "setup",
                {"server": server, "spans": [part.span.model_dump() for part in parts]},
                [self._layout.decays[part.buffer][part.items] for part in parts if part.span.rule == "decay"],
            )
            for server, parts in self._shares.items()
        ]
        self._ask_each(setups)
        for relay in range(self._cluster.relays if self._group.chief else 0):
            connection = self._connect(f"relay {relay}")
            for setup in setups:
                connection.ask(Message("setup", setup.fields))
            connection.close()

    def put(self, buffers: Sequence[np.ndarray]) -> None:
        self._ask_each(
            [Message("put", {"server": n}, self._parts(buffers, n)) for n in self._shares if self._to_servers]
        )

    def get_optimizer(self, *, only_settings: bool) -> dict[str, np.ndarray]:
        """The optimizer's variables, put together from the servers' pieces.

        Of one that all hold, the first's counts.
        """
        values: dict[str, np.ndarray] = {}
        request = Message("get optimizer", {"only_settings": only_settings})
        for answer in reversed(self._ask_each([request] * len(self._to_servers))):
            for name, piece in answer.named.items():
                start, shape = answer.fields[name]
                if name not in values or piece.size == math.prod(shape):
                    values[name] = np.zeros(shape, piece.dtype)
                values[name].reshape(-1)[start : start + piece.size] = piece.reshape(-1)
        return values

    def put_optimizer(self, values: Mapping[str, np.ndarray]) -> None:
        def piece(name: str, start: int, stop: int) -> np.ndarray:
            return values[name] if stop - start == values[name].size else np.ravel(values[name])[start:stop]

        offer = Message("offer optimizer", {"shapes": {name: value.shape for name, value in values.items()}})
        wanted = [answer.fields for answer in self._ask_each([offer] * len(self._to_servers))]
        self._ask_each(
            [Message("put optimizer", {}, named={n: piece(n, *at) for n, at in own.items()}) for own in wanted]
        )

    def _ask_each(self, requests: list[Message]) -> list[Message]:
        for connection, request in zip(self._to_servers, requests, strict=False):
            connection.send(request)
        return [connection.receive() for connection in self._to_servers]
