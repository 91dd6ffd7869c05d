"""Works out from a dataset's recipe which rows and channels of a model's targets belong where in its inputs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hpcdl.errors import HpcdlError
from hpcdl.spec.source import parse_source

Recipe = Mapping[str, Mapping[str, Any]]
"""The `fields` of a manifest's `recipe`."""

_HOW_READ = ("files", "axis", "per", "grid", "units")
_HOW_SHAPED = ("tile", "pad")


class Cell(NamedTuple):
    """One channel of one row of a field. A field without a window has one row, and one not stacked has one channel."""

    field: str
    row: int
    channel: int


@dataclass(frozen=True)
class SourceChannel:
    """What one channel of a field holds."""

    quantity: str
    """Equal for channels that hold the same values when they are at the same row."""
    shift: int
    sources: frozenset[tuple[str, str]]
    """All that it is made from and that changes with time: each source, and the companions that it is in."""


@dataclass(frozen=True)
class FieldContent:
    """What a field holds."""

    channels: tuple[SourceChannel, ...]
    stacked: bool = False
    window: int | None = None

    def cells(self, field: str) -> dict[Cell, tuple[str, int]]:
        """For each cell of the field, its quantity and its distance in rows from the sample's unshifted row."""
        return {
            Cell(field, row, number): (channel.quantity, channel.shift + row)
            for row in range(self.window or 1)
            for number, channel in enumerate(self.channels)
        }


def content_of(recipe: Recipe, name: str) -> FieldContent:
    """What a field holds, traced through the fields that it is made from back to its sources."""
    spec = recipe.get(name) or {"field": name}
    if source := spec.get("source"):
        how = [spec.get(key) for key in _HOW_READ]
        texts = source if isinstance(source, list) else [source]
        channels = [
            SourceChannel(
                _text(_parsed(text), how), 0, frozenset([] if spec.get("per") else [(text, spec.get("files", ""))])
            )
            for text in texts
        ]
        content = FieldContent(tuple(channels), isinstance(source, list))
    elif parents := [content_of(recipe, other) for other in spec.get("from", [])]:
        content = parents[0]
        if len(parents) > 1:
            is_plain = all(not each.stacked and each.window == content.window for each in parents)
            stack = FieldContent(tuple(each.channels[0] for each in parents), True, content.window)
            content = stack if is_plain else _merged(parents)
    else:
        content = FieldContent((SourceChannel(_text(name), 0, frozenset()),))
    if spec.get("map") or spec.get("grid"):
        content = _merged([content], spec.get("map"), spec.get("args"))
    if content.window and spec.get("window"):
        content = _merged([content])
    shaped = [spec.get(key) for key in _HOW_SHAPED]
    channels = [
        SourceChannel(
            _text(each.quantity, shaped) if any(shaped) else each.quantity,
            each.shift + spec.get("shift", 0),
            each.sources,
        )
        for each in content.channels
    ]
    return replace(content, channels=tuple(channels), window=spec.get("window") or content.window)


class Feedback:
    """Where each value of the next step's inputs comes from: a target, or one of this step's inputs."""

    def __init__(self, recipe: Recipe, inputs: Sequence[str], targets: Sequence[str]) -> None:
        if not inputs or not targets:
            raise HpcdlError("rollout: the model needs inputs and targets, so that the targets can become the inputs")
        self.contents = {name: content_of(recipe, name) for name in (*inputs, *targets)}
        given, predicted = self._cells(inputs), self._cells(targets)
        steps = {name: self._step(name, given, inputs) for name in targets}
        if len({rows for found in steps.values() for rows in found}) > 1:
            listed = ", ".join(f"'{name}' {' and '.join(map(str, sorted(found)))}" for name, found in steps.items())
            raise HpcdlError(
                f"rollout: the targets must lie equally many rows after the last row of their inputs, not {listed}"
            )
        self.rows = min(steps[targets[0]])
        """How many rows one step of a rollout moves on."""
        self._quantities = quantities = {quantity for quantity, _ in predicted.values()}
        known = {place: cell for cell, place in (*predicted.items(), *given.items())}
        self.origins: dict[Cell, Cell] = {}
        """For each input cell with a predicted quantity, where its next value is. Other cells come from the data."""
        for cell, (quantity, row) in given.items():
            if quantity not in quantities:
                continue
            if (quantity, row + self.rows) not in known:
                raise HpcdlError(
                    f"rollout: a step is {self.rows} rows, so '{cell.field}' would next need row {row + self.rows}, "
                    "which is in no input and no target. Predict every row of the step, with a window on the target, "
                    f"or give the past as inputs whose shifts are {self.rows} apart"
                )
            self.origins[cell] = known[quantity, row + self.rows]
        latest = {quantity: cell for cell, (quantity, _) in sorted(given.items(), key=lambda entry: entry[1][1])}
        self.latest = {cell: latest[quantity] for cell, (quantity, _) in predicted.items() if quantity in latest}
        """For each target cell, the input cell with the latest row of the same quantity."""
        self.warnings = self._leaks(inputs, targets)

    def _cells(self, fields: Sequence[str]) -> dict[Cell, tuple[str, int]]:
        return {cell: place for name in fields for cell, place in self.contents[name].cells(name).items()}

    def _step(self, target: str, given: Mapping[Cell, tuple[str, int]], inputs: Sequence[str]) -> set[int]:
        """The distances of the target's last row from the last input row, over its channels that feed an input."""
        content, steps = self.contents[target], set()
        for channel in content.channels:
            if rows := [row for quantity, row in given.values() if quantity == channel.quantity]:
                steps.add(channel.shift + (content.window or 1) - 1 - max(rows))
        if not steps:
            raise HpcdlError(
                f"rollout: the target '{target}' feeds no input: none of {', '.join(map(repr, inputs))} has the same "
                f"source, with the same {', '.join(('map', *_HOW_SHAPED, *_HOW_READ[:2]))} and units"
            )
        if min(steps) < 1:
            raise HpcdlError(
                f"rollout: the target '{target}' feeds no input, as it is not later than the last row of the input "
                "with its source; give it a larger shift"
            )
        return steps

    def _leaks(self, inputs: Sequence[str], targets: Sequence[str]) -> list[str]:
        """Warnings about inputs that would show later steps the truth of a predicted variable."""
        predicted = {found for name in targets for each in self.contents[name].channels for found in each.sources}
        found = {
            name: text
            for name in inputs
            for channel in self.contents[name].channels
            if channel.quantity not in self._quantities
            for text, files in sorted(channel.sources)
            if any(files == others and _overlap(text, other) for other, others in predicted)
        }
        return [
            f"rollout: the input '{name}' is made from {text}, as a target is, but in another way. It comes from the "
            "data, so later steps see the truth through it"
            for name, text in found.items()
        ]


def _merged(contents: Sequence[FieldContent], *how: Any) -> FieldContent:
    """The contents as one new quantity, made in the way `how`, whose row is the earliest of theirs."""
    channels = [channel for content in contents for channel in content.channels]
    first = min(channel.shift for channel in channels)
    parts = [(each.stacked, each.window, [(c.quantity, c.shift - first) for c in each.channels]) for each in contents]
    return FieldContent(
        (SourceChannel(_text(parts, how), first, frozenset().union(*(each.sources for each in channels))),)
    )


def _parsed(text: str) -> tuple[str, str | None, Any]:
    source = parse_source(text)
    return source.path.lstrip("/"), source.attribute, source.index


def _overlap(one: str, other: str) -> bool:
    """Whether two sources surely share values: different parts of one variable may well be different quantities."""
    first, second = _parsed(one), _parsed(other)
    return first[:2] == second[:2] and (first[2] == second[2] or not first[2] or not second[2])


def _text(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True, default=repr)
