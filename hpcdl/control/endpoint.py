"""One end of a job's control connections: a ZeroMQ socket, and the thread that owns it."""

import collections
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import zmq

log = logging.getLogger(__name__)

_TICK = 0.25
_MOST_AT_ONCE = 1000


class Endpoint:
    """A socket with its thread. Any thread may send. Messages are handled in this thread, so handlers must be quick."""

    def __init__(self, kind: int) -> None:
        self.socket: zmq.Socket = zmq.Context.instance().socket(kind)
        # Without limits on the queues, a message is only ever lost together with its connection.
        for option in (zmq.SNDHWM, zmq.RCVHWM):
            self.socket.set(option, 0)
        self._readers: dict[zmq.Socket, Callable[[list[bytes]], None]] = {self.socket: self._receive}
        self._outgoing: collections.deque[list[bytes]] = collections.deque()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._is_open = True
        self._thread = threading.Thread(target=self._work, daemon=True)

    def close(self) -> None:
        """Closes the socket, after giving the queued messages a moment to leave."""
        self._is_open = False
        self._post()
        self._thread.join(10)

    def _receive(self, frames: list[bytes]) -> None:
        raise NotImplementedError

    def _tick(self) -> None:
        """Called a few times a second."""

    def _unreachable(self, peer: bytes) -> None:
        """Called when a message was meant for a peer whose connection has closed."""

    def _post(self, *frames: bytes) -> None:
        if frames:
            self._outgoing.append(list(frames))
        with suppress(OSError):  # it is awake already, or closed
            self._wake.send(b".")

    def _work(self) -> None:
        poller, next_tick = zmq.Poller(), 0.0
        for watched in (*self._readers, self._woken.fileno()):
            poller.register(watched, zmq.POLLIN)
        while self._is_open or self._outgoing:
            try:
                for ready, _ in poller.poll(0 if self._outgoing else int(1000 * _TICK)):
                    if ready in self._readers:
                        self._read(ready)
                    else:
                        self._woken.recv(65536)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK
                    self._tick()
                self._write()
            except Exception:
                log.exception("a control message could not be handled")
        for owned in self._readers:
            owned.close(1000)
        self._wake.close()
        self._woken.close()

    def _read(self, ready: zmq.Socket) -> None:
        with suppress(zmq.Again):
            for _ in range(_MOST_AT_ONCE):
                self._readers[ready](ready.recv_multipart(zmq.NOBLOCK))

    def _write(self) -> None:
        for _ in range(len(self._outgoing)):
            frames = self._outgoing.popleft()
            try:
                self.socket.send_multipart(frames, zmq.NOBLOCK)
            except zmq.ZMQError:
                self._unreachable(frames[0])
