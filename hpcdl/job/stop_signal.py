"""How a job's processes learn that it is about to end."""

import threading
import time

SAVING_TIME = 25.0
"""The seconds that a command gets to save its work, once the job has been told to end."""


def warning_time(now: float, ends: float) -> float:
    """When to warn a job: a tenth of its time before the end, but at least 20 s (or a quarter) and at most 5 min."""
    left = max(ends - now, 0)
    return ends - max(min(left / 10, 300), min(left / 4, 20))


class StopSignal:
    """Says that the job is about to end, from the time `at` or after `warn`. `ending` is set when it must stop now."""

    def __init__(self, at: float | None = None) -> None:
        self._at, self._warned = at, False
        self.ending = threading.Event()

    def warn(self) -> None:
        self._warned = True

    @property
    def warned(self) -> bool:
        return self._warned or self.ending.is_set() or (self._at is not None and time.time() >= self._at)
