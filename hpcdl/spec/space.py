"""The space of a search: which values each key of `train` may take."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AllowInfNan, JsonValue, Strict, model_validator

from hpcdl.spec.base import Integer, Model
from hpcdl.spec.document import Place
from hpcdl.spec.scalars import as_text

Point = dict[str, Any]
"""A value for each key of the space."""

_Bound = Annotated[float, Strict(), AllowInfNan(False)]
_Bounds = list[_Bound]
_Integers = list[Integer]
_MOST_COMBINATIONS = 2000


class Axis(Model):
    """The values that one key of a search may take."""

    log: _Bounds | None = None
    """Real numbers between two positive bounds, spread evenly in their logarithm: `[1e-4, 1e-1]`."""
    uniform: _Bounds | None = None
    """Real numbers, spread evenly between two bounds: `[0, 0.5]`."""
    choice: list[JsonValue] | None = None
    """One of the listed values, which may be of any type: `[adam, [64, 32], null]`."""
    int: _Integers | None = None
    """Whole numbers, with both bounds included: `[2, 6]`. A third number is the step: `[16, 128, 16]`."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, data: Any) -> Any:
        if not isinstance(data, dict | Axis):
            raise ValueError("expected one of {log: [LOW, HIGH]}, {uniform: …}, {int: …} or {choice: [A, B, …]}")
        return data

    @model_validator(mode="after")
    def _check(self) -> "Axis":
        given = {name: values for name, values in self if values is not None}
        if len(given) != 1:
            raise ValueError("give one of log, uniform, int and choice")
        ((name, values),) = given.items()
        if name == "choice":
            if not values or len(set(map(as_key, values))) < len(values):
                raise ValueError("choice needs one or more values, and none twice")
        elif name == "int":
            if len(values) not in (2, 3) or values[0] > values[1] or min(values[2:], default=1) < 1:
                raise ValueError("int is [LOW, HIGH] or [LOW, HIGH, STEP], with LOW up to HIGH and STEP above 0")
            if max(map(abs, values)) >= 2**53:
                raise ValueError("int takes numbers below 2^53")
        elif len(values) != 2 or values[0] >= values[1]:
            raise ValueError(f"{name} is [LOW, HIGH], with LOW below HIGH")
        elif name == "log" and values[0] <= 0:
            raise ValueError("log takes the bounds themselves, such as [1e-4, 1e-1], and they must be above 0")
        return self

    @property
    def values(self) -> Sequence[Any] | None:
        """All values of the axis. None if they are real numbers."""
        return range(self.int[0], self.int[1] + 1, *self.int[2:]) if self.int else self.choice

    @property
    def examples(self) -> Sequence[Any]:
        """The values that are checked before the run: the ends of a range and some between, or every choice."""
        if self.values is not None:
            return self.choice or sorted({*self.values[:4], self.values[-1]})
        low, high = self.log or self.uniform or []
        return [low, low + (high - low) / math.pi, high]


Space = Mapping[str, Axis]


class NotAMapping(ValueError):
    """A key of the space reaches into a single value."""

    def __init__(self, place: Place, key: str) -> None:
        super().__init__(f"expected a mapping, as the space has {key}")
        self.place = place


def as_key(value: Any) -> str:
    """A text by which values are compared. It tells 1, 1.0 and true apart, as a model's function may."""
    return json.dumps(value, sort_keys=True)


def with_point(train: Mapping[str, Any], point: Point) -> dict[str, Any]:
    """The `train` mapping with a point's values put in. A whole mapping, such as `args`, goes in before `args.lr`."""
    merged = dict(train)
    for key in sorted(point):
        *path, last = key.split(".")
        holder = merged
        for depth, part in enumerate(path, 1):
            inner = holder.get(part)
            if part == "optimizer" and depth == 1 and isinstance(inner, str):
                inner = {"name": inner}
            # `larc: true` stands for a mapping of defaults.
            if not isinstance(inner, dict | None) and inner is not True:
                raise NotAMapping(tuple(path[:depth]), key)
            holder[part] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[part]
        holder[last] = point[key]
    return merged


def example_points(space: Space) -> Iterator[Point]:
    """Points to check: each example of each key, and combinations, since keys of `train` can rule each other out."""
    first = {key: axis.examples[0] for key, axis in space.items()}
    yield first
    for key, axis in space.items():
        yield from (first | {key: value} for value in axis.examples[1:])
    keys = [key for key in space if key.partition(".")[0] != "args"]
    for values in itertools.islice(itertools.product(*(space[key].examples for key in keys)), _MOST_COMBINATIONS):
        yield first | dict(zip(keys, values, strict=True))


def count_points(space: Space) -> int | None:
    """The number of points in a space. None if it has an axis of real numbers."""
    lengths = [len(axis.values) for axis in space.values() if axis.values is not None]
    return math.prod(lengths) if len(lengths) == len(space) else None


def grid_point(space: Space, number: int) -> Point:
    """The point of a grid with this number. Keys are sorted, so reordering them in the file changes no trial."""
    point = {}
    for key in sorted(space, reverse=True):
        values = space[key].values or ()
        number, index = divmod(number, len(values))
        point[key] = values[index]
    return {key: point[key] for key in space}


def describe_point(point: Point) -> str:
    return ", ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else as_text(v)}" for key, v in point.items())
