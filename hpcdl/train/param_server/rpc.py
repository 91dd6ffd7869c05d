"""Messages over ZeroMQ: a JSON header, then one frame of raw numbers for each array."""

import hmac
import json
import logging
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import zmq
from pydantic import BaseModel, ConfigDict, ValidationError

from hpcdl.errors import HpcdlError
from hpcdl.store.address import own_address
from hpcdl.train import dtypes
from hpcdl.train.param_server.cluster_spec import WAIT_TIMEOUT, ClusterSpec

log = logging.getLogger(__name__)

_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_TYPES = {*_NUMBERS, "bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_LINGER_MS = 5000
_TICK_MS = 50
_LOGGED_REFUSALS = 10
_RECEIVE_SECONDS = 60
"""The seconds of one attempt to receive. A wait is counted in these, so that a suspended job loses only one."""


class Malformed(Exception):
    """A request is refused. It is raised before the request has changed anything."""


class RequestFields(BaseModel):
    """The base of the fields of a request, which are checked strictly."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


F = TypeVar("F", bound=RequestFields)


class Speaker(NamedTuple):
    """One launch of a group."""

    group: int
    incarnation: int


@dataclass(frozen=True)
class Message:
    """A request or an answer."""

    kind: str
    fields: dict[str, Any]
    arrays: Sequence[np.ndarray] = ()
    """Arrays that arrive flat. Large ones are sent from where they are, so they must not change afterwards."""
    sender: bytes = b""
    speaker: Speaker | None = None
    named: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Arrays that arrive with their names and shapes."""

    def parse(self, form: type[F]) -> F:
        try:
            return form.model_validate(self.fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise Malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def frames(self, speaker: Speaker | None = None) -> list[Any]:
        arrays = [*self.arrays, *self.named.values()]
        header: dict[str, Any] = {
            "kind": self.kind,
            "fields": self.fields,
            "types": [a.dtype.name for a in arrays],
            "speaker": speaker,
        }
        header["named"] = [[name, array.shape] for name, array in self.named.items()]
        return [json.dumps(header).encode(), *(np.ravel(array).view(np.uint8) for array in arrays)]

    @classmethod
    def of(cls, frames: Sequence[zmq.Frame], sender: bytes = b"") -> "Message":
        try:
            header = json.loads(frames[0].bytes)
            kind, fields, pairs = header["kind"], header["fields"], zip(frames[1:], header["types"], strict=True)
            if not _TYPES.issuperset(header["types"]):
                raise ValueError
            arrays = [np.frombuffer(frame.buffer, dtypes.dtype_named(name)) for frame, name in pairs]
            named = {str(name): arrays.pop().reshape(shape) for name, shape in reversed(header.get("named", []))}
            speaker = Speaker(*map(operator.index, header["speaker"])) if header.get("speaker") else None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Malformed("its header does not describe it") from None
        if not isinstance(kind, str) or not isinstance(fields, dict):
            raise Malformed("its header does not describe it")
        return cls(kind, fields, arrays, sender, speaker, dict(reversed(named.items())))


def password(cluster: ClusterSpec, name: str) -> bytes:
    """The password of one listener. It opens no other, and the secret that it is derived from never travels."""
    return hmac.new(cluster.secret(), name.encode(), "sha256").hexdigest().encode()


class Connection:
    """A connection to the listener called `name`."""

    def __init__(self, cluster: ClusterSpec, name: str, speaker: Speaker | None = None) -> None:
        self.name, self._speaker, self.patience = name, speaker, cluster.patience
        self.socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
        options = {zmq.LINGER: 0, zmq.SNDTIMEO: int(WAIT_TIMEOUT * 1000), zmq.RCVTIMEO: _RECEIVE_SECONDS * 1000}
        for option, value in options.items():
            self.socket.set(option, value)
        self.socket.set(zmq.PLAIN_USERNAME, b"hpcdl")
        self.socket.set(zmq.PLAIN_PASSWORD, password(cluster, name))
        self.socket.connect(cluster.address(name))

    def send(self, message: Message) -> None:
        self.socket.send_multipart(message.frames(self._speaker), copy=False)

    def receive(self) -> Message:
        for _ in range(math.ceil(self.patience / _RECEIVE_SECONDS)):
            with suppress(zmq.Again):
                reply = Message.of(self.socket.recv_multipart(copy=False))
                break
        else:
            raise HpcdlError(f"{self.name} did not answer within {self.patience:.0f} s")
        if reply.kind == "refused":
            raise HpcdlError(f"{self.name} refused a message: {reply.fields['cause']}")
        return reply

    def ask(self, message: Message) -> Message:
        self.send(message)
        return self.receive()

    def close(self) -> None:
        self.socket.close()


class Listener:
    """The socket on which a server, a relay or the coordinator takes requests.

    Peers without the secret are turned away in ZeroMQ's handshake, so nothing that they send is ever read.
    """

    def __init__(self, cluster: ClusterSpec, name: str) -> None:
        self.name, self.is_open, self._refusals = name, True, 0
        self.incarnations = [0] * cluster.groups
        """The present incarnation of each group. What its earlier launches still send is refused."""
        self._context = zmq.Context()
        zap = self._context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")
        threading.Thread(target=_authenticate, args=(zap, password(cluster, name)), daemon=True).start()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.plain_server = True
        self._socket.zap_domain = b"hpcdl"
        self._socket.backlog = 4096
        host = "127.0.0.1" if cluster.loopback else own_address(cluster.interface)
        cluster.announce(name, f"tcp://{host}:{self._socket.bind_to_random_port(f'tcp://{host}')}")

    def reply(self, to: bytes, fields: dict[str, Any], arrays: Sequence[np.ndarray] = (), kind: str = "ok") -> None:
        self.send(to, Message(kind, fields, arrays))

    def send(self, to: bytes, message: Message) -> None:
        self._socket.send_multipart([to, *message.frames()], copy=False)

    def serve(
        self,
        handlers: Mapping[str, Callable[[Message], None]],
        connections: Mapping[Connection, Callable[[], None]] | None = None,
        tick: Callable[[], object] = bool,
    ) -> None:
        """Handles requests until it is told to quit, or its parent process is gone. It also watches `connections`."""
        handlers = {**handlers, "quit": self._quit}
        actions = {self._socket: lambda: self._take(handlers)} | {
            connection.socket: f for connection, f in (connections or {}).items()
        }
        poller, parent = zmq.Poller(), os.getppid()
        for watched in actions:
            poller.register(watched, zmq.POLLIN)
        while self.is_open and os.getppid() == parent:
            for ready, _ in poller.poll(_TICK_MS):
                actions[ready]()
            tick()
        self._socket.close(_LINGER_MS)
        self._context.term()

    def close(self) -> None:
        """Ends `serve`."""
        self.is_open = False

    def _take(self, handlers: Mapping[str, Callable[[Message], None]]) -> None:
        sender, *frames = self._socket.recv_multipart(copy=False)
        try:
            message = Message.of(frames, sender.bytes)
            if message.kind not in handlers:
                raise Malformed(f"there is no request {message.kind[:40]!r}")
            if message.speaker:
                group, incarnation = message.speaker
                if not 0 <= group < len(self.incarnations):
                    raise Malformed(f"there is no group {group}")
                if incarnation < self.incarnations[group]:
                    raise Malformed(f"it comes from a launch of group {group} that was given up")
            handlers[message.kind](message)
        except Malformed as problem:
            self._refusals += 1
            if self._refusals <= _LOGGED_REFUSALS:
                log.warning("%s ignored a message: %.200s", self.name, problem)
            self.reply(sender.bytes, {"cause": str(problem)}, kind="refused")

    def _quit(self, message: Message) -> None:
        message.parse(RequestFields)
        self.close()
        self.reply(message.sender, {})


def _authenticate(zap: zmq.Socket, expected: bytes) -> None:
    """Answers ZeroMQ's questions on who may connect (the ZAP protocol)."""
    try:
        while True:
            version, number, _, _, _, mechanism, *credentials = zap.recv_multipart()
            admitted = mechanism == b"PLAIN" and hmac.compare_digest(credentials[-1], expected)
            zap.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])
    except zmq.ContextTerminated:
        zap.close(0)
