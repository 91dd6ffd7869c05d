"""Files that differ in the order of their points or in their units give the samples that the first would."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import CONTAINERS, HOURS, maps, series, write

MAP = np.arange(12.0).reshape(3, 4)
POINTS = {"level": np.array([1000.0, 850, 500]), "lat": np.linspace(50.1, -50.1, 4), "lon": np.arange(6) * 60.0}
NAMES = {"time": ["time", "valid_time", "MT"], "level": ["level", "plev"], "lat": ["lat", "latitude", "j"]}
NAMES["lon"] = ["lon", "Longitude", "i"]
UNITS = {"K": lambda k: k, "degC": lambda k: k - 273.15, "degF": lambda k: k * 1.8 - 459.67, "mK": lambda k: k * 1000}
EPOCHS = {
    HOURS: lambda hours: hours,
    "days since 2019-12-01": lambda hours: 31 + hours / 24,
    "seconds since 1970-01-01 00:00:00": lambda hours: 1577836800 + 3600 * hours,
    "minutes since 2020-01-02T06:00:00Z": lambda hours: 60 * (hours - 30),
}


def write_as_anyone_might(path, rng, hours, kelvin, is_earliest):
    def pick(choices):
        return list(choices)[0 if is_earliest else rng.integers(len(choices))]

    units, epoch, pascal, west = pick(UNITS), pick(EPOCHS), pick([False, True]), pick([False, True])
    axes = {
        "time": (EPOCHS[epoch](hours), {"units": epoch}),
        "level": (POINTS["level"] * (100 if pascal else 1), {"units": "Pa" if pascal else "hPa"}),
        "lat": (POINTS["lat"].astype(pick(["f8", "f4"])), {"units": "degrees_north"}),
        "lon": ((POINTS["lon"] + 180 * west) % 360 - 180 * west, {"units": "degrees_east"}),
    }
    values = UNITS[units](kelvin)
    for axis, (dim, (points, attributes)) in enumerate(axes.items()):
        order = pick([np.arange(len(points)), np.argsort(-points), rng.permutation(len(points))])
        values, axes[dim] = values.take(order, axis), (points[order], attributes)
    # The slices must make sense in the file that is opened first, so time stays in front there.
    order = pick([range(4), [0, *1 + rng.permutation(3)] if path.stem == "f0" else rng.permutation(4)])
    axes = {pick(NAMES[dim]): axes[dim] for dim in (list(axes)[axis] for axis in order)}
    write(path, values.transpose(order), axes, container=pick(CONTAINERS), units=units)


@pytest.mark.parametrize("seed", range(12))
def test_one_series_gives_one_dataset_however_it_is_cut_and_written(lab, seed):
    rng, hours = np.random.default_rng(seed), 6.0 * np.arange(20)
    kelvin = rng.uniform(220, 320, (20, 3, 4, 6))
    edges = [0, *sorted(rng.choice(range(3, 20), rng.integers(1, 5), replace=False)), 20]
    for number, name in enumerate(rng.permutation(len(edges) - 1)):
        rows = slice(edges[number] - rng.integers(3) * bool(number), edges[number + 1])
        write_as_anyone_might(lab.folder / f"f{name}.dat", rng, hours[rows], kelvin[rows], not number)
    fields = {
        "past": {"source": "t", "axis": "time", "window": 2, "normalize": "standardize"},
        "next": {"source": "t[:, 1, :3, ::2]", "axis": "time", "shift": 2},
    }
    overlap = ["first", "last"][seed % 2]
    out = lab.convert("*.dat", fields, join=True, overlap=overlap, split={"train": 0.7, "val": 0.3})
    assert "warnings" not in lab.results
    for split, rows in (("train", np.arange(12)), ("val", np.arange(14, 18))):
        ds = open_dataset(out, split, raw=True)
        assert_allclose(ds[:]["past"], np.stack([kelvin[rows], kelvin[rows + 1]], 1), rtol=1e-12)
        assert_allclose(ds[:]["next"], kelvin[rows + 2, 1, :3, ::2], rtol=1e-12)
        assert_allclose(ds.times(range(len(ds))), hours[rows], atol=1e-9)
    assert (ds.time_units, ds.calendar, ds.units) == (HOURS, "standard", {"past": "K", "next": "K"})
    assert ds.dims == {"past": ("window", "level", "lat", "lon"), "next": ("lat", "lon")}
    points = {name: values.tolist() for name, values in ds.coordinates("next", -1).items()}
    assert points == {"level": 850, "lat": POINTS["lat"][:3].tolist(), "lon": [0, 120, 240]}
    mean = (kelvin[:12].mean() + kelvin[1:13].mean()) / 2
    assert ds.normalization["past"]["statistics"]["mean"] == pytest.approx([mean])


def test_patches_of_other_regions_keep_their_own_coordinates_also_as_tiles(lab, capsys):
    maps(lab.folder / "a.nc", MAP)
    maps(lab.folder / "b.nc", MAP, lon=(10, 20, 30, 40), lat=(-60, 0, 60))
    ds = open_dataset(lab.convert("*.nc", {"x": {"source": "t", "tile": [3, 2]}}))
    assert lab.results["warnings"] == ["b.nc: lon of t: other points than in the first file"]
    assert [ds.coordinates("x", at)["lon"].tolist() for at in range(4)] == [[0, 90], [180, 270], [10, 20], [30, 40]]
    assert ds.coordinates("x", 3)["lat"].tolist() == [60, 0, -60]
    assert_array_equal(ds[3]["x"], MAP[::-1, 2:])
    inspect(lab.out)
    assert "0 to 270 degrees_east; others in 1 file" in capsys.readouterr().out


def test_a_companion_follows_its_file_in_space_and_in_the_order_of_its_samples(lab):
    maps(lab.folder / "a.nc", MAP)
    maps(lab.folder / "rain.nc", MAP[::-1], lat=(-60, 0, 60), name="r")
    lab.convert("a.nc", {"x": {"source": "t"}, "y": {"source": "r", "files": "rain.nc"}})
    assert_array_equal(lab.read()["y"], [MAP])
    assert lab.results["reordered"] == ["lat of r in rain.nc"]
    lab.convert("a.nc", {"x": {"source": "t"}, "y": {"source": "r[:, ::-1]", "files": "rain.nc"}})
    assert_array_equal(lab.read()["y"], [MAP])
    assert "reordered" not in lab.results
    write(lab.folder / "x.nc", [1.0, 2, 3], {"member": [1, 2, 3]})
    write(lab.folder / "y.nc", [3.0, 1, 2], {"member": [3, 1, 2]})
    lab.convert("x.nc", {"x": {"source": "t"}, "y": {"source": "t", "files": "y.nc"}})
    assert lab.read()["y"].tolist() == [1, 2, 3]


def test_parts_of_one_file_are_aligned_with_each_other(lab):
    maps(lab.folder / "a_1.nc", MAP, units="K")
    maps(lab.folder / "a_2.nc", MAP[::-1] - 273.15, lat=(-60, 0, 60), times=[6], units="degC")
    ds = open_dataset(lab.convert("*.nc", {"x": {"source": "t[:, 0]"}}, key="a"))
    assert_allclose(ds[:]["x"], [MAP[0], MAP[0]], atol=1e-12)
    assert ds.times([0, 1]).tolist() == [0, 6]


def test_stations_and_curvilinear_grids_are_known_by_their_further_coordinates(lab):
    for name, order in (("s1.nc", [0, 1, 2]), ("s2.nc", [2, 0, 1])):
        places = {
            "lat": (("station",), np.array([5.0, 5, 7])[order], {}),
            "lon": (("station",), np.array([1.0, 2, 1])[order], {}),
        }
        write(lab.folder / name, order, {"time": [0], "station": [0, 1, 2]}, others=places, coordinates="lat lon")
    assert lab.values("s*.nc", "t").tolist() == [[0, 1, 2]] * 2
    for name, step in (("g1.nc", 1), ("g2.nc", -1)):
        grid = {"nav_lat": (("y", "x"), MAP[::step], {})}
        write(
            lab.folder / name,
            MAP[::step],
            {"time": [0], "y": [0, 1, 2], "x": [0, 1, 2, 3]},
            others=grid,
            coordinates="nav_lat",
        )
    assert_array_equal(lab.values("g*.nc", "t"), [MAP, MAP])
    assert "warnings" not in lab.results


def test_named_columns_are_matched_and_converted_one_by_one(lab):
    (lab.folder / "a.csv").write_text("id,mass,length\n,[kg],[m]\nx,1,2\ny,3,4\n")
    (lab.folder / "b.csv").write_text("length,id,mass\n[cm],,[g]\n600,z,5000\n800,w,7000\n")
    assert_allclose(lab.values("*.csv", "columns[:, 1:]"), [[1, 2], [3, 4], [5, 6], [7, 8]])
    ds = open_dataset(lab.out)
    assert (ds.coordinates("x")["column"].tolist(), ds.units["x"]) == (["mass", "length"], ["kg", "m"])
    assert_allclose(lab.values("*.csv", "mass", units="g"), [1000, 3000, 5000, 7000])
    (lab.folder / "b.csv").write_text("id,mass,width\n,[kg],[m]\nx,1,2\ny,3,4\n")
    lab.values("*.csv", "columns[:, 1:]")
    assert "b.csv: the columns of columns: other names" in lab.results["warnings"][0]


def test_units_that_do_not_convert(lab):
    series(lab.folder / "a.nc", [0], [1], units="kg m-2 s-1")
    series(lab.folder / "b.nc", [1], [2], units="mm/day")
    with pytest.raises(HpcdlError, match=r"b\.nc: 't': it is in mm/day, but in kg m-2 s-1 in a\.nc.*'units: ignore'"):
        lab.values("*.nc", "t")
    assert lab.values("*.nc", "t", units="ignore").tolist() == [1, 2]
    for units, warns in (("kg/m2/s", False), ("cups of rain", True), ("", True)):
        series(lab.folder / "b.nc", [1], [2], units=units)
        assert lab.values("*.nc", "t").tolist() == [1, 2]
        assert ("warnings" in lab.results, "converted" in lab.results) == (warns, False)


def test_differences_whole_numbers_and_dates_are_converted_as_such(lab):
    series(lab.folder / "a.nc", [0], [1.5], units="K", standard_name="air_temperature_anomaly")
    series(
        lab.folder / "b.nc",
        [1],
        [0.5],
        since="days since 2020-01-02",
        units="degC",
        standard_name="air_temperature_anomaly",
    )
    assert lab.values("*.nc", "t").tolist() == [1.5, 0.5]
    assert lab.values("*.nc", "time").tolist() == [0, 48]
    write(lab.folder / "p.h5", np.int16([1013]), {"n": [0]}, units="mb")
    assert lab.values("p.h5", "t", units="Pa").tolist() == [101300]


def test_like_holds_new_files_against_the_dataset_and_warns_if_that_is_too_old(lab):
    maps(lab.folder / "model.nc", MAP + 273.15, units="K")
    maps(lab.folder / "observed.nc", MAP[::-1], lat=(-60, 0, 60), units="degC", name="tas")
    like = lab.convert("model.nc", {"x": {"source": "t"}})
    for source in ("tas", "tas[:, ::-1]"):
        lab.convert("observed.nc", {"x": {"source": source}}, like=str(like))
        assert_allclose(lab.read()["x"], [MAP + 273.15])
    with pytest.raises(HpcdlError, match="'units' is degC, but the values of the dataset of 'like' are in K"):
        lab.convert("observed.nc", {"x": {"source": "tas", "units": "degC"}}, like=str(like))
    manifest = json.loads((like / "manifest.json").read_text())
    del manifest["recipe"]["reference"]
    (like / "manifest.json").write_text(json.dumps(manifest))
    lab.convert("model.nc", like=str(like))
    assert "'like' keeps no coordinates or units" in lab.results["warnings"][0]


def test_shards_are_not_reused_once_another_file_comes_first(lab):
    maps(lab.folder / "b.nc", MAP, units="K")
    lab.convert("*.nc", {"x": {"source": "t"}})
    maps(lab.folder / "c.nc", MAP, units="K")
    lab.convert("*.nc", {"x": {"source": "t"}}, job={"earlier": [lab.work]})
    assert lab.results["reused_shards"] == 1
    maps(lab.folder / "a.nc", MAP[::-1], lat=(-60, 0, 60), units="K")
    lab.convert("*.nc", {"x": {"source": "t"}}, job={"earlier": [lab.work]})
    assert lab.results["reused_shards"] == 0
    assert_array_equal(lab.read()["x"], [MAP[::-1]] * 3)
