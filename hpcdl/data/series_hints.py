"""The further fields and the split that `hpcdl inspect` proposes for a series, as lines of YAML."""

from collections.abc import Mapping

import numpy as np

from hpcdl.data.convert.columns import Column
from hpcdl.data.convert.description import Description
from hpcdl.data.convert.times import Times, time_of_rows
from hpcdl.data.readers.base import Variable
from hpcdl.spec.periods import date_parts

_DAY = 86400
_FEWEST_PERIODS, _TRAINING_SHARE, _DATES_LOOKED_AT = 5, 0.8, 10_000


def describe(column: Column) -> Description:
    return Description.of(column.variable, [slice(None)] * len(column.variable.shape), column.axis)


def dates_of(columns: list[Column]) -> Times | None:
    """The dates that a conversion of these columns would find for their rows, if any."""
    times = time_of_rows(map(describe, columns), columns[0].rows or 1)
    return times if times and "seconds" in times.stored() and np.isfinite(times.values).all() else None


def clock_cycles(times: Times) -> list[str]:
    """The cycles of a `clock` that the rows are close enough to resolve. A single row gets them all."""
    steps = np.diff(np.unique(times.values)) * times.stored()["seconds"][0]
    step = steps.min() if len(steps) else 0
    return ["hour_of_day"] * bool(step < 0.99 * _DAY) + ["day_of_year"] * bool(step < 350 * _DAY)


def split_by_date(times: Times) -> str:
    """A `split` that keeps the last fifth of the years, months or days for validation. Empty if there are too few."""
    ordered = np.unique(times.values)
    some = ordered[:: -(-len(ordered) // _DATES_LOOKED_AT)].tolist()
    dates = [date_parts(times.format(value).partition(" ")[0]) for value in some]
    for length in (1, 2, 3) if all(date and len(date) == 3 for date in dates) else ():
        periods = sorted({date[:length] for date in dates if date})
        if len(periods) >= _FEWEST_PERIODS:
            at = int(_TRAINING_SHARE * len(periods))
            last, first = (
                "-".join([f"{year:04}", *(f"{x:02}" for x in rest)]) for year, *rest in periods[at - 1 : at + 1]
            )
            return f"split: {{train: {{until: {last}}}, val: {{from: {first}}}}}"
    return ""


def place_coordinates(column: Column) -> list[str]:
    """The paths of the latitude and the longitude within a sample, if no value of them is missing."""
    described = describe(column)
    known = [
        each for each in described.chosen if each.role in ("latitude", "longitude") and each.values.dtype.kind != "U"
    ]
    usable = [each for each in known if described.coordinate(each.path) and np.isfinite(each.values).all()]
    return [each.path for each in usable] if column.axis is not None else []


def static_maps(column: Column, variables: Mapping[str, Variable]) -> list[str]:
    """The variables that lie on two or more dimensions of a sample, and on no others."""
    within = {dim for axis, dim in enumerate(column.variable.dims) if dim and axis != column.axis}
    return [name for name, each in variables.items() if len(each.dims) > 1 and within.issuperset(each.dims)]
