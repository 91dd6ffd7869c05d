"""Maps of prediction, truth and error, each with a colour bar."""

import base64
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.axes import axis_for
from hpcdl.report.markup import figure, note, svg, tag
from hpcdl.report.wording import number, shortened

_SEQUENTIAL = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))
# The middle is yellow, so that no error can be taken for a blank.
_DIVERGING = ((49, 54, 149), (116, 173, 209), (250, 244, 190), (244, 109, 67), (165, 0, 38))
_LEVELS, _MOST_MAPS = 21, 12
_NARROW, _WIDE, _WIDE_FROM = 340, 1100, 3
_LEFT, _TOP, _RIGHT, _BELOW, _BAR = 50, 6, 4, 54, 230
_DIRECTIONS = {"latitude": "NS", "longitude": "EW"}


@dataclass(frozen=True)
class _ColourScale:
    low: float
    high: float
    stops: Sequence[tuple[int, int, int]]
    units: str
    levels: int = _LEVELS
    marks: Sequence[tuple[float, str]] = ()

    def level(self, value: float) -> int | None:
        if not math.isfinite(value):
            return None
        return min(int((value - self.low) / (self.high - self.low) * self.levels), self.levels - 1)

    def colour(self, level: int) -> str:
        place = level / max(self.levels - 1, 1) * (len(self.stops) - 1)
        at = min(int(place), len(self.stops) - 2)
        parts = (round(a + (b - a) * (place - at)) for a, b in zip(self.stops[at], self.stops[at + 1], strict=True))
        return "--c:#" + bytes(parts).hex()


def map_figures(maps: list[dict[str, Any]]) -> Iterator[Element]:
    has_leads = any(each["lead"] > 1 for each in maps)
    for each in sorted(maps, key=lambda each: (each["target"], each["channel"], each["lead"]))[:_MOST_MAPS]:
        predicted, true = _decoded(each["predicted"]), _decoded(each["true"])
        errors = [one - other for one, other in zip(predicted, true, strict=True)]
        errors = [error if math.isnan(error) else float(error != 0) for error in errors] if each["classes"] else errors
        if not (values := [value for value in (*predicted, *true) if math.isfinite(value)]):
            continue
        shared, of_errors = _scales(values, [abs(error) for error in errors if math.isfinite(error)], each)
        panels = [("prediction", predicted, shared)]
        if each["has_truth"]:
            panels += [
                ("truth", true, shared),
                ("error" + ": prediction less truth" * (not each["classes"]), errors, of_errors),
            ]
        about = [each["target"], each["channel"], each["split"], f"lead {each['lead']}" * has_leads, _time(each)]
        rows, columns = each["shape"]
        yield tag("h3", ", ".join(filter(None, about)))
        yield tag("div.maps" + ".stacked" * (columns > _WIDE_FROM * rows), (_map(*panel, each) for panel in panels))
    if maps:
        stride = max(each["stride"] for each in maps)
        thinned = f" Large maps show one point in {stride} each way." * (stride > 1)
        yield note(
            f"The maps are of the split's first sample. Points that are missing or have no weight are blank.{thinned}"
        )


def _decoded(text: str) -> list[float]:
    return [value for (value,) in struct.iter_unpack("<f", base64.b64decode(text))]


def _time(described: dict[str, Any]) -> str:
    from hpcdl.data.convert.units import format_time  # loads NumPy

    time = described.get("time")
    return f"valid at {format_time(**time)}" if time and time["value"] is not None else ""


def _scales(values: list[float], errors: list[float], described: dict[str, Any]) -> tuple[_ColourScale, _ColourScale]:
    """The colour scale that prediction and truth share, and that of the error."""
    if described["classes"]:
        count = int(max(values)) + 1
        marks = [(at, str(at)) for at in range(0, count, math.ceil(count / 8))]
        wrong = _ColourScale(-0.5, 1.5, _DIVERGING[2:], "", 2, [(0, "right"), (1, "wrong")])
        return _ColourScale(-0.5, count - 0.5, _SEQUENTIAL, "class", count, marks), wrong
    largest = max(errors, default=0) or 1
    axes = axis_for(values, "linear", margin=0), axis_for([-largest, largest], "linear", margin=0)
    shared, of_errors = (
        _ColourScale(axis.low, axis.high, stops, described["units"], marks=axis.marks)
        for axis, stops in zip(axes, (_SEQUENTIAL, _DIVERGING), strict=True)
    )
    return shared, of_errors


def _map(title: str, values: list[float], scale: _ColourScale, described: dict[str, Any]) -> Element:
    rows, columns = described["shape"]
    whole = _WIDE if columns > _WIDE_FROM * rows else _NARROW
    width = whole - _LEFT - _RIGHT
    height = round(width * min(max(rows / columns, 1 / 12), 1.25))
    runs = defaultdict(list)
    for row in range(rows):
        start = 0
        for level, run in itertools.groupby(map(scale.level, values[row * columns : (row + 1) * columns])):
            runs[level].append(f"M{start} {row}h{(length := len(list(run)))}")
            start += length
    cells = (tag("path.cells", d="".join(runs[at]), style=scale.colour(at)) for at in range(scale.levels) if at in runs)
    place = {"x": _LEFT, "y": _TOP, "width": width, "height": height}
    drawn = tag("svg", cells, viewBox=f"0 -0.5 {columns} {rows}", preserveAspectRatio="none", **place)
    parts = drawn, tag("rect.frame", **place), _edges(described, width, height), _bar(scale, _TOP + height + 24)
    return figure(title, svg(whole, _TOP + height + _BELOW, f"{described['target']}: {title}", parts))


def _edges(described: dict[str, Any], width: float, height: float) -> Iterator[Element]:
    """The coordinates at the ends of both axes."""
    base = _TOP + height
    if side := described["y"]:
        for value, y in zip(side["ends"], (_TOP + 9, base), strict=True):
            yield tag("text", _coordinate(value, side["role"]), x=_LEFT - 5, y=y, text_anchor="end")
    if side := described["x"]:
        for value, x, anchor in zip(side["ends"], (_LEFT, _LEFT + width), ("start", "end"), strict=True):
            yield tag("text", _coordinate(value, side["role"]), x=x, y=base + 14, text_anchor=anchor)


def _coordinate(value: float, role: str) -> str:
    if role not in _DIRECTIONS:
        return number(value) if len(number(value)) < 8 else f"{value:.0e}"
    return f"{round(abs(value), 1):g}°{_DIRECTIONS[role][value < 0] * bool(value)}"


def _bar(scale: _ColourScale, y: float) -> Iterator[Element]:
    each = _BAR / scale.levels
    for level in range(scale.levels):
        yield tag(
            "path.cells",
            d=f"M{_LEFT + level * each:.2f} {y + 5}h{each:.2f}",
            stroke_width=10,
            style=scale.colour(level),
        )
    crowded = sum(len(label) + 1 for _, label in scale.marks) > 34
    for value, label in scale.marks[:: 1 + crowded]:
        x = round(_LEFT + _BAR * (value - scale.low) / (scale.high - scale.low), 1)
        yield tag("path.axis", d=f"M{x} {y + 10}v4")
        yield tag("text", label, x=x, y=y + 25, text_anchor="middle")
    yield tag("text", shortened(scale.units, 9), tag("title", scale.units), x=_LEFT + _BAR + 6, y=y + 9)
