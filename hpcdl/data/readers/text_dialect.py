"""Works out how a text table was saved from its first lines. What stays in doubt is an error, never a guess."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.data.readers.text_cells import Spelling, decimal_marks, looks_numeric
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import Table
from hpcdl.spec.encoding import encoding_of

_SEPARATORS = "\t;|, "
_LINES, _CHARACTERS, _BYTES = 2000, 1 << 20, 1 << 18
_STEPS_BEYOND_CHANCE = 7
_UNIT = re.compile(r"\[.*\]|\(.*\)|")

Row = tuple[int, list[str]]
"""The number of a row's last line, and its cells."""


@dataclass(frozen=True)
class Dialect:
    """How a text table is written: its encoding, separator, header and decimal mark."""

    encoding: str
    separator: str
    comments: bool
    skipped_lines: int
    names: list[str]
    units: list[str]
    decimal: str
    grouping: bool


def split_lines(lines: Iterable[str], separator: str, comments: bool) -> Any:
    """A csv reader of these lines. A blank as the separator stands for any run of blanks and tabs."""
    if comments:
        lines = ("\n" if _is_comment(line) else line for line in lines)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _is_comment(line: str) -> bool:
    return line.startswith("#") and not line.startswith("#N/A")


def sniff(path: Path, table: Table) -> Dialect:
    encoding = table.encoding or _encoding(path)
    with open(path, encoding=encoding, newline="") as file:
        lines, size = list[str](), 0
        while len(lines) < _LINES and (size < _CHARACTERS or len(lines) < 20) and (line := file.readline()):
            lines.append(line)
            size += len(line)
    tail = [line for line in lines if line.strip()][-20:]
    comments = not tail or not all(map(_is_comment, tail[1:] or tail))
    declared = re.fullmatch(r'"?sep=(.)"?[\r\n]*', lines[0]) if lines else None
    lines[:1] = ["\n"] if declared else lines[:1]
    separator = table.separator or (declared[1] if declared else _separator(lines, comments))
    if not (rows := _rows(lines, separator, comments)):
        raise HpcdlError("it holds no table")
    names, skipped = _header(lines, rows, separator, table)
    body = [cells for number, cells in rows if number > skipped]
    units: list[str] = []
    if len(body) > 1 and len(body[0]) == len(names) and all(map(_UNIT.fullmatch, body[0])):
        units, skipped = [cell[1:-1] for cell in body.pop(0)], next(number for number, _ in rows if number > skipped)
    marks, doubt = decimal_marks({cell for cells in body for cell in cells})
    if table.decimal or len(marks) == 1:
        decimal = table.decimal or marks.pop()
        # Between commas, "1,2" may be a list, which is too little to make a thousand of 1.234.
        grouping = bool(table.decimal) or not (doubt and decimal == separator)
    else:
        # Semicolons come from countries where 1.234 may be a thousand.
        decimal, grouping = "" if doubt and not marks and separator == ";" else ".", False
    return Dialect(encoding, separator, comments, skipped, names, units, decimal, grouping)


def _encoding(path: Path) -> str:
    """The file's encoding, judged by its first part that is not ASCII."""
    with open(path, "rb") as file:
        part = next((each for each in iter(lambda: file.read(_BYTES), b"") if not each.isascii()), b"")
        # It must not end inside a character.
        while part and (len(part) % 2 or part[-1] > 127) and len(part) < 2 * _BYTES and (more := file.read(1)):
            part += more
    if not (encoding := encoding_of(part)):
        raise HpcdlError("it is not UTF-8, UTF-16 or Windows-1252; name its codec in 'table: {encoding: …}'")
    return encoding


def _rows(lines: list[str], separator: str, comments: bool) -> list[Row]:
    reader, rows = split_lines(lines, separator, comments), list[Row]()
    while True:
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            continue
        except StopIteration:
            return rows
        if any(cells):
            rows.append((reader.line_num, cells))


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _separator(lines: list[str], comments: bool) -> str:
    """The separator that gives the most rows one width. For a single column, a character that does not occur."""
    scores = {}
    for separator in _SEPARATORS:
        rows = _rows(lines, separator, comments)
        width, count = _usual_width(rows)
        usual = [cells for _, cells in rows if len(cells) == width]
        if separator == " " and not any(looks_numeric(cell) for cells in usual for cell in cells):
            continue
        # Under a header of one word, 1,5 is one number.
        one_number = separator == "," and all(re.fullmatch(r"[-+]?\d+,\d+", ",".join(cells)) for cells in usual)
        if width > 1 and not (one_number and len(rows[0][1]) == 1):
            scores[separator] = count
    best = max(scores, key=scores.__getitem__, default="\x1f")
    if best == " " and not all(map(looks_numeric, _rows(lines, " ", comments)[-1][1])):
        # Blanks also cut titles and text, which may give them a row or two more than the true separator.
        return next(each for each in scores if scores[each] >= scores[best] - 2)
    return best


def _header(lines: list[str], rows: list[Row], separator: str, table: Table) -> tuple[list[str], int]:
    """The columns' names, and how many lines come before the data."""
    width, _ = _usual_width(rows)
    if table.header:
        line = lines[table.header - 1] if table.header <= len(lines) else ""
        if not (given := _rows([line.lstrip("#")], separator, False)):
            raise HpcdlError(f"line {table.header} is empty, so it cannot be the header")
        return _named(given[0][1], 0), table.header
    full = [(number, cells) for number, cells in rows if len(cells) >= width or len(cells) == width - 1 > 1]
    columns = itertools.zip_longest(*(cells for _, cells in full[len(full) // 2 :]), fillvalue="")
    missing = Spelling(".", False, table.na).missing_numbers
    numeric = [at for at, cells in enumerate(columns) if _mostly_numbers(cells, missing)]

    def filled(cells: list[str]) -> int:
        return sum(cell not in missing for cell in cells)

    def is_data(cells: list[str], gaps: bool) -> bool:
        present = [cells[at] for at in numeric if at < len(cells) and cells[at] not in missing]
        return bool(present) and all(map(looks_numeric, present)) and (gaps or len(present) == len(numeric))

    # A title such as "Year;2024;" passes for data with gaps, so only a row without any ends the search.
    above = itertools.takewhile(lambda row: not is_data(row[1], gaps=False), full[:30])
    headers = [row for row in above if 2 * filled(row[1]) >= width and not is_data(row[1], gaps=True)]
    if headers and table.header is None:
        number, cells = max(headers, key=lambda row: filled(row[1])) if numeric else headers[0]
        # R leaves the column of row names out of the header.
        lacks_first = len(cells) == width - 1 and any(each[-1] for _, each in full if len(each) == width)
        return _named([""] * lacks_first + cells, 0), number
    number, first = full[0]
    if table.header is None:
        comment = next((line for line in reversed(lines[: number - 1]) if line.strip()), "")
        for cut_by in (separator, " ") if _is_comment(comment) else ():
            if (found := _rows([comment.lstrip("# ")], cut_by, False)) and len(found[0][1]) == width:
                return _named(found[0][1], 0), number - 1
        counted = first[first[0] == "" :]
        numbered = len(counted) > 1 and counted == [str(at) for at in range(len(counted))]
        scales = [_is_scale([cells[at] for at in numeric if at < len(cells)]) for _, cells in full[:30]]
        if numbered or (scales[0] and 2 * sum(scales[1:]) < len(scales) - 1):
            raise HpcdlError(
                f"line {number} may be a header or data; say 'table: {{header: {number}}}', or 0 if there is no header"
            )
    return _named([], width), number - 1


def _is_scale(cells: list[str]) -> bool:
    """Whether the numbers run like years or wavelengths, which also serve as the names of columns."""
    try:
        steps = [float(b) - float(a) for a, b in itertools.pairwise(cell.replace(",", ".") for cell in cells)]
    except ValueError:
        return False
    if len(steps) < 2 or not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
        return False
    return len(steps) >= _STEPS_BEYOND_CHANCE or all(math.isclose(step, steps[0]) for step in steps)


def _mostly_numbers(cells: Iterable[str], missing: frozenset[str]) -> bool:
    filled = [cell for cell in itertools.islice(cells, 50) if cell not in missing]
    return 2 * sum(map(looks_numeric, filled)) > len(filled)


def _named(cells: list[str], width: int) -> list[str]:
    """The names of the columns. One without a name goes by its number."""
    return [" ".join(cell.split()) or str(at) for at, cell in enumerate(cells or [""] * width)]


def data_rows(reader: Any, dialect: Dialect, lines_before: int) -> Iterator[Row]:
    """Yields the rows of a csv reader, without blank ones and repeats of the header."""
    width, first = len(dialect.names), dialect.names[0]
    try:
        for cells in reader:
            if not (cells and cells[0].strip()) and not "".join(cells).strip():
                continue
            if len(cells) != width:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise HpcdlError(
                        f"line {lines_before + reader.line_num} has {len(cells)} cells, and the table {width} columns"
                    )
                del cells[width:]
            if cells[0] != first or first == "0" or _named(cells, 0) != dialect.names:
                yield lines_before + reader.line_num, cells
    except csv.Error as error:
        raise HpcdlError(f"line {lines_before + reader.line_num} has a stray quotation mark: {error}") from None
