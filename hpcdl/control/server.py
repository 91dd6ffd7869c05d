"""The supervisor's end of the control connections. It holds the job's shared values, and hands on other messages."""

import collections
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from hpcdl.control.endpoint import Endpoint
from hpcdl.control.key import CONNECTIONS, Key
from hpcdl.control.messages import Body, encode
from hpcdl.store.atomic import write_record

LOOPBACK = "127.0.0.1"


class ControlServer(Endpoint):
    """The supervisor's socket. CURVE encrypts it, and its public key, which is never sent, is the job's secret."""

    def __init__(self, contact: Path, listen_on: str = LOOPBACK, host: str = LOOPBACK) -> None:
        """Writes the file `contact`, which only its owner can read: where `host` is reached, and with what key."""
        super().__init__(zmq.ROUTER)
        self.root = Key(str(contact))
        self.handlers: dict[str, Callable[[bytes, Body], None]] = {
            "put": lambda _, body: self.put(body["key"], body["value"]),
            "watch": self._watch,
            "flush": lambda peer, body: self.send(peer, encode("flushed", number=body["number"])),
        }
        """A handler for each kind of message. It is given the sender and the message."""
        self.on_tick: Callable[[], None] = lambda: None
        self.on_unreachable: Callable[[bytes], None] = lambda peer: None
        self._values: dict[str, Any] = {}
        self._watchers: dict[str, set[bytes]] = collections.defaultdict(set)
        self._changed = threading.Condition()
        public, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_server = self.socket.router_mandatory = True
        self.socket.backlog = 65535
        self.socket.bind(f"tcp://{listen_on}:*")
        port = self.socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        record = {"address": f"tcp://{host}:{port}", "key": public.decode()}
        write_record(contact, record, durable=False, private=True)
        CONNECTIONS[self.root.contact] = self
        self._thread.start()

    def close(self) -> None:
        del CONNECTIONS[self.root.contact]
        super().close()

    def send(self, peer: bytes, message: bytes) -> None:
        self._post(peer, message)

    def put(self, name: str, value: Any) -> None:
        with self._changed:
            self._values[name] = value
            if watchers := self._watchers.get(name):
                message = encode("value", key=name, value=value)
                for peer in watchers:
                    self.send(peer, message)
            self._changed.notify_all()

    def get(self, name: str, seconds: float = 0) -> Any:
        if seconds:
            with self._changed:
                self._changed.wait_for(lambda: self._values.get(name) is not None, seconds)
        return self._values.get(name)

    def _watch(self, peer: bytes, body: Body) -> None:
        with self._changed:
            self._watchers[body["key"]].add(peer)
            self.send(peer, encode("value", key=body["key"], value=self._values.get(body["key"])))

    def _receive(self, frames: list[bytes]) -> None:
        body = json.loads(frames[1])
        self.handlers[body["kind"]](frames[0], body)

    def _tick(self) -> None:
        self.on_tick()

    def _unreachable(self, peer: bytes) -> None:
        self.on_unreachable(peer)
