"""Converts between units, with UDUNITS for quantities and cftime for dates. Both are loaded only when needed."""

import datetime
import math
import re
import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hpcdl.errors import HpcdlError

_SINCE = re.compile(r"(?i)\s*(.+?)\s+since\s+(.+)")
_MONTHS = {"month": 1, "months": 1, "year": 12, "years": 12, "yr": 12}
_CALENDARS = {"": "standard", "gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_REAL_CALENDARS = {"standard", "proleptic_gregorian", "julian"}
# UDUNITS would read these as millibarns, and as degrees of arc times coulombs or farads.
_SPELLINGS = {r"mb": "mbar", r"(?i)deg(rees?)?\.?[ _]?c(elsius)?": "degC", r"(?i)deg(rees?)?\.? ?f": "degF"}
_SPELLINGS[r"(?i)deg(rees?)?\.? ?k(elvin)?"] = "K"


class UnknownUnits(HpcdlError):
    """Units that cannot be parsed, so that nothing is known of how they relate to others."""


class IncompatibleUnits(HpcdlError):
    """Units of different quantities, or dates in different calendars."""


class Linear(NamedTuple):
    """The map from x to (x * factor + offset) / divisor. The divisor keeps whole hours whole."""

    factor: float = 1.0
    offset: float = 0.0
    divisor: float = 1.0

    @property
    def changes(self) -> bool:
        return bool(self.offset) or not math.isclose(self.factor, self.divisor, rel_tol=1e-12)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float64) * self.factor + self.offset) / self.divisor if self.changes else values


def is_date(units: str) -> bool:
    return bool(_SINCE.fullmatch(units))


def calendar_name(calendar: str) -> str:
    return _CALENDARS.get(calendar.lower(), calendar.lower())


@cache
def conversion(units: str, target: str, calendar: str = "", target_calendar: str = "") -> Linear:
    """The linear map from values in `units` to values in `target`. Raises UnknownUnits or IncompatibleUnits."""
    calendars = calendar_name(calendar), calendar_name(target_calendar)
    if units == target and (calendars[0] == calendars[1] or not is_date(units)):
        return Linear()
    if not (units and target):
        raise UnknownUnits("units are given for only one of them")
    if is_date(units) and is_date(target):
        return _between_dates(units, target, *calendars)
    one, other = _parse(units), _parse(target)
    if is_date(units) or is_date(target) or not one.is_convertible(other):
        raise IncompatibleUnits("one cannot be converted to the other")
    offset, near, far = one.convert(np.array([0.0, 1.0, 2.0**30]), other).tolist()
    factor = (far - offset) / 2**30
    if not (math.isfinite(offset) and math.isclose(near, offset + factor, rel_tol=1e-9, abs_tol=1e-12 * abs(offset))):
        raise IncompatibleUnits("one is not a multiple of the other")
    return Linear(float(f"{factor:.15g}"), float(f"{offset:.15g}"))


def _parse(units: str) -> Any:
    import cf_units

    spelling = next((known for form, known in _SPELLINGS.items() if re.fullmatch(form, units.strip())), units)
    try:
        with cf_units.suppress_errors():
            unit = cf_units.Unit(spelling)
    except ValueError:
        raise UnknownUnits(f"'{units}' is not a known unit") from None
    if unit.is_unknown() or unit.is_no_unit():
        raise UnknownUnits(f"'{units}' is not a known unit")
    return unit


def _between_dates(units: str, target: str, calendar: str, target_calendar: str) -> Linear:
    if calendar != target_calendar and not {calendar, target_calendar} <= _REAL_CALENDARS:
        raise IncompatibleUnits(f"their calendars are {calendar} and {target_calendar}")
    (step, epoch), (target_step, target_epoch) = _split(units, calendar), _split(target, target_calendar)
    if step in _MONTHS and target_step in _MONTHS and epoch.day == target_epoch.day:
        months = 12 * (epoch.year - target_epoch.year) + epoch.month - target_epoch.month
        return Linear(_MONTHS[step], months, _MONTHS[target_step])
    days = epoch.toordinal() - target_epoch.toordinal()
    seconds = 86400 * days + _second_of_day(epoch) - _second_of_day(target_epoch)
    return Linear(_seconds_in(step, calendar), seconds, _seconds_in(target_step, target_calendar))


def _split(units: str, calendar: str) -> tuple[str, Any]:
    """Parses 'UNIT since DATE' into the unit that is counted and the date that it is counted from."""
    import cftime

    step, epoch = _SINCE.findall(units.strip())[0]
    try:
        with warnings.catch_warnings(action="ignore"):
            return step.lower(), cftime.num2date(0, f"seconds since {epoch}", calendar)
    except (ValueError, TypeError):
        raise UnknownUnits(f"'{epoch}' is not a date of the calendar '{calendar}'") from None


def _second_of_day(date: Any) -> float:
    return float(3600 * date.hour + 60 * date.minute + date.second + date.microsecond / 1e6)


def _seconds_in(step: str, calendar: str) -> float:
    if step not in _MONTHS:
        return conversion(step, "s").factor
    if calendar != "360_day":
        raise UnknownUnits(f"{step} have no fixed length")
    return _MONTHS[step] * 30 * 86400.0


def date_as_number(date: Any, units: str, calendar: str) -> float:
    """A cftime date as a number in these units."""
    step, epoch = _split(units, calendar)
    if step in _MONTHS and calendar != "360_day":
        days = date.day - epoch.day + (_second_of_day(date) - _second_of_day(epoch)) / 86400
        return float(12 * (date.year - epoch.year) + date.month - epoch.month + days / 31) / _MONTHS[step]
    seconds = 86400 * (date.toordinal() - epoch.toordinal()) + _second_of_day(date) - _second_of_day(epoch)
    return float(seconds / _seconds_in(step, calendar))


def format_time(value: float, units: str, calendar: str) -> str:
    """A time for a message: as a date if it is one, or else as the number with its units."""
    try:
        if is_date(units):
            step, epoch = _split(units, calendar_name(calendar))
            if step in _MONTHS and not (value * _MONTHS[step]) % 1:
                year, month = divmod(12 * epoch.year + epoch.month - 1 + int(value * _MONTHS[step]), 12)
                epoch, step, value = epoch.replace(year=year, month=month + 1), "s", 0
            seconds = round(value * _seconds_in(step, calendar_name(calendar)), 3)
            return str(epoch + datetime.timedelta(seconds=seconds)).removesuffix(":00").removesuffix(" 00:00")
    except (HpcdlError, ValueError, OverflowError):
        pass
    return f"{value:.10g} {units}".strip()
