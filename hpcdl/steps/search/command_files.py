"""Reads a trial's metric from the results.json and metrics.jsonl that its command writes."""

import json
import sys
from pathlib import Path
from typing import Any

from hpcdl.errors import suggest
from hpcdl.store.json_files import METRICS_FILE, RESULTS_FILE, BadOutput, read_lines, read_object


def read_curve(out: Path, metric: str, *, has_ended: bool) -> list[float | None]:
    """The metric in each line of metrics.jsonl that has it. None stands for a value that is not finite."""
    lines = read_lines(out / METRICS_FILE, strict=True, is_growing=not has_ended)
    return [_number(line[metric], f"{metric} in metrics.jsonl:{at}") for at, line in lines.items() if metric in line]


def read_results(out: Path) -> dict[str, Any]:
    return read_object(out / RESULTS_FILE, strict=True)


def read_value(out: Path, metric: str) -> float | None:
    """The metric of a trial that has succeeded: that in results.json, or else the last in metrics.jsonl."""
    if metric in (results := read_results(out)):
        return _number(results[metric], f"{metric} in results.json")
    if curve := read_curve(out, metric, has_ended=True):
        return curve[-1]
    known = dict.fromkeys([*results, *(key for line in read_lines(out / METRICS_FILE).values() for key in line)])
    raise BadOutput(f"neither results.json nor metrics.jsonl in $(self.out) has '{metric}'{suggest(metric, known)}")


def _number(value: Any, place: str) -> float | None:
    if value is not None and type(value) not in (int, float):
        raise BadOutput(f"{place} is not a number: {json.dumps(value)[:100]}")
    return float(value) if value is not None and abs(value) <= sys.float_info.max else None
