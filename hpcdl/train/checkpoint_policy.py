"""Decides when a checkpoint is due, for every strategy and for scripts."""

import math
import time

_SHORTEST, _LONGEST = 2.0, 1800.0


def daly_interval(cost: float, failure_interval: float) -> float:
    """The time between checkpoints that loses least (Daly 2006)."""
    if cost >= 2 * failure_interval:
        return failure_interval
    ratio = cost / (2 * failure_interval)
    return math.sqrt(2 * cost * failure_interval) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


class CheckpointPolicy:
    def __init__(self, every: str | int | float, failure_interval: float) -> None:
        """`every` is `auto`, a number of steps as an int, or of seconds as a float."""
        self._every, self._failure_interval = every, failure_interval
        self._interval = every if isinstance(every, float) else _SHORTEST
        self._last = time.monotonic()

    def next_step(self, done: int) -> int | None:
        """The first step after `done` at whose end one is due. None if the policy goes by time."""
        return (done // self._every + 1) * self._every if isinstance(self._every, int) else None

    def time_is_up(self) -> bool:
        return time.monotonic() - self._last >= self._interval

    def note_start(self) -> None:
        """The state has been taken, so the next interval begins."""
        self._last = time.monotonic()

    def note_cost(self, cost: float, duration: float) -> None:
        """The seconds that the last checkpoint took from training, and those until it was written."""
        if self._every == "auto":
            best = daly_interval(cost, self._failure_interval)
            self._interval = max(min(max(best, _SHORTEST), _LONGEST), 2 * duration)
