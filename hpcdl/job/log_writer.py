"""Appends the output of any number of ranks to their logs, a few times a second."""

import collections
import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)

_PERIOD = 0.25
_MOST_HELD = 16 << 20


class LogWriter:
    def __init__(self) -> None:
        self._held: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._holding, self._writing = threading.Lock(), threading.Lock()
        self._unwritten, self._has_failed = 0, False
        self._deferred: list[Callable[[], object]] = []
        self._closed = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, file: str, text: bytes) -> None:
        with self._holding:
            self._held[file] += text
            self._unwritten += len(text)

    def when_not_behind(self, action: Callable[[], object]) -> None:
        """Calls `action` at once, or after the next write if much output is waiting to be written."""
        with self._holding:
            if self._unwritten > _MOST_HELD:
                self._deferred.append(action)
                return
        action()

    def flush(self) -> None:
        with self._writing:
            with self._holding:
                held, self._held = self._held, collections.defaultdict(bytearray)
            for file, text in held.items():
                try:
                    with open(file, "ab") as stream:
                        stream.write(text)
                except OSError as error:  # a full disk is for the step itself to meet
                    if not self._has_failed:
                        log.warning("output was lost: cannot write to %s: %s", file, error.strerror)
                    self._has_failed = True
            with self._holding:
                self._unwritten -= sum(map(len, held.values()))
                deferred, self._deferred = self._deferred, []
        for action in deferred:
            action()

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def _work(self) -> None:
        while not self._closed.wait(_PERIOD):
            self.flush()
