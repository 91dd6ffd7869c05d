"""Reads samples from a shard by the byte offsets in the manifest.

No HDF5 library is involved, so there are no locks, and nothing breaks across threads or a fork.
"""

import mmap
import os
import weakref
import zlib
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from hpcdl.data.manifest import Shard, StoredFile
from hpcdl.data.ragged import row_numbers
from hpcdl.errors import DAMAGED_COPY, HpcdlError

# Below this size a system call per sample costs more than the copy; above it, reading keeps the resident set small.
_MAPPED_BELOW = 32 << 10


def first_entries(runs: np.ndarray, samples: np.ndarray, period: int) -> np.ndarray:
    """Each sample's entry in a shared array. A run is its first sample, an entry, and where in a period it begins."""
    first, entry, phase = runs[0].tolist() if len(runs) == 1 else runs[runs[:, 0].searchsorted(samples, "right") - 1].T
    return entry + (samples + (phase - first)) % period if period else samples + (entry - first)


class OpenShard:
    """One shard, whose files are opened and mapped when they are first needed."""

    def __init__(self, folder: Path, shard: Shard, compression: str, staged_at: int | None = None) -> None:
        """`staged_at` is when a staged copy was last verified. Its files must not have been written to since."""
        self._staged_at = staged_at
        self._folder, self._shard, self._compression = folder, shard, compression
        self._path = folder / shard["path"]
        self._descriptor = -1

    def read(self, field: str, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> None:
        """Sets `out[slots]` to the field's samples at the ascending `rows`."""
        target, place = out.reshape(len(out), -1).view(np.uint8), self._shard["fields"][field]
        name, count = field, self._shard["samples"]
        if view := place.get("view"):
            name, place, count, window = view["array"], view["stored"], view["entries"], view["window"]
            rows = first_entries(self.table(f"runs/{name}"), rows, view["period"]) + view["first"]
            if view["step"] == 1 and "chunk" not in place:
                count -= window - 1  # a window lies in one piece, and overlaps the next
            else:
                rows = (rows[:, np.newaxis] + np.arange(window) * view["step"]).ravel()
                slots = (slots[:, np.newaxis] * window + np.arange(window)).ravel()
                order, target = np.argsort(rows), target.reshape(len(out) * window, -1)
                rows, slots = rows[order], slots[order]
        if "chunk" in place:
            self._read_chunks(name, place["chunk"], rows, target, slots, out.itemsize)
        elif (size := target.shape[1]) < _MAPPED_BELOW:
            record = np.dtype((np.void, size))
            stored = np.ndarray(count, record, self._map, place["offset"], (place["stride"],))
            target.view(record)[:, 0][slots] = stored[rows]
        else:
            for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
                self._read_into(target[slot], place["offset"] + row * place["stride"])
        if self._staged_at:
            self._check_unchanged(self._path, os.fstat(self._opened()))

    def row_offsets(self, field: str) -> np.ndarray:
        """The first row of each sample of a ragged field, and then the number of rows."""
        return np.ndarray(self._shard["samples"] + 1, "<i8", self._map, self._shard["fields"][field]["row_offsets"])

    def read_ragged(self, field: str, samples: np.ndarray, row_bytes: int, width: int) -> list[bytes | memoryview]:
        """The bytes of each of these samples. `width` is the size of one value."""
        place, offsets = self._shard["fields"][field], self.row_offsets(field)
        firsts, ends = offsets[samples], offsets[1:][samples]
        if "chunk" in place:
            rows = row_numbers(firsts, ends - firsts)
            order, unpacked = np.argsort(rows, kind="stable"), np.empty((len(rows), row_bytes), np.uint8)
            if len(rows):
                self._read_chunks(field, place["chunk"], rows[order], unpacked, order, width)
            data, cuts = unpacked.reshape(-1).data, np.cumsum((ends - firsts) * row_bytes).tolist()
            found: list[bytes | memoryview] = [data[start:stop] for start, stop in pairwise([0, *cuts])]
        else:
            # Copies, since a view would keep the shard open, and a batch may come from thousands of them.
            base, mapped = place.get("offset", 0), self._map
            found = [
                mapped[base + first * row_bytes : base + end * row_bytes]
                if (end - first) * row_bytes < _MAPPED_BELOW
                else self._read_bytes(base + first * row_bytes, (end - first) * row_bytes)
                for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)
            ]
        if self._staged_at:
            self._check_unchanged(self._path, os.fstat(self._opened()))
        return found

    def table(self, name: str) -> np.ndarray:
        table = self._shard["index"]["tables"][name]
        return np.ndarray(table["shape"], np.dtype(table["dtype"]).newbyteorder("<"), self._index, table["offset"])

    def _read_chunks(
        self, name: str, per_chunk: int, rows: np.ndarray, target: np.ndarray, slots: np.ndarray, width: int
    ) -> None:
        chunks = self.table(f"chunks/{name}")
        numbers, starts = np.unique(rows // per_chunk, return_index=True)
        for number, start, stop in zip(numbers, starts, [*starts[1:], len(rows)], strict=True):
            offset, size, skipped_filters = chunks[number].tolist()
            packed = np.empty(size, np.uint8)
            self._read_into(packed, offset)
            if per_chunk == 1 and stop - start == 1:
                self._unpack(packed, skipped_filters, target[slots[start]], width)
            else:
                chunk = np.empty((per_chunk, target.shape[1]), np.uint8)
                self._unpack(packed, skipped_filters, chunk.reshape(-1), width)
                target[slots[start:stop]] = chunk[rows[start:stop] % per_chunk]

    def _unpack(self, packed: np.ndarray, skipped_filters: int, out: np.ndarray, width: int) -> None:
        """Decompresses a chunk into `out`.

        `skipped_filters` marks those that HDF5 left out as they would not shrink it.
        """
        try:
            if self._compression == "gzip":
                shuffled = packed if skipped_filters & 2 else np.frombuffer(zlib.decompress(packed.data), np.uint8)
                for byte, plane in enumerate(shuffled.reshape(width, -1)):
                    out[byte::width] = plane
            elif skipped_filters:
                out[:] = packed
            else:
                from numcodecs import blosc

                if packed[4:8].view("<u4")[0] != len(out) or packed[12:16].view("<u4")[0] != len(packed):
                    raise ValueError("a chunk has the wrong size")
                blosc.decompress(packed, out)
        except (zlib.error, RuntimeError, ValueError) as error:
            raise self._damage(f"{self._path} is damaged: {error}") from None

    def _read_bytes(self, offset: int, size: int) -> memoryview:
        self._read_into(buffer := np.empty(size, np.uint8), offset)
        return buffer.data

    def _read_into(self, buffer: np.ndarray, offset: int) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(self._opened(), [buffer[done:].data], offset + done)
            except OSError as error:
                raise self._damage(f"{self._path} cannot be read: {error.strerror}") from None
            if not count:
                raise self._damage(f"{self._path} was cut short while it was being read")
            done += count

    def _opened(self) -> int:
        if self._descriptor < 0:
            descriptor = self._open(self._shard)
            # Unlike __del__, this needs no module that the interpreter may have cleared as it exits.
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._descriptor = descriptor
        return self._descriptor

    def _check_unchanged(self, path: Path, status: os.stat_result) -> None:
        if self._staged_at and status.st_mtime_ns > self._staged_at:
            raise self._damage(f"{path} was written to")

    def _damage(self, problem: str) -> HpcdlError:
        return HpcdlError(f"{DAMAGED_COPY}: {problem}" if self._staged_at else problem)

    @cached_property
    def _map(self) -> mmap.mmap:
        return self._map_file(self._shard)

    @cached_property
    def _index(self) -> mmap.mmap:
        return self._map_file(self._shard["index"])

    def _map_file(self, file: StoredFile) -> mmap.mmap:
        descriptor = self._open(file)
        try:
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)

    def _open(self, file: StoredFile) -> int:
        path = self._folder / file["path"]
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._damage(f"{path} cannot be read: {error.strerror}") from None
        try:
            if (status := os.fstat(descriptor)).st_size != file["bytes"]:
                raise self._damage(f"{path} is damaged: it has {status.st_size:,} bytes instead of {file['bytes']:,}")
            self._check_unchanged(path, status)
        except HpcdlError:
            os.close(descriptor)
            raise
        return descriptor
