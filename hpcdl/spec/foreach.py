"""The items of a `foreach`."""

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag, model_validator

from hpcdl.errors import HpcdlError
from hpcdl.spec import globs
from hpcdl.spec.base import Integer, Model, as_list
from hpcdl.spec.document import read_text
from hpcdl.spec.scalars import as_text, parse_scalar

MAX_ITEMS = 1_000_000

SUMMARY = re.compile(r"(?i)(grand )?(total|sum|summe|gesamt|mean|average)s?:?")
"""How spreadsheets label a last row that is computed from the others."""
_GROUPED = r"[1-9]\d{0,2}([,'\u2019 \xa0\u202f]\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}|[1-9]\d{0,2}(\.\d{3})+,\d+"
_SPELT_NUMBER = re.compile(
    rf"[-+]?({_GROUPED}|\d+,\d+([eE][-+]?\d+)?|[\d.,]+ ?%|[$€£] ?[\d.,]+|[\d.,]+ ?[$€£])|\u2212[\d.,]+"
)

Item = dict[str, Any]


class Generated(Model):
    range: Annotated[list[Integer], BeforeValidator(as_list, json_schema_input_type=int | list[int])] | None = None
    """Whole numbers, as from Python's `range`: `N`, `[start, stop]` or `[start, stop, step]`."""
    glob: str | None = None
    """The paths that match this pattern, in natural order (`run2` before `run10`)."""

    @model_validator(mode="after")
    def _check(self) -> "Generated":
        if (self.range is None) == (self.glob is None):
            raise ValueError("give either range or glob")
        if self.range is not None and (not 1 <= len(self.range) <= 3 or self.range[2:] == [0]):
            raise ValueError("range is N, [start, stop] or [start, stop, step], with a step other than 0")
        if self.range and max(map(abs, self.range)) >= 2**62:
            raise ValueError(f"this range is past the limit of {MAX_ITEMS:,} items")
        return self


def _form(value: Any) -> str | None:
    forms = {"mapping": dict | Generated, "list": list, "text": str}
    return next((name for name, kind in forms.items() if isinstance(value, kind)), None)


def _same_keys(rows: list[Item]) -> list[Item]:
    for number, row in enumerate(rows, 1):
        if row.keys() != rows[0].keys():
            raise ValueError(f"item {number} has the keys {', '.join(row)}, but item 1 has {', '.join(rows[0])}")
    return rows


def _one_of(forms: str) -> Discriminator:
    return Discriminator(_form, custom_error_type="wrong_form", custom_error_message=f"expected {forms}")


Axis = Annotated[
    Annotated[list[Any], Tag("list")] | Annotated[Generated, Tag("mapping")],
    _one_of("a list of values, {range: N} or {glob: PATTERN}"),
]
Foreach = Annotated[
    Annotated[dict[str, Axis], Tag("mapping")]
    | Annotated[list[Item], AfterValidator(_same_keys), Tag("list")]
    | Annotated[str, Tag("text")],
    _one_of("a mapping of lists, a list of mappings or a CSV file"),
]


def expand(foreach: dict[str, Any] | list[Item] | str, base: Path, *, typed: bool = False) -> list[Item]:
    """With `typed`, the cells of a CSV file are read as YAML scalars."""
    if isinstance(foreach, dict):
        axes = {name: _values(name, axis, base) for name, axis in foreach.items()}
        _check_count(math.prod(map(len, axes.values())) if axes else 0)
        for name, values in axes.items():
            if not isinstance(values, range):
                _refuse_repeats(values, f"{name} has the value")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    items = [*_read_table(base / os.path.expanduser(foreach)).values()] if isinstance(foreach, str) else foreach
    if typed and isinstance(foreach, str):
        items = [{key: parse_scalar(cell) for key, cell in item.items()} for item in items]
    _check_count(len(items))
    _refuse_repeats([dict(sorted(item.items())) for item in items], "it has the item")
    return items


def describe_item(item: Item) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in item.items())


def _values(name: str, axis: list[Any] | Generated, base: Path) -> Sequence[Any]:
    if isinstance(axis, list):
        return axis
    if axis.glob is None:
        return range(*axis.range or ())
    if matches := globs.find(axis.glob, base):
        return matches
    raise HpcdlError(f"no file matches '{axis.glob}', the glob of {name} (looked from {base})")


def _check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise HpcdlError(f"{count:,} items are more than the limit of {MAX_ITEMS:,}")
    if not count:
        raise HpcdlError("there are no items")


def _refuse_repeats(values: Sequence[Any], subject: str) -> None:
    seen = set()
    for value in values:
        if (key := repr(value)) in seen:
            raise HpcdlError(f"{subject} {as_text(value)} twice; an item is known by its values, so they must differ")
        seen.add(key)


def table_warnings(name: str, base: Path) -> list[str]:
    """About cells and rows of a CSV file that reach the command as they are, though that is probably not meant."""
    rows, warnings = _read_table(base / os.path.expanduser(name)), dict[str, str]()
    for line, item in rows.items():
        for key, cell in item.items():
            if key not in warnings and _SPELT_NUMBER.fullmatch(cell):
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


def _read_table(path: Path) -> dict[int, Item]:
    """The items by their lines. Cells stay text, so `007` and `1.10` reach the command as they were typed."""
    text = read_text(path)
    if declared := re.match(r"sep=(.)\n", text):
        text = text[declared.end() - 1 :]
    separator = declared[1] if declared else _separator(text)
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


def _separator(text: str) -> str:
    """The one that most of the first lines have. A comma comes last, as it may be a decimal comma."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in text.split("\n", 50)[:50] if line.strip()]
    best = max("\t;|,", key=lambda separator: sum(separator in line for line in lines))
    return best if sum(best in line for line in lines) * 2 >= len(lines) > 0 and best in "".join(lines[:4]) else ","


def _refuse_decimal_commas(item: Item, where: str) -> None:
    for name, cell in item.items():
        if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell):
            raise HpcdlError(
                f"{where}: {name} is '{cell}', which a command would not read as a number; "
                "save the table with decimal points and commas between the columns"
            )
