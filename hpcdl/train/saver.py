"""Decides when a checkpoint is due, and writes it while training goes on. Only the leader has one."""

import math
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import link_or_copy
from hpcdl.train import checkpoint
from hpcdl.train.checkpoint import Checkpoint
from hpcdl.train.control import Progress
from hpcdl.train.failure import WeightsNotFinite

BEST = "best/"
"""In a checkpoint, this comes before the names of the best epoch's weights."""
_SHORTEST, _LONGEST = 2.0, 1800.0
_WRITE_DEADLINE = 3600.0


def daly_interval(cost: float, failure_interval: float) -> float:
    """The time between checkpoints that loses least (Daly 2006)."""
    if cost >= 2 * failure_interval:
        return failure_interval
    ratio = cost / (2 * failure_interval)
    return math.sqrt(2 * cost * failure_interval) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def _flaw(value: Any) -> str | None:
    """`NaN` or `infinite`, if it has such a value. The extremes show both, and need no array of flags."""
    array = np.asarray(value)
    ends = np.array([array.min(), array.max()]) if array.size and array.dtype == np.float32 else array
    return "NaN" if np.isnan(ends).any() else "infinite" if np.isinf(ends).any() else None


class Saver:
    def __init__(
        self,
        folder: Path,
        every: str | int | float,
        failure_interval: float,
        progress: Progress,
        finite: Collection[str] = (),
    ) -> None:
        """It refuses weights that are NaN, and infinite values in the arrays that `finite` names."""
        self._finite = finite
        self._folder, self._every, self._failure_interval, self._progress = folder, every, failure_interval, progress
        self._interval = every if isinstance(every, float) else _SHORTEST
        self._last = time.monotonic()
        self._pool = ThreadPoolExecutor(1, "hpcdl-checkpoint")
        self._writing: Future[None] | None = None
        self.whole: list[Path] = []
        """The last two checkpoints that are known to be whole."""

    def due(self, since: int, now: int) -> bool:
        """After the steps from `since` to `now`, counted from the start of training. A failed write is raised here."""
        if self._writing and self._writing.done():
            self.wait()
        if isinstance(self._every, int):
            return now // self._every > since // self._every
        return not self._writing and time.monotonic() - self._last >= self._interval

    def save(self, snapshot: Checkpoint, stalled: float) -> None:
        self.wait()
        self._last = time.monotonic()
        self._writing = self._pool.submit(self._write, snapshot, stalled)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                if not writing.done():
                    self._progress.expect("saving")
                writing.result(_WRITE_DEADLINE)
        except TimeoutError:
            raise HpcdlError(f"{self._folder}: a checkpoint was not written in {_WRITE_DEADLINE:.0f} s") from None

    def publish(self, folder: Path) -> None:
        self.wait()
        folder.mkdir(exist_ok=True)
        for path in self.whole:
            for file in checkpoint.files(path):
                link_or_copy(file, folder / file.name)

    def refuse_flawed(self, name: str, value: Any, when: str) -> None:
        flaw = _flaw(value) if name.startswith("weights/") else None
        if flaw == "NaN" or (flaw and name in self._finite):
            raise WeightsNotFinite(f"the weights have turned {flaw} {when}, so they were not saved")

    def _write(self, snapshot: Checkpoint, stalled: float) -> None:
        started, working = time.monotonic(), time.thread_time()
        epoch, step = snapshot.position
        when = f"by step {step} of epoch {epoch + 1}" if step else f"in epoch {epoch}"
        for name, value in snapshot.arrays.items():
            self.refuse_flawed(name.removeprefix(BEST), value, when)
        self.whole = [*self.whole[-1:], checkpoint.write(self._folder, snapshot)]
        checkpoint.rotate(self._folder, self.whole)
        if self._every == "auto":
            # This thread's processor time is taken from the leader's steps, so it counts as cost.
            best = daly_interval(stalled + time.thread_time() - working, self._failure_interval)
            self._interval = max(min(max(best, _SHORTEST), _LONGEST), 2 * (time.monotonic() - started))
        self._progress.count_checkpoint()
