"""A block of one field's samples, and what is done to it: filling, padding, tiling, windowing and casting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hpcdl.data.ragged import Ragged
from hpcdl.spec.field import FieldSpec

Flag = tuple[Literal["missing", "overflow", "cut"], str]
"""What has happened to a sample, and the name of the field in which it did."""
Box = tuple[range, ...]
"""A block of tiles, given by their range on each axis of the mesh of tiles."""


@dataclass(frozen=True)
class Block:
    """Samples of one field. Every array starts with the axes (rows, tiles); a field that is not tiled has one tile."""

    data: np.ndarray
    """The samples' values. Samples of different lengths are held as objects."""
    flags: dict[Flag, np.ndarray] = field(default_factory=dict)
    """For each flag and sample: 0, or one more than the row where it arose. Only a kept sample makes it an error."""
    lengths: np.ndarray | None = None
    """The samples' lengths before padding.

    It has the axes of `data`, with length 1 on the padded one and wherever it does not vary.
    """

    def flagged(self, flag: Flag, mask: np.ndarray | None, rows: range) -> "Block":
        """This block with a flag set wherever `mask` marks a value or a whole sample."""
        if mask is None or not mask.any():
            return self
        samples = mask.reshape(*mask.shape[:2], -1).any(axis=2)
        places = samples * (np.arange(rows.start, rows.stop)[:, np.newaxis] + 1)
        return replace(self, flags=merge_flags([self.flags, {flag: places}]))

    def rejected(self) -> np.ndarray:
        """A mask of the samples that will be dropped or refused."""
        result = np.zeros(self.data.shape[:2], bool)
        for (kind, _), places in self.flags.items():
            if kind != "cut":
                result |= places > 0
        return result


def merge_flags(many: Sequence[dict[Flag, np.ndarray]]) -> dict[Flag, np.ndarray]:
    merged: dict[Flag, np.ndarray] = {}
    for flags in many:
        for flag, places in flags.items():
            merged[flag] = np.maximum(merged[flag], places) if flag in merged else places
    return merged


def join_rows(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    flags = {
        flag: np.concatenate([np.broadcast_to(block.flags.get(flag, 0), block.data.shape[:2]) for block in blocks])
        for flag in dict.fromkeys(flag for block in blocks for flag in block.flags)
    }
    lengths = [block.lengths for block in blocks if block.lengths is not None]
    return Block(np.concatenate([block.data for block in blocks]), flags, np.concatenate(lengths) if lengths else None)


def broadcast(block: Block, rows: int, tiles: int) -> Block:
    """Repeats a single row or tile, without a copy."""

    def repeated(array: np.ndarray) -> np.ndarray:
        return array if array.shape[:2] == (rows, tiles) else np.broadcast_to(array, (rows, tiles, *array.shape[2:]))

    flags = {flag: repeated(places) for flag, places in block.flags.items()}
    return Block(repeated(block.data), flags, None if block.lengths is None else repeated(block.lengths))


def stack(blocks: Sequence[Block]) -> Block:
    size = [max(block.data.shape[axis] for block in blocks) for axis in (0, 1)]
    blocks = [broadcast(block, *size) for block in blocks]
    data, lengths = np.stack([block.data for block in blocks], axis=-1), None
    if any(block.lengths is not None for block in blocks):
        each = [np.array(np.iinfo(np.int32).max) if block.lengths is None else block.lengths for block in blocks]
        lengths = np.stack(np.broadcast_arrays(*each), axis=-1)
    return Block(data, merge_flags([block.flags for block in blocks]), lengths)


def fill_value(spec: FieldSpec) -> float:
    """The number that is stored for a missing value."""
    return math.nan if isinstance(spec.missing, str) else spec.missing


def handle_missing(array: np.ndarray, spec: FieldSpec, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """Casts an array, and fills in its missing values if the field says with what.

    Returns the array, and the mask of the missing values if they are to be dropped or refused.
    """
    mask = np.ma.getmaskarray(array) if type(array) is not np.ndarray else None
    data = np.asarray(array)
    if data.dtype.kind == "U":
        data = data if mask is None else np.where(mask, "", data)
        return data, (data == "") if isinstance(spec.missing, str) else None
    data = data.astype(dtype, copy=False)
    if dtype.kind == "f" and not (finite := np.isfinite(data)).all():
        mask = ~finite if mask is None else mask | ~finite
    if mask is None or not mask.any():
        return data, None
    if spec.missing in ("error", "drop"):
        return np.where(mask, dtype.type(np.nan), data) if dtype.kind == "f" else data, mask
    return np.where(mask, dtype.type(fill_value(spec)), data), None


def rows_with(mask: np.ndarray | None, counts: np.ndarray) -> np.ndarray | None:
    """Turns a mask over the values of ragged samples into one over the samples."""
    if mask is None:
        return None
    before = np.concatenate([[0], np.cumsum(mask.any(axis=tuple(range(1, mask.ndim))))])
    return before[np.cumsum(counts)] > before[np.cumsum(counts) - counts]


def as_ragged(data: np.ndarray) -> Ragged:
    """The samples of a block's data, one after another."""
    if data.dtype == object:
        return Ragged.of(list(data.ravel()))
    samples = math.prod(data.shape[:2])
    return Ragged(data.reshape(samples * data.shape[2], *data.shape[3:]), np.full(samples, data.shape[2]))


def as_objects(ragged: Ragged, tiles: int = 1) -> np.ndarray:
    return np.fromiter(ragged, object, len(ragged)).reshape(-1, tiles)


def by_value(
    data: np.ndarray, change: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Applies a function that gives new values and a mask. For ragged data, the resulting mask marks whole samples."""
    if data.dtype != object:
        return change(data)
    ragged = as_ragged(data)
    values, mask = change(ragged.values)
    mask = rows_with(mask, ragged.counts)
    return as_objects(ragged.with_values(values), data.shape[1]), None if mask is None else mask.reshape(data.shape)


def pad(ragged: Ragged, length: int, tiles: int = 1) -> tuple[Block, np.ndarray]:
    """Pads or truncates samples to one length. Returns their block, and a mask of those that were truncated."""
    counts, item = ragged.counts, ragged.values.shape[1:]
    data = np.zeros((len(counts), length, *item), ragged.values.dtype)
    samples, places = np.nonzero(np.arange(length) < counts[:, np.newaxis])
    data[samples, places] = ragged.values[(np.cumsum(counts) - counts)[samples] + places]
    lengths = np.minimum(counts, length).reshape(-1, tiles, 1, *[1] * len(item))
    return Block(data.reshape(-1, tiles, length, *item), {}, lengths), (counts > length).reshape(-1, tiles)


def split_tiles(array: np.ndarray, tile: Sequence[int]) -> np.ndarray:
    """Reshapes (rows, *sample) to (rows, tiles, *tile), with the tiles in C order."""
    if not tile:
        return array[:, np.newaxis]
    rest, axes = array.shape[1 + len(tile) :], range(1, 1 + 2 * len(tile))
    pairs = [size for whole, part in zip(array.shape[1:], tile, strict=False) for size in (whole // part, part)]
    split = array.reshape(len(array), *pairs, *rest)
    order = (0, *axes[::2], *axes[1::2], *range(axes.stop, split.ndim))
    return split.transpose(order).reshape(len(array), -1, *tile, *rest)


def window(block: Block, size: int) -> Block:
    def sliding(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.lib.stride_tricks.sliding_window_view(array, size, axis=0), -1, 2)

    flags = {flag: sliding(places).max(axis=2) for flag, places in block.flags.items()}
    return Block(sliding(block.data), flags, None if block.lengths is None else sliding(block.lengths))


def cast(data: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """Casts an array, and returns a mask of the values that the type cannot hold. Only a float type may round."""
    with np.errstate(all="ignore"):
        result = data.astype(dtype, copy=False)
    if np.can_cast(data.dtype, dtype):
        return result, None
    return result, np.isfinite(data) & ~np.isfinite(result) if dtype.kind == "f" else result != data


def boxes(samples: range, mesh: tuple[int, ...], most: int) -> Iterator[tuple[range, Box]]:
    """Covers a range of samples with boxes of at most `most` samples, each given as its rows and its tiles.

    Samples are numbered by row and then by tile.
    """
    strides = [math.prod(mesh[axis:]) for axis in range(len(mesh) + 1)]
    start = samples.start
    while start < samples.stop:
        room = min(most, samples.stop - start)
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= room)
        place = [start // strides[0], *(start // stride % size for stride, size in zip(strides[1:], mesh, strict=True))]
        count = min(room // strides[axis], mesh[axis - 1] - place[axis]) if axis else room // strides[0]
        ranges = [range(at, at + 1) for at in place[:axis]] + [range(place[axis], place[axis] + count)]
        yield ranges[0], (*ranges[1:], *map(range, mesh[axis:]))
        start += count * strides[axis]
