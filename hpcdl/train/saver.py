"""Writes checkpoints: the leader's arrays while training goes on, and each rank's rows of a sharded model at once."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import link_or_copy
from hpcdl.train import checkpoint
from hpcdl.train.checkpoint import BEST, Checkpoint, Position, WrittenParts
from hpcdl.train.checkpoint_arrays import OwnRows
from hpcdl.train.checkpoint_policy import CheckpointPolicy
from hpcdl.train.control import Progress
from hpcdl.train.failure import WeightsNotFinite
from hpcdl.train.group import Group

_WRITE_DEADLINE = 3600.0


def _when(position: Position) -> str:
    epoch, step = position
    return f"by step {step} of epoch {epoch + 1}" if step else f"in epoch {epoch}"


def _flaw(value: Any) -> str | None:
    """ "NaN" or "infinite" if an array has such a value. The extremes show both, and need no array of flags."""
    array = np.asarray(value)
    ends = np.array([array.min(), array.max()]) if array.size and array.dtype == np.float32 else array
    return "NaN" if np.isnan(ends).any() else "infinite" if np.isinf(ends).any() else None


class Saver:
    """Writes a training's checkpoints when they are due, and removes the old ones."""

    def __init__(
        self,
        folder: Path,
        every: str | int | float,
        failure_interval: float,
        progress: Progress,
        finite: Collection[str] = (),
    ) -> None:
        """Weights that are NaN are refused, and so are infinite values in the arrays that `finite` names."""
        self._finite = finite
        self._folder, self._progress, self.policy = folder, progress, CheckpointPolicy(every, failure_interval)
        self._pool = ThreadPoolExecutor(1, "hpcdl-checkpoint")
        self._writing: Future[None] | None = None
        self.whole: list[Path] = []
        """The last two checkpoints that are known to be whole."""

    def due(self, since: int, now: int) -> bool:
        """Whether a checkpoint is due after the steps from `since` to `now`, counted from the start of training.

        A write that has failed is raised here.
        """
        if self._writing and self._writing.done():
            self.wait()
        if step := self.policy.next_step(since):
            return now >= step
        return not self._writing and self.policy.time_is_up()

    def save_parts(self, position: Position, rows: Mapping[str, OwnRows], group: Group) -> WrittenParts:
        """Writes the rows of a sharded model, on all ranks together and before the leader's `save`.

        Training waits for it, as there is no room for a copy.
        """

        def checked(name: str) -> tuple[str, OwnRows]:
            values = rows[name].kept()
            self.refuse_flawed(name.removeprefix(BEST), values, _when(position))
            return name, values

        self._progress.expect("saving")
        return checkpoint.write_parts(self._folder, position, map(checked, sorted(rows)), group)

    def save(self, snapshot: Checkpoint, stalled: float, parts: WrittenParts | None = None) -> None:
        """Starts to write a checkpoint in the background.

        `stalled` is the time that training has already lost to it.
        """
        self.wait()
        self.policy.note_start()
        self._writing = self._pool.submit(self._write, snapshot, stalled, parts)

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
        """Links the whole checkpoints into `folder`."""
        self.wait()
        folder.mkdir(exist_ok=True)
        for path in self.whole:
            for file in checkpoint.files(path):
                link_or_copy(file, folder / file.name)

    def refuse_flawed(self, name: str, value: Any, when: str) -> None:
        flaw = _flaw(value) if name.startswith("weights/") else None
        if flaw == "NaN" or (flaw and name in self._finite):
            raise WeightsNotFinite(f"the weights have turned {flaw} {when}, so they were not saved")

    def _write(self, snapshot: Checkpoint, stalled: float, parts: WrittenParts | None) -> None:
        started, working = time.monotonic(), time.thread_time()
        for name, value in snapshot.arrays.items():
            self.refuse_flawed(name.removeprefix(BEST), value, _when(snapshot.position))
        self.whole = [*self.whole[-1:], checkpoint.write(self._folder, snapshot, parts)]
        checkpoint.rotate(self._folder, self.whole)
        # This thread's processor time is taken from the leader's steps, so it counts as cost.
        self.policy.note_cost(stalled + time.thread_time() - working, time.monotonic() - started)
        self._progress.count_checkpoint()
