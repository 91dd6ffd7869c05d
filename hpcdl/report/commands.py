"""Draws the results.json and metrics.jsonl of a user's command, whatever keys they have."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, note
from hpcdl.report.training import Lines
from hpcdl.report.wording import count, is_number, number, shortened

_MOST_FACTS, _MOST_CHARTS, _MOST_NAMED = 24, 12, 8
_COUNTERS = ("epoch", "step", "iteration", "time")


def result_facts(results: Any) -> Element | None:
    """The numbers in a results.json. Text is left out, as it may be anything that the command could read."""
    entries = results.items() if isinstance(results, dict) else ()
    numbers = [(shortened(key, 60), number(value)) for key, value in entries if is_number(value)]
    return facts(numbers[:_MOST_FACTS]) if numbers else None


def curve_figures(files: Mapping[str, Lines]) -> Iterator[Element | None]:
    """A chart for each numeric key. `files` has each item's lines, or the step's under the name ""."""
    counter = next((key for key in _COUNTERS if all(_counts(key, lines) for lines in files.values())), None)
    found = (key for lines in files.values() for line in lines for key, value in line.items() if is_number(value))
    keys = [key for key in dict.fromkeys(found) if key != counter]

    def points(lines: Lines, key: str) -> list[tuple[Any, Any]]:
        return [(line[counter] if counter else place, line.get(key)) for place, line in enumerate(lines, 1)]

    are_few = len(files) <= _MOST_NAMED
    are_whole = not counter or all(isinstance(line[counter], int) for lines in files.values() for line in lines)
    for key in keys[:_MOST_CHARTS]:
        series = [
            ChartSeries(name * are_few, points(lines, key), colour=None if are_few else 0)
            for name, lines in files.items()
        ]
        yield chart(shortened(key, 60), series, counter or "line", "count" if are_whole else "auto")
    if len(keys) > _MOST_CHARTS:
        yield note(f"metrics.jsonl has {count(len(keys) - _MOST_CHARTS, 'more key')}.")


def _counts(key: str, lines: Lines) -> bool:
    """Whether the key can be the horizontal axis."""
    values: list[Any] = [line.get(key) for line in lines]
    if not all(map(is_number, values)) or any(later < earlier for earlier, later in pairwise(values)):
        return False
    # An epoch may have a line for training and one for validation, but not one for each of its steps.
    places = [(line[key], name) for line in lines for name in line if name not in _COUNTERS and is_number(line[name])]
    return len(set(places)) == len(places)
