"""Delimited text. One scan finds the columns' types and where stretches of rows begin; blocks are parsed on demand."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import TEXT, Coordinate, Options, Reader, Region, Variable
from hpcdl.data.readers.cells import Spelling, decimal_marks, looks_numeric
from hpcdl.data.readers.dialect import Dialect, Row, data_rows, sniff, split_lines
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.convert import Table

ALL_COLUMNS = "columns"
_CELLS_PER_STRETCH, _ROWS_PER_STRETCH = 1 << 18, 1 << 12
_CACHED_ROWS = 1 << 17
_MOST_MARKERS = 3  # so few different words among numbers, however frequent, probably stand for missing ones
_SUMMARY = re.compile(r"(?i)(grand )?(total|sum|summe|gesamt|mean|average)s?:?")


class Text(Reader):
    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._table, self._notes = options.table or Table(), options.notes
        if "dialect" not in self._notes:
            self._notes["dialect"] = asdict(sniff(path, self._table))
        self._dialect = dialect = Dialect(**self._notes["dialect"])
        self._spelling = Spelling(dialect.decimal, dialect.grouping, self._table.na)
        self._stretch = max(1, min(_ROWS_PER_STRETCH, _CELLS_PER_STRETCH // len(dialect.names)))
        self._parsed = lru_cache(_CACHED_ROWS // self._stretch)(self._parse)
        for name in self._table.text:
            if name not in dialect.names:
                raise HpcdlError(f"'table.text' names '{name}', which is no column{suggest(name, dialect.names)}")
        if "rows" not in self._notes:
            self._scan()
        separator = {"\t": "tabs", " ": "blanks", "\x1f": "nothing"}.get(dialect.separator, f"'{dialect.separator}'")
        self.kind = f"text, separated by {separator}{', with decimal commas' * (dialect.decimal == ',')}"

    def close(self) -> None:
        self._parsed.cache_clear()

    def names(self) -> Iterable[str]:
        return list(dict.fromkeys(self._dialect.names))

    def variable(self, name: str) -> Variable | None:
        names, rows = self._dialect.names, self._notes["rows"]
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
        """Columns that have been asked for are parsed together."""
        if problem := self._notes["problems"][at]:
            raise HpcdlError(problem)
        self._notes["wanted"][str(at)] = True
        return np.dtype(self._notes["types"][at])

    def _read(self, at: int, rows: slice) -> np.ndarray:
        first, last = rows.start // self._stretch, (rows.stop - 1) // self._stretch
        wanted = tuple(map(int, self._notes["wanted"]))
        parts = [self._parsed(number, wanted)[at] for number in range(first, last + 1)]
        join: Any = np.ma.concatenate if any(type(part) is not np.ndarray for part in parts) else np.concatenate
        return join(parts)[rows.start - first * self._stretch : rows.stop - first * self._stretch : rows.step]

    def _read_many(self, region: Region) -> np.ndarray:
        columns = range(len(self._dialect.names))[region[1]]
        if texts := [self._dialect.names[at] for at in columns if self._want(at) == TEXT]:
            raise HpcdlError(f"the column '{texts[0]}' holds text; leave it out of the slice")
        return np.stack([np.ma.filled(self._read(at, region[0]).astype(float), np.nan) for at in columns], axis=1)

    def _parse(self, number: int, wanted: tuple[int, ...]) -> dict[int, np.ndarray]:
        with open(self.path, encoding=self._dialect.encoding, newline="") as file:
            file.seek(self._notes["starts"][number])
            reader = split_lines(file, self._dialect.separator, self._dialect.comments)
            rows = [cells for _, cells in itertools.islice(data_rows(reader, self._dialect, 0), self._stretch)]
        columns = {}
        for at in wanted:
            cells, dtype = [row[at] for row in rows], np.dtype(self._notes["types"][at])
            array = self._texts(cells) if dtype == TEXT else self._spelling.numbers(cells)
            if array is None or len(array) != min(self._stretch, self._notes["rows"] - number * self._stretch):
                raise HpcdlError("it changed while it was being converted")
            columns[at] = array if dtype == TEXT else array.astype(dtype)
        return columns

    def _texts(self, cells: Sequence[str]) -> np.ndarray:
        tidy = {cell: unicodedata.normalize("NFC", " ".join(cell.split())) for cell in set(cells)}
        tidy = {cell: "" if text in self._spelling.missing_texts else text for cell, text in tidy.items()}
        return np.array([tidy[cell] for cell in cells], TEXT)

    def _scan(self) -> None:
        dialect, starts, count, last = self._dialect, [], 0, (0, list[str]())
        columns = [_Column(self._spelling, name in self._table.text) for name in dialect.names]
        with open(self.path, encoding=dialect.encoding, newline="") as file:
            for _ in range(dialect.skipped_lines):
                file.readline()
            # readline, unlike iteration, keeps tell() working.
            reader = split_lines(iter(file.readline, ""), dialect.separator, dialect.comments)
            remaining = data_rows(reader, dialect, dialect.skipped_lines)
            while (start := file.tell(), rows := list(itertools.islice(remaining, self._stretch)))[1]:
                starts.append(start)
                count, last = count + len(rows), rows[-1]
                for column, cells in zip(columns, zip(*(cells for _, cells in rows), strict=True), strict=True):
                    column.add(cells, rows)
        for column, cell in zip(columns, last[1], strict=False):
            if column.summaries == 1 and _SUMMARY.fullmatch(cell.strip()):
                raise HpcdlError(f"line {last[0]} says '{cell}', so it is no sample; remove it, or put # before it")
        types, problems = [column.dtype for column in columns], [column.problem for column in columns]
        self._notes.update(rows=count, starts=starts, types=types, problems=problems, wanted={})


class _Column:
    def __init__(self, spelling: Spelling, is_text: bool) -> None:
        self._spelling, self._is_text = spelling, is_text
        self._numbers = self._texts = self.summaries = 0
        self._whole, self._odd = True, (0, "")
        self._words: set[str] = set()

    def add(self, cells: Sequence[str], rows: list[Row]) -> None:
        if (array := self._spelling.numbers(cells)) is not None:
            self._numbers += len(array) if type(array) is np.ndarray else int(np.ma.count(array))
            self._whole &= array.dtype.kind == "i"
            return
        for cell, count in Counter(cells).items():
            if (text := cell.strip()) in self._spelling.missing_numbers:
                continue
            if not self._odd[0] and self._spelling.plain(text) is None:
                self._odd = (rows[cells.index(cell)][0], text)
            if looks_numeric(text):
                self._numbers += count
                continue
            self._texts += count
            if len(self._words) <= _MOST_MARKERS:
                self._words.add(text)
            self.summaries += count * bool(_SUMMARY.fullmatch(text))

    @property
    def dtype(self) -> str:
        if self._is_text or self._odd[0]:
            return TEXT.str
        return "int64" if self._whole and self._numbers else "float64"

    @property
    def problem(self) -> str:
        """Numbers must never turn into classes because of one odd cell."""
        line, cell = self._odd
        if self._is_text or not line or not self._numbers:
            return ""
        if self._numbers < self._texts and len(self._words) > _MOST_MARKERS:
            return ""
        if any(decimal_marks([cell])):
            return (
                f"line {line} has '{cell}', and the decimal mark is in doubt; say 'table: {{decimal: \",\"}}' or \".\""
            )
        return (
            f"line {line} has '{cell}', which is not a plain number, in a column of numbers; if it marks a missing "
            "value, list it in 'table.na', and if the column holds classes, list that in 'table.text'"
        )
