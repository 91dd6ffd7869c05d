"""How a job's processes learn that it is about to end."""

import threading
import time

SAVING_TIME = 25.0
"""What a command that can save its work gets, once the job has been told to end."""


def warning_time(now: float, ends: float) -> float:
    """A tenth of the time ahead, but at least 20 s (or a quarter) and at most five minutes."""
    left = max(ends - now, 0)
    return ends - max(min(left / 10, 300), min(left / 4, 20))


class StopSignal:
    """The warning comes at the time `at`, or earlier through `warn`. `ending` means: stop now."""

    def __init__(self, at: float | None = None) -> None:
        self._at, self._warned = at, False
        self.ending = threading.Event()

    def warn(self) -> None:
        self._warned = True

    @property
    def warned(self) -> bool:
        return self._warned or self.ending.is_set() or (self._at is not None and time.time() >= self._at)
