"""The files that hold a checkpoint's arrays, end to end, little-endian and in C order.

A sharded array is cut along its first axis as `torch.chunk` does, and each rank's rows are in that rank's file.
"""

import errno
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcdl.faults import fault_point
from hpcdl.store.atomic import sync
from hpcdl.train import dtypes

Listing = dict[str, dict[str, Any]]
"""Each array's `dtype` and whole `shape`, and its `offset` unless it is sharded."""


def rows_of(rank: int, ranks: int, length: int) -> slice:
    """A rank's rows of a sharded array. The last ranks may have none."""
    most = -(-length // ranks)
    return slice(min(rank * most, length), min((rank + 1) * most, length))


@dataclass(frozen=True)
class OwnRows:
    """This rank's rows of a sharded array, which `np.asarray` gives."""

    shape: tuple[int, ...]
    """The shape of the whole array."""
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, whole: Any, rank: int, ranks: int) -> "OwnRows":
        """A rank's rows of a whole array. Of a `StoredArray`, only these rows are read."""
        return cls(whole.shape, lambda: whole[rows_of(rank, ranks, whole.shape[0])])

    def kept(self) -> "OwnRows":
        """These rows with the values that they have now, which later steps do not change."""
        values = self.read()
        return OwnRows(self.shape, lambda: values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.read()


@dataclass(frozen=True)
class StoredArray:
    """An array that is read when it is needed, and not kept: whole by `np.asarray`, or a slice of its rows."""

    files: Sequence[Path]
    offset: Callable[[int], int]
    """Gives the byte at which the array's rows begin in the file with this number."""
    dtype: np.dtype
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        length, *item = self.shape or (1,)
        start, stop, _ = rows.indices(length)
        width = math.prod(item) * self.dtype.itemsize
        raw, row = np.empty((stop - start) * width, np.uint8), start
        while row < stop:
            number = row // rows_of(0, len(self.files), length).stop
            held = rows_of(number, len(self.files), length)
            end = min(stop, held.stop)
            wanted = raw[(row - start) * width : (end - start) * width]
            with self.files[number].open("rb") as file:
                file.seek(self.offset(number) + (row - held.start) * width)
                if file.readinto(wanted.data) < wanted.size:
                    raise OSError(errno.EIO, "the file has become shorter", file.name)
            row = end
        return raw.view(self.dtype).reshape(stop - start, *item)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:].reshape(self.shape)


def write_arrays(path: Path, arrays: Iterable[tuple[str, Any]], **details: int) -> tuple[Listing, str]:
    """Writes arrays one at a time to a new file. Returns their listing and the file's checksum.

    `details` go to the fault point.
    """
    digest, listed = xxhash.xxh3_128(), {}
    with path.open("xb") as file:
        for name, value in arrays:
            array = np.asarray(value)
            place = {"shape": list(value.shape)} if isinstance(value, OwnRows) else {"offset": file.tell()}
            listed[name] = {"dtype": array.dtype.name, "shape": list(array.shape)} | place
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            digest.update(raw)
            file.write(raw)
            fault_point("checkpoint.arrays", **details)
    sync(path)
    return listed, digest.hexdigest()


def damage_of(path: Path, checksum: str) -> str | None:
    """Says what is wrong with a file of arrays, if anything."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
    except FileNotFoundError:
        return f"{path.name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return f"the disk cannot read {path.name}"
    return None if digest.hexdigest() == checksum else f"{path.name} does not match its checksum"


def stored_arrays(files: Sequence[Path], listed: Mapping[str, Mapping[str, Any]]) -> dict[str, StoredArray]:
    """The arrays of a listing: those of one file, or the sharded ones of a file for each rank."""
    entries = [(dtypes.dtype_named(entry["dtype"]), tuple(entry["shape"])) for entry in listed.values()]

    @cache
    def offsets(number: int) -> list[int]:
        if all("offset" in entry for entry in listed.values()):
            return [entry["offset"] for entry in listed.values()]
        sizes = (
            len(range(length)[rows_of(number, len(files), length)]) * math.prod(item) * dtype.itemsize
            for dtype, (length, *item) in entries
        )
        return [0, *accumulate(sizes)]

    def stored(index: int) -> StoredArray:
        return StoredArray(files, lambda number: offsets(number)[index], *entries[index])

    return {name: stored(index) for index, name in enumerate(listed)}
