"""Decides when a checkpoint is due, for every strategy and for scripts."""

import math
import time

_SHORTEST, _LONGEST = 2.0, 1800.0


def daly_interval(cost: float, failure_interval: float) -> float:
    """The time between checkpoints with which the least work is lost (Daly 2006)."""
    if cost >= 2 * failure_interval:
        return failure_interval
    ratio = cost / (2 * failure_interval)
    return math.sqrt(2 * cost * failure_interval) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


class CheckpointPolicy:
    """Says when a checkpoint is due: after a number of steps or seconds, or by what checkpoints cost."""

    def __init__(self, every: str | int | float, failure_interval: float) -> None:
        """`every` is `auto`, a number of steps as an int, or of seconds as a float."""
        self._every, self._failure_interval = every, failure_interval
        self._interval = every if isinstance(every, float) else _SHORTEST
        self._last = time.monotonic()

    def next_step(self, done: int) -> int | None:
        """The first step after `done` at whose end a checkpoint is due. None if the policy goes by time."""
        return (done // self._every + 1) * self._every if isinstance(self._every, int) else None

    def time_is_up(self) -> bool:
        return time.monotonic() - self._last >= self._interval

    def note_start(self) -> None:
        """Starts the next interval, once the state has been copied."""
        self._last = time.monotonic()

    def note_cost(self, cost: float, duration: float) -> None:
        """Adapts `auto` to the last checkpoint: it took `cost` seconds from training, and `duration` to write."""
        if self._every == "auto":
            best = daly_interval(cost, self._failure_interval)
            self._interval = max(min(max(best, _SHORTEST), _LONGEST), 2 * duration)
