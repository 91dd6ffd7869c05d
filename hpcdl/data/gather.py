"""Gathers one field's samples from several shards, as they are stored."""

import math
from collections.abc import Iterable

import numpy as np

from hpcdl.data import buffers
from hpcdl.data.manifest import StoredField
from hpcdl.data.normalize import is_padding
from hpcdl.data.ragged import Ragged
from hpcdl.data.shards import OpenShard

Wanted = tuple[OpenShard, np.ndarray, np.ndarray]
"""A shard, the ascending numbers of samples in it, and their places in the batch."""


def gather(
    name: str, field: StoredField, wanted: Iterable[Wanted], count: int, *, with_padding: bool
) -> tuple[np.ndarray | Ragged, np.ndarray | None]:
    """Reads `count` samples of a field.

    Also returns the mask of their padding, if that is asked for and there is any.
    """
    dtype = np.dtype(field["dtype"]).newbyteorder("<")
    if field.get("ragged"):
        return _gather_ragged(name, field, dtype, wanted, count), None
    array = buffers.empty((count, *field["shape"]), dtype)
    padding = np.empty(array.shape, bool) if with_padding and "pad_axis" in field else None
    for shard, rows, slots in wanted:
        shard.read(name, rows, array, slots)
        if padding is not None:
            lengths = shard.table(f"lengths/{name}")[rows]
            padding[slots] = is_padding(lengths, (len(rows), *field["shape"]), 1 + field["pad_axis"])
    return array, padding


def _gather_ragged(name: str, field: StoredField, dtype: np.dtype, wanted: Iterable[Wanted], count: int) -> Ragged:
    row_bytes = math.prod(field["shape"][1:]) * dtype.itemsize
    samples: list[bytes | memoryview] = [b""] * count
    for shard, rows, slots in wanted:
        for slot, sample in zip(slots.tolist(), shard.read_ragged(name, rows, row_bytes, dtype.itemsize), strict=True):
            samples[slot] = sample
    values = np.frombuffer(bytearray().join(samples), dtype).reshape(-1, *field["shape"][1:])
    return Ragged(values, np.fromiter(map(len, samples), np.int64) // row_bytes, field.get("indexes"))
