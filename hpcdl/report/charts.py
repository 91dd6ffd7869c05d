"""Charts of lines and dots, as SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree.ElementTree import Element

from hpcdl.report.axes import ChartAxis, Scale, axis_for
from hpcdl.report.markup import colour, figure, legend, svg, tag
from hpcdl.report.wording import is_number

Point = tuple[float, float]

_WIDTH, _HEIGHT = 270, 190
_TOP, _RIGHT, _BOTTOM = 8, 14, 36
_LETTER = 6.2
_BUCKETS = 150
_MARKED_POINTS = 30


@dataclass(frozen=True)
class ChartSeries:
    name: str
    points: Sequence[tuple[Any, Any]]
    """Pairs of x and y. Those that are not two finite numbers are left out."""
    mark: Literal["line", "dots", "guide", "dashes", "area"] = "line"
    """A `guide` is a grey dashed line, and `dashes` a coloured one. An `area` is shaded within its points."""
    colour: int | None = None
    """The number of a colour. By default it is the series' index."""


def chart(
    title: str,
    series: Sequence[ChartSeries],
    x_name: str,
    x_scale: Scale = "count",
    y_scale: Scale = "auto",
    x_names: Sequence[str] = (),
) -> Element | None:
    """A figure with axes and a legend, or None if there is nothing to draw. `x_names` label the x values 0, 1, …."""
    drawn = [
        (colour(place if one.colour is None else one.colour), one, points)
        for place, one in enumerate(series)
        if (points := [(x, y) for x, y in one.points if is_number(x) and is_number(y)])
    ]
    if not drawn:
        return None
    x_axis = axis_for((x for *_, points in drawn for x, _ in points), x_scale)
    if x_names:
        x_axis = ChartAxis(-0.5, len(x_names) - 0.5, list(enumerate(x_names)))
    y_axis = axis_for((y for *_, points in drawn for _, y in points), y_scale, margin=0.08)
    frame = _Frame(x_axis, y_axis)
    marks = [frame.draw(style, one.mark, points) for style, one, points in drawn]
    names = [("guide" if one.mark == "guide" else style, one.name) for style, one, _ in drawn if one.name]
    return figure(
        title + " (log scale)" * y_axis.is_log,
        svg(_WIDTH, _HEIGHT, title, frame.axes(x_name + " (log scale)" * x_axis.is_log), marks),
        legend(dict.fromkeys(names)) if names else None,
    )


class _Frame:
    def __init__(self, x_axis: ChartAxis, y_axis: ChartAxis) -> None:
        self._x_axis, self._y_axis = x_axis, y_axis
        self._left = 10 + _LETTER * max((len(label) for _, label in y_axis.marks), default=0)

    def axes(self, x_name: str) -> Iterator[Element]:
        base, end = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT
        for value, label in self._y_axis.marks:
            yield tag("path.grid", d=f"M{self._left:g} {self._y(value)}H{end}")
            yield tag("text", label, x=self._left - 6, y=self._y(value) + 4, text_anchor="end")
        yield tag("path.axis", d=f"M{self._left:g} {base}H{end}")
        for value, label in self._x_axis.marks:
            yield tag("path.axis", d=f"M{self._x(value)} {base}v4")
            yield tag("text", label, x=self._x(value), y=base + 16, text_anchor="middle")
        yield tag("text", x_name, x=(self._left + end) / 2, y=_HEIGHT - 4, text_anchor="middle")

    def draw(self, style: str, mark: str, points: list[Point]) -> Element:
        places = [f"{self._x(x)} {self._y(y)}" for x, y in (points if mark == "dots" else _thinned(points))]
        dots = "".join(f"M{place}h0" for place in dict.fromkeys(places))
        if mark == "dots":
            return tag(f"path.dots.{style}" + ".crowd" * (len(points) > 200), d=dots)
        if mark in ("dashes", "area"):
            return tag(f"path.{mark}.{style}", d="M" + "L".join(places))
        line = tag("path.guide" if mark == "guide" else f"path.line.{style}", d="M" + "L".join(places))
        is_short = mark == "line" and len(points) <= _MARKED_POINTS
        return tag("g", line, tag(f"path.dots.{style}", d=dots) if is_short else None)

    def _x(self, value: float) -> float:
        return round(self._left + self._x_axis.share(value) * (_WIDTH - _RIGHT - self._left), 1)

    def _y(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self._y_axis.share(value) * (_HEIGHT - _BOTTOM - _TOP), 1)


def _thinned(points: list[Point]) -> list[Point]:
    """Fewer points for a long line: both ends and the extremes of each bucket, so that no spike is lost."""
    size = len(points) // _BUCKETS
    if size < 3:
        return points
    kept = {0, len(points) - 1}
    heights = [y for _, y in points]
    for start in range(0, len(points), size):
        bucket = heights[start : start + size]
        kept |= {start + bucket.index(min(bucket)), start + bucket.index(max(bucket))}
    return [points[index] for index in sorted(kept)]
