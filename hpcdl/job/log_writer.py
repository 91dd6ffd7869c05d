"""Appends the output of any number of ranks to their logs, a few times a second."""

import collections
import logging
import threading

log = logging.getLogger(__name__)

_PERIOD = 0.25
_MOST_HELD = 4 << 20


class LogWriter:
    def __init__(self) -> None:
        self._held: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._holding, self._writing = threading.Lock(), threading.Lock()
        self._has_failed = False
        self._closed = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, file: str, text: bytes) -> None:
        with self._holding:
            self._held[file] += text
            is_full = len(self._held[file]) > _MOST_HELD
        if is_full:
            self.flush()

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

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def _work(self) -> None:
        while not self._closed.wait(_PERIOD):
            self.flush()
