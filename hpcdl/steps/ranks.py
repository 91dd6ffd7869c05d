"""Watches the progress of a step's ranks, and starts them again after an accident."""

import time
from collections.abc import Callable
from typing import Any

from hpcdl.control.key import Key
from hpcdl.spec.base import format_duration
from hpcdl.steps.commands import Exit
from hpcdl.steps.job import Job, OutOfTime
from hpcdl.train.watchdog import Silence

_PACE_TIME = 5.0
_MIN_SECONDS_FOR_STANDBY = 120.0
"""A standby is started only if this much work is left, going by the pace over at least `_PACE_TIME`."""


class Relaunch(Exception):
    """Raised by a launch that wants to start again. If something has failed, it has already called `Job.recover`."""


def run_with_restarts(job: Job, launch: Callable[[], tuple[Exit, str]], *, ours: bool = True) -> Exit:
    """Calls `launch` until it succeeds, and recovers the job after each accident.

    `launch` returns an exit and the name of what exited. It must read `job.ranks` anew, as the job may have shrunk.
    """
    while True:
        try:
            exit, subject = launch()
        except Relaunch:
            continue
        if exit.ok:
            return exit
        if exit.stopped:
            raise OutOfTime
        job.recover(exit, subject, ours=ours)


class ProgressWatch:
    """Follows the progress that one launch reports through `train.control.Progress`, and notices a hang."""

    def __init__(self, job: Job, key: Key, *, reports: bool = True) -> None:
        """Without `reports`, the job's progress, phase and standbys are left to the caller."""
        self._job, self._key, self._reports = job, key, reports
        self.latest: dict[str, Any] = {"text": "starting", "done": 0, "total": 0, "saved": 0, "phase": "starting"}
        self._silence = Silence()
        self._first_work: tuple[float, int] | None = None
        self._hang: str | None = None
        if reports:
            job.enter_phase("starting")

    def look(self) -> str | None:
        """Reads the latest progress. Returns how the ranks hang, if they do."""
        job, before, waited = self._job, self.latest, self._silence.seconds
        latest = self.latest = before | (self._key.get() or {})
        if latest != before:
            # A rank that takes over the reports counts from 0 again.
            job.saved += max(latest["saved"] - before["saved"], 0)
            if before["phase"] == "working" and not self._hang:
                job.watchdog.note_step(waited)
            self._hang = None
        if self._reports:
            job.report(latest["text"], latest["done"], latest["total"])
            if latest["phase"] != "starting":
                job.enter_phase("working")
            if latest["phase"] == "working" and self._seconds_left() > _MIN_SECONDS_FOR_STANDBY:
                job.keep_standbys()
        limit, key = job.watchdog.limit(latest["phase"])
        if self._silence.look(latest) > limit and not self._hang:
            where = f"after '{latest['text']}'" if latest["phase"] == "working" else f"while {latest['phase']}"
            self._hang = f"made no progress for {format_duration(limit)} {where}{key and f' ({key})'}"
            if latest["phase"] == "working":
                job.watchdog.note_hang(limit)
        return self._hang

    def _seconds_left(self) -> float:
        now, done = time.monotonic(), self.latest["done"]
        since, first = self._first_work = self._first_work or (now, done)
        if now - since < _PACE_TIME or done <= first:
            return 0.0
        return float((self.latest["total"] - done) * (now - since) / (done - first))
