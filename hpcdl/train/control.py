"""What passes between a launch and its supervisor: a request to stop comes in, and progress goes out."""

import signal
import threading
import time
from typing import Any, Literal

from hpcdl.control.key import Key


class Stopped(Exception):
    """The launch ends because it was asked to. It is raised on every rank at once, after all that can be is saved."""


class StopRequest:
    """Whether this rank was asked to stop: by SIGUSR1 or SIGTERM, or by the supervisor, which tells only the leader."""

    def __init__(self, key: Key | None) -> None:
        self._key, self._asked = key, False
        self.listen()

    def listen(self) -> None:
        """Installs the signal handlers. MPI's start-up installs one of its own, so this is needed again after it."""
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, self._note)

    def _note(self, *_: Any) -> None:
        self._asked = True

    def asked(self, *, leader: bool) -> bool:
        return self._asked or bool(leader and self._key and self._key.get())

    def after_epoch(self, history: list[dict[str, Any]]) -> None:
        """A hook that the chief calls just before the ranks ask. A search decides here whether its trial goes on."""


class Progress:
    """Reports a launch's progress to the supervisor, at most once a second. Without a key it reports nothing."""

    def __init__(self, key: Key | None, total: int) -> None:
        self._key, self._next_write = key, 0.0
        self._record: dict[str, Any] = {"text": "starting", "done": 0, "total": total, "saved": 0, "phase": "starting"}
        self._lock = threading.Lock()

    def show(self, text: str, done: int, *, now: bool = False) -> None:
        with self._lock:
            was_slow = self._record["phase"] != "working"
            self._record |= {"text": text, "done": done, "phase": "working"}
            if now or was_slow or time.monotonic() >= self._next_write:
                self._write()

    def expect(self, phase: Literal["compiling", "saving"]) -> None:
        """Announces a slow phase.

        Until the next `show`, silence has that phase's time limit and is not taken for a hang.
        """
        with self._lock:
            if self._record["phase"] != phase:
                self._record["phase"] = phase
                self._write()

    def count_checkpoint(self) -> None:
        with self._lock:
            self._record["saved"] += 1
            self._write()

    def _write(self) -> None:
        self._next_write = time.monotonic() + 1
        if self._key:
            self._key.put(dict(self._record))
