"""Parses a stretch of a text table with Arrow, provided that every line of it is a plain row."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from hpcdl.data.readers.text_cells import Spelling
from hpcdl.data.readers.text_dialect import Dialect

_BLANKS = re.compile(r"[ \t]+")
_TYPES = {"i": pa.int64(), "f": pa.float64(), "U": pa.string()}

Columns = dict[int, np.ndarray | list[str]]
"""Columns by position: numbers with the missing ones masked, or the cells of a column of text."""


def parse_plain(text: str, dialect: Dialect, spelling: Spelling, kinds: Mapping[int, str]) -> Columns | None:
    """Parses the columns in `kinds`, each 'i', 'f' or 'U'.

    None if a cell is of another kind, or a row of another width.
    """
    if dialect.separator == " ":
        text = _BLANKS.sub(" ", text).replace("\n ", "\n").replace(" \r", "\r").replace(" \n", "\n").strip(" ")
    content = text.encode()
    # NaN is a number, and makes a column one of floats.
    missing = [each for each in spelling.missing_numbers if each.lower() != "nan"]
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=list(map(str, range(len(dialect.names))))
            ),
            csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={str(at): _TYPES[kind] for at, kind in kinds.items()},
                null_values=missing,
                decimal_point=dialect.decimal or ".",
                include_columns=list(map(str, kinds)),
            ),
        )
    except (pa.ArrowInvalid, ValueError):
        return None
    return {
        at: column.to_pylist() if kind == "U" else _numbers(column.combine_chunks(), kind, spelling)
        for (at, kind), column in zip(kinds.items(), table.columns, strict=True)
    }


def _numbers(column: pa.Array, kind: str, spelling: Spelling) -> np.ndarray:
    """A column's numbers, straight from Arrow's buffers, since Arrow's own conversion imports pandas if it is there."""
    valid, data = column.buffers()
    values = np.frombuffer(data, f"{kind}8", len(column))
    missing = np.isin(values, [float(each) for each in spelling.markers]) if spelling.markers else np.False_
    if column.null_count:
        missing = missing | ~np.unpackbits(np.frombuffer(valid, np.uint8), count=len(column), bitorder="little").view(
            bool
        )
    return np.ma.array(np.where(missing, 0, values), mask=missing) if missing.any() else values


def parse_checked(text: str, dialect: Dialect, spelling: Spelling, kinds: Mapping[int, str]) -> Columns | None:
    """Parses like `parse_plain`, but also gives None where Arrow would misread a row or a number.

    In a stretch without words, columns of floats stay such whatever they hold, so they are left for later.
    """
    if not text.encode().translate(None, f"0123456789{dialect.decimal}eE+-\r\n{dialect.separator}".encode()):
        some = {at: kind for at, kind in kinds.items() if kind != "f" or not at}
        if len(some) < len(kinds) and (columns := _parse_rows(text, dialect, spelling, some)):
            return columns
    return _parse_rows(text, dialect, spelling, kinds)


def _parse_rows(text: str, dialect: Dialect, spelling: Spelling, kinds: Mapping[int, str]) -> Columns | None:
    first = dialect.names[0]
    stops_header = any(kind != "U" and not spelling.is_number(dialect.names[at]) for at, kind in kinds.items())
    if (
        ("#" in text and (text.startswith("#") or "\n#" in text or "\r#" in text))
        or (not stops_header and first != "0" and re.search(rf'(?m)^"?{re.escape(first)}(?!\w|\.\d)', text))
        or (not dialect.decimal and "f" in kinds.values())
        or any(letter in text and f"0{letter}" in text for letter in "xX")
        or ('"' in text and (dialect.separator == " " or ' "' in text or text.count('"') % 2))
        or text.startswith("\ufeff")
    ):
        return None
    if not (columns := parse_plain(text, dialect, spelling, kinds)):
        return None
    if '"' in text and len(columns[0]) != text.count("\n") + (not text.endswith("\n")):
        return None
    blank: Any = np.True_
    for cells in sorted(columns.values(), key=lambda each: isinstance(each, list)):
        blank = blank & (
            np.array([not cell.strip() for cell in cells]) if isinstance(cells, list) else np.ma.getmask(cells)
        )
        if not blank.any():
            return columns
    return None
