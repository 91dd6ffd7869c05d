"""A relay, which merges the pushes of some groups. To them it acts as every server, and to the servers as one group."""

from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.pushes import MembershipUpdate, PendingPushes, Pull, Push, ServerSetup
from hpcdl.train.param_server.rpc import Connection, Listener, Malformed, Message


class _ServerLink:
    """A relay's link to one server, with one request under way at a time. What arrives meanwhile is merged."""

    def __init__(self, connection: Connection, listener: Listener, number: int, groups: list[int]) -> None:
        self.connection, self._listener, self._number = connection, listener, number
        self.pending = PendingPushes(groups)
        self.pulling: list[bytes] = []
        self._awaiting: list[bytes] = []

    def go_on(self) -> None:
        if self._awaiting:
            return
        if self.pulling:
            self._awaiting, self.pulling = self.pulling, []
            self.connection.send(Message("pull", {"server": self._number}))
        elif self.pending.is_complete:
            push, means, self._awaiting = self.pending.take()
            self.connection.send(Message("push", push.model_dump(), means))

    def pass_answer_on(self) -> None:
        answer = Message.of(self.connection.socket.recv_multipart(copy=False))
        for sender in self._awaiting:
            self._listener.reply(sender, answer.fields, answer.arrays, answer.kind)
        self._awaiting = []
        self.go_on()


class Relay:
    """The process of one relay."""

    def __init__(self, cluster: ClusterSpec, listener: Listener, number: int) -> None:
        self._listener, groups = listener, cluster.groups_of(number)
        self._links = [
            _ServerLink(Connection(cluster, f"server {n}"), listener, n, groups) for n in range(cluster.servers)
        ]

    def serve(self) -> None:
        handlers = {"setup": self._setup, "pull": self._pull, "push": self._push, "membership": self._update_membership}
        self._listener.serve(handlers, {link.connection: link.pass_answer_on for link in self._links})
        for link in self._links:
            link.connection.close()

    def _setup(self, message: Message) -> None:
        setup = message.parse(ServerSetup)
        if setup.server >= len(self._links) or self._links[setup.server].pending.spans not in ((), setup.spans):
            raise Malformed(f"server {setup.server} is unknown, or set up otherwise")
        self._links[setup.server].pending.spans = setup.spans
        self._listener.reply(message.sender, {})

    def _update_membership(self, message: Message) -> None:
        update = message.parse(MembershipUpdate)
        update.enforce(self._listener)
        for link in self._links:
            link.pending.follow(update)
            link.go_on()
        waiting = {group for link in self._links for group in link.pending.heard.intersection(update.silent)}
        self._listener.reply(message.sender, {"waiting": sorted(waiting)})

    def _pull(self, message: Message) -> None:
        link = self._link(message.parse(Pull).server)
        link.pulling.append(message.sender)
        link.go_on()

    def _push(self, message: Message) -> None:
        push = message.parse(Push)
        link = self._link(push.server)
        link.pending.add(push, message)
        link.go_on()

    def _link(self, server: int) -> _ServerLink:
        if server < len(self._links) and self._links[server].pending.spans:
            return self._links[server]
        raise Malformed(f"server {server} has no weights")
