"""Disk space that a job holds in the run directory, so that it can still write its result when the disk is full."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcdl.steps.job import StepFailed

_BYTES = 256 << 10


@contextmanager
def disk_reserve(path: Path) -> Iterator[None]:
    try:
        path.write_bytes(os.urandom(_BYTES))  # random, for file systems that compress
        yield
    except StepFailed as failure:
        # A command cannot complain of a full disk in a log on that disk.
        if failure.cause in ("error", "exception", "crash") and _is_full(path):
            failure.cause, failure.final = "disk_full", True
            failure.with_message(f"the run directory's disk or quota is full; {failure}")
        raise
    finally:
        path.unlink(missing_ok=True)


def _is_full(path: Path) -> bool:
    try:
        with path.open("ab") as file:
            file.write(os.urandom(_BYTES // 4))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False
