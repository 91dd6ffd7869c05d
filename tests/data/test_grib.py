"""GRIB files: those of the corpus, and small ones written with ecCodes."""

import json
import sys

import cftime
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import with_proposals

eccodes = pytest.importorskip("eccodes")


def write(path, *fields):
    """Each field is its value and its GRIB keys."""
    with open(path, "wb") as file:
        for value, keys in fields:
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib1")
            for key, each in {"dataDate": 20200101, "dataTime": 0, **keys}.items():
                eccodes.codes_set(message, key, each)
            eccodes.codes_set_values(message, np.full(eccodes.codes_get(message, "numberOfPoints"), float(value)))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)


def dates(ds, shift=0):
    return [str(date) for date in cftime.num2date(ds.times(range(len(ds)), shift), ds.time_units, ds.calendar)]


def test_the_corpus_converts_to_its_expected_values(lab, corpus, capsys):
    files = json.loads((corpus / "expected-more.json").read_text())["files"]
    files = {file: content["variables"] for file, content in files.items() if file.startswith("grib/")}
    assert len(files) == 4
    for file, variables in files.items():
        lab.convert(corpus / file, {each["name"]: {"source": each["name"], "missing": "nan"} for each in variables})
        for expected in variables:
            values = lab.read()[expected["name"]].astype(float)
            valid = values[~np.isnan(values)]
            assert (list(values.shape), valid.size) == (expected["shape"], expected["count"])
            assert_allclose([valid.min(), valid.max(), valid.mean()], [expected[k] for k in ("min", "max", "mean")])
        ds = open_dataset(lab.out)
        if "era5" in file:
            assert (ds.dims["t2m"], ds.units["t2m"]) == (("latitude", "longitude"), "K")
            assert_array_equal(ds.coordinates("t2m")["latitude"], np.linspace(58, 50, 33))
            assert dates(ds)[::743] == ["2019-03-01 00:00:00", "2019-03-31 23:00:00"]
        if "multi" in file:
            assert_array_equal(np.diff(ds.times(range(4))), [12 * 3600] * 3)
        if "era5" not in file:
            inspect(corpus / file)
            lab.convert(corpus / file, **with_proposals(capsys.readouterr().out))
            assert lab.results["samples"] == {"train": 1 if "reduced" in file else variables[0]["shape"][0]}


def test_a_file_of_one_time_gets_the_axis_that_it_leaves_out(lab):
    write(lab.folder / "a", *((hour, {"shortName": "2t", "dataTime": 100 * hour}) for hour in range(3)))
    write(lab.folder / "b", (3, {"shortName": "2t", "dataTime": 300}))
    lab.convert(["a", "b"], {"x": {"source": "t2m[:, 0]"}, "y": {"source": "t2m", "shift": 1}}, join=True)
    assert lab.read()["y"][:, 0, 0].tolist() == [1, 2, 3]
    ds = open_dataset(lab.convert("b", like=str(lab.out)), forecasts=True)
    assert (ds[:]["x"][:, 0].tolist(), dates(ds, 1)) == ([3], ["2020-01-01 04:00:00"])
    assert lab.values("b", "t2m", axis="time").shape == (1, *ds.shapes["y"])


def test_variables_on_other_levels_share_a_file_and_nothing_is_left_beside_it(lab):
    (lab.folder / "in").mkdir()
    pressure = {"shortName": "t", "typeOfLevel": "isobaricInhPa"}
    fields = [
        (hour + number, {**keys, "dataTime": 100 * hour, "step": 3})
        for hour in (6, 0)
        for number, keys in enumerate(
            [
                {"shortName": "2t"},
                {**pressure, "level": 500},
                {**pressure, "level": 850},
                {"shortName": "t", "typeOfLevel": "hybrid", "level": 1},
            ]
        )
    ]
    write(lab.folder / "in/forecast", *fields)
    sources = {"a": "t2m", "b": "isobaricInhPa/t", "c": "hybrid/t"}
    ds = open_dataset(lab.convert("in/*", {name: {"source": source} for name, source in sources.items()}))
    assert [ds[:][name][..., 0, 0].tolist() for name in sources] == [[0, 6], [[2, 1], [8, 7]], [3, 9]]
    assert ds.coordinates("b")["isobaricInhPa"].tolist() == [850, 500]
    assert dates(ds) == ["2020-01-01 03:00:00", "2020-01-01 09:00:00"]
    assert [path.name for path in (lab.folder / "in").iterdir()] == ["forecast"]
    with pytest.raises(HpcdlError, match=r"no variable 't'; did you mean '\w+/t'"):
        lab.values("in/*", "t")


def test_damaged_and_ambiguous_files_are_refused(lab):
    write(lab.folder / "a.grib", (1, {"shortName": "2t"}), (2, {"shortName": "2t"}))
    with pytest.raises(HpcdlError, match=r"a\.grib: 't2m': different messages have the same time"):
        lab.values("a.grib", "t2m")
    write(lab.folder / "a.grib", (1, {"shortName": "2t"}), (1, {"shortName": "2t"}))
    assert (lab.values("a.grib", "t2m") == 1).all()
    (lab.folder / "cut").write_bytes((lab.folder / "a.grib").read_bytes()[:-40])
    with pytest.raises(HpcdlError, match="cut: it is truncated"):
        lab.values("cut", "t2m")


def test_without_the_extra_the_error_names_it(lab, monkeypatch):
    write(lab.folder / "a", (1, {"shortName": "2t"}))
    monkeypatch.setitem(sys.modules, "cfgrib", None)
    monkeypatch.delitem(sys.modules, "hpcdl.data.readers.grib", raising=False)
    with pytest.raises(HpcdlError, match=r"a: it is GRIB, which needs the extra 'grib' .*hpcdl\[grib\]"):
        lab.values("a", "t2m")
