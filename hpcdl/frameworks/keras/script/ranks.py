"""The ranks that run one script: how they stay at the same place in it, who speaks, and how they end."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from typing import NamedTuple, NoReturn

import xxhash

from hpcdl.frameworks.keras.script.task import EXIT_REFUSED
from hpcdl.train.failure import users_frames
from hpcdl.train.mpi_group import MpiGroup

_EXACT_IN_SUMS = 2**36
_WAIT_FOR_LEADER = 3.0
"""The seconds that other ranks wait before they report a failure. Most happen on all, and the leader's is enough."""


class Meeting(NamedTuple):
    """What the ranks learn when they meet."""

    alike: bool
    """Whether all ranks brought the same digest."""
    flagged: bool
    """Whether any rank raised the flag."""


class Ranks:
    """This rank's group. Only the leader's output is shown."""

    def __init__(self, group: MpiGroup) -> None:
        self.group = group
        self.leads, self.size = group.leads, group.size
        self.warnings: list[str] = []
        self._pid = os.getpid()
        self._stderr = os.fdopen(os.dup(2), "w", errors="backslashreplace")
        faulthandler.enable(self._stderr)
        if not self.leads:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)

    @property
    def can_meet(self) -> bool:
        """Whether this is the rank's main thread. Other threads and forked workers keep no order between the ranks."""
        return os.getpid() == self._pid and threading.current_thread() is threading.main_thread()

    def meet(self, place: str, digest: int = 0, *, flag: bool = False) -> Meeting:
        """A barrier that refuses the script unless all ranks are at the same `place`.

        Every exchange begins with one.
        """
        own = [xxhash.xxh3_64_intdigest(place.encode()) % _EXACT_IN_SUMS, digest % _EXACT_IN_SUMS, flag]
        places, digests, flags = self.group.sum(own)
        if places != own[0] * self.size:
            reached = self.group.all_gather(place)
            other = next(rank for rank, there in enumerate(reached) if there != reached[0])
            self.refuse(
                f"rank 0 came to {reached[0]}, but rank {other} to {reached[other]}. Every rank must take the same "
                "way through the script, so it must not branch on the clock, the host or the rank"
            )
        return Meeting(digests == own[1] * self.size, flags > 0)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            print(f"hpcdl: warning: {text}", file=sys.stderr)  # noqa: T201

    def refuse(self, reason: str) -> NoReturn:
        """Ends the process with an error about the script's line. An exception might be caught by the script."""
        frames = users_frames(traceback.extract_stack())
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else sys.argv[0]
        self.fail(f"error: {place} cannot run data-parallel: {reason}", EXIT_REFUSED)

    def fail(self, message: str, code: int) -> NoReturn:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            if not self.leads:
                time.sleep(_WAIT_FOR_LEADER)
            self._stderr.write(message and f"{message}\n")
            self._stderr.flush()
        finally:
            # An orderly exit would wait in MPI for ranks that are waiting for this one.
            os._exit(code)
