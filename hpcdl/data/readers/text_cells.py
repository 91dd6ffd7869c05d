"""What the cells of a text table spell: numbers as people write them, missing values, or text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np

# In a column of text, the second group may be classes.
_MISSING = frozenset({"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>"})
_MISSING_NUMBER = _MISSING | {"na", "NAN", "None", "none", "-", "--", "\u2013", "\u2014", "?", "."}
_PLAIN = re.compile(r"(?ai)[+-]?(\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|[+-]?(inf|infinity|nan)")
# Fortran's E and D formats leave the letter out when the exponent has three digits.
_BARE_EXPONENT = re.compile(r"(?a)([+-]?\d?\.\d+)([+-][1-3]\d\d)")
_GROUPED = re.compile(
    r"(?a)[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019 \u00a0\u202f])\d{3}((?P=mark)\d{3})*(?P<rest>[.,]\d*)?"
)
_DECIMAL = re.compile(r"(?ai)[+-]?\d*([.,])\d+(e[+-]?\d+)?")
_NUMBER_LIKE = re.compile(r"[-+(<>~'$€£ ]*\d[\d.,' \u00a0\u202f]*(?<![ ,])( ?[-%)$€£°]| [^\W\d]{1,3}(/\w+)?)?")
# Powers of ten written out, values with their uncertainty, complex numbers, and Fortran's stars for an overflow.
_OTHER_NOTATION = re.compile(
    r"(?i)[-+]?[\d.,]+ ?[x\xd7*\xb7] ?10(\^|\*\*)?[-+\u207b]?[\d\xb2\xb3\xb9\u2070-\u2079]+"
    r"|[-+]?\d*[.,]\d+(\(\d+\)(e[-+]?\d+)?|q[-+]?\d+|f| ?(\xb1|\+/?-) ?[\d.,]+)"
    r"|\(?[-+]?[\d.]+(e[-+]?\d+)?[-+][\d.]+(e[-+]?\d+)?[ij]\)?|\*{4,}"
)


def looks_numeric(cell: str) -> bool:
    """Whether a cell looks like a number, also with a unit, a currency or separators. No class is meant to."""
    cell = cell.replace("\u2212", "-")
    return any(form.fullmatch(cell) for form in (_PLAIN, _NUMBER_LIKE, _DECIMAL, _BARE_EXPONENT, _OTHER_NOTATION))


def decimal_marks(cells: Iterable[str]) -> tuple[set[str], bool]:
    """The marks in these cells that can only be decimal ones, and whether a cell such as 1.234 reads both ways."""
    marks, doubt = set[str](), False
    for cell in (cell.replace("\u2212", "-") for cell in cells):
        if grouped := _GROUPED.fullmatch(cell):
            marks.update((grouped["rest"] or "")[:1].strip(grouped["mark"]))
            doubt |= not grouped["rest"] and grouped["mark"] in ".,"
        elif decimal := _DECIMAL.fullmatch(cell):
            marks.add(decimal[1])
    return marks, doubt


@dataclass(frozen=True)
class Spelling:
    """How one table writes its numbers and its missing values."""

    decimal: str
    """The decimal mark, or "" if the table leaves it open."""
    grouping: bool
    """Whether the decimal mark is certain enough to take the other for a separator of thousands."""
    na: Sequence[str] | None

    @cached_property
    def missing_texts(self) -> frozenset[str]:
        return _MISSING if self.na is None else frozenset({"", *self.na})

    @cached_property
    def missing_numbers(self) -> frozenset[str]:
        return _MISSING_NUMBER if self.na is None else self.missing_texts

    @cached_property
    def markers(self) -> frozenset[Decimal]:
        """The numbers among `na`: -999 also stands for -999.00."""
        numbers = (self.plain(text) or Spelling(".", False, None).plain(text) for text in self.na or ())
        return frozenset(Decimal(number) for number in numbers if number)

    def plain(self, cell: str) -> str | None:
        """A cell's number as Python spells it, or None if it is no number."""
        cell = cell.replace("\u2212", "-")
        grouped = _GROUPED.fullmatch(cell)
        if grouped and grouped["mark"] != self.decimal and (self.grouping or grouped["mark"] not in ".,"):
            cell = cell.replace(grouped["mark"], "") if (grouped["rest"] or " ")[0] != grouped["mark"] else ""
        if self.decimal != "." and "." in cell:
            return None
        cell = cell.replace(",", ".") if self.decimal == "," else cell
        cell = "e".join(bare.groups()) if (bare := _BARE_EXPONENT.fullmatch(cell)) else cell
        return cell.lower().replace("d", "e") if _PLAIN.fullmatch(cell) else None

    def is_number(self, cell: str) -> bool:
        """Whether a cell is a number or a missing one."""
        return cell in self.missing_numbers or self.plain(cell) is not None

    def numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """Parses cells as int64 if all are whole, else as float64, with missing ones masked.

        None if one is no number.
        """
        if self.na is None and self.decimal and (self.decimal == "." or "." not in "".join(cells)):
            simple = cells if self.decimal == "." else [cell.replace(",", ".") for cell in cells]
            if (array := _parse(simple)) is not None:
                return array
        plain = {}
        for cell in set(cells):
            if cell.strip() in self.missing_numbers:
                continue
            if (number := self.plain(cell.strip())) is None:
                return None
            if not (self.markers and Decimal(number) in self.markers):
                plain[cell] = number
        array = _parse([plain.get(cell, "0") for cell in cells])
        return array if array is None else np.ma.array(array, mask=[cell not in plain for cell in cells])


def _parse(cells: Sequence[str]) -> np.ndarray | None:
    joined = "".join(cells)
    # Python would take 1_0 for ten.
    if "_" in joined or not joined.isascii():
        return None
    for kind, dtype in ((int, np.int64), (float, np.float64)):
        try:
            return np.fromiter(map(kind, cells), dtype, len(cells))
        except (ValueError, OverflowError):
            continue
    return None
