"""Finds the rows of each input that a split by date, or by a coordinate's number, takes."""

import datetime
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpcdl.data.convert.survey import SurveyedInput
from hpcdl.data.convert.timeline import regular_step
from hpcdl.data.convert.times import Times
from hpcdl.data.convert.units import date_as_number, is_date
from hpcdl.errors import HpcdlError
from hpcdl.spec.periods import Period, date_parts


@dataclass(frozen=True)
class _Axis:
    """The times of the rows of all inputs that share a calendar, in the units of the first."""

    unit: Times
    values: dict[int, np.ndarray]
    """The times of each input's rows, by the input's position."""
    slack: float

    def ends(self, bound: float | str) -> tuple[float, float]:
        """The interval that a bound stands for: a whole year, month or day, or a single number.

        It allows for rounding.
        """
        name, units, calendar = self.unit.name, self.unit.units, self.unit.calendar
        if not is_date(units):
            if isinstance(bound, str):
                raise HpcdlError(
                    f"{bound} is a date, but {name} is a plain number{f' in {units}' * bool(units)}, "
                    f"from {self.span()}; give a number"
                )
            return bound - self.slack, float(np.nextafter(bound + self.slack, np.inf))
        if not (parts := date_parts(bound)):
            raise HpcdlError(f"{bound} is no date, and {name} has dates, from {self.span()}")
        try:
            begin, end = (date_as_number(date, units, calendar) for date in _begin_and_end(parts, calendar))
        except ValueError:
            raise HpcdlError(f"{bound} is not a date of the files' {calendar} calendar") from None
        return begin - self.slack, end - self.slack

    def has(self, bound: float | str) -> bool:
        """Whether the files cover a bound: a row lies in it, or it falls between two rows and is near one."""
        (begin, end), times = self.ends(bound), np.unique(np.concatenate(list(self.values.values())))
        if ((times >= begin) & (times < end)).any():
            return True
        steps = np.diff(times)
        step = (regular_step(steps) or steps.max() if len(steps) else 0) - 4 * self.slack
        return end - begin < step and np.minimum(abs(times - begin), abs(times - end)).min() < step

    def span(self) -> str:
        times = np.concatenate(list(self.values.values()))
        return f"{self.unit.format(times.min())} to {self.unit.format(times.max())}"

    def nearest(self, bound: float | str) -> str:
        (begin, _), times = self.ends(bound), np.concatenate(list(self.values.values()))
        if not times.min() < begin < times.max():
            return f"{self.unit.name} runs from {self.span()}"
        before, after = times[times < begin].max(), times[times >= begin].min()
        return f"{self.unit.name} goes from {self.unit.format(before)} straight to {self.unit.format(after)}"


def rows_in_periods(periods: Mapping[str, Period], inputs: Sequence[SurveyedInput]) -> dict[int, np.ndarray]:
    """The number of each row's period, or -1, by the position of each input that names no split of its own."""
    axes = _axes(inputs)
    numbers = {at: np.full(len(values), -1) for axis in axes for at, values in axis.values.items()}
    for number, (name, period) in enumerate(periods.items()):
        try:
            limits = [_limits(period, axis) for axis in axes]
            for bound in (bound for bound in (period.from_, period.until) if bound is not None):
                if axes and not any(axis.has(bound) for axis in axes):
                    raise HpcdlError(f"{bound} is in no file: {axes[0].nearest(bound)}")
        except HpcdlError as error:
            raise HpcdlError(f"split '{name}': {error}") from None
        for axis, (begin, end) in zip(axes, limits, strict=True):
            for at, values in axis.values.items():
                inside = (values >= begin) & (values < end)
                if (taken := np.flatnonzero(inside & (numbers[at] >= 0))).size:
                    raise HpcdlError(
                        f"the splits '{list(periods)[numbers[at][taken[0]]]}' and '{name}' overlap: both have "
                        f"{axis.unit.format(values[taken[0]])} of {inputs[at].input.name}; "
                        "'from' and 'until' are both included"
                    )
                numbers[at][inside] = number
    return numbers


def _limits(period: Period, axis: _Axis) -> tuple[float, float]:
    begin = -np.inf if period.from_ is None else axis.ends(period.from_)[0]
    end = np.inf if period.until is None else axis.ends(period.until)[1]
    if begin >= end:
        raise HpcdlError(f"it would end before it begins: from {period.from_} until {period.until}")
    return begin, end


def _axes(inputs: Sequence[SurveyedInput]) -> list[_Axis]:
    calendars: dict[str, dict[int, Times]] = {}
    for at, each in enumerate(inputs):
        if each.input.split or not each.rows:
            continue
        if not each.times:
            raise HpcdlError(
                f"{each.input.name}: the split is by 'from' and 'until', but the samples have no time or other "
                "coordinate; check the fields' 'axis', or split by shares"
            )
        if not np.isfinite(each.times.values).all():
            raise HpcdlError(f"{each.input.name}: {each.times.name} has missing values, so it cannot tell the splits")
        known = calendars.setdefault(each.times.calendar, {})
        try:
            known[at] = each.times.like(next(iter(known.values()), each.times))
        except HpcdlError as error:
            first = inputs[next(iter(known))].input.name
            raise HpcdlError(
                f"{each.input.name}: the split needs {each.times.name} in the units of {first}, but {error}"
            ) from None
    axes = []
    for known in calendars.values():
        values = {at: times.values[inputs[at].skipped :][: inputs[at].rows] for at, times in known.items()}
        steps = np.diff(np.unique(np.concatenate(list(values.values()))))
        slack = min(max(times.rounding for times in known.values()), (regular_step(steps) or np.inf) / 8)
        axes.append(_Axis(next(iter(known.values())), values, slack))
    return axes


def _begin_and_end(parts: tuple[int, ...], calendar: str) -> tuple[object, object]:
    """The first moment of a year, month, day, hour, minute or second, and that of the next."""
    import cftime

    with warnings.catch_warnings(action="ignore"):
        year, month, day, hour, minute, second = (*parts, *(1, 1, 0, 0, 0)[len(parts) - 1 :])
        begin = cftime.datetime(year, month, day, hour, minute, second, calendar=calendar)
        if len(parts) == 1:
            return begin, begin.replace(year=begin.year + 1)
        seconds = (86400 * begin.daysinmonth, 86400, 3600, 60, 1)[len(parts) - 2]
        return begin, begin + datetime.timedelta(seconds=seconds)
