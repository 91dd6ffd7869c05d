"""Series whose times are out of order, repeat, have gaps or are paired wrongly."""

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import series, write

STEP = {"now": {"source": "t"}, "next": {"source": "t", "shift": 1}}


def pairs(lab, *files, **keys):
    """The values of each sample's two rows, from files that are given by their times."""
    for number, times in enumerate(files):
        series(lab.folder / f"f{number}.nc", times, **keys.get("written", {}))
    lab.convert("f*.nc", STEP, **{key: value for key, value in keys.items() if key != "written"})
    return list(zip(lab.read()["now"].tolist(), lab.read()["next"].tolist(), strict=True))


@pytest.mark.parametrize(
    ("overlap", "values", "origins"),
    [
        ("first", [0, 1, 2, 3, 4, 15], [[0, 0, 0, 0, 0, 1], [0, 1, 2, 3, 4, 2]]),
        ("last", [0, 21, 2, 13, 14, 15], [[0, 1, 0, 2, 2, 2], [0, 0, 2, 0, 1, 2]]),
    ],
)
def test_overlap_is_an_error_until_one_file_wins(lab, overlap, values, origins):
    series(lab.folder / "a.nc", [0, 1, 2, 3, 4])
    series(lab.folder / "b.nc", [3, 4, 5], [13, 14, 15])
    series(lab.folder / "c.nc", [1], [21])
    with pytest.raises(HpcdlError, match=r"overlaps in a\.nc and c\.nc.* 2020-01-01 04:00 to 2020-01-01 01:00"):
        lab.convert("*.nc", {"x": {"source": "t"}}, join=True)
    ds = open_dataset(lab.convert("*.nc", {"x": {"source": "t"}}, join=True, overlap=overlap))
    assert (ds[:]["x"].tolist(), ds.times(range(6)).tolist()) == (values, [0, 1, 2, 3, 4, 5])
    assert [each.tolist() for each in ds.origins(range(6))] == origins
    assert lab.results["left_out"] == {"gap_samples": 0, "overlap_rows": 3}


def test_a_restart_inside_a_file_is_an_overlap_too(lab):
    with pytest.raises(HpcdlError, match=r"time repeats in f0\.nc"):
        pairs(lab, [0, 1, 2, 1, 2, 3], join=True)
    assert pairs(lab, join=True, overlap="last") == [(0, 1), (1, 2), (2, 3)]
    assert pairs(lab) == [(0, 1), (1, 2), (1, 2), (2, 3)]


@pytest.mark.parametrize("join", [False, True])
def test_no_sample_spans_a_gap_inside_a_file(lab, join):
    assert pairs(lab, [0, 6, 12, 24, 30], join=join) == [(0, 6), (6, 12), (24, 30)]
    assert lab.results["left_out"]["gap_samples"] == 1
    assert len(pairs(lab, join=join, times="ignore")) == 4
    with pytest.raises(HpcdlError, match="2 would span a gap in time"):
        lab.convert("f0.nc", {"x": {"source": "t", "window": 4}}, join=join)


@pytest.mark.parametrize(
    ("since", "times"),
    [
        ("days since 2001-01-01", [0, 31, 59, 90, 151, 181]),
        ("days since 2001-01-01", [0, 365, 730, 1095, 1826, 2191]),
        ("months since 2001-01-01", [0, 1, 2, 3, 5, 6]),
        ("", [200111, 200112, 200201, 200202, 200204, 200205]),
        ("day as %Y%m%d.%f", [20010130.5, 20010131.5, 20010201.5, 20010202.5, 20010204.5, 20010205.5]),
    ],
)
def test_calendar_months_and_years_are_regular_steps(lab, since, times):
    found = pairs(lab, times[2:], times[:2], join=True, written={"since": since})
    assert found == [(times[at], times[at + 1]) for at in (0, 1, 2, 4)]
    assert "warnings" not in lab.results


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ([[0], [0], [0]], "starts at 0 in every file"),
        ([[0, 0], [0, 0]], "stays the same"),
        ([[0, 1, 2], [0, 1]], "starts at 0 in every file"),
        ([[0, 1, 2.4], [4.3, 7, 10.7, 16]], "uneven"),
    ],
)
def test_a_time_axis_that_says_nothing_only_gives_a_warning(lab, files, warning):
    assert len(pairs(lab, *files, join=True)) == sum(map(len, files)) - 1
    assert warning in lab.results["warnings"][0]


def test_epochs_are_compared_in_the_files_calendar(lab):
    series(lab.folder / "a.nc", [0, 1], [30, 31], since="days since 2000-03-01", calendar="360_day")
    series(lab.folder / "b.nc", [28, 29], since="days since 2000-02-01", calendar="360_day")
    assert joined(lab) == [28, 29, 30]
    series(lab.folder / "b.nc", [28, 29], since="days since 2000-02-01", calendar="noleap")
    with pytest.raises(HpcdlError, match="their calendars are noleap and 360_day"):
        joined(lab)
    ds = open_dataset(lab.convert("*.nc", {"x": {"source": "t"}}))
    np.testing.assert_array_equal(ds.times(range(4)), [0, 1, np.nan, np.nan])


def joined(lab):
    lab.convert("*.nc", STEP, join=True)
    return lab.read()["now"].tolist()


def test_a_companion_must_be_of_the_same_time(lab):
    fields = {"x": {"source": "t"}, "y": {"source": "t", "files": "b.nc"}}
    series(lab.folder / "a.nc", [24, 48])
    series(lab.folder / "b.nc", [0, 1], since="days since 2020-01-02")
    lab.convert("a.nc", fields)
    lab.convert("a.nc", {"x": {"source": "t[:-1]"}, "y": {"source": "t[1:]", "files": "b.nc"}})
    assert "warnings" not in lab.results
    series(lab.folder / "b.nc", [0, 2], since="days since 2020-01-02")
    with pytest.raises(HpcdlError, match=r"time in b\.nc is not that of a\.nc: row 1 is 2020-01-04, not 2020-01-03"):
        lab.convert("a.nc", fields)
    lab.convert("a.nc", fields, times="ignore")
    series(lab.folder / "b.nc", [0, 0])
    lab.convert("a.nc", fields)
    assert "is not that of" in lab.results["warnings"][0]


def test_the_ocean_model_has_its_time_in_a_further_coordinate(lab, corpus):
    files = sorted(map(str, corpus.glob("netcdf/nemo/*.nc")))
    ds = open_dataset(lab.convert(files[::-1], {"x": {"source": "tos[:, :2, :2]", "missing": 0}}, join=True))
    assert (ds.files, ds.calendar, "warnings" in lab.results) == (files, "360_day", False)
    assert np.diff(ds.times(range(3))).tolist() == [30 * 86400] * 2
    assert ds.coordinates("x")["nav_lat"].shape == (2, 2)


@pytest.mark.parametrize(("labels", "values"), [(["2020-01-02", "2020-01-01"], [1, 0]), (["late", "early"], [0, 1])])
def test_times_that_are_text_count_only_if_they_are_dates(lab, labels, values):
    for number, label in enumerate(labels):
        write(lab.folder / f"f{number}.nc", float(number), {"time": np.array([label])})
    lab.convert("*.nc", {"x": {"source": "t"}}, join=True)
    assert lab.read()["x"].tolist() == values


def test_a_companion_that_counts_from_0_in_each_file_only_gives_a_warning(lab):
    for number in range(2):
        series(lab.folder / f"a{number}.nc", [10 + 2 * number, 11 + 2 * number])
        series(lab.folder / f"b{number}.nc", [0, 1])
    lab.convert("a*.nc", {"x": {"source": "t"}, "y": {"source": "t", "files": "b*.nc"}})
    assert "time in b0.nc is not that of a0.nc" in lab.results["warnings"][0]
