"""How a job's processes learn that it is about to end. Every rank imports this, so it needs little."""

import os
import threading
import time
from pathlib import Path

SAVING_TIME = 25.0
"""What a command that can save its work gets, once the job has been told to end."""


def warning_time(now: float, ends: float) -> float:
    """A tenth of the time ahead, but at least 20 s (or a quarter) and at most five minutes."""
    left = max(ends - now, 0)
    return ends - max(min(left / 10, 300), min(left / 4, 20))


class StopSignal:
    """The warning comes at a known time, or earlier through a file. `ending` means: stop now."""

    def __init__(self, file: str, at: float | None, period: float = 0.1) -> None:
        self.file, self.at, self.period = file, at, period
        self.ending = threading.Event()
        self._warned = False
        self._next_look = 0.0

    def __reduce__(self) -> tuple[type["StopSignal"], tuple[str, float | None, float]]:
        return StopSignal, (self.file, self.at, self.period)

    def for_many(self, watchers: int) -> "StopSignal":
        """A copy for other processes, which together look at the file only so often."""
        return StopSignal(self.file, self.at, max(0.2, watchers / 200))

    def warn(self) -> None:
        self._warned = True
        Path(self.file).touch()

    @property
    def is_due(self) -> bool:
        return self.at is not None and time.time() >= self.at

    @property
    def warned(self) -> bool:
        if not self._warned and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self.period
            self._warned = os.path.exists(self.file)
        return self._warned or self.is_due
