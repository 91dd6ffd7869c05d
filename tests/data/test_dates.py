"""Splits by date, clocks, and the times of shifted rows."""

import datetime

import cftime
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import ValidationError

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import series, write

DAYS = "days since 2007-01-01"
X = {"x": {"source": "t"}}
STEPS = {"x": {"source": "t", "window": 3, "shift": -1}, "y": {"source": "t", "shift": 2}}


def ends(lab, split):
    values = lab.read(split)["x"]
    return values[0], values[-1], len(values)


@pytest.mark.parametrize(
    ("until", "first"),
    [(2008, 2009), ("2008-12", "2009-1"), (datetime.date(2008, 12, 31), 20090101), ("2008-12-31 12:00", "2009/01/01")],
)
def test_both_ends_are_included_however_they_are_written(lab, until, first):
    series(lab.folder / "a.nc", np.arange(0, 1096, 0.5), since=DAYS)
    lab.convert("a.nc", X, split={"train": {"until": until}, "val": {"from": first, "until": "2009-02"}})
    assert (ends(lab, "train"), ends(lab, "val")) == ((0, 730.5, 1462), (731, 789.5, 118))


@pytest.mark.parametrize("join", [True, False])
def test_no_row_is_on_both_sides_of_a_date(lab, join):
    series(lab.folder / "b.nc", range(20), since=DAYS)
    series(lab.folder / "a.nc", np.arange(20) * 24, range(20, 40), since="hours since 2007-01-21")
    split = {"train": {"from": "2007-01-11", "until": "2007-01-28"}, "val": {"until": "2007-01-10"}}
    lab.convert("*.nc", STEPS, join=join, split=split | {"test": {"from": "2007-01-29"}})
    for name, rows in {"val": range(10), "train": range(10, 28), "test": range(28, 40)}.items():
        starts = [row for row in rows[:-3] if join or not 17 <= row < 20]
        assert sorted(np.column_stack([*lab.read(name).values()]).tolist()) == [[*range(at, at + 4)] for at in starts]


def test_dates_are_in_each_file_s_calendar_and_months_need_no_length(lab):
    series(lab.folder / "a.nc", range(400), since=DAYS, calendar="360_day")
    series(lab.folder / "b.nc", range(400), since=DAYS, calendar="noleap")
    lab.convert("*.nc", X, split={"train": {"until": 2007}})
    assert lab.results["samples"] == {"train": 360 + 365}
    series(lab.folder / "m", np.arange(36) + 0.5, since="months since 2007-01-01")
    lab.convert("m", X, split={"train": {"from": "2007-01-01", "until": "2008-02"}, "val": {"from": 2009}})
    assert lab.results["samples"] == {"train": 14, "val": 12}


def test_a_coordinate_that_is_no_date_is_split_by_its_number(lab):
    write(lab.folder / "a.nc", np.arange(10.0), {"time": np.arange(10, dtype="f4") * np.float32(0.1)})
    lab.convert("a.nc", X, split={"train": {"until": 0.3}, "val": {"from": 0.7}})
    assert (ends(lab, "train"), ends(lab, "val")) == ((0, 3, 4), (7, 9, 3))
    with pytest.raises(HpcdlError, match="split 'train': 2008-12 is a date, but time is a plain number"):
        lab.convert("a.nc", X, split={"train": {"until": "2008-12"}})
    write(lab.folder / "b.nc", np.arange(4.0), {"reynolds": [100, 400, 200, 300]})
    lab.convert("b.nc", X, split={"train": {"until": 200}, "val": {"from": 300}})
    assert (lab.read()["x"].tolist(), lab.read("val")["x"].tolist()) == ([0, 2], [1, 3])


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"train": {"until": 2030}}, "split 'train': 2030 is in no file: time runs from 2007-01-01 to 2007-04-10"),
        ({"train": {"until": "2007-04-11"}}, "2007-04-11 is in no file"),
        ({"train": {"from": "2006-12-31"}}, "2006-12-31 is in no file"),
        ({"train": {"until": "2007-02"}}, "2007-02 is in no file: time goes from 2007-01-31 straight to 2007-03-01"),
        ({"train": {"until": "2007-02-30"}}, "2007-02-30 is not a date of the files' standard calendar"),
        ({"train": {"until": 2007.5}}, "2007.5 is no date"),
        ({"train": {"from": "2007-03", "until": "2007-01"}}, "would end before it begins"),
        (
            {"train": {"until": "2007-03"}, "val": {"from": "2007-03-31"}},
            "'val' overlap: both have 2007-03-31",
        ),
        ({"train": {"until": "2007-01-03"}}, "'train' would be empty: it has 3 rows, and a sample spans 4"),
    ],
)
def test_a_period_that_does_not_fit_the_files_is_refused(lab, split, message):
    series(lab.folder / "a.nc", [*range(31), *range(59, 100)], since=DAYS)
    with pytest.raises(HpcdlError, match=message):
        lab.convert("a.nc", STEPS, split=split)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": {"train": {"until": "01/02/2008"}}}, "neither a date nor a number"),
        ({"split": {"train": {"until": "2008-13"}}}, "neither a date nor a number"),
        ({"split": {"train": {}}}, "needs 'from', 'until' or both"),
        ({"split": {"train": 0.8, "val": {"from": 2009}}}, "either all splits are shares"),
        ({"split": {"train": {"until": 2008}}, "split_by": "file"}, "'split_by' deals out shares"),
        ({"fields": {"c": {"clock": "hour"}}}, "unknown clock 'hour'"),
        ({"fields": {"c": {"clock": "hour_of_day", "source": "t"}}}, "'source' does not go with 'clock'"),
    ],
)
def test_keys_that_make_no_sense_are_refused(lab, keys, message):
    with pytest.raises(ValidationError, match=message):
        lab.convert("a.nc", **{"fields": X, **keys})


def test_files_without_dates_take_no_periods_or_clocks(lab):
    lab.hdf5("a.h5", t=np.arange(5.0))
    with pytest.raises(HpcdlError, match=r"a\.h5: the split is by 'from' and 'until', but the samples have no time"):
        lab.convert("a.h5", X, split={"train": {"until": 3}})
    series(lab.folder / "a.nc", range(5), since="s")
    for file, cause in {"a.h5": "its samples have no time", "a.nc": "time is a plain number"}.items():
        with pytest.raises(HpcdlError, match=f"{file}: field 'c': a clock needs the date of each sample, but {cause}"):
            lab.convert(file, X | {"c": {"clock": "hour_of_day"}})


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"])
def test_a_clock_follows_the_calendar(lab, calendar):
    units, hours = "hours since 1580-03-01 06:00", np.arange(60) * 100_003.0
    series(lab.folder / "a.nc", hours, since=units, calendar=calendar)
    clocks = {"c": {"clock": ["hour_of_day", "day_of_year"]}, "w": {"clock": "day_of_year", "window": 2, "shift": 1}}
    ds = open_dataset(lab.convert("a.nc", X | clocks))
    turns = []
    for date in cftime.num2date(hours, units, calendar):
        start = date.replace(month=1, day=1, hour=0)
        turns.append([date.hour / 24, (date - start) / (start.replace(year=date.year + 1) - start)])
    expected = np.stack([wave(2 * np.pi * np.array(turns)) for wave in (np.sin, np.cos)], -1).reshape(-1, 4)
    assert_allclose(ds[:]["c"], expected[:-2], atol=1e-6)
    assert_allclose(ds[:]["w"][:, 1], expected[2:, 2:], atol=1e-6)
    assert_array_equal(ds.clock("w", ds.times(range(len(ds)), 2)), ds[:]["w"][:, 1])
    assert ds.clocks == {"c", "w"}


def test_shifted_times_cross_files_and_go_on_by_calendar_months(lab):
    firsts = [datetime.datetime(2007 + month // 12, month % 12 + 1, 1) for month in range(16)]
    days = cftime.date2num(firsts, DAYS)
    series(lab.folder / "b.nc", days[:5], since=DAYS)
    series(lab.folder / "a.nc", days[5:12], since=DAYS)
    ds = open_dataset(lab.convert("*.nc", X | {"y": {"source": "t", "shift": 1}}, join=True))
    assert_array_equal(ds.times(range(11), 5), days[5:])
    assert_array_equal(ds.times(range(1, 11), -1), days[:10])
    series(lab.folder / "c", [0, 6, 12, 48, 54, 60])
    ds = open_dataset(lab.convert("c", X | {"y": {"source": "t", "shift": 1}}))
    assert (ds.time_step, ds.times(range(4), 2).tolist()) == (6, [12, 18, 60, 66])
