"""Reads the CSV file of a `foreach`, and warns of cells and rows that are probably not meant as they stand."""

import csv
import io
import os
import re
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.spec.document import read_text

Row = dict[str, str]

SUMMARY = re.compile(r"(?i)(grand )?(total|sum|summe|gesamt|mean|average)s?:?")
"""How spreadsheets label a last row that is computed from the others."""
_WITH_THOUSANDS = (
    r"[1-9]\d{0,2}([,'\u2019 \xa0\u202f]\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}|[1-9]\d{0,2}(\.\d{3})+,\d+"
)
_FORMATTED_NUMBER = re.compile(
    rf"[-+]?({_WITH_THOUSANDS}|\d+,\d+([eE][-+]?\d+)?|[\d.,]+ ?%|[$€£] ?[\d.,]+|[\d.,]+ ?[$€£])|\u2212[\d.,]+"
)


def table_warnings(name: str, base: Path) -> list[str]:
    """Warnings about numbers that a command could not read, and about a last row that looks like totals."""
    rows, warnings = read_table(base / os.path.expanduser(name)), dict[str, str]()
    for line, item in rows.items():
        for key, cell in item.items():
            if key not in warnings and _FORMATTED_NUMBER.fullmatch(cell):
                warnings[key] = (
                    f"{name}:{line}: {key} is '{cell}', which a command would not read as a number; "
                    "if it is one, write it with a decimal point and without separators of thousands or units"
                )
    if len(rows) < 2:
        return list(warnings.values())
    *others, (line, last) = rows.items()
    labels = [
        cell
        for key, cell in last.items()
        if SUMMARY.fullmatch(cell) and not any(SUMMARY.fullmatch(item[key]) for _, item in others)
    ]
    totals = [
        f"{name}:{line}: it says '{cell}', so line {line} looks like a row of totals, but it runs as an item; "
        "if it is none, remove it"
        for cell in labels[:1]
    ]
    return [*warnings.values(), *totals]


def read_table(path: Path) -> dict[int, Row]:
    """The rows, by their line numbers. Cells stay text, so `007` and `1.10` reach the command as they were typed."""
    text = read_text(path)
    if declared := re.match(r"sep=(.)\n", text):
        text = text[declared.end() - 1 :]
    separator = declared[1] if declared else _guess_separator(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise HpcdlError(f"{path}:{reader.line_num}: {error}") from None
    widest = max((sum(map(bool, row)) for _, row in rows), default=0)
    while widest > 1 and len(rows) > 2 and not any(rows[0][1][1:]):
        del rows[0]  # a title above the header
    if not rows:
        return {}
    header_line, header = rows[0]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise HpcdlError(f"{path}:{header_line}: two columns are called '{repeated[0]}'")
    width = max(index for index, name in enumerate(header, 1) if name)
    items = {}
    for line, row in rows[1:]:
        if len(row) < width or any(row[width:]):
            raise HpcdlError(f"{path}:{line}: {len(row)} cells, but the header on line {header_line} has {width}")
        item = {name: cell for name, cell in zip(header, row, strict=False) if name}
        if separator != ",":
            _refuse_decimal_commas(item, f"{path}:{line}")
        items[line] = item
    return items


def _guess_separator(text: str) -> str:
    """The separator that most of the first lines have. A comma loses ties, as it may be a decimal comma."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in text.split("\n", 50)[:50] if line.strip()]
    best = max("\t;|,", key=lambda separator: sum(separator in line for line in lines))
    return best if sum(best in line for line in lines) * 2 >= len(lines) > 0 and best in "".join(lines[:4]) else ","


def _refuse_decimal_commas(item: Row, where: str) -> None:
    for name, cell in item.items():
        if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell):
            raise HpcdlError(
                f"{where}: {name} is '{cell}', which a command would not read as a number; "
                "save the table with decimal points and commas between the columns"
            )
