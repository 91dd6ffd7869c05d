"""Shares a script's batches: every rank draws the whole batch from the script's data, and keeps its part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from hpcdl.frameworks.keras.backend import keras, tf
from hpcdl.frameworks.keras.script.ranks import Ranks


@dataclass(frozen=True)
class ScriptShare:
    """One rank's part of a batch."""

    data: Any
    rows: int
    """Its samples. With 0, `data` holds one that counts for nothing, because each rank must go through the step."""
    total: int


class ScriptBatch:
    """A whole batch, which can be cut along the first axis of its arrays."""

    def __init__(self, data: Any, ranks: Ranks) -> None:
        self._data = data
        lengths = {_length(part) for part in tf.nest.flatten(data) if _has_samples(part)}
        if len(lengths) != 1 or 0 in lengths:
            ranks.refuse(
                "a batch is shared along the first axis of its arrays, which must be equally long, "
                f"but their lengths are {sorted(lengths)}"
            )
        (self.rows,) = lengths

    def share(self, start: int, stop: int, total: int) -> ScriptShare:
        cut = (start, stop) if stop > start else (0, 1)
        data = tf.nest.map_structure(lambda part: _cut(part, *cut) if _has_samples(part) else part, self._data)
        return ScriptShare(data, stop - start, total)


def draw(iterator: Iterator[Any]) -> Any:
    """The iterator's next batch as tensors, or None at its end."""
    try:
        return keras.tree.map_structure(_as_tensor, next(iterator))
    except (StopIteration, tf.errors.OutOfRangeError):
        return None


def digest(data: Any) -> int:
    hashed = xxhash.xxh3_64()
    for tensor in tf.nest.flatten(data, expand_composites=True):
        if tensor is not None:
            array = np.asarray(memoryview(tensor) if tensor.dtype == tf.float32 and tensor.shape.rank else tensor)
            hashed.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.ravel().view(np.uint8).data)
    return hashed.intdigest()


def _as_tensor(part: Any) -> Any:
    if part is None or isinstance(part, tf.experimental.Optional):
        return None
    return part if tf.is_tensor(part) else tf.convert_to_tensor(part)


def _has_samples(part: Any) -> bool:
    return part is not None and part.shape.rank != 0


def _length(part: Any) -> int:
    return int(part.nrows() if isinstance(part, tf.RaggedTensor) else part.shape[0])


def _cut(part: Any, start: int, stop: int) -> Any:
    if isinstance(part, tf.RaggedTensor):
        return part[start:stop]
    others = part.shape.rank - 1
    if isinstance(part, tf.SparseTensor):
        return tf.sparse.slice(part, [start, *[0] * others], [stop - start, *part.shape[1:]])
    return tf.raw_ops.Slice(input=part, begin=[start, *[0] * others], size=[stop - start, *[-1] * others])
