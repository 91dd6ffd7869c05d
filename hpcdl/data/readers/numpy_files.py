"""NumPy's .npy, whose one array is called `data`, and .npz. Pickled arrays are never loaded."""

import math
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from hpcdl.data.readers.base import Options, Reader, Region, Unsupported, Variable, member_of, members, region_shape
from hpcdl.errors import HpcdlError

_BYTES_PER_READ = 8 << 20


class _Array:
    """One array in a stream. It is read in pieces, so that the memory follows the block and not the file."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._transposed, self.dtype = header(stream)
        self._start = stream.tell()
        needed = self._start + math.prod(self.shape) * self.dtype.itemsize
        if size < needed and not self.dtype.hasobject:
            raise HpcdlError(f"it is truncated: its header describes {needed:,} bytes, and it has {size:,}")

    def variable(self, member: str) -> Variable | None:
        if self.dtype.hasobject:
            raise Unsupported(
                "it is a pickle, which could run any code; load it in a 'reader' function if you trust it"
            )
        return member_of(self.shape, self.dtype, self._read, member)

    def _read(self, region: Region) -> np.ndarray:
        order = slice(None, None, -1 if self._transposed else 1)
        out = np.empty(region_shape(region[order]) or 1, self.dtype)
        self._fill(out, self._start, self.shape[order] or (1,), region[order] or (slice(0, 1),))
        return (out.T if self._transposed else out).reshape(region_shape(region))

    def _fill(self, out: np.ndarray, offset: int, shape: tuple[int, ...], region: Region) -> None:
        rows, stride = range(shape[0])[region[0]], math.prod(shape[1:]) * self.dtype.itemsize
        if stride > _BYTES_PER_READ // 8 and len(shape) > 1:
            for number, row in enumerate(rows):
                self._fill(out[number], offset + row * stride, shape[1:], region[1:])
            return
        together = max(1, _BYTES_PER_READ // (stride * rows.step))
        for first in range(0, len(rows), together):
            some = rows[first : first + together]
            self._stream.seek(offset + some[0] * stride)
            span = some[-1] - some[0] + 1
            block = np.frombuffer(self._stream.read(span * stride), self.dtype).reshape(span, *shape[1:])
            out[first : first + together] = block[(slice(None, None, rows.step), *region[1:])]


class _Arrays(Reader):
    """What the readers of .npy and .npz share."""

    _openers: dict[str, Callable[[], _Array]]

    def names(self) -> Iterable[str]:
        return [name + member for name, opener in self._openers.items() for member in members(opener().dtype)]

    def variable(self, name: str) -> Variable | None:
        array = next((each for each in self._openers if f"{name}/".startswith(f"{each}/")), None)
        return None if array is None else self._openers[array]().variable(name.removeprefix(array))


class Npy(_Arrays):
    """The reader of a .npy file."""

    kind = "NumPy"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._stream = open(path, "rb")  # noqa: SIM115
        try:
            array = _Array(self._stream, path.stat().st_size)
        except BaseException:
            self.close()
            raise
        self._openers = {"data": lambda: array}

    def close(self) -> None:
        self._stream.close()


class Npz(_Arrays):
    """The reader of a .npz archive, compressed or not."""

    kind = "NumPy archive"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._archive = zipfile.ZipFile(path)
        self._streams: list[IO[bytes]] = []
        entries = [entry for entry in self._archive.infolist() if entry.filename.endswith(".npy")]
        self._openers = {entry.filename.removesuffix(".npy"): self._opener(entry) for entry in entries}

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
        self._archive.close()

    def _opener(self, entry: zipfile.ZipInfo) -> Callable[[], _Array]:
        def open_array() -> _Array:
            if entry.compress_type != zipfile.ZIP_STORED:
                self._streams.append(self._archive.open(entry))
                return _Array(self._streams[-1], entry.file_size)
            # zipfile would seek by reading everything on the way.
            self._streams.append(stream := open(self.content_path, "rb"))  # noqa: SIM115
            stream.seek(entry.header_offset + 26)
            stream.seek(int(np.frombuffer(stream.read(4), "<u2").sum()), 1)
            return _Array(stream, stream.tell() + entry.file_size)

        return open_array


def open_zip(path: Path, options: Options) -> Reader:
    if not zipfile.is_zipfile(path):
        raise HpcdlError("it is a truncated or damaged zip archive")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if {"zarr.json", ".zgroup", ".zarray"} & set(names):
        from hpcdl.data.readers.zarr_store import Zarr

        return Zarr(path, options)
    if not any(name.endswith(".npy") for name in names):
        if {"[Content_Types].xml", "mimetype"} & set(names):
            raise HpcdlError("it is a zip archive as office programs write them; save a spreadsheet as CSV")
        listed = ", ".join(names[:5]) + ", …" * (len(names) > 5)
        raise HpcdlError(f"it is a zip archive (of {listed or 'nothing'}), and must be unpacked first")
    return Npz(path, options)
