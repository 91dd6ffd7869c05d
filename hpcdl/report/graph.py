"""The steps as boxes from left to right, with an arrow from each to those that need it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree.ElementTree import Element

from hpcdl.engine.status import RunView
from hpcdl.report.markup import note, svg, tag
from hpcdl.report.wording import count, shortened

_MOST_BOXES, _BANDS = 40, 6
_BOX_HEIGHT, _LANE_HEIGHT, _GAP_X, _GAP_Y = 44, 2, 36, 12
_LETTER, _LETTERS = 8, 22


@dataclass(eq=False)
class _Box:
    """One or more steps in the graph. A box without steps keeps a lane free for an arrow that passes its column."""

    column: int
    state: str = ""
    steps: list[str] = field(default_factory=list)
    before: list["_Box"] = field(default_factory=list)
    middle: float = 0

    @property
    def label(self) -> str:
        return shortened(self.steps[0], _LETTERS) if len(self.steps) == 1 else count(len(self.steps), "step")

    @property
    def height(self) -> int:
        return _BOX_HEIGHT if self.steps else _LANE_HEIGHT


def step_graph(view: RunView) -> Iterator[Element]:
    needs = _one_round_each(view)
    boxes = _boxes(view, needs)
    width = 24 + _LETTER * max(9, *(len(box.label) for box in boxes))
    columns = _columns(boxes)
    height = _stack(columns) + 4
    across = len(columns) * (width + _GAP_X) - _GAP_X + 4
    shapes = (shape for column in columns for box in column for shape in _draw(box, width))
    drawing = svg(across, height, "The steps and their states", shapes)
    drawing.set("style", f"max-width:{across}px;min-width:{across * 0.7:.0f}px")
    yield tag("div.scroll.graph", drawing)
    if len(needs) < len(view.steps):
        yield note("Of a repeat, only the latest round is drawn.")
    if len(boxes) < len(needs):
        yield note("Steps that are in the same state and about as far along share a box.")


def _one_round_each(view: RunView) -> dict[str, list[str]]:
    """What each step needs, with a repeat's latest round standing for all and needing what the first does."""
    shown = {
        name: latest
        for repeat in view.repeats
        for number in range(1, repeat.plan.rounds + 1)
        for name, latest in zip(repeat.steps(number), repeat.steps(repeat.round), strict=True)
    }
    needs: dict[str, list[str]] = {}
    for name, own in view.plan.needs.items():
        needs.setdefault(shown.get(name, name), [shown.get(need, need) for need in own])
    return needs


def _boxes(view: RunView, needs: dict[str, list[str]]) -> list[_Box]:
    depths: dict[str, int] = {}
    for name in needs:
        depths[name] = 1 + max((depths[need] for need in needs[name]), default=-1)
    levels, is_crowded = 1 + max(depths.values()), len(needs) > _MOST_BOXES
    boxes: dict[object, _Box] = {}
    box_of = {}
    for name in needs:
        step = view.steps[name]
        column = depths[name] * min(levels, _BANDS) // levels if is_crowded else depths[name]
        box = box_of[name] = boxes.setdefault((column, step.state) if is_crowded else name, _Box(column, step.state))
        box.steps.append(name)
        for need in needs[name]:
            if box_of[need].column < column and box_of[need] not in box.before:
                box.before.append(box_of[need])
    ordered = sorted(boxes.values(), key=lambda box: box.column)
    ancestors: dict[_Box, set[_Box]] = {}
    for box in ordered:
        implied = {far for near in box.before for far in ancestors[near]}
        ancestors[box] = implied | set(box.before)
        box.before = [near for near in box.before if near not in implied]
    return ordered


def _columns(boxes: list[_Box]) -> list[list[_Box]]:
    columns: dict[int, list[_Box]] = defaultdict(list)
    lanes: dict[tuple[_Box, int], _Box] = {}
    for box in boxes:
        columns[box.column].append(box)
        for place, source in enumerate(box.before):
            for column in range(source.column + 1, box.column):
                if (source, column) not in lanes:
                    lanes[source, column] = _Box(column, before=[box.before[place]])
                    columns[column].append(lanes[source, column])
                box.before[place] = lanes[source, column]
    return [columns[column] for column in sorted(columns)]


def _stack(columns: list[list[_Box]]) -> float:
    """Sets each box's height, near the boxes that it follows. Returns the height of the graph."""
    heights = [sum(box.height + _GAP_Y for box in column) - _GAP_Y for column in columns]
    for column, height in zip(columns, heights, strict=True):
        column.sort(key=lambda box: sum(near.middle for near in box.before) / (len(box.before) or 1))
        column[0].middle = 2 + (max(heights) - height + column[0].height) / 2
        for above, box in pairwise(column):
            box.middle = above.middle + (above.height + box.height) / 2 + _GAP_Y
    return max(heights)


def _draw(box: _Box, width: int) -> Iterator[Element]:
    left, y, bend = 2 + box.column * (width + _GAP_X), box.middle, _GAP_X / 2
    ending = "m-5 -4l5 4l-5 4" if box.steps else f"h{width}"
    for near in box.before:
        curve = f"M{left - _GAP_X} {near.middle}C{left - bend} {near.middle} {left - bend} {y} {left - 5} {y}h5"
        yield tag("path.axis", d=curve + ending)
    if box.steps:
        yield tag(
            f"g.step.{box.state}",
            tag("title", shortened(", ".join(box.steps[:100]), 300)),
            tag("rect", x=left, y=y - box.height / 2, width=width, height=box.height, rx=7),
            tag("text.name", box.label, x=left + 12, y=y - 3),
            tag("text", box.state, x=left + 12, y=y + 13),
        )
