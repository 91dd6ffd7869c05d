"""One holder at a time on a shared file system, without locks.

The folder holds numbered files, and the highest is the lease. Taking it means creating the next number, which only
one process can. So a stale lease is never removed under a holder that has just replaced it.
"""

import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import create_record, read_record, temporary_beside
from hpcdl.store.process_id import ProcessName, is_alive, name_process

LIFETIME = 60.0
_RELEASED = 0


class LeaseBusy(HpcdlError):
    def __init__(self, folder: Path, holder: ProcessName | None) -> None:
        self.holder = f"process {holder['pid']} on {holder['host']}" if holder else "another process"
        super().__init__(f"gave up waiting for {folder}, which {self.holder} holds")


@contextmanager
def lease(folder: Path, wait: float, lifetime: float = LIFETIME) -> Iterator[None]:
    """Holds the lease in `folder` during the block. Raises LeaseBusy if another holds it for `wait` seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + wait
    while not isinstance(taken := _take(folder, lifetime), Path):
        if time.monotonic() >= deadline and (taken or wait):
            raise LeaseBusy(folder, taken)
        time.sleep(random.uniform(0.01, 0.05))
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(taken, released, lifetime / 6), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join(lifetime)
        with suppress(FileNotFoundError):
            os.utime(taken, (_RELEASED, _RELEASED))


def is_held(folder: Path) -> bool:
    return any(_holder(folder / str(newest), LIFETIME) for newest in _numbers(folder)[-1:])


def _numbers(folder: Path) -> list[int]:
    return sorted(int(name) for name in os.listdir(folder) if name.isdigit())


def _take(folder: Path, lifetime: float) -> Path | ProcessName | None:
    """Tries to take the lease. Returns our file, or else the holder, or None after a lost race."""
    newest = max(_numbers(folder), default=0)
    if newest and (holder := _holder(folder / str(newest), lifetime)):
        return holder
    ours = folder / str(newest + 1)
    if not create_record(ours, name_process(os.getpid()), durable=False):
        return None
    *older, highest = _numbers(folder)
    if highest != newest + 1:
        ours.unlink(missing_ok=True)
        return None
    for number in older:
        (folder / str(number)).unlink(missing_ok=True)
    return ours


def _holder(file: Path, lifetime: float) -> ProcessName | None:
    try:
        with file.open("rb") as opened:  # opening makes NFS fetch the time afresh
            renewed = os.fstat(opened.fileno()).st_mtime
        record = None if renewed == _RELEASED else read_record(file)
    except (FileNotFoundError, HpcdlError):
        return None
    if record is None:
        return None
    holder = ProcessName(host=record["host"], machine=record["machine"], pid=record["pid"], born=record["born"])
    return None if is_alive(holder) is False or _server_time(file) - renewed > lifetime else holder


def _server_time(beside: Path) -> float:
    probe = temporary_beside(beside)
    probe.touch()
    try:
        return probe.stat().st_mtime
    finally:
        probe.unlink()


def _renew(file: Path, released: threading.Event, period: float) -> None:
    while not released.wait(period):
        with suppress(OSError):
            os.utime(file)
