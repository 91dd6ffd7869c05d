"""Maps values to positions along an axis, and picks round values to mark."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from hpcdl.report.wording import with_prefix
from hpcdl.spec.base import format_duration

Scale = Literal["linear", "count", "time", "amount", "auto"]
"""`count` marks whole numbers, `time` is in seconds, `amount` starts at 0, and `auto` may turn logarithmic."""

_MARKS = 5
_LOG_FROM = 30
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)


@dataclass(frozen=True)
class ChartAxis:
    low: float
    high: float
    marks: list[tuple[float, str]]
    is_log: bool = False

    def share(self, value: float) -> float:
        """The position of a value, from 0 at the low end of the axis to 1 at the high end."""
        return ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)


def axis_for(values: Iterable[float], scale: Scale, margin: float = 0.04) -> ChartAxis:
    found = list(values)
    low, high = min(found), max(found)
    if scale == "auto" and low > 0 and high > _LOG_FROM * low:
        return _logarithmic(math.log10(low), math.log10(high), margin)
    scale = "linear" if scale in ("time", "amount") and low < 0 else scale
    from_zero = scale in ("time", "amount")
    low = 0 if from_zero else low
    is_flat = high - low <= max(1e-8 * abs(high), 1e-290)
    room = (1 if scale == "count" else abs(high) / 10 or 1) if is_flat else (high - low) * margin
    low, high = 0 if from_zero else low - room, high + room
    step = _step((high - low) / _MARKS, scale)
    marks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return ChartAxis(low, high, [(mark, _label(mark, step, scale)) for mark in marks])


def _step(least: float, scale: Scale) -> float:
    if scale == "time":
        if least > _TIME_STEPS[-1]:
            return 86400 * _step(least / 86400, "count")
        return 0.1 if least < 0.1 else next(step for step in (0.2, 0.5, *_TIME_STEPS) if step >= least)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
    return max(step, 1) if scale == "count" else step


def _label(value: float, step: float, scale: Scale) -> str:
    if not value:
        return "0"
    if scale == "time":
        return format_duration(value)
    if scale == "amount" and step >= 500:
        return with_prefix(value)
    if step >= 1 and abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.10g}"


def _logarithmic(low: float, high: float, margin: float) -> ChartAxis:
    low, high = low - (high - low) * margin, high + (high - low) * margin
    every = math.ceil((high - low) / _MARKS)
    factors = (1, 3) if high - low < 3 else (1,)
    powers = [power for power in range(math.floor(low), math.ceil(high)) if power % every == 0]
    marks = [mark for power in powers for factor in factors if (mark := factor * 10.0**power)]
    return ChartAxis(low, high, [(mark, f"{mark:g}") for mark in marks if low <= math.log10(mark) <= high], is_log=True)
