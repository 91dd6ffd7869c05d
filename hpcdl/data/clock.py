"""The values of `clock` fields, and the times of rows past the end of a series.

Ranks use this, and their environment may lack cftime, so only steps of calendar months load it.
"""

from collections.abc import Sequence

import numpy as np

from hpcdl.data.manifest import StoredTime

_DAY = 86400
_YEAR_LENGTHS = {"noleap": 365, "all_leap": 366, "360_day": 360}
_GREGORIAN_REFORM, _JULIAN_LAG = -141427, 13  # in days, from and on 1 January 1970


def clock_values(cycles: Sequence[str], times: np.ndarray, time: StoredTime) -> np.ndarray:
    """The sine and the cosine of each cycle, on a new last axis. Both cycles begin at midnight on 1 January."""
    factor, offset = time["seconds"]
    days = (np.asarray(times, np.float64) * factor + offset) / _DAY
    turns = [days % 1 if cycle == "hour_of_day" else _share_of_year(days, time["calendar"]) for cycle in cycles]
    return np.stack([wave(2 * np.pi * each) for each in turns for wave in (np.sin, np.cos)], -1).astype(np.float32)


def _share_of_year(days: np.ndarray, calendar: str) -> np.ndarray:
    """How much of its year has passed at each time. `days` count from 1 January 1970 of the calendar."""
    if calendar in _YEAR_LENGTHS:
        return days / _YEAR_LENGTHS[calendar] % 1
    if calendar == "julian":
        since_leap_year = (days + 731) % 1461
        return np.where(since_leap_year < 366, since_leap_year / 366, (since_leap_year - 366) / 365 % 1)
    years = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]").astype("datetime64[Y]")
    start, end = ((years + count).astype("datetime64[D]").astype(np.int64) for count in (0, 1))
    share = (days - start) / (end - start)
    if calendar == "standard":
        return np.where(days < _GREGORIAN_REFORM, _share_of_year(days - _JULIAN_LAG, "julian"), share)
    return share


def times_after(times: np.ndarray, rows: np.ndarray, time: StoredTime) -> np.ndarray:
    """The times so many `rows` later, by the usual step. They are NaN if there is no such step."""
    step = time.get("step", np.nan)
    later = times + np.where(rows == 0, 0, rows * step)
    if "seconds" not in time or time["calendar"] == "360_day" or np.isnan(step):
        return later
    days = step * time["seconds"][0] / _DAY
    months = round(days / 30.44)
    if months and abs(days - 30.44 * months) < 2.5 and time.get("uneven"):
        for at in np.flatnonzero((rows != 0) & np.isfinite(times)).tolist():
            later[at] = _months_after(times[at], months * int(rows[at]), time)
    return later


def _months_after(value: float, months: int, time: StoredTime) -> float:
    """A time so many months later, on the same day. A date in the middle of its month, or on its last day, stays so."""
    import cftime

    date = cftime.num2date(value, time["units"], time["calendar"])
    year, month = divmod(12 * date.year + date.month - 1 + months, 12)
    first = date.replace(year=year, month=month + 1, day=1)
    if date.day - 1 + (date.hour + date.minute / 60) / 24 == date.daysinmonth / 2:
        middle = first.replace(day=1 + first.daysinmonth // 2, hour=first.daysinmonth % 2 * 12)
        return float(cftime.date2num(middle, time["units"], time["calendar"]))
    day = first.daysinmonth if date.day == date.daysinmonth else min(date.day, first.daysinmonth)
    return float(cftime.date2num(first.replace(day=day), time["units"], time["calendar"]))
