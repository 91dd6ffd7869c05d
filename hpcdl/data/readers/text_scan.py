"""The one pass over a text table that finds its columns' types, and where each stretch of rows begins."""

import io
import itertools
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpcdl.data.readers.base import TEXT
from hpcdl.data.readers.text_cells import Spelling, decimal_marks, looks_numeric
from hpcdl.data.readers.text_dialect import Dialect, Row, data_rows, split_lines
from hpcdl.errors import HpcdlError
from hpcdl.spec.item_table import SUMMARY

_FIRST_STRETCH, _STRETCH = 1 << 15, 1 << 20
_FEWEST_STRETCHES, _MOST_THREADS = 64, 8
_MOST_MARKERS = 3  # so few different words among numbers, however frequent, probably stand for missing ones


def rows_of(text: str, dialect: Dialect, lines_before: int) -> tuple[list[Row], int]:
    """Splits text cell by cell, which copes with anything between the rows.

    Returns the rows and the number of lines.
    """
    reader = split_lines(io.StringIO(text, newline=""), dialect.separator, dialect.comments)
    return list(data_rows(reader, dialect, lines_before)), reader.line_num


def scan(path: Path, dialect: Dialect, spelling: Spelling, text_columns: Sequence[str]) -> dict[str, Any]:
    """Scans a table, and returns the reader's notes.

    A stretch is noted as its offset, its characters, its rows, the lines before it, and whether Arrow can parse it.
    """
    columns = [_ColumnSurvey(spelling, name in text_columns) for name in dialect.names]
    stretches, line, last = [], dialect.skipped_lines, ("", 0)
    with open(path, encoding=dialect.encoding, newline="") as file:
        for _ in range(dialect.skipped_lines):
            file.readline()
        for start, text, parsed in _parsed(_stretches(file, dialect), dialect, spelling, columns):
            if parsed:
                count = lines = len(parsed[0])
                places: Sequence[int] = range(line + 1, line + 1 + count)
            else:
                rows, lines = rows_of(text, dialect, line)
                count, places = len(rows), [number for number, _ in rows]
            if count:
                for at, some in parsed.items() if parsed else enumerate(zip(*(row for _, row in rows), strict=True)):
                    columns[at].add(some, places)
                stretches.append([start, len(text), count, line, bool(parsed)])
                last = (text, line)
            line += lines
    if any(column.summaries == 1 for column in columns):
        number, cells = rows_of(last[0], dialect, last[1])[0][-1]
        for column, cell in zip(columns, cells, strict=True):
            if column.summaries == 1 and SUMMARY.fullmatch(cell.strip()):
                raise HpcdlError(f"line {number} says '{cell}', so it is no sample; remove it, or put # before it")
    types, problems = [column.dtype for column in columns], [column.problem for column in columns]
    return {"stretches": stretches, "types": types, "problems": problems}


def _stretches(file: IO[str], dialect: Dialect) -> Iterator[tuple[int, str]]:
    """Yields the text in stretches of whole rows.

    The first is short, since it is read cell by cell to learn the types.
    """
    # A shard parses whole stretches, so those of a small file must be small too.
    usual = min(_STRETCH, max(_FIRST_STRETCH, os.fstat(file.fileno()).st_size // _FEWEST_STRETCHES))
    for size in itertools.chain([_FIRST_STRETCH], itertools.repeat(usual)):
        start = file.tell()
        if not (text := file.read(size) + file.readline()):
            return
        if '"' in text and text.count('"') % 2:
            text += _rest_of_row(text, file, dialect)
        yield start, text


def _rest_of_row(text: str, file: IO[str], dialect: Dialect) -> str:
    """The further lines of a quoted cell that the text ends in. A quotation mark inside a cell opens none."""
    own, more = list(io.StringIO(text, newline="")), list[str]()

    def lines() -> Iterator[str]:
        yield from own
        for line in iter(file.readline, ""):
            more.append(line)
            yield line

    reader = split_lines(lines(), dialect.separator, dialect.comments)
    try:
        for _ in data_rows(reader, dialect, 0):
            if reader.line_num >= len(own):
                break
    except HpcdlError:
        pass  # It comes again, with the right line number, when the stretch is read.
    return "".join(more)


def _parsed(
    stretches: Iterator[tuple[int, str]], dialect: Dialect, spelling: Spelling, columns: list["_ColumnSurvey"]
) -> Iterator[tuple[int, str, Any]]:
    """Yields each stretch with its columns, or with None if it must be read cell by cell. Threads parse a few ahead."""
    yield from ((start, text, None) for start, text in itertools.islice(stretches, 1))
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
    waiting: deque[tuple[int, str, Future[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start, text in stretches:
            from hpcdl.data.readers.text_arrow import parse_checked

            kinds = {at: column.kind for at, column in enumerate(columns)}
            waiting.append((start, text, pool.submit(parse_checked, text, dialect, spelling, kinds)))
            if len(waiting) > _MOST_THREADS:
                start, text, future = waiting.popleft()
                yield start, text, future.result()
        yield from ((start, text, future.result()) for start, text, future in waiting)


class _ColumnSurvey:
    """What the cells of one column have been so far."""

    def __init__(self, spelling: Spelling, is_text: bool) -> None:
        self._spelling, self._is_text = spelling, is_text
        self._numbers = self._texts = self.summaries = 0
        self._whole, self._odd = True, (0, "")
        self._words: set[str] = set()

    def add(self, cells: Any, lines: Sequence[int]) -> None:
        """Takes in further `cells`, which are texts, or an array of the numbers that they spell."""
        if (array := cells if isinstance(cells, np.ndarray) else self._spelling.numbers(cells)) is not None:
            self._numbers += len(array) if type(array) is np.ndarray else int(np.ma.count(array))
            self._whole &= array.dtype.kind == "i"
            return
        for cell, count in Counter(cells).items():
            if (text := cell.strip()) in self._spelling.missing_numbers:
                continue
            if not self._odd[0] and self._spelling.plain(text) is None:
                self._odd = (lines[cells.index(cell)], text)
            if looks_numeric(text):
                self._numbers += count
                continue
            self._texts += count
            if len(self._words) <= _MOST_MARKERS:
                self._words.add(text)
            self.summaries += count * bool(SUMMARY.fullmatch(text))

    @property
    def kind(self) -> str:
        """What further cells are expected to be: 'i', 'f' or 'U'."""
        return "U" if self._is_text or self._odd[0] else "i" if self._whole else "f"

    @property
    def dtype(self) -> str:
        if self._is_text or self._odd[0]:
            return TEXT.str
        return "int64" if self._whole and self._numbers else "float64"

    @property
    def problem(self) -> str:
        """The error for a column of numbers with an odd cell, or "".

        One such cell must not turn numbers into classes.
        """
        line, cell = self._odd
        if self._is_text or not line or not self._numbers:
            return ""
        if self._numbers < self._texts and len(self._words) > _MOST_MARKERS:
            return ""
        return describe_odd_cell(line, cell)


def describe_odd_cell(line: int, cell: str) -> str:
    if any(decimal_marks([cell])):
        return f"line {line} has '{cell}', and the decimal mark is in doubt; say 'table: {{decimal: \",\"}}' or \".\""
    return (
        f"line {line} has '{cell}', which is not a plain number, in a column of numbers; if it marks a missing "
        "value, list it in 'table.na', and if the column holds classes, list that in 'table.text'"
    )
