"""Unpacks sources whose chunks run along the samples, so that each chunk is read once and not once for every shard.

A worker reads a slab of whole chunks and writes it to a scratch file with the samples first. Any rows of a slab then
lie in one stretch of that file.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpcdl.data.readers.base import Region, Variable, overlap, region_shape
from hpcdl.errors import HpcdlError

_SLAB_BYTES = 16 << 20
# Workers on different nodes never write to the same page.
_ALIGNMENT = 64 << 10

Corner = tuple[int, ...]


@dataclass(frozen=True)
class Rechunked:
    """The scratch copy of one source of one input, after slicing and with the samples on the first axis."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    slab: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, shape: Sequence[int], dtype: np.dtype, chunks: Sequence[int]) -> "Rechunked":
        slab = [min(size, chunk) for size, chunk in zip(shape, chunks, strict=True)]
        for axis in reversed(range(1, len(shape))):
            fitting = max(1, _SLAB_BYTES // (math.prod(slab) * dtype.itemsize))
            slab[axis] = min(shape[axis], slab[axis] * fitting)
        return cls(path, tuple(shape), dtype, tuple(slab))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def corners(self, region: Region = ()) -> Iterator[Corner]:
        """The first indices of the slabs that a region touches, or of all slabs."""
        region = region or tuple(slice(0, size) for size in self.shape)
        along = (
            range(part.start // size * size, part.stop, size) for part, size in zip(region, self.slab, strict=True)
        )
        return itertools.product(*along)

    def region(self, corner: Corner) -> Region:
        ends = (min(at + step, size) for at, step, size in zip(corner, self.slab, self.shape, strict=True))
        return tuple(map(slice, corner, ends))

    def write(self, corner: Corner, values: np.ndarray) -> None:
        """Writes the slab at `corner`. Integers are followed by the mask of the missing ones."""
        planes = [np.ma.filled(values, np.nan)] if self.dtype.kind == "f" else [values, np.ma.getmaskarray(values)]
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._offset(corner))
            for plane, dtype in zip(planes, (self.dtype, np.dtype(bool)), strict=False):
                file.write(np.ascontiguousarray(plane, dtype).data)

    def variable(self) -> Variable:
        return Variable(self.shape, self.dtype, self._read)

    def _offset(self, corner: Corner) -> int:
        counts = [-(-size // step) for size, step in zip(self.shape, self.slab, strict=True)]
        number = int(np.ravel_multi_index([at // step for at, step in zip(corner, self.slab, strict=True)], counts))
        size = math.prod(self.slab) * (self.dtype.itemsize + (self.dtype.kind != "f"))
        return number * (size + -size % _ALIGNMENT)

    def _read(self, region: Region) -> np.ndarray:
        dtypes = [self.dtype] if self.dtype.kind == "f" else [self.dtype, np.dtype(bool)]
        planes = [np.empty(region_shape(region), dtype) for dtype in dtypes]
        with open(self.path, "rb") as file:
            for corner in self.corners(region):
                shape, offset = region_shape(self.region(corner)), self._offset(corner)
                inside, outside = overlap(region, corner, shape)
                for plane in planes:
                    rows = np.empty((inside[0].stop - inside[0].start, *shape[1:]), plane.dtype)
                    file.seek(offset + inside[0].start * rows[0].nbytes)
                    if file.readinto(rows.data) != rows.nbytes:
                        raise HpcdlError(f"{self.path} was cut short while it was in use; run again")
                    plane[outside] = rows[(slice(None), *inside[1:])]
                    offset += math.prod(shape) * plane.itemsize
        return np.ma.array(planes[0], mask=planes[1]) if len(planes) > 1 and planes[1].any() else planes[0]
