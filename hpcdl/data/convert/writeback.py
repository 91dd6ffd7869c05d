"""A file whose data is sent to the disk while it is still being written, so that its fsync is short."""

import ctypes
import io
from pathlib import Path
from typing import Any

_BYTES_PER_FLUSH = 4 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # only on Linux


class WritebackFile(io.BufferedRandom):
    """A new file that asks Linux to start the writeback after every few megabytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w+"))
        self._waiting = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._waiting += count
        if _sync_file_range and self._waiting >= _BYTES_PER_FLUSH:
            self._waiting = 0
            # Only a hint: a failure to write shows in the fsync.
            _sync_file_range(self.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
        return count
