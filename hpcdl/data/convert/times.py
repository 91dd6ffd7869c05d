"""The times of an input's rows, and whether its companions have the same."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from hpcdl.data.convert.alignment import FieldSource
from hpcdl.data.convert.description import Description, decode, encode
from hpcdl.data.convert.inputs import Input
from hpcdl.data.convert.units import IncompatibleUnits, UnknownUnits, calendar_name, conversion, format_time, is_date
from hpcdl.data.manifest import StoredTime
from hpcdl.data.readers.base import Coordinate
from hpcdl.errors import HpcdlError


@dataclass(frozen=True)
class Times:
    """The time of each row of one input."""

    name: str
    values: np.ndarray
    units: str
    calendar: str
    rounding: float
    """How far rounding to the file's type may have moved the values."""

    @classmethod
    def of(cls, coordinate: Coordinate) -> "Times":
        values = coordinate.values.ravel()
        precision = np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
        rounding = float(max(precision, 1e-14) * np.abs(np.nan_to_num(values)).max(initial=0))
        calendar = calendar_name(coordinate.calendar) if is_date(coordinate.units) else ""
        return cls(coordinate.name, values.astype(np.float64), coordinate.units, calendar, rounding)

    def like(self, other: "Times") -> "Times":
        """These times in the units of `other`. Raises UnknownUnits or IncompatibleUnits."""
        change = conversion(self.units, other.units, self.calendar, other.calendar)
        values = change.apply(self.values)
        rounding = self.rounding * change.factor / change.divisor + 1e-14 * abs(change.offset / change.divisor)
        return replace(self, values=values, units=other.units, calendar=other.calendar, rounding=rounding)

    def format(self, value: float) -> str:
        return format_time(value, self.units, self.calendar)

    def stored(self) -> StoredTime:
        """The manifest's description of these times, without what depends on the other files and the fields."""
        time: StoredTime = {"name": self.name, "units": self.units, "calendar": self.calendar, "tiles": 1}
        if is_date(self.units):
            with suppress(HpcdlError):
                change = conversion(self.units, "seconds since 1970-01-01", self.calendar, self.calendar)
                time["seconds"] = [change.factor / change.divisor, change.offset / change.divisor]
        return time

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "values": encode(self.values)}

    @classmethod
    def load(cls, record: Mapping[str, Any]) -> "Times":
        return cls(**{**record, "values": decode(record["values"])})


class CompanionTime(TypedDict):
    """How the time of a field's companion compares with that of its file."""

    name: str
    difference: str
    """The first difference in words, or "" if the times agree."""
    is_certain: bool
    """Whether a difference is an error. It is not if the two cannot be compared."""
    starts: list[str]
    """For the file and the companion: its first time if that is 0, 1 or its only one, or else nothing."""
    zeros: list[int]
    """For the file and the companion: how many times it has if all are 0, or else 0."""


def time_tolerance(series: Sequence[Times]) -> float:
    """The distance below which two times are the same. All `series` must be in the same units."""
    steps = [steps[steps > 0] for each in series if (steps := np.abs(np.diff(each.values))).any()]
    step = min((float(each.min()) for each in steps if each.size), default=0.0)
    rounding = 2 * max(each.rounding for each in series)
    return min(max(rounding, step / 1000), step / 4) if step else rounding


def time_of_rows(described: Iterable[Description], rows: int) -> Times | None:
    """The rows' times, from the first source that has any. An input's own files come before its companions."""
    timed = [(each.time, each.axis) for each in described if each.time]
    for time, axis in timed:
        if time.axes == (axis,):
            # Events and observations have times too, but they are no series.
            is_series = time.is_dimension or len(np.unique(time.values)) == rows
            return Times.of(time) if is_series else None
    return Times.of(replace(timed[0][0], values=timed[0][0].values.ravel()[:1])) if timed and rows == 1 else None


def coordinate_of_rows(described: Iterable[Description]) -> Times | None:
    """What a split by period can go by if the rows are no series: repeated times, or their dimension's coordinate."""
    along = [(each, each.time) for each in described if each.axis is not None]
    found = [time for each, time in along if time and time.axes == (each.axis,)]
    found += [one for each, _ in along for one in each.chosen if one.axes == (each.axis,) and one.is_dimension]
    return next((Times.of(each) for each in found if each.values.dtype.kind in "iuf"), None)


def check_clock(name: str, file: str, times: Times | None) -> None:
    if not times:
        problem = "its samples have no time"
    elif not np.isfinite(times.values).all():
        problem = f"{times.name} has missing values"
    elif not is_date(times.units):
        problem = f"{times.name} is a plain number, not in units like 'hours since 2000-01-01'"
    elif "seconds" not in times.stored():
        problem = f"'{times.units}' gives no exact dates in the {times.calendar} calendar"
    else:
        return
    raise HpcdlError(f"{file}: field '{name}': a clock needs the date of each sample, but {problem}")


def compare_companions(described: Sequence[tuple[FieldSource, Description]]) -> dict[str, CompanionTime]:
    """Compares the times of each field's companion with those of its file.

    A companion is only compared with a source that has equally many times.
    """
    own = [each for subject, each in described if not subject.spec.files and each.time]
    compared: dict[str, CompanionTime] = {}
    for subject, companion in described:
        if not subject.spec.files or not (time := companion.time):
            continue
        alike = [each for each in own if each.time and each.time.values.size == time.values.size]
        if results := [_compare(each, companion) for each in alike]:
            result = min(results, key=lambda each: bool(each["difference"]))
            if result["difference"] or subject.name not in compared:
                compared[subject.name] = result
    return compared


def _compare(own: Description, companion: Description) -> CompanionTime:
    assert own.time and companion.time
    mine, theirs = Times.of(own.time), Times.of(companion.time)
    zeros = [0 if each.values.any() else len(each.values) for each in (mine, theirs)]
    starts = [
        f"{each.values[0]} {each.units}" if each.values[0] in (0, 1) or len(each.values) == 1 else ""
        for each in (mine, theirs)
    ]
    result: CompanionTime = {
        "name": theirs.name,
        "difference": "",
        "is_certain": True,
        "starts": starts,
        "zeros": zeros,
    }
    try:
        converted = theirs.like(mine)
    except (UnknownUnits, IncompatibleUnits) as error:
        if np.array_equal(mine.values, theirs.values) and not (mine.units and theirs.units):
            return result
        both_dates = isinstance(error, IncompatibleUnits) and is_date(mine.units) and is_date(theirs.units)
        return {**result, "difference": str(error), "is_certain": both_dates}
    if not (differ := _differing(mine, converted)).size:
        return result
    # Slices may pair each time with a later one on purpose.
    whole = [
        Times.of(next(c for c in each.whole if c.name == time.name))
        for each, time in ((own, mine), (companion, theirs))
    ]
    if len(whole[0].values) == len(whole[1].values) and not _differing(whole[0], whole[1].like(mine)).size:
        return result
    at = differ[0]
    is_count = any(not each.units and len(each.values) > 1 and each.values[0] in (0, 1) for each in (mine, theirs))
    difference = f"row {at} is {mine.format(converted.values[at])}, not {mine.format(mine.values[at])}"
    return {**result, "difference": difference, "is_certain": not is_count}


def _differing(one: Times, other: Times) -> np.ndarray:
    return np.flatnonzero(np.abs(one.values - other.values) > time_tolerance([one, other]))


def check_companions(inputs: Sequence[Input], compared: Sequence[Mapping[str, CompanionTime]]) -> list[str]:
    """Raises if a companion is of another time. Returns warnings about those whose time says nothing."""
    warnings = []
    for name in dict.fromkeys(name for each in compared for name in each):
        every = [(given, each[name]) for given, each in zip(inputs, compared, strict=True) if name in each]
        zeros = np.array([each["zeros"] for _, each in every])
        is_always_zero = bool((zeros.all(axis=0) & (zeros.sum(axis=0) > 1)).any())
        starts = [{each["starts"][side] for _, each in every} for side in (0, 1)]
        start_again = [len(every) > 1 and len(some) == 1 and "" not in some for some in starts]
        says_nothing = is_always_zero or sum(start_again) == 1
        doubts = []
        for given, each in every:
            if each["difference"]:
                text = f"{each['name']} in {given.file_of(name)} is not that of {given.name}: {each['difference']}"
                if each["is_certain"] and not says_nothing:
                    raise HpcdlError(
                        f"field '{name}': {text}; pair the files by 'key', or say 'times: ignore' if this is meant"
                    )
                doubts.append(text)
        warnings += doubts[:1]
    return warnings
