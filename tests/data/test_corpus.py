"""Real files, written by other people's programs, against values that other readers found in them."""

import json

import numpy as np
import pytest
import yaml

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import with_proposals


def expectations(corpus):
    return json.loads((corpus / "expected.json").read_text())["files"]


@pytest.mark.parametrize("keys", [{}, {"compression": "zstd"}, {"format": "tfrecord"}], ids=str)
def test_every_variable_converts_to_its_expected_values(lab, corpus, keys):
    checked = 0
    for file, content in expectations(corpus).items():
        for expected in content["variables"]:
            field = {"source": expected["name"], "missing": "nan", "dtype": "float64"}
            if expected.get("jagged"):
                shifted = lab.function("def f(row): return row.astype(float) + 1e4")
                field = {**field, "pad": expected["longest"]}
                lab.convert(corpus / file, {"x": field, "there": {**field, "map": shifted}}, **keys)
                values = lab.read()["x"]
                assert list(values.shape) == [*expected["shape"], expected["longest"]]
                assert lab.results["cut_rows"]["x"] == 0
                valid = values[lab.read()["there"] != 0]
            else:
                lab.convert(corpus / file, {"x": field}, **keys)
                values = lab.read()["x"]
                assert list(values.shape) == expected["shape"]
                valid = values[~np.isnan(values)]
            place, spread = f"{file}: {expected['name']}", expected["max"] - expected["min"]
            assert valid.size == expected["count"], place
            assert [valid.min(), valid.max()] == pytest.approx([expected["min"], expected["max"]], rel=1e-6), place
            assert valid.mean() == pytest.approx(expected["mean"], rel=1e-6, abs=1e-9 * spread), place
            checked += 1
    assert checked >= 30


@pytest.mark.slow
def test_the_fields_that_inspect_offers_convert_as_they_stand(lab, corpus, capsys):
    for file in expectations(corpus):
        inspect(corpus / file)
        shown = capsys.readouterr().out
        assert all(variable["name"] in shown for variable in expectations(corpus)[file]["variables"])
        fields = yaml.safe_load(shown[shown.index("\nfields:") :])["fields"]
        masks = {f"{name}_mask" for name, field in fields.items() if field.get("missing") == "mask"}
        assert set(open_dataset(lab.convert(corpus / file, fields)).shapes) == set(fields) | masks, file
        assert masks or "nemo" not in file
        lab.convert(corpus / file, **with_proposals(shown))


@pytest.mark.parametrize("share", [0.02, 0.6, 0.999])
def test_a_truncated_file_is_refused_by_name(lab, corpus, share):
    for file, content in expectations(corpus).items():
        if file.endswith(".csv"):
            continue  # Text that ends after a row is a shorter table. test_text.py cuts one inside a row.
        data = (corpus / file).read_bytes()
        (lab.folder / "cut").write_bytes(data[: int(len(data) * share)])
        with pytest.raises(HpcdlError, match=r"cut: .*truncated"):
            lab.values("cut", content["variables"][0]["name"], missing="nan")
        assert not list(lab.out.iterdir())


def test_three_ocean_files_make_one_series(lab, corpus):
    months = lab.values(corpus / "netcdf/nemo/*.nc", "tos", missing=0)
    fields = {"x": {"source": "tos", "window": 2, "missing": 0}, "y": {"source": "tos", "shift": 2, "missing": 0}}
    lab.convert(corpus / "netcdf/nemo/*.nc", fields, join=True)
    np.testing.assert_array_equal(lab.read()["x"], [months[:2]])
    np.testing.assert_array_equal(lab.read()["y"], months[2:])
    with pytest.raises(HpcdlError, match=r"grid-T\.nc: field 'x' \(tos\), sample 0: a value is missing"):
        lab.values(corpus / "netcdf/nemo/*.nc", "tos")


def test_penguins_become_features_and_classes(lab, corpus):
    fields = {
        "x": {"source": ["bill_length_mm", "body_mass_g"], "missing": "drop", "normalize": "standardize"},
        "species": {"source": "species"},
        "sex": {"source": "sex", "missing": -1},
    }
    ds = open_dataset(lab.convert(corpus / "table/penguins.csv", fields))
    assert ds.normalization["species"] == {"classes": ["Adelie", "Chinstrap", "Gentoo"]}
    assert np.bincount(ds[:]["species"]).tolist() == [151, 68, 123]
    assert np.bincount(ds[:]["sex"] + 1).tolist() == [9, 165, 168]
    np.testing.assert_allclose(ds[:]["x"].std(axis=0), 1, rtol=1e-5)
    with pytest.raises(HpcdlError, match=r"class 'Chinstrap' in split 'val', which the training split lacks"):
        lab.convert(corpus / "table/penguins.csv", fields, split={"train": 0.8, "val": 0.2})


def test_gridding_real_snapshots_conserves_mass(lab, corpus):
    for file, kind, box in [("reduced_snap_247.hdf5", 0, "Header@BoxSize"), ("gadget_snapshot", 1, 10)]:
        masses = lab.values(corpus / "particles" / file, f"PartType{kind}/Masses", dtype="float64")
        grid = {"bins": 16, "box": box, "weights": f"PartType{kind}/Masses"}
        mesh = lab.values(corpus / "particles" / file, f"PartType{kind}/Coordinates", grid=grid, dtype="float64")
        assert mesh.shape == (1, 16, 16, 16)
        assert mesh.sum() == pytest.approx(masses.sum(), rel=1e-12)
    with pytest.raises(HpcdlError, match="the box 'Header@BoxSize' is 0"):
        lab.values(corpus / "particles" / file, "PartType1/Coordinates", grid={"bins": 4, "box": "Header@BoxSize"})


def further(corpus):
    files = json.loads((corpus / "expected-more.json").read_text())["files"]
    return {file: content["variables"] for file, content in files.items() if not file.startswith("grib/")}


@pytest.mark.slow
def test_every_variable_of_the_further_formats_converts_to_its_expected_values(lab, corpus):
    assert len(further(corpus)) >= 5
    for file, variables in further(corpus).items():
        fields = {f"v{at}": {"source": each["name"], "ragged": "jagged" in each} for at, each in enumerate(variables)}
        lab.convert(corpus / file, fields)
        for expected, (name, values) in zip(variables, sorted(lab.read().items()), strict=True):
            if fields[name]["ragged"]:
                assert ([len(values)], values.counts.max()) == (expected["shape"], expected["longest"])
                values = values.values
            else:
                assert list(values.shape) == expected["shape"]
            found = [values.size, values.min(), values.max(), values.mean()]
            assert found == pytest.approx([expected[key] for key in ("count", "min", "max", "mean")], 1e-12, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "samples", "ragged"),
    [
        ("atoms/train_eth_meth.xyz", 1300, dict.fromkeys(["numbers", "positions", "forces"])),
        ("atoms/test_eth_meth.xyz", 1145, dict.fromkeys(["numbers", "positions", "forces"])),
        ("table/total_0.parquet", 5, {"t": None, "sensor_id": None}),
        ("mesh/notch_stress_fixed.vtk", 1, {"points": None, "edges": "points", "wedge": "points"}),
        ("adios2/heat.bp", 4, {}),
    ],
)
def test_inspect_finds_the_samples_of_the_further_formats(lab, corpus, capsys, file, samples, ragged):
    inspect(corpus / file)
    shown = capsys.readouterr().out
    assert all(variable["name"] in shown for variable in further(corpus)[file])
    ds = open_dataset(lab.convert(corpus / file, **with_proposals(shown)))
    assert len(ds) == samples and ds.ragged.items() >= ragged.items() and not {"event_no", "energy"} & set(ds.ragged)


@pytest.mark.parametrize("share", [0.02, 0.6, 0.9999])
def test_a_truncated_file_of_the_further_formats_is_refused_by_name(lab, corpus, share):
    for file, variables in further(corpus).items():
        if (corpus / file).is_file():
            data = (corpus / file).read_bytes()
            (lab.folder / "cut").write_bytes(data[: int(len(data) * share)])
            with pytest.raises(HpcdlError, match=r"cut: .*truncated"):
                lab.values("cut", variables[-1]["name"])
