"""Faults that people have reported with such files, as they lie in ../shared/cases, and others of their kinds."""

import runpy
import tarfile

import h5py
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError
from tests.data.climate_files import write


@pytest.fixture
def make(lab, corpus, monkeypatch):
    """Writes a case's files, and gives its conversions."""

    def make(case):
        if not (folder := corpus.parent / "cases" / case).is_dir():
            pytest.skip(f"{folder} is absent")
        monkeypatch.chdir(lab.folder)
        runpy.run_path(str(folder / "make.py"))
        return [step["convert"] for step in yaml.safe_load((folder / "workflow.yaml").read_text())["steps"].values()]

    return make


@pytest.fixture
def offered(lab, capsys):
    """Converts a file with the block that `inspect` prints."""

    def offered(file):
        inspect(lab.folder / file)
        shown = capsys.readouterr().out
        return open_dataset(lab.convert(file, yaml.safe_load(shown[shown.index("\nfields:") :])["fields"]))

    return offered


VALUES = {
    "arepo_no_stars_yet": {"stars": [[[[0]]], [[[2]]]]},
    "csv_columns_order": {"x": [[50, 1.5], [51, 1.6], [52, 1.7], [53, 1.8]]},
    "fortran_exponent_all": {"b": [3.1e-105, 4.7e-111, 5.2e-121]},
    "join_gap": {"now": [0, 6, 12, 48, 54, 60], "next": [6, 12, 18, 54, 60, 66]},
    "join_name_order": {"now": [0, 1, 2, 3, 4], "next": [1, 2, 3, 4, 5]},
    "lat_flipped": {"t": [[260, 300, 240]] * 2},
    "lon_shifted": {"t": [[1, 2, 3, 4]] * 2},
    "root_leaflist": {"x": [1.1, 2.2, 3.3, 4.0, 5.5]},
    "units_differ": {"t": [288.15, 288.15]},
}
ERRORS = {
    "cds_zip": r"era5\.nc: it is a zip archive \(of instant\.nc, accum\.nc\), and must be unpacked",
    "companion_times": r"time in tp_2002\.nc is not that of t2m_2001\.nc",
    "inspect_all_nan": "field 'Higgs_y'",
    "lfs_pointer": r"a\.nc: it is a Git LFS pointer",
}


@pytest.mark.parametrize("case", VALUES)
def test_a_case_gives_the_right_values(lab, make, case):
    lab.convert(**make(case)[0])
    for name, expected in VALUES[case].items():
        assert_allclose(lab.read()[name], np.array(expected, float), rtol=1e-7)


@pytest.mark.parametrize("case", ERRORS)
def test_a_case_is_refused_with_its_cause(lab, make, case):
    step = make(case)[0]
    with pytest.raises(HpcdlError, match=ERRORS[case]):
        lab.convert(**step)


def test_observations_on_another_grid_become_the_sample_of_the_model(lab, make):
    model, observed = make("like_other_grid")
    like = lab.convert(**model)
    assert_allclose(
        open_dataset(lab.convert(**{**observed, "like": str(like)}))[0]["t"], open_dataset(like)[0]["t"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("case", "samples", "shapes"),
    [
        ("inspect_all_nan", 3, {"pt": (), "Higgs_y": ()}),
        ("inspect_map_as_rows", 1, {"t": (3, 4)}),
        ("inspect_matlab_axes", 5, {"X": (3,), "y": (1,)}),
        ("root_leaflist", 5, {"x": (), "y": (), "z": ()}),
    ],
)
def test_inspect_offers_the_right_samples(make, offered, case, samples, shapes):
    ds = offered(make(case)[0]["files"])
    assert (len(ds), ds.shapes) == (samples, shapes)


def test_the_offered_block_copes_with_late_and_scattered_missing_values(lab, offered):
    late = np.zeros(400_000, "f4")
    late[-1] = np.nan
    lab.hdf5("late.h5", x=late)
    assert len(offered("late.h5")) == 399_999
    (lab.folder / "t.csv").write_text("a,b,c,a b,a_b\n1,,x,1,1\n,2,,2,2\n3,,,3,3\n,4,,4,4\n")
    ds = offered("t.csv")
    assert (len(ds), len(ds.shapes)) == (2, 5)


def test_a_map_is_known_by_its_coordinates_and_time_may_come_last(lab, offered):
    grid = {"nav_lat": (("dim0", "dim1"), np.ones((3, 4)), {})}
    write(lab.folder / "orca.nc", 1.0, {"dim0": range(3), "dim1": range(4)}, others=grid, coordinates="nav_lat")
    write(lab.folder / "last.nc", 1.0, {"lat": range(3), "lon": range(4), "time": range(5)})
    write(lab.folder / "runs.nc", 1.0, {"simulation": range(3), "bin": range(4)})
    found = [offered(file) for file in ("orca.nc", "last.nc", "runs.nc")]
    assert [(len(ds), ds.shapes) for ds in found] == [(1, {"t": (3, 4)}), (5, {"t": (3, 4)}), (3, {"t": (4,)})]


def test_a_snapshot_without_stars_has_no_rows_but_a_misspelling_is_still_seen(lab):
    for number, stars in enumerate((0, 2)):
        with h5py.File(lab.folder / f"snap{number}.h5", "w") as file:
            file.create_group("Header").attrs.update(NumPart_ThisFile=[1, 0, 0, 0, stars, 0], NumFilesPerSnapshot=1)
            if stars:
                file["PartType4/Metals"] = np.int16([[1, 2], [3, 4]])
    rows = lab.values("*.h5", "PartType4/Metals")
    assert (rows.tolist(), rows.dtype) == ([[1, 2], [3, 4]], np.int16)
    assert lab.values("*.h5", "PartType4/Metals[:, 1]").tolist() == [2, 4]
    assert lab.values("*.h5", "PartType4/Metals", per="file", pad=2).tolist() == [[[0, 0], [0, 0]], [[1, 2], [3, 4]]]
    with pytest.raises(HpcdlError, match="no file has the variable 'PartType4/Metls'"):
        lab.values("snap0.h5", "PartType4/Metls", per="file", pad=2)


def test_a_file_without_times_yet_changes_nothing(lab):
    for name, times in (("a.nc", []), ("b.nc", [2.0, 3]), ("c.nc", [0.0, 1])):
        write(lab.folder / name, np.array(times)[:, None], {"time": np.array(times), "x": [0.0, 1]})
    lab.convert("*.nc", {"x": {"source": "t[:, 0]", "window": 2}}, join=True)
    assert lab.read()["x"].tolist() == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize("cell", ["1.5x10^-3", "1.234(5)", "1.5±0.1", "(1+2j)", "1.0Q-5"])
def test_numbers_in_other_notations_never_become_classes(lab, cell):
    (lab.folder / "t.csv").write_text(f"n,x\n1,{cell}\n2,{cell}\n")
    with pytest.raises(HpcdlError, match=r"line 2 has .*not a plain number"):
        lab.values("t.csv", "x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<!DOCTYPE html>\n<html><body>Please log in</body></html>\n", "a web page"),
        ('{"error": "quota exceeded"}\n', "the file is text, not NetCDF, and begins with .*quota exceeded"),
        (None, "a tar archive"),
    ],
)
def test_what_a_download_left_in_place_of_the_data_is_named(lab, content, message):
    (lab.folder / "a.nc").write_text(content or "")
    if not content:
        with tarfile.open(lab.folder / "a.nc", "w") as archive:
            archive.add(lab.hdf5("inner.h5", t=[1]), "inner.h5")
    with pytest.raises(HpcdlError, match=message):
        lab.values("a.nc", "t")
