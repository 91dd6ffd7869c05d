"""A relay, which merges the pushes of some groups. To them it acts as every server, and to the servers as one group."""

from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.param_server.pushes import Gathering, MembershipUpdate, Pull, Push, ServerSetup
from hpcdl.train.param_server.rpc import Connection, Listener, Malformed, Message


class _Lane:
    """A relay's link to one server, with one request under way at a time. What arrives meanwhile is merged."""

    def __init__(self, line: Connection, listener: Listener, number: int, groups: list[int]) -> None:
        self.line, self._listener, self._number = line, listener, number
        self.gathering = Gathering(groups)
        self.pulling: list[bytes] = []
        self._awaiting: list[bytes] = []

    def go_on(self) -> None:
        if self._awaiting:
            return
        if self.pulling:
            self._awaiting, self.pulling = self.pulling, []
            self.line.send(Message("pull", {"server": self._number}))
        elif self.gathering.is_complete:
            push, means, self._awaiting = self.gathering.take()
            self.line.send(Message("push", push.model_dump(), means))

    def pass_answer_on(self) -> None:
        answer = Message.of(self.line.socket.recv_multipart(copy=False))
        for sender in self._awaiting:
            self._listener.reply(sender, answer.fields, answer.arrays, answer.kind)
        self._awaiting = []
        self.go_on()


class Relay:
    """The process of one relay."""

    def __init__(self, cluster: ClusterSpec, listener: Listener, number: int) -> None:
        self._listener, groups = listener, cluster.groups_of(number)
        self._lanes = [_Lane(Connection(cluster, f"server {n}"), listener, n, groups) for n in range(cluster.servers)]

    def serve(self) -> None:
        handlers = {"setup": self._setup, "pull": self._pull, "push": self._push, "membership": self._update_membership}
        self._listener.serve(handlers, {lane.line: lane.pass_answer_on for lane in self._lanes})
        for lane in self._lanes:
            lane.line.close()

    def _setup(self, message: Message) -> None:
        setup = message.parse(ServerSetup)
        if setup.server >= len(self._lanes) or self._lanes[setup.server].gathering.spans not in ((), setup.spans):
            raise Malformed(f"server {setup.server} is unknown, or set up otherwise")
        self._lanes[setup.server].gathering.spans = setup.spans
        self._listener.reply(message.sender, {})

    def _update_membership(self, message: Message) -> None:
        update = message.parse(MembershipUpdate)
        update.enforce(self._listener)
        for lane in self._lanes:
            lane.gathering.follow(update)
            lane.go_on()
        waiting = {group for lane in self._lanes for group in lane.gathering.heard.intersection(update.silent)}
        self._listener.reply(message.sender, {"waiting": sorted(waiting)})

    def _pull(self, message: Message) -> None:
        lane = self._lane(message.parse(Pull).server)
        lane.pulling.append(message.sender)
        lane.go_on()

    def _push(self, message: Message) -> None:
        push = message.parse(Push)
        lane = self._lane(push.server)
        lane.gathering.add(push, message)
        lane.go_on()

    def _lane(self, server: int) -> _Lane:
        if server < len(self._lanes) and self._lanes[server].gathering.spans:
            return self._lanes[server]
        raise Malformed(f"server {server} has no weights")
