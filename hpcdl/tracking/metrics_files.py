"""Turns the content of metrics.jsonl and results.json into the numbers that a tracker is sent."""

import sys
from pathlib import Path
from typing import Any

from hpcdl.store.flatten import flatten
from hpcdl.store.json_files import read_object
from hpcdl.store.secrets import Secrets
from hpcdl.tracking.tracker import MetricsRow

_AXES = ("step", "iteration", "epoch")
_LARGEST_STEP = 2**53


def read_results(path: Path) -> dict[str, float]:
    return {name: value for name, value in numbers_in(read_object(path)).items() if name != "format"}


def numbers_in(record: dict[str, Any]) -> dict[str, float]:
    """The finite numbers in a record, by dotted name."""
    found = flatten(record)
    return {name: float(v) for name, v in found if type(v) in (int, float) and abs(v) <= sys.float_info.max}


def without_secrets(line: dict[str, Any], secrets: Secrets) -> dict[str, Any]:
    """A line with its hidden values masked. Step counters stay even if they equal one, or points would move."""
    return secrets.hide_in(line) | {name: line[name] for name in _AXES if type(line.get(name)) in (int, float)}


def rows_of(lines: dict[int, dict[str, Any]], started: float, *, is_training: bool) -> list[MetricsRow]:
    """The lines of metrics.jsonl as a tracker's rows.

    A row depends only on the lines up to its own, so a row that was sent stays as it is when the file grows.
    """
    rows: list[MetricsRow] = []
    seen: set[tuple[str, int]] = set()
    clock, offset, last_step, last_epoch = started, 0, 0, 0.0
    for number, line in lines.items():
        values = numbers_in(line)
        axis = next((name for name in _AXES if _is_count(values.get(name))), None)
        step, axis = (int(values.pop(axis)), axis) if axis else (number, "line")
        if axis in ("step", "iteration") and "epoch" in values:
            # At the last line's step, other metrics add to that line, as those of a validation do.
            names = values.keys() - {*_AXES}
            is_again = step + offset == last_step and any((name, last_step) in seen for name in names)
            if values["epoch"] > last_epoch and (is_again or step + offset < last_step):  # it starts anew in each epoch
                offset = last_step + (step == 0)
            step += offset
            last_step, last_epoch = step, max(last_epoch, values["epoch"])
        prefix = ""
        if is_training:
            clock += values.get("seconds", 0)
            prefix = f"fit{fit:.0f}/" if (fit := values.pop("fit", 1)) > 1 else ""
        values = {prefix + name: value for name, value in values.items() if (prefix + name, step) not in seen}
        seen.update((name, step) for name in values)
        if values:
            rows.append(MetricsRow(prefix + axis, step, clock, values))
    return rows


def _is_count(value: float | None) -> bool:
    return value is not None and value.is_integer() and 0 <= value < _LARGEST_STEP
