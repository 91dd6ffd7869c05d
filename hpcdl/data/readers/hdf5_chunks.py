"""Reads a few rows of long HDF5 chunks without the rest of each chunk, where they are not compressed."""

import itertools
import math
import os
from dataclasses import replace
from functools import cache
from typing import Any

import h5py
import numpy as np

from hpcdl.data import buffers
from hpcdl.data.readers.base import Region, Variable, overlap, region_shape
from hpcdl.errors import HpcdlError

_SMALLEST_CHUNK = 64 << 10


def as_chunked(variable: Variable, dataset: h5py.Dataset, has_gaps: bool) -> Variable:
    """The variable with a `read` that takes only the wanted rows, or else with the chunks that must be read whole."""
    chunks, dtype = dataset.chunks, dataset.dtype
    row_bytes = math.prod(chunks[1:]) * dtype.itemsize
    is_plain = dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    is_raw = is_plain and not (has_gaps or dataset.id.get_create_plist().get_nfilters() or dataset.file.userblock_size)
    if not is_raw or len(chunks) < 2 or chunks[0] < 2 or chunks[0] * row_bytes < _SMALLEST_CHUNK:
        return replace(variable, chunks=chunks)

    @cache
    def offsets() -> dict[tuple[int, ...], int]:
        found: list[Any] = []
        dataset.id.chunk_iter(found.append)
        return {chunk.chunk_offset: chunk.byte_offset for chunk in found}

    def read(region: Region) -> np.ndarray:
        whole = tuple(slice(part.start, part.stop) for part in region)
        if math.prod(region_shape(whole)) > 8 * math.prod(region_shape(region)):
            return variable.read(region)
        block, descriptor = buffers.empty(region_shape(whole), variable.dtype), dataset.file.id.get_vfd_handle()
        rows = np.empty((min(chunks[0], len(block)), *chunks[1:]), dtype)
        along = (range(part.start // size * size, part.stop, size) for part, size in zip(whole, chunks, strict=True))
        for corner in itertools.product(*along):
            inside, outside = overlap(whole, corner, chunks)
            some = rows[: inside[0].stop - inside[0].start]
            if (
                os.preadv(descriptor, [some.view(np.uint8).data], offsets()[corner] + inside[0].start * row_bytes)
                < some.nbytes
            ):
                raise HpcdlError("it is truncated")
            block[outside] = some[(slice(None), *inside[1:])]
        return block[tuple(slice(None, None, part.step) for part in region)]

    return replace(variable, read=read, chunks=(1, *chunks[1:]))
