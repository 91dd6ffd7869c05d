"""`$(a.b)` references in values."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hpcdl.errors import suggest
from hpcdl.spec.document import Place
from hpcdl.spec.scalars import as_text

REFERENCE = re.compile(r"\$\(([^\W\d][\w-]*(?:\.[\w-]+)+)\)")
"""A reference has a dot and no spaces or slashes, so `$(date)` and `$(./tool.sh)` stay the shell's."""

Lookup = Callable[[str], Any]
"""From a reference's name, such as `params.epochs`, to its value. Raises BadReference."""


class BadReference(ValueError):
    def __init__(self, problem: str, place: Place = ()) -> None:
        super().__init__(problem)
        self.place = place


def texts_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(inner, (*place, key))


def references_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    for where, text in texts_in(value, place):
        for name in REFERENCE.findall(text):
            yield where, name


def is_deferred(value: Any) -> bool:
    """Whether a value still has a reference to a step, and so is only known once that step has run."""
    return any("$(steps." in text for _, text in texts_in(value))


def in_round(step: str, number: int) -> str:
    """The name of a repeated step in one round. No step of a workflow file has a dot in its name."""
    return f"{step}.{number}"


def split_round(name: str) -> tuple[str, int]:
    """The step as the workflow file names it, and its round, which is 0 outside a repeat."""
    step, _, number = name.partition(".")
    return step, int(number or 0)


def split_reference(name: str) -> tuple[str, str]:
    """The step, with its round if it has one, and what is taken from it: `fit.3` and `out` for `steps.fit.3.out`."""
    found = re.match(r"steps\.([\w-]+(?:\.\d+)?)\.([\w-]+)", name)
    assert found
    return found[1], found[2]


def substitute(value: Any, lookup: Lookup, place: Place = ()) -> Any:
    """Replaces references by their values, which are not searched again. A lone reference keeps its type."""
    if isinstance(value, dict):
        return {key: substitute(inner, lookup, (*place, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [substitute(inner, lookup, (*place, index)) for index, inner in enumerate(value)]
    if not isinstance(value, str):
        return value
    try:
        if whole := REFERENCE.fullmatch(value):
            return lookup(whole[1])
        return REFERENCE.sub(lambda match: as_text(lookup(match[1])), value)
    except BadReference as error:
        raise BadReference(str(error), place) from None


def descend(value: Any, name: str, start: int) -> Any:
    """Follows the parts of the reference `name` from part `start` on, through mappings and lists."""
    parts = name.split(".")
    if len(parts) == start + 1 and isinstance(value, dict) and parts[-1] in value:  # once for each of many items
        return value[parts[-1]]
    while start < len(parts):
        part, known = parts[start], ".".join(parts[:start])
        if isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            raise BadReference(f"$({name}): {known} is a single value, with no '{part}' in it")
        by_name = {str(key): inner for key, inner in value.items()}
        ends = [end for end in range(start + 1, len(parts) + 1) if ".".join(parts[start:end]) in by_name]
        if not ends:
            raise BadReference(f"$({name}): {known} has no '{part}'{suggest(part, by_name)}")
        value, start = by_name[".".join(parts[start : ends[-1]])], ends[-1]
    return value


def from_environment(name: str, environ: Mapping[str, str] = os.environ) -> str:
    variable = name.removeprefix("env.")
    if variable not in environ:
        hint = suggest(variable, environ)
        raise BadReference(f"$({name}): the variable {variable} is not set{hint if hint.endswith('?') else ''}")
    return environ[variable]
