"""Parquet. A variable is a column, or `column/member` of a struct. A column of lists has rows of different lengths."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import (
    TEXT,
    Options,
    Ragged,
    Reader,
    Region,
    Unsupported,
    Variable,
    as_text,
    needs_extra,
    plain,
    plain_dtype,
    time_unit,
)
from hpcdl.data.readers.truncation import tail_of
from hpcdl.errors import HpcdlError

with needs_extra("Parquet", "parquet"):
    import pyarrow as pa
    from pyarrow import compute, parquet

_VALUES_PER_BATCH = 1 << 18
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Parquet(Reader):
    """The reader of a Parquet file, which holds only a few batches of a column at a time."""

    kind, is_table = "Parquet", True

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._declared_text = options.table.text if options.table else []
        if tail_of(path, 4) != b"PAR1":
            raise HpcdlError("it is truncated: the footer that describes its columns is absent")
        # Without a buffer, Arrow reads a column of a row group whole, and that may be the whole file.
        self._file = parquet.ParquetFile(
            pa.OSFile(str(path)), buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self._leaves = {
            "/".join(steps): (steps, leaf) for each in self._file.schema_arrow for steps, leaf in _leaves(each)
        }

    def close(self) -> None:
        self._file.close(force=True)

    def names(self) -> Iterable[str]:
        return list(self._leaves)

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        if name and name not in self._leaves:
            return None
        stored = (self._leaves[name][1] if name else self._file.schema_arrow).metadata or {}
        return {as_text(key): as_text(value) for key, value in stored.items() if key != b"pandas"}

    def variable(self, name: str) -> Variable | None:
        if name not in self._leaves:
            return None
        (column, *members), _ = self._leaves[name]
        if len(self._file.schema_arrow.get_all_field_indices(column)) > 1:
            raise HpcdlError("several columns have this name")
        rows, cursor = self._file.metadata.num_rows, _Cursor(self._file, column)
        empty = pa.array([], self._file.schema_arrow.field(column).type)
        sizes = _item_sizes((batch for _, batch in cursor.batches(0)), members, empty)
        is_jagged, item = sizes[:1] == [-1], tuple(sizes[sizes[:1] == [-1] :])
        leaves = _flattened(empty, members)[1]
        if _is_binary(leaves.type) and name not in self._declared_text:
            raise Unsupported(
                "it holds raw bytes, which are neither numbers nor text; if they are text, list the column in "
                "'table.text', and otherwise decode them in a 'reader' function"
            )
        stored = _to_numpy(leaves).dtype
        dtype = TEXT if stored.kind == "O" else plain_dtype(stored)

        def read(region: Region) -> np.ndarray | Ragged:
            array = cursor.read(region[0].start, region[0].stop)
            block = _block(array, members, sizes, region[0].start)
            step = slice(None, None, region[0].step)
            return block[step] if isinstance(block, Ragged) else block[(step, *region[1:])]

        described = self.attributes(name) or {}
        units = time_unit(stored) or described.get("units", described.get("unit", ""))
        return Variable(
            (rows,) if is_jagged else (rows, *item), dtype, read, units=units, jagged=item if is_jagged else None
        )


class _Cursor:
    """Reads a column in batches. A row group can only be read from its start, so the place in it is kept."""

    def __init__(self, file: Any, column: str) -> None:
        self._file, self._column = file, column
        self._batches: Iterator[tuple[int, Any]] = iter(())
        self._held: list[tuple[int, Any]] = []

    def batches(self, row: int) -> Iterator[tuple[int, Any]]:
        """Yields batches with the numbers of their first rows, starting at the row group that holds `row`."""
        start = 0
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            at, start = start, start + group.num_rows
            if start <= max(row, at):
                continue
            widest = max(group.column(each).num_values for each in range(group.num_columns))
            size = max(1, _VALUES_PER_BATCH * group.num_rows // widest)
            try:
                for batch in self._file.iter_batches(size, [number], [self._column], use_threads=False):
                    yield at, batch.column(self._column)
                    at += len(batch)
            except (OSError, pa.ArrowInvalid) as error:
                raise HpcdlError(f"row group {number} is damaged: {' '.join(str(error).split())}") from None
            if at != start:
                raise HpcdlError(f"row group {number} is damaged: it lacks {start - at:,} of its rows")

    def read(self, start: int, stop: int) -> Any:
        if not self._held or not self._held[0][0] <= start <= self._end + _VALUES_PER_BATCH:
            self._batches, self._held = self.batches(start), []
        while not self._held or self._end < stop:
            self._held = [(at, batch) for at, batch in self._held if at + len(batch) > start] + [next(self._batches)]
        parts = [batch[max(0, start - at) : stop - at] for at, batch in self._held if at < stop]
        return pa.concat_arrays(parts)

    @property
    def _end(self) -> int:
        return self._held[-1][0] + len(self._held[-1][1])


def _leaves(field: Any) -> Iterator[tuple[list[str], Any]]:
    inner = field.type
    while isinstance(inner, _LISTS) and not pa.types.is_map(inner):
        inner = inner.value_type
    if pa.types.is_struct(inner):
        yield from (([field.name, *steps], leaf) for member in inner for steps, leaf in _leaves(member))
    else:
        yield [field.name], field


def _flattened(array: Any, members: list[str]) -> tuple[list[Any], Any]:
    """The lists on each level of nesting, outermost first, and the values in them all."""
    levels, left = [], iter(members)
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif pa.types.is_struct(array.type):
            array = compute.struct_field(array, [array.type.get_field_index(next(left))])
        elif isinstance(array.type, _LISTS) and not pa.types.is_map(array.type):
            levels.append(array)
            array = array.flatten()
        elif pa.types.is_nested(array.type):
            raise Unsupported(f"its type, {array.type}, is neither numbers nor text")
        else:
            return levels, array


def _item_sizes(batches: Iterable[Any], members: list[str], empty: Any) -> list[int]:
    """The length of the lists on each level, or -1 if the outermost vary. Inner ones must all be alike."""
    sizes = [getattr(level.type, "list_size", -1) for level in _flattened(empty, members)[0]]
    for batch in batches if -1 in sizes[1:] else ():
        if len((found := _flattened(batch, members))[1]):
            return [sizes[0], *(compute.max(level.value_lengths()).as_py() for level in found[0][1:])]
    return [*sizes[:1], *(max(0, size) for size in sizes[1:])]


def _block(array: Any, members: list[str], sizes: list[int], first_row: int) -> np.ndarray | Ragged:
    """Turns rows of a column into an array. A null list counts as missing values: as one, if lists differ in length."""
    levels, leaves = _flattened(array, members)
    values = plain(_to_numpy(leaves))
    if leaves.null_count and values.dtype.kind != "U":
        values = np.ma.array(values, mask=leaves.is_null().to_numpy(False))
    for level, size in zip(reversed(levels), reversed(sizes), strict=True):
        counts, absent = level.value_lengths().fill_null(0).to_numpy(), level.is_null().to_numpy(False)
        if size >= 0 and (odd := counts[~absent & (counts != size)]).size:
            raise Unsupported(
                f"among rows {first_row:,} to {first_row + len(array) - 1:,}, its inner lists have {size} and "
                f"{odd[0]} items; only the outermost may differ in length"
            )
        if absent.any():
            counts = np.where(absent, 1 if size < 0 else size, counts)
            filled = np.ma.array(np.zeros((counts.sum(), *values.shape[1:]), values.dtype), mask=True)
            filled[np.repeat(~absent, counts)] = values
            values = filled.filled("") if values.dtype.kind == "U" else filled
        if size < 0:
            return Ragged(values, counts.astype(np.int64))
        values = values.reshape(len(level), size, *values.shape[1:])
    return values


def _is_binary(kind: Any) -> bool:
    """Whether an Arrow type holds bytes that the file does not declare to be UTF-8."""
    return "binary" in str(kind.value_type if pa.types.is_dictionary(kind) else kind)


def _to_numpy(array: Any) -> np.ndarray:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        array = array.fill_null(pa.scalar(0).cast(array.type))  # or they would become floats
    if pa.types.is_time(array.type):
        return array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns")).to_numpy(False)
    return array.to_numpy(False)
