"""Decides when silence counts as a hang. The supervisor and the coordinator both import this, so it stays light."""

import time

LONGEST_TICK = 5.0
"""A gap of more seconds between two readings of a `Clock` means that its process stood still."""
_SHORTEST_LIMIT = 600.0
_LIMIT_IN_SLOWEST_STEPS = 10
_SAVING_LIMIT = 3600.0


class Clock:
    """Counts seconds, but not those in which this process stood still, as when the job is suspended.

    It must be read at least every `LONGEST_TICK`.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, LONGEST_TICK)
        return self._seconds


class Silence:
    """Measures for how long a value has not changed, by a `Clock`."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._clock, self._changed_at = Clock(), 0.0
        self._last: object = None

    def look(self, current: object) -> float:
        now = self._clock.now()
        if current != self._last:
            self._last, self._changed_at = current, now
        self.seconds = now - self._changed_at
        return self.seconds


class Watchdog:
    """Gives the seconds of silence after which processes count as hung."""

    def __init__(self, hang_timeout: float | None, start_timeout: float) -> None:
        self._hang_timeout, self._start_timeout = hang_timeout, start_timeout
        self._automatic = _SHORTEST_LIMIT

    def limit(self, phase: str) -> tuple[float, str]:
        """The seconds that a phase may be silent, and the key that sets them, if any.

        Any phase but `working` and `saving` counts as a start.
        """
        if phase == "saving":
            return _SAVING_LIMIT, ""
        if phase == "working":
            return self._hang_timeout or self._automatic, "hang_timeout of the step"
        return self._start_timeout, "start_timeout of the site"

    def note_step(self, seconds: float) -> None:
        """Notes that work went on after a silence of this length."""
        self._automatic = max(self._automatic, _LIMIT_IN_SLOWEST_STEPS * seconds)

    def note_hang(self, seconds: float) -> None:
        """Notes a silence that was taken for a hang. It may have been a slow step, so the next gets twice as long."""
        self._automatic = max(self._automatic, 2 * seconds)
