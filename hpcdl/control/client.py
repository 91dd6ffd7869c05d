"""The connection of a node agent, a rank or a server to its job's supervisor."""

import itertools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from hpcdl.control.endpoint import Endpoint
from hpcdl.control.messages import Body, encode
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record

_SLICE = 5.0
"""A wait is counted in slices of so many seconds, so that a suspension of the job uses up only one."""
_PATIENCE = 900.0


class ControlClient(Endpoint):
    def __init__(self, contact: Path, on_message: Callable[[Body], None] = lambda body: None) -> None:
        """`contact` is the file that the server wrote. `on_message` gets what is not about shared values."""
        record = read_record(contact)
        if record is None:
            raise HpcdlError(f"cannot see {contact}, in a folder that all nodes must share")
        super().__init__(zmq.DEALER)
        self.address: str = record["address"]
        self.is_cut_off = False
        """Whether the connection was open and has closed, which means that the supervisor is gone."""
        self._on_message = on_message
        self._values: dict[str, Any] = {}
        self._flushes, self._flushed = itertools.count(1), 0
        self._changed = threading.Condition()
        self._was_open = False
        self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_serverkey = record["key"].encode()
        self.socket.handshake_ivl = 0  # ten thousand nodes may be waiting their turn
        monitor = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._readers[monitor] = self._note_event
        self.socket.connect(self.address)
        self._thread.start()

    def send(self, kind: str, **fields: Any) -> None:
        self._post(encode(kind, **fields))

    def put(self, name: str, value: Any) -> None:
        self.send("put", key=name, value=value)

    def get(self, name: str, seconds: float = 0) -> Any:
        """A shared value. Only the first call for a name asks the supervisor, which from then on sends each change."""
        if name not in self._values:
            self.send("watch", key=name)
            if not self._wait(lambda: name in self._values, _PATIENCE):
                raise HpcdlError(f"the job's supervisor does not answer at {self.address}")
        if seconds:
            self._wait(lambda: self._values[name] is not None, seconds)
        return self._values[name]

    def flush(self, seconds: float = _PATIENCE) -> bool:
        """Whether the supervisor has, within this time, handled all that was sent."""
        with self._changed:
            number = next(self._flushes)
            self.send("flush", number=number)
        return self._wait(lambda: self._flushed >= number, seconds)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            while seconds > 0 and not self._changed.wait_for(
                lambda: condition() or self.is_cut_off, min(seconds, _SLICE)
            ):
                seconds -= _SLICE
            return condition()

    def _receive(self, frames: list[bytes]) -> None:
        body = json.loads(frames[0])
        if body["kind"] not in ("value", "flushed"):
            self._on_message(body)
            return
        with self._changed:
            if body["kind"] == "value":
                self._values[body["key"]] = body["value"]
            else:
                self._flushed = max(self._flushed, body["number"])
            self._changed.notify_all()

    def _note_event(self, frames: list[bytes]) -> None:
        with self._changed:
            if parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._was_open = True
            else:
                self.is_cut_off = self._was_open
            self._changed.notify_all()
