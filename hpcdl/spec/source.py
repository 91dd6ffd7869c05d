"""A field's `source`: the variable or attribute to read, with its slice."""

import re
from dataclasses import dataclass
from types import EllipsisType
from typing import Annotated

from pydantic import AfterValidator

Index = tuple[int | slice | EllipsisType, ...]


@dataclass(frozen=True)
class Source:
    """`path[index]`, `path@attribute[index]`, or `@attribute` without a path for a value given with the file."""

    text: str
    path: str
    attribute: str | None
    index: Index

    @property
    def is_value(self) -> bool:
        """Whether it names one of the `values` given with the file, or a value of the item that wrote the file."""
        return self.attribute is not None and not self.path


def parse_source(text: str) -> Source:
    name, index = text.strip(), None
    # Brackets around a word are part of the name, as in the column "mass [kg]".
    if bracket := re.fullmatch(r"(.*)\[([^\[\]]*:[^\[\]]*|[-\d,. ]*)\]", name):
        name, index = bracket[1].rstrip(), bracket[2]
    elif name.count("[") != name.count("]"):
        raise ValueError(f"the brackets of '{text}' do not match; in a YAML list or {{…}}, put it in quotes")
    path, at, attribute = name.partition("@")
    if not name or (at and not attribute):
        raise ValueError(f'\'{text}\' names nothing; write a source like T, "T[:, 0]", Header@Omega0 or "@label"')
    parts = () if index is None else tuple(_parse_index(part.strip(), text) for part in index.split(","))
    if parts.count(...) > 1:
        raise ValueError(f"'{text}' has more than one '...'")
    return Source(text, path, attribute if at else None, parts)


def _parse_index(part: str, text: str) -> int | slice | EllipsisType:
    if part == "...":
        return ...
    pieces = [piece.strip() for piece in part.split(":")]
    if not part or len(pieces) > 3 or not all(re.fullmatch(r"(-?\d+)?", piece) for piece in pieces):
        raise ValueError(f"'{part}' in '{text}' is not an index; write one like 0, -1, 2:10, ::2 or ...")
    if len(pieces) == 1:
        return int(part)
    result = slice(*(int(piece) if piece else None for piece in pieces))
    if result.step == 0:
        raise ValueError(f"'{text}' has a step of 0")
    return result


def _check_source(text: str) -> str:
    parse_source(text)
    return text


SourceText = Annotated[str, AfterValidator(_check_source)]
