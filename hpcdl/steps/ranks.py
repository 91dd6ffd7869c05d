"""What all steps on ranks share: they watch the ranks' progress, and start them again after an accident."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.spec.base import format_duration
from hpcdl.steps.commands import Exit
from hpcdl.steps.job import Job, OutOfTime
from hpcdl.store.atomic import read_record

_LEAST_PATIENCE = 600.0
_SLOWER = 10
_SAVING_PATIENCE = 3600.0
_LONGEST_TICK = 5.0


class Relaunch(Exception):
    """From a launch that wants to begin again. If something has failed, it has called `Job.recover` itself."""


def keep_running(job: Job, launch: Callable[[], tuple[Exit, str]], *, ours: bool = True) -> Exit:
    """Until it ends well. `launch` gives an exit and whose it is, and must look at `job.ranks` each time."""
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


def set_aside(out: Path, aside: Path) -> None:
    """Empties `out` for the next launch."""
    out.rename(aside)
    out.mkdir()


class Silence:
    """For how long something has not changed. Time in which this process stood still too is not counted."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last: object = None
        self._looked = time.monotonic()

    def look(self, current: object) -> float:
        now = time.monotonic()
        self.seconds = self.seconds + min(now - self._looked, _LONGEST_TICK) if current == self._last else 0.0
        self._last, self._looked = current, now
        return self.seconds


class Watch:
    """Follows the file that `train.control.Progress` writes, for one launch."""

    def __init__(self, job: Job, file: Path, *, reports: bool = True) -> None:
        """Without `reports`, the job's progress and phase are left to the caller."""
        self._job, self._file, self._reports = job, file, reports
        self.latest: dict[str, Any] = {"text": "starting", "done": 0, "total": 0, "saved": 0, "phase": "starting"}
        self._silence, self._slowest = Silence(), 0.0
        file.unlink(missing_ok=True)
        if reports:
            job.enter("starting")

    def look(self) -> str | None:
        """Why the ranks count as hung, if they do."""
        before, waited = self.latest, self._silence.seconds
        # A node that dies may leave it empty, and NFS may call it stale as it is replaced.
        with suppress(HpcdlError, OSError):
            self.latest = before | (read_record(self._file) or {})
        latest = self.latest
        if latest != before:
            # A rank that takes over the file counts from 0 again.
            self._job.saved += max(latest["saved"] - before["saved"], 0)
            self._slowest = max(self._slowest, waited if before["phase"] == "working" else 0)
        if self._reports:
            self._job.report(latest["text"], latest["done"], latest["total"])
            if latest["phase"] != "starting":
                self._job.enter("working")
        limit, key = self._limit(latest["phase"])
        if self._silence.look(latest) <= limit:
            return None
        where = f"after '{latest['text']}'" if latest["phase"] == "working" else f"while {latest['phase']}"
        return f"made no progress for {format_duration(limit)} {where}{key and f' ({key})'}"

    def _limit(self, phase: str) -> tuple[float, str]:
        if phase == "saving":
            return _SAVING_PATIENCE, ""
        if phase != "working":
            return self._job.site.start_timeout, "start_timeout of the site"
        # What was taken for a hang may have been slow, so each one doubles the patience.
        automatic = max(_LEAST_PATIENCE, _SLOWER * self._slowest) * 2**self._job.hangs
        return self._job.hang_timeout or automatic, "hang_timeout of the step"
