"""Delimited text. One scan finds the columns' types and where stretches of rows begin; blocks are parsed on demand."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import TEXT, Coordinate, Options, Reader, Region, Variable
from hpcdl.data.readers.text_cells import Spelling
from hpcdl.data.readers.text_dialect import Dialect, sniff
from hpcdl.data.readers.text_scan import describe_odd_cell, rows_of, scan
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.convert import Table

ALL_COLUMNS = "columns"
# The fields of a block are read one after another, so all its stretches must stay at hand.
_CACHED_STRETCHES = 80


class Text(Reader):
    """The reader of a text table. Each column is a variable, and `columns` is all of them as a matrix."""

    is_table = True

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._table, self._notes = options.table or Table(), options.notes
        if "dialect" not in self._notes:
            self._notes["dialect"] = asdict(sniff(path, self._table))
        self._dialect = dialect = Dialect(**self._notes["dialect"])
        self._spelling = Spelling(dialect.decimal, dialect.grouping, self._table.na)
        self._parsed = lru_cache(_CACHED_STRETCHES)(self._parse)
        for name in self._table.text:
            if name not in dialect.names:
                raise HpcdlError(f"'table.text' names '{name}', which is no column{suggest(name, dialect.names)}")
        if "stretches" not in self._notes:
            try:
                self._notes.update(scan(path, dialect, self._spelling, self._table.text), wanted={})
            except UnicodeDecodeError as error:
                raise HpcdlError(
                    f"it is not all {error.encoding}; name its codec in 'table: {{encoding: …}}'"
                ) from None
        self._starts = [0, *itertools.accumulate(stretch[2] for stretch in self._notes["stretches"])]
        separator = {"\t": "tabs", " ": "blanks", "\x1f": "nothing"}.get(dialect.separator, f"'{dialect.separator}'")
        self.kind = f"text, separated by {separator}{', with decimal commas' * (dialect.decimal == ',')}"

    def close(self) -> None:
        self._parsed.cache_clear()

    def names(self) -> Iterable[str]:
        return list(dict.fromkeys(self._dialect.names))

    def variable(self, name: str) -> Variable | None:
        names, rows = self._dialect.names, self._starts[-1]
        if name == ALL_COLUMNS and name not in names:
            header = Coordinate("column", (1,), np.array(names), role="column", is_dimension=True)
            many = Variable((rows, len(names)), np.dtype(np.float64), self._read_many, coordinates=(header,))
            return replace(many, column_units=tuple(self._dialect.units or [""] * len(names)))
        if names.count(name) != 1:
            if name in names:
                raise HpcdlError(f"{names.count(name)} columns have this name")
            return None
        at = names.index(name)
        units = self._dialect.units[at] if self._dialect.units else ""
        return Variable((rows,), self._want(at), lambda region: self._read(at, region[0]), units=units)

    def _want(self, at: int) -> np.dtype:
        """Adds a column to those that are parsed together, and returns its type."""
        if problem := self._notes["problems"][at]:
            raise HpcdlError(problem)
        self._notes["wanted"][str(at)] = True
        return np.dtype(self._notes["types"][at])

    def _read(self, at: int, rows: slice) -> np.ndarray:
        first, last = (bisect.bisect_right(self._starts, row) - 1 for row in (rows.start, rows.stop - 1))
        wanted = tuple(map(int, self._notes["wanted"]))
        parts = [self._parsed(number, wanted)[at] for number in range(first, last + 1)]
        join: Any = np.ma.concatenate if any(type(part) is not np.ndarray for part in parts) else np.concatenate
        return join(parts)[rows.start - self._starts[first] : rows.stop - self._starts[first] : rows.step]

    def _read_many(self, region: Region) -> np.ndarray:
        columns = range(len(self._dialect.names))[region[1]]
        if texts := [self._dialect.names[at] for at in columns if self._want(at) == TEXT]:
            raise HpcdlError(f"the column '{texts[0]}' holds text; leave it out of the slice")
        each = [np.ma.filled(self._read(at, region[0]).astype(float, copy=False), np.nan) for at in columns]
        return np.stack(each, axis=1)

    def _parse(self, number: int, wanted: tuple[int, ...]) -> dict[int, np.ndarray]:
        start, size, count, line, is_plain = self._notes["stretches"][number]
        with open(self.content_path, encoding=self._dialect.encoding, newline="") as file:
            file.seek(start)
            text = file.read(size)
        dtypes = {at: np.dtype(self._notes["types"][at]) for at in wanted}
        found: Any = None
        if is_plain:
            from hpcdl.data.readers.text_arrow import parse_plain

            found = parse_plain(text, self._dialect, self._spelling, {at: each.kind for at, each in dtypes.items()})
        rows = [] if found else rows_of(text, self._dialect, line)[0]
        if not found:
            found = {at: [cells[at] for _, cells in rows] for at in wanted}
        columns = {}
        for at, dtype in dtypes.items():
            array = found[at]
            if isinstance(array, list):
                array = self._texts(array) if dtype == TEXT else self._spelling.numbers(array)
            for place, cells in rows if array is None else ():
                if not self._spelling.is_number(cells[at].strip()):
                    raise HpcdlError(describe_odd_cell(place, cells[at].strip()))
            if array is None or len(array) != count:
                raise HpcdlError("it changed while it was being converted")
            columns[at] = array if dtype == TEXT else array.astype(dtype, copy=False)
        return columns

    def _texts(self, cells: Sequence[str]) -> np.ndarray:
        tidy = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in set(cells)}
        tidy = {cell: "" if text in self._spelling.missing_texts else text for cell, text in tidy.items()}
        return np.array([tidy[cell] for cell in cells], TEXT)
