"""Companions that serve all files, coordinates as fields, and forecasts from the last rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import maps, series, with_proposals

DEPTH = np.where(np.eye(3, 4), np.nan, np.arange(12.0).reshape(3, 4))
SHARED = {"source": "depth[0]", "files": "depth.nc", "per": "file", "missing": "mask", "normalize": "minmax"}
STEPS = {"x": {"source": "t", "window": 2}, "y": {"source": "t", "shift": 2}}


def test_one_companion_serves_all_files_and_like_carries_it(lab):
    maps(lab.folder / "depth.nc", DEPTH[::-1], times=[-99], lat=(-60, 0, 60), name="depth")
    for hour in (0, 1):
        maps(lab.folder / f"t{hour}.nc", hour, times=[hour])
    fields = {"t": {"source": "t"}, "depth": SHARED, "twice": {"from": "depth", "missing": "nan"}}
    first = open_dataset(lab.convert("t*.nc", fields))
    assert_array_equal(lab.read()["depth"], [DEPTH, DEPTH])
    assert first.static == {"depth", "depth_mask", "twice"}
    (lab.folder / "depth.nc").unlink()
    maps(lab.folder / "new", 5, times=[7], lat=(-60, 0, 60))
    for _ in range(2):
        ds = open_dataset(lab.convert("new", like=str(lab.out)))
        for name in first.static:
            assert_array_equal(ds[0][name], first[0][name])
        assert (ds.static, ds.dims["depth"]) == (first.static, ("lat", "lon"))
    maps(lab.folder / "elsewhere", 5, lat=(1, 2, 3))
    lab.convert("elsewhere", like=str(lab.out))
    assert "'depth' comes from the dataset of 'like', and describes its points" in " ".join(lab.results["warnings"])


def test_shards_are_not_reused_with_another_carried_companion(lab):
    maps(lab.folder / "t.nc", 0, times=[0, 1])
    for depth in (1, 2):
        maps(lab.folder / "depth.nc", depth, name="depth")
        like = lab.convert("t.nc", {"t": {"source": "t"}, "depth": SHARED})
        lab.convert("t.nc", like=str(like), job={"work": lab.folder / "work"})
        assert (lab.read()["depth"] == depth).all()


def test_a_glob_with_one_match_still_lacks_companions(lab):
    for name in ("t0.nc", "t1.nc", "depth0.nc"):
        maps(lab.folder / name, 0, name=name[:-4])
    with pytest.raises(HpcdlError, match=r"t1\.nc is left over; .* name the file in full and say 'per: file'"):
        lab.convert("t*.nc", {"t": {"source": "t"}, "depth": SHARED | {"files": "depth*.nc"}})


def test_coordinates_are_given_at_every_point_of_a_sample(lab):
    """There are as many times as latitudes, so only the dimensions tell that those are no samples."""
    maps(lab.folder / "a.nc", 0, times=range(3))
    maps(lab.folder / "b.nc", 0, times=range(3), lat=(-60, 0, 60), lon=(-180, -90, 0, 90))
    maps(lab.folder / "c.nc", 0, times=range(3), lat=(1, 2, 3))
    fields = {
        "place": {"source": ["lat", "lon"]},
        "t": {"source": "t[:, :, 2:]"},
        "angle": {"source": "lat", "units": "radian"},
        "row": {"source": "lat", "per": "file"},
    }
    ds = open_dataset(lab.convert("*.nc", fields))
    for index, lat in {0: [60, 0, -60], 5: [60, 0, -60], 8: [1, 2, 3]}.items():
        assert_array_equal(ds[index]["place"], np.stack(np.meshgrid(lat, [180, 270], indexing="ij"), -1))
        assert_allclose(ds[index]["angle"][:, 1], np.radians(lat))
        assert_array_equal(ds[index]["row"], lat)
    assert (ds.dims["place"], ds.units["place"]) == (("lat", "lon", "channel"), ["degrees_north", "degrees_east"])
    assert ds.static == {"place", "angle", "row"}
    assert_array_equal(open_dataset(lab.convert("b.nc", like=str(ds.path)))[0]["place"], ds[0]["place"])


def test_a_variable_that_is_only_named_like_a_coordinate_keeps_its_samples(lab):
    maps(lab.folder / "a.h5", 0, times=range(3), container="scales", others={"ship/lat": ((), np.arange(3), {})})
    lab.convert("a.h5", {"t": {"source": "t"}, "ship": {"source": "ship/lat"}, "grid": {"source": "scales/lat"}})
    assert (lab.read()["ship"].tolist(), lab.read()["grid"].shape) == ([0, 1, 2], (3, 3, 4))


def test_a_clock_and_a_carried_companion_alone_make_no_dataset(lab):
    for name in ("t", "depth", "other"):
        maps(lab.folder / f"{name}.nc", DEPTH, name=name)
    fields = {"t": {"source": "t", "missing": 0}, "depth": SHARED, "c": {"clock": "hour_of_day"}}
    with pytest.raises(HpcdlError, match="the files have none of the fields of 'like'"):
        lab.convert("other.nc", like=str(lab.convert("t.nc", fields)))


def test_inspect_proposes_masks_static_fields_a_clock_and_a_split(lab, capsys):
    maps(lab.folder / "a.nc", DEPTH, times=range(0, 240, 6), others={"depth": (("lat", "lon"), DEPTH, {})})
    inspect(lab.folder / "a.nc")
    keys = with_proposals(capsys.readouterr().out)
    assert keys["fields"] == {
        "t": {"source": "t", "axis": "time", "missing": "mask"},
        "depth": {"source": "depth", "per": "file", "missing": "mask"},
        "place": {"source": ["lat", "lon"]},
        "clock": {"clock": ["hour_of_day", "day_of_year"]},
    }
    inspect(lab.convert("a.nc", **keys))
    assert lab.results["samples"] == {"train": 32, "val": 8}
    assert "static; masked" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("keys", [{}, {"format": "tfrecord"}], ids=str)
def test_like_keeps_the_last_rows_for_forecasts(lab, rows, keys):
    series(lab.folder / "a.nc", np.arange(20) * 6)
    later = {"source": "t", "shift": 1, "window": 2, "dtype": "int16"}
    like = lab.convert("a.nc", STEPS | {"later": later, "c": {"clock": "hour_of_day", "shift": 2}})
    series(lab.folder / "new", np.arange(rows) * 6, np.arange(1, rows + 1))
    lab.convert("new", like=str(like), **keys)
    assert (lab.results["samples"], lab.results["forecasts"]) == ({"train": rows - 2}, {"train": 1})
    assert (len(open_dataset(lab.out)), open_dataset(lab.out).masks) == (rows - 2, {})
    ds, every = open_dataset(lab.out, forecasts=True), range(rows - 1)
    assert (len(ds), ds.complete, set(ds.masks)) == (rows - 1, rows - 2, {"y", "later"})
    last = {name: array.tolist() for name, array in ds[-1].items() if name != "c"}
    assert last == {"x": [rows - 1, rows], "y": 0, "y_mask": 0, "later": [rows, 0], "later_mask": [1, 0]}
    assert ds[:]["y_mask"].tolist() == ds.present(["x", "y"], every).tolist() == [1] * (rows - 2) + [0]
    assert ds.present(["x", "c"], every).all() and np.isnan(open_dataset(lab.out, "train", True, True)[-1]["y"])
    assert ds.times([-1], 2) == [6 * rows]
    assert_allclose(ds[-1]["c"], [np.sin(np.pi * rows / 2), np.cos(np.pi * rows / 2)], atol=1e-6)


def test_a_single_row_takes_the_time_step_of_like_and_another_step_is_warned_of(lab):
    series(lab.folder / "a.nc", np.arange(20) * 6)
    like = lab.convert("a.nc", {"x": {"source": "t"}, "y": {"source": "t", "shift": 1}})
    series(lab.folder / "one", [3], since="days since 2020-01-01")
    assert open_dataset(lab.convert("one", like=str(like)), forecasts=True).times([0], 2) == [3.5]
    series(lab.folder / "hourly", range(9))
    lab.convert("hourly", like=str(like))
    assert "a step of time is 1 hours here, but 6 in the dataset of 'like'" in lab.results["warnings"][0]


def test_a_forecast_spans_no_gap_and_lacks_no_value(lab):
    series(lab.folder / "a.nc", range(9))
    like = lab.convert("a.nc", {"x": {"source": "t[:]", "window": 2}, "y": {"source": "t", "shift": 3, "missing": 0}})
    series(lab.folder / "gap", [0, 1, 2, 3, 4, 9])
    series(lab.folder / "nan", range(5), [0, 1, 2, 3, np.nan])
    assert len(open_dataset(lab.convert("gap", like=str(like)), forecasts=True)) == 2
    assert open_dataset(lab.convert("nan", like=str(like)), forecasts=True)[2:]["x"].tolist() == [[2, 3]]
