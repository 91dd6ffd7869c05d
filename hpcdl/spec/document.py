"""YAML 1.2 files, read within limits and with the line of every value."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hpcdl.errors import HpcdlError
from hpcdl.spec.encoding import encoding_of
from hpcdl.spec.scalars import parse_scalar

MAX_BYTES = 10_000_000
MAX_NODES = 100_000
MAX_DEPTH = 100

Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

Problem = tuple[Place, str]
"""What is wrong with a document, and where."""

_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
# Web pages and word processors put these where YAML needs a plain space, or nothing.
_ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_ODD_SPACE_IN_SYNTAX = re.compile(rf"(^[ -]*|[:,{{\[] *){_ODD_SPACE.pattern}")


class _Mapping(dict[Any, Any]):
    lines: dict[Any, int]
    typed: dict[Any, str]


class _List(list[Any]):
    lines: dict[Any, int]
    typed: dict[Any, str]


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    data: Any

    def line(self, place: Place) -> int:
        """The line of the value, or of the nearest thing around it that the file has."""
        line, value = 1, self.data
        for part in place:
            if part not in getattr(value, "lines", ()):
                break
            line, value = value.lines[part], value[part]
        return line

    def describe(self, place: Place, problem: str) -> str:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        line = self.line(place)
        hint = _odd_space(self.text.split("\n", line)[line - 1]) if not self.text.isascii() else ""
        return f"{self.name}:{line}: {path + ': ' if path else ''}{problem}{'; ' * bool(hint)}{hint}"

    def error(self, place: Place, problem: str) -> HpcdlError:
        return HpcdlError(self.describe(place, problem))


def as_typed(values: Any) -> Any:
    """A list or mapping of words with its numbers as they were written: `1.10`, not 1.1."""
    if isinstance(values, _Mapping):
        return {key: value if value is None else values.typed.get(key, value) for key, value in values.items()}
    if isinstance(values, _List):
        return [values.typed.get(index, value) for index, value in enumerate(values)]
    return values


def read_text(path: Path, limit: int | None = None) -> str:
    """A text file as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise HpcdlError(f"{path}: {error.strerror}") from None
    if limit is not None and len(raw) > limit:
        raise HpcdlError(f"{path}: larger than the limit of {limit // 1_000_000} MB")
    encoding = encoding_of(raw)
    if not encoding or "\0" in (text := raw.decode(encoding)):
        raise HpcdlError(f"{path}: not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_document(path: Path) -> Document:
    return parse_document(read_text(path, MAX_BYTES), str(path))


def parse_document(text: str, name: str) -> Document:
    try:
        return Document(name, text, _Composer(text, name).compose())
    except yaml.MarkedYAMLError as error:
        raise HpcdlError(_explain(error, text.split("\n"), name)) from None
    except yaml.reader.ReaderError as error:
        line = next((n for n, row in enumerate(text.split("\n"), 1) if chr(error.character) in row), 1)
        raise HpcdlError(f"{name}:{line}: the control character U+{error.character:04X} is not allowed") from None


def _explain(error: yaml.MarkedYAMLError, rows: Sequence[str], name: str) -> str:
    mark, opened = error.problem_mark, error.context_mark
    line = min(mark.line if mark else 0, len(rows) - 1)
    row, problem = rows[line], f"not valid YAML: {error.problem}"
    if opened and opened.line != line:
        problem += f" ({error.context} that starts on line {opened.line + 1})"
    if "\t" in row[: len(row) - len(row.lstrip())]:
        problem = "indent with spaces; YAML does not allow tabs"
    elif odd := [at for at in range(line + 1) if (_ODD_SPACE if at == line else _ODD_SPACE_IN_SYNTAX).search(rows[at])]:
        # The parser often notices only a line later.
        line = next((at for at in odd if at >= line - 1), odd[-1])
        problem = f"{_odd_space(rows[line])} ({problem})"
    elif "nesting depth" in problem:
        problem = f"nested deeper than the limit of {MAX_DEPTH}"
    elif "mapping values" in problem:
        problem += "; check the indentation, and put text that holds ': ' in quotes"
    return f"{name}:{line + 1}: {problem}"


def _odd_space(row: str) -> str:
    if not (found := _ODD_SPACE.search(row)):
        return ""
    name = f"{unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})"
    return f"the line has a {name} in column {found.start() + 1}, which YAML does not take for a space"


class _Composer:
    """Builds values from the parser's events, so that a limit stops a hostile file before it is expanded."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.events: Iterator[Any] = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.nodes = 0
        self.deepest = 0

    def compose(self) -> Any:
        data = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 1)
                if data is not None and value is not None:
                    raise self._error(event, "a second YAML document starts here; a file holds one")
                data = value if data is None else data
        return data

    def _error(self, event: Any, problem: str) -> HpcdlError:
        return HpcdlError(f"{self.name}:{event.start_mark.line + 1}: {problem}")

    def _count(self, event: Any, nodes: int, depth: int) -> None:
        self.nodes += nodes
        self.deepest = max(self.deepest, depth)
        if self.nodes > MAX_NODES:
            raise self._error(event, f"more than the limit of {MAX_NODES:,} values, with aliases expanded")
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested deeper than the limit of {MAX_DEPTH}")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"no anchor &{event.anchor} ends before this alias; put a glob in quotes")
            value, nodes, height = self.anchors[event.anchor]
            self._count(event, nodes, depth + height)
            return value
        if event.tag not in (None, "!") and event.tag not in _TAGS:
            raise self._error(event, f"the tag {event.tag} is not supported; put text that starts with ! in quotes")
        nodes_before, deepest_before, self.deepest = self.nodes, self.deepest, 0
        self._count(event, 1, depth)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(depth)
        else:
            is_text = event.tag.endswith(("!", ":str")) if event.tag else bool(event.style)
            value = event.value if is_text else parse_scalar(event.value)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.nodes - nodes_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return value

    def _list(self, depth: int) -> _List:
        result = _List()
        result.lines, result.typed = {}, {}
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            result.lines[len(result)] = event.start_mark.line + 1
            if isinstance(event, yaml.ScalarEvent):
                result.typed[len(result)] = event.value
            result.append(self._value(event, depth + 1))
        return result

    def _mapping(self, depth: int) -> _Mapping:
        result = _Mapping()
        result.lines, result.typed = {}, {}
        merged: list[_Mapping] = []
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key, value = self._value(event, depth + 1), self._value(second := next(self.events), depth + 1)
            if isinstance(key, dict | list):
                raise self._error(event, "a key must be text or a number; put text that starts with { or [ in quotes")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, dict) for other in merged):
                    raise self._error(event, "<< merges a mapping or a list of mappings")
            elif key in result:
                raise self._error(event, f"duplicate key '{key}'; it is first given on line {result.lines[key]}")
            else:
                result[key], result.lines[key] = value, event.start_mark.line + 1
                result.typed |= {key: second.value} if isinstance(second, yaml.ScalarEvent) else {}
        for other in merged:
            for key in [key for key in other if key not in result]:
                result[key], result.lines[key] = other[key], other.lines[key]
                result.typed |= {key: other.typed[key]} if key in other.typed else {}
        return result
