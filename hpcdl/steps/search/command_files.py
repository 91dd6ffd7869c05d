"""Reads a trial's metric from the results.json and metrics.jsonl that its command writes."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError, suggest


class UnreadableOutput(HpcdlError):
    """The trial's own fault, which ends only that trial."""


def read_curve(out: Path, metric: str, *, has_ended: bool) -> list[float | None]:
    """One value for each line that has the metric. None stands for one that is not finite."""
    lines = _lines(out, has_ended)
    return [_number(line[metric], f"{metric} in metrics.jsonl:{at}") for at, line in lines.items() if metric in line]


def read_results(out: Path) -> dict[str, Any]:
    return _object(text, "results.json") if (text := _read(out, "results.json")) is not None else {}


def read_value(out: Path, metric: str) -> float | None:
    """Of a command that has ended well: that in results.json, or else the last in metrics.jsonl."""
    if metric in (results := read_results(out)):
        return _number(results[metric], f"{metric} in results.json")
    if curve := read_curve(out, metric, has_ended=True):
        return curve[-1]
    known = dict.fromkeys([*results, *(key for line in _lines(out, True).values() for key in line)])
    raise UnreadableOutput(
        f"neither results.json nor metrics.jsonl in $(self.out) has '{metric}'{suggest(metric, known)}"
    )


def _lines(out: Path, has_ended: bool) -> dict[int, dict[str, Any]]:
    """By number. Until the command has ended, a last line without its end is still being written."""
    texts = (_read(out, "metrics.jsonl") or b"").split(b"\n")[: None if has_ended else -1]
    return {at: _object(text, f"metrics.jsonl:{at}") for at, text in enumerate(texts, 1) if text.strip()}


def _read(out: Path, name: str) -> bytes | None:
    try:
        # Listing makes a network file system drop what it has cached.
        return (out / name).read_bytes() if name in os.listdir(out) else None
    except (FileNotFoundError, IsADirectoryError):
        return None


def _object(text: bytes, place: str) -> dict[str, Any]:
    """NaN and infinity, which Python writes but JSON lacks, become None."""
    try:
        found = json.loads(text, parse_constant=lambda _: None)
    except ValueError as error:
        raise UnreadableOutput(f"{place} is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(found, dict):
        raise UnreadableOutput(f'{place} should hold an object, such as {{"val_loss": 0.5}}')
    return found


def _number(value: Any, place: str) -> float | None:
    if value is not None and type(value) not in (int, float):
        raise UnreadableOutput(f"{place} is not a number: {json.dumps(value)[:100]}")
    return float(value) if value is not None and abs(value) <= sys.float_info.max else None
