"""The ranks of a staging: they fail together, with one message, and none waits for ever."""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpcdl.errors import HpcdlError

FAILED, DOES_NOT_FIT = 1, 73
SHARED_OUT = ", each with its own part,"
"""The words by which a staging's summary says that no node has the whole dataset."""
_TIMEOUT = 600.0
_SLOWEST_BYTES_PER_SECOND = 10e6


class DoesNotFit(HpcdlError):
    """The data is too large for the nodes."""


class StagingStopped(Exception):
    """The failure of a staging, which is raised on all ranks at once. Only one of them has the message."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code

    def report(self) -> int:
        """Prints the message, and returns this rank's exit code."""
        if not str(self):
            return 0  # or the launcher would end the rank that has the message
        sys.stderr.write(f"{self}\n")
        return self.code


class Nodes:
    """The collectives among a staging's ranks, and the thread that ends a rank when its deadline has passed."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size
        self._timeout = float(os.environ.get("HPCDL_STAGE_TIMEOUT", _TIMEOUT))
        self._world: Any = None
        self.set_deadline("starting MPI")
        threading.Thread(target=self._watch, daemon=True).start()
        if size == 1:
            return
        try:
            from mpi4py import MPI
        except ModuleNotFoundError:
            self.size = 1  # without mpi4py, each node reads the whole source by itself
            return
        except (ImportError, RuntimeError) as error:
            raise StagingStopped(f"staging cannot load MPI: {' '.join(str(error).split())}", FAILED) from None
        self._world, self._or, self.rank = MPI.COMM_WORLD, MPI.BOR, MPI.COMM_WORLD.rank
        if self._world.size != size:
            problem = f"staging was started on {size} nodes, but MPI joined {self._world.size}"
            raise StagingStopped(
                f"{problem}: the launcher does not belong to the MPI library that mpi4py loaded", FAILED
            )

    def set_deadline(self, what: str, size: int = 0, files: int = 0) -> None:
        """Sets the deadline for what comes next."""
        self._awaited = (what, time.monotonic(), self._timeout + size / _SLOWEST_BYTES_PER_SECOND + files / 100)

    def _watch(self) -> None:
        while time.monotonic() - (awaited := self._awaited)[1] < awaited[2]:
            time.sleep(0.25)
        what, _, limit = awaited
        sys.stderr.write(f"staging gave up after {limit:.0f} s of {what}: a node or a file system does not answer\n")
        sys.stderr.flush()
        os._exit(FAILED)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block after which all ranks stop if it has failed on any. It must not communicate."""
        problem = None
        try:
            yield
        except Exception as error:
            full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            text = str(error) if isinstance(error, HpcdlError | OSError) else f"{type(error).__name__}: {error}"
            place = "" if isinstance(error, DoesNotFit) else f"staging failed on {socket.gethostname()}: "
            problem = (place + text, DOES_NOT_FIT if full or isinstance(error, DoesNotFit) else FAILED)
        if self.all_reduce_or(bytes([problem is not None]))[0]:
            message, code = next(filter(None, self.all_gather(problem)))
            raise StagingStopped(message if self.rank == 0 else "", code)

    def all_reduce_or(self, flags: bytes) -> bytes:
        if not self._world:
            return flags
        result = bytearray(len(flags))
        request, pause = self._world.Iallreduce(flags, result, self._or), 1e-5
        # Ranks wait here for the slowest disk, and a blocking call would spin all that while.
        while not request.Test():
            time.sleep(pause := min(1.2 * pause, 0.01))
        return bytes(result)

    def all_gather(self, value: Any) -> list[Any]:
        return self._world.allgather(value) if self._world else [value]

    def broadcast_object(self, value: Any) -> Any:
        return self._world.bcast(value) if self._world else value

    def broadcast(self, buffers: Mapping[int, memoryview]) -> None:
        """Fills each buffer from the rank that is its key."""
        if self._world:
            for request in [self._world.Ibcast(buffer, root) for root, buffer in buffers.items()]:
                request.Wait()
