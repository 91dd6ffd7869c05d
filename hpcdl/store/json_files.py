"""Reads JSON and JSON Lines files that any command may have written, and may still be writing."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError

METRICS_FILE, RESULTS_FILE = "metrics.jsonl", "results.json"


class BadOutput(HpcdlError):
    """A file that a command wrote does not hold what hpcdl needs from it."""


def read_json(path: Path) -> Any:
    """The value in a JSON file. Raises OSError or ValueError."""
    return _parse(path.read_bytes())


def read_object(path: Path, *, strict: bool = False) -> dict[str, Any]:
    """The object in a JSON file, with None for NaN and infinity. Empty if there is no such file.

    A file with anything else in it counts as empty too, or raises BadOutput if `strict`.
    """
    content = _content(path, strict)
    found = None if content is None else _object(content, path.name, strict, parse_constant=lambda _: None)
    return found or {}


def read_lines(path: Path, *, strict: bool = False, is_growing: bool = False) -> dict[int, dict[str, Any]]:
    """The objects in a JSON Lines file, by line number. Empty if there is no such file.

    A line with anything else in it is left out, or raises BadOutput if `strict`. If the file `is_growing`, a last line
    without a line break is still being written, and is left out.
    """
    lines = (_content(path, strict) or b"").split(b"\n")[: -1 if is_growing else None]
    objects = {at: _object(line, f"{path.name}:{at}", strict) for at, line in enumerate(lines, 1) if line.strip()}
    return {at: found for at, found in objects.items() if found is not None}


def _content(path: Path, strict: bool) -> bytes | None:
    with suppress(FileNotFoundError):
        # A strict reader decides on what it finds, and listing makes a network file system drop what it has cached.
        if (not strict or path.name in os.listdir(path.parent)) and path.is_file():
            return path.read_bytes()
    return None


def _object(text: bytes, place: str, strict: bool, **options: Any) -> dict[str, Any] | None:
    try:
        if isinstance(found := _parse(text, **options), dict):
            return found
        problem = 'should hold an object, such as {"val_loss": 0.5}'
    except ValueError as error:
        problem = f"is not JSON: {getattr(error, 'msg', error)}"
    if strict:
        raise BadOutput(f"{place} {problem}")
    return None


def _parse(text: bytes, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
