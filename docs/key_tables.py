"""Rewrites the manual's tables of keys from the models in hpcdl/spec. `make docs` runs it.

A page asks for a table with two comments, and everything between them is replaced:

    <!-- keys of TrainSpec: data model -->
    <!-- end of keys -->

Without the colon and the list, the table has all keys of the model.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pydantic.fields import FieldInfo

import hpcdl.spec
from hpcdl.spec.base import Model, format_duration, parse_duration
from hpcdl.spec.descriptions import description_of

TABLE = re.compile(r"(<!-- keys of (\w+)(?:: ([\w\s]+?))? -->\n).*?(<!-- end of keys -->)", re.DOTALL)


@cache
def models() -> dict[str, type[Model]]:
    """Every model in hpcdl/spec, by its name."""
    modules = [importlib.import_module(one.name) for one in pkgutil.walk_packages(hpcdl.spec.__path__, "hpcdl.spec.")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {model.__name__: model for model in classes if issubclass(model, Model)}


def with_tables(page: str) -> str:
    """The text of a page with its tables written anew."""

    def table(marker: re.Match[str]) -> str:
        rows = [_row(model, name) for model, name in _fields(marker)]
        return "\n".join([marker[1], "| key | default | meaning |", "|---|---|---|", *rows, "", marker[4]])

    return TABLE.sub(table, page)


def fields_in(page: str) -> list[tuple[type[Model], str]]:
    """The model and the field of each row of a page's tables."""
    return [field for marker in TABLE.finditer(page) for field in _fields(marker)]


def _fields(marker: re.Match[str]) -> Iterator[tuple[type[Model], str]]:
    if (model := models().get(marker[2])) is None:
        raise ValueError(f"{marker[1].strip()}: hpcdl/spec has no such model")
    names = {field.alias or name: name for name, field in model.model_fields.items()}
    for key in marker[3].split() if marker[3] else names:
        if key not in names:
            raise ValueError(f"{marker[1].strip()}: the model has no key '{key}'")
        yield model, names[key]


def _row(model: type[Model], name: str) -> str:
    field = model.model_fields[name]
    meaning, _, default = description_of(model, name).replace("|", "\\|").partition(" Default: ")
    return f"| `{field.alias or name}` | {default.removesuffix('.') or _default(field)} | {meaning} |"


def _default(field: FieldInfo) -> str:
    """As it would be written in a file. Empty where leaving the key out means that there is no such thing."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or isinstance(value, Model):
        return ""
    if any(getattr(annotation, "func", None) is parse_duration for annotation in field.metadata):
        return f"`{format_duration(value)}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.rglob("*.md")):
        if (new := with_tables(old := path.read_text())) != old:
            path.write_text(new)
            print(f"rewrote {path}")
