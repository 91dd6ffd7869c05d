"""The period of time that a split takes, as in `{from: 2009-01, until: 2012}`."""

import datetime
import math
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from hpcdl.spec.base import Model
from hpcdl.spec.scalars import parse_scalar

_DATE = re.compile(
    r"(\d{4,})[-/](\d\d?)(?:[-/](\d\d?)(?:[T ] *(\d\d?)(?::(\d\d)(?::(\d\d))?)? *(?:Z|UTC|\+00:?00)?)?)?"
)
_DIGITS_OF_DAY = re.compile(r"(\d{4})(\d\d)(\d\d)")
_LIMITS = (range(1, 13), range(1, 32), range(24), range(60), range(60))


def date_parts(bound: float | str) -> tuple[int, ...] | None:
    """The year, month, day, hour, minute and second, as far as they are given. None if it is no date."""
    if isinstance(bound, int) and abs(bound) < 100_000:
        return (bound,)
    if not (found := _DATE.fullmatch(str(bound)) or _DIGITS_OF_DAY.fullmatch(str(bound))):
        return None
    parts = tuple(int(part) for part in found.groups() if part)
    return parts if all(part in limit for part, limit in zip(parts[1:], _LIMITS, strict=False)) else None


def _check_bound(value: Any) -> Any:
    bound = value.isoformat() if isinstance(value, datetime.date) else value
    bound = parse_scalar(bound.strip()) if isinstance(bound, str) else bound
    if (type(bound) in (int, float) and math.isfinite(bound)) or (isinstance(bound, str) and date_parts(bound)):
        return bound
    raise ValueError(
        f"{'an empty value' if bound is None else repr(value)} is neither a date nor a number; "
        "write it with the year first and in UTC, like 2008, 2008-12, 2008-12-24 or 2008-12-24T18:00"
    )


Bound = Annotated[int | float | str, BeforeValidator(_check_bound)]


class Period(Model):
    """The period of one split, with both ends included."""

    model_config = ConfigDict(populate_by_name=True)

    from_: Bound | None = Field(default=None, alias="from")
    """The first date of the split, such as `2009`, `2009-01` or `2009-01-15T06`; or a number, where time is no date.
    Default: the start of the data."""
    until: Bound | None = None
    """The last date of the split. All of it is included: `2012` reaches to the end of that year, and `2009-01-15` to
    the end of that day. Default: the end of the data."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_ is None and self.until is None:
            raise ValueError("a split by date needs 'from', 'until' or both")
        return self
