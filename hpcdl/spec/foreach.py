"""A step's `foreach`: the forms in which it may be written, and the items that they stand for."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag, model_validator

from hpcdl.errors import HpcdlError
from hpcdl.spec import globs
from hpcdl.spec.base import Integer, Model, as_list
from hpcdl.spec.item_table import read_table
from hpcdl.spec.scalars import as_text, parse_scalar

MAX_ITEMS = 1_000_000


Item = dict[str, Any]


class RangeOrGlob(Model):
    """The values of one name of a `foreach`, where they are not listed."""

    range: Annotated[list[Integer], BeforeValidator(as_list, json_schema_input_type=int | list[int])] | None = None
    """Whole numbers, as from Python's `range`: `N`, `[start, stop]` or `[start, stop, step]`."""
    glob: str | None = None
    """The paths that match this pattern, in natural order (`run2` before `run10`)."""

    @model_validator(mode="after")
    def _check(self) -> "RangeOrGlob":
        if (self.range is None) == (self.glob is None):
            raise ValueError("give either range or glob")
        if self.range is not None and (not 1 <= len(self.range) <= 3 or self.range[2:] == [0]):
            raise ValueError("range is N, [start, stop] or [start, stop, step], with a step other than 0")
        if self.range and max(map(abs, self.range)) >= 2**62:
            raise ValueError(f"this range is past the limit of {MAX_ITEMS:,} items")
        return self


def _form(value: Any) -> str | None:
    forms = {"mapping": dict | RangeOrGlob, "list": list, "text": str}
    return next((name for name, kind in forms.items() if isinstance(value, kind)), None)


def _same_keys(rows: list[Item]) -> list[Item]:
    for number, row in enumerate(rows, 1):
        if row.keys() != rows[0].keys():
            raise ValueError(f"item {number} has the keys {', '.join(row)}, but item 1 has {', '.join(rows[0])}")
    return rows


def _by_form(forms: str) -> Discriminator:
    return Discriminator(_form, custom_error_type="wrong_form", custom_error_message=f"expected {forms}")


Values = Annotated[
    Annotated[list[Any], Tag("list")] | Annotated[RangeOrGlob, Tag("mapping")],
    _by_form("a list of values, {range: N} or {glob: PATTERN}"),
]
Foreach = Annotated[
    Annotated[dict[str, Values], Tag("mapping")]
    | Annotated[list[Item], AfterValidator(_same_keys), Tag("list")]
    | Annotated[str, Tag("text")],
    _by_form("a mapping of lists, a list of mappings or a CSV file"),
]


def expand(foreach: dict[str, Any] | list[Item] | str, base: Path, *, typed: bool = False) -> list[Item]:
    """The items of a `foreach`. Paths start from `base`. With `typed`, CSV cells are read as YAML scalars."""
    if isinstance(foreach, dict):
        axes = {name: _values(name, axis, base) for name, axis in foreach.items()}
        _check_count(math.prod(map(len, axes.values())) if axes else 0)
        for name, values in axes.items():
            if not isinstance(values, range):
                _refuse_repeats(values, f"{name} has the value")
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    items = [*read_table(base / os.path.expanduser(foreach)).values()] if isinstance(foreach, str) else foreach
    if typed and isinstance(foreach, str):
        items = [{key: parse_scalar(cell) for key, cell in item.items()} for item in items]
    _check_count(len(items))
    _refuse_repeats([dict(sorted(item.items())) for item in items], "it has the item")
    return items


def describe_item(item: Item) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in item.items())


def _values(name: str, axis: list[Any] | RangeOrGlob, base: Path) -> Sequence[Any]:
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
