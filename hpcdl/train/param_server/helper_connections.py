"""The coordinator's connections to the relays and servers, which it tells who takes part."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.rpc import Connection, Message


class HelperConnections:
    """Tells a group's own relay, and all servers, of each change. A call returns when they have acted on it."""

    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster
        self._connections: dict[str, Connection] = {}

    def lose(self, incarnations: Mapping[int, int]) -> None:
        self._update(incarnations, lambda groups: {"lost": [[group, incarnations[group]] for group in groups]})

    def admit(self, groups: Collection[int]) -> None:
        self._update(groups, lambda own: {"admitted": own})

    def waiting_for_round(self, groups: Collection[int]) -> set[int]:
        """Which of these groups have pushed, and only wait for the rest of their round."""
        answers = self._update(groups, lambda own: {"silent": own})
        return {group for answer in answers for group in answer.fields["waiting"]}

    def end_all(self) -> None:
        for name in self._cluster.helpers:
            self._connection(name).ask(Message("quit", {}))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _update(self, groups: Collection[int], fields: Callable[[list[int]], dict[str, Any]]) -> list[Message]:
        cluster = self._cluster
        concerned: dict[str, list[int]] = defaultdict(list)
        for group in groups if cluster.relays else ():
            concerned[f"relay {cluster.relay_of(group)}"].append(group)
        for number in range(cluster.servers if groups else 0):
            concerned[f"server {number}"] = list(groups)
        return [self._connection(name).ask(Message("membership", fields(own))) for name, own in concerned.items()]

    def _connection(self, name: str) -> Connection:
        if name not in self._connections:
            self._connections[name] = Connection(self._cluster, name)
        return self._connections[name]
