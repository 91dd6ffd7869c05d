"""What a file says about one source of a field: its axes, coordinates and units. The first file's is the reference."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from hpcdl.data.convert.points import Pair
from hpcdl.data.convert.units import is_date
from hpcdl.data.readers.base import Coordinate, Variable
from hpcdl.data.readers.coordinates import role_of

LIKE = "the dataset of 'like'"
"""What messages call the `file` of a description that comes from an earlier dataset."""


def encode(array: np.ndarray) -> str:
    np.save(stream := io.BytesIO(), np.array(array, order="C"))
    return base64.b64encode(stream.getvalue()).decode()


def decode(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))


class ArrayStore(dict[str, np.ndarray]):
    """Arrays by a digest of their content, so that coordinates which many sources share are kept once."""

    def keep(self, array: np.ndarray) -> str:
        key = xxhash.xxh3_64_hexdigest(repr((array.dtype.str, array.shape)).encode() + array.tobytes())
        self.setdefault(key, array)
        return key

    def dump(self) -> dict[str, str]:
        return {key: encode(array) for key, array in self.items()}

    @classmethod
    def load(cls, record: Mapping[str, str]) -> "ArrayStore":
        return cls({key: decode(text) for key, text in record.items()})


def dump_coordinate(coordinate: Coordinate, arrays: ArrayStore) -> dict[str, Any]:
    return {**vars(coordinate), "axes": list(coordinate.axes), "values": arrays.keep(coordinate.values)}


def load_coordinate(record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Coordinate:
    return Coordinate(**{**record, "axes": tuple(record["axes"]), "values": arrays[record["values"]]})


@dataclass(frozen=True)
class Description:
    """The axes, coordinates and units of one source in one file."""

    dims: list[str]
    roles: list[str]
    """For each axis, a word that is the same however a file names the dimension."""
    index: list[str]
    """The source's slice on each axis, as text."""
    axis: int | None
    """The axis that counts samples, before slicing."""
    units: list[str]
    """One for all values, or one for each chosen column."""
    calendar: str
    whole: list[Coordinate]
    """The coordinates before slicing."""
    chosen: list[Coordinate]
    """The coordinates after slicing. An axis that an index removes keeps a length of 1."""
    file: str = ""

    @classmethod
    def of(cls, variable: Variable, index: Sequence[int | slice], axis: int | None) -> "Description":
        dims = [*variable.dims, *[""] * len(variable.shape)][: len(variable.shape)]
        own = {each.axes[0]: each for each in variable.coordinates if each.is_dimension}
        known = ("time", "latitude", "longitude", "column")
        roles = [own[at].role if at in own and own[at].role in known else role_of(dim) for at, dim in enumerate(dims)]
        texts = [
            f"{part.start or ''}:{'' if part.stop is None else part.stop}:{part.step or ''}"
            if isinstance(part, slice)
            else str(part)
            for part in index
        ]
        whole = list(variable.coordinates)
        described = cls(dims, roles, texts, axis, [variable.units], variable.calendar, whole, whole)
        return described.choosing(index)

    def choosing(self, index: Sequence[int | slice | np.ndarray]) -> "Description":
        """This description with the `chosen` coordinates that an index of the whole variable gives."""

        def part(coordinate: Coordinate) -> Coordinate:
            values = coordinate.values
            for place, axis in enumerate(coordinate.axes):
                along = index[axis]
                values = values[
                    (slice(None),) * place + (slice(along, along + 1 or None) if isinstance(along, int) else along,)
                ]
            return replace(coordinate, values=values)

        return replace(self, chosen=[part(each) for each in self.whole])

    @property
    def kept(self) -> list[int]:
        """The axes that the slice leaves, with the one that counts samples first."""
        return sorted((at for at, part in enumerate(self.index) if ":" in part), key=lambda at: at != self.axis)

    @property
    def time(self) -> Coordinate | None:
        """The source's coordinate of time. One along the samples is preferred, and dates to plain numbers."""
        times = [each for each in self.chosen if each.role == "time" and len(each.axes) < 2 and each.values.size]

        def rank(each: Coordinate) -> tuple[bool, ...]:
            valid = [other for other in times if other.name == "valid_time" and other.axes == each.axes]
            # When a forecast was started, which GRIB calls `time`.
            is_start = "ref" in each.name.lower() or any(
                other.units == each.units and not np.array_equal(other.values, each.values) for other in valid
            )
            return each.axes == (self.axis,), is_date(each.units), not is_start, each.is_dimension

        return max(times, key=rank, default=None)

    def coordinate(self, path: str) -> Coordinate | None:
        """The coordinate that is stored at this path, if it says where the points within a sample are."""
        named = (each for each in self.chosen if each.path and each.path == path.strip("/"))
        return next((each for each in named if each.axes and self.is_fixed(each)), None)

    def is_fixed(self, coordinate: Coordinate) -> bool:
        """Whether the coordinate should be the same in all files, as those of time and of the samples are not."""
        if coordinate.role in ("time", "forecast_period", "step", "number", "realization", "expver"):
            return coordinate.is_dimension and coordinate.role != "time" and coordinate.axes != (self.axis,)
        return not any(axis == self.axis or self.roles[axis] == "time" for axis in coordinate.axes)

    def only_counts(self, coordinate: Coordinate) -> bool:
        """Whether the coordinate merely numbers the points of an axis that other coordinates describe."""
        beside = [each for each in self.whole if set(coordinate.axes) & set(each.axes)]
        if not coordinate.is_dimension or coordinate.units or len(beside) < 2 or coordinate.values.dtype.kind == "U":
            return False
        values = next(each.values for each in beside if each.name == coordinate.name)
        return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())

    def pair_axes(self, other: "Description", *, by_position: bool) -> dict[int, int]:
        """Maps each of these axes to one of `other`: by name, else by role, and with `by_position` else in order."""
        pairs: dict[int, int] = {}
        for own, theirs in ((self.dims, other.dims), (self.roles, other.roles)):
            for axis, word in enumerate(own):
                free = [at for at, each in enumerate(theirs) if each == word and at not in pairs.values()]
                if word and free and axis not in pairs:
                    pairs[axis] = free[0]
        left = [axis for axis in range(len(self.dims)) if axis not in pairs]
        free = [axis for axis in range(len(other.dims)) if axis not in pairs.values()]
        return pairs | (dict(zip(left, free, strict=True)) if by_position and len(left) == len(free) else {})

    def dump(self, arrays: ArrayStore) -> dict[str, Any]:
        lists = {"whole": self.whole, "chosen": self.chosen}
        fixed = {
            key: [dump_coordinate(each, arrays) for each in some if self.is_fixed(each)] for key, some in lists.items()
        }
        return {**vars(self), **fixed}

    @classmethod
    def load(cls, record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Description":
        lists = {key: [load_coordinate(each, arrays) for each in record[key]] for key in ("whole", "chosen")}
        return cls(**{**record, **lists})


def pair_coordinates(
    own: Sequence[Coordinate], others: Sequence[Coordinate], axes: Mapping[int, int]
) -> Iterator[Pair]:
    """Pairs the coordinates that describe the same thing on the same axes.

    The second of a pair gets the axis order of the first.
    """
    for each in own:
        mapped = [axes.get(axis, -1) for axis in each.axes]
        beside = [other for other in others if sorted(other.axes) == sorted(mapped)]
        alike = [other for other in beside if other.name == each.name]
        alike += [other for other in beside if other.role == each.role]
        alike += [other for other in beside if other.is_dimension and each.is_dimension]
        if alike:
            values = alike[0].values.transpose([alike[0].axes.index(axis) for axis in mapped])
            yield each, replace(alike[0], values=values)
