"""Parquet, FITS, ADIOS2 and compressed files, as their own libraries write them."""

import bz2
import gzip
import lzma
import shutil
import sys
import tempfile
from contextlib import closing
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from astropy.io import fits
from numpy.testing import assert_array_equal
from pyarrow import parquet

from hpcdl.cli.inspect import inspect
from hpcdl.data.dataset import open_dataset
from hpcdl.data.readers import compressed, open_file
from hpcdl.data.readers.base import Options
from hpcdl.errors import HpcdlError
from tests.data.reading import as_proposed, rows, whole

CUBE = np.arange(4 * 3 * 5).reshape(4, 3, 5)
NAN = np.nan


@pytest.mark.parametrize(
    ("file", "source", "codec"),
    [
        ("netcdf/sstdata_netcdf.nc", "sst", gzip),
        ("netcdf/nc4uvt.nc", "T", gzip),
        ("root/uproot-Zmumu.root", "events/E1", gzip),
        ("particles/gadget_snapshot", "PartType1/Coordinates", gzip),
        ("grib/fields_with_missing_values.grib", "t2m", bz2),
        ("table/penguins.csv", "body_mass_g", bz2),
        ("table/total_0.parquet", "t", lzma),
        ("atoms/test_eth_meth.xyz", "energy", gzip),
        ("mesh/notch_stress_fixed.vtk", "points", gzip),
    ],
)
def test_a_compressed_file_reads_like_the_plain_one(lab, corpus, monkeypatch, file, source, codec):
    content, unpacked, unpack = (corpus / file).read_bytes(), [], compressed.unpack
    monkeypatch.setattr(compressed, "unpack", lambda *given: unpacked.append(unpack(*given)) or unpacked[-1])
    (lab.folder / "in").mkdir()
    level = {} if codec is lzma else {"compresslevel": 1}
    # In two members, as parallel compressors write them.
    (lab.folder / "in/a").write_bytes(b"".join(codec.compress(part, **level) for part in (content[:99], content[99:])))
    assert_array_equal(lab.values(corpus / file, source, missing="nan"), lab.values("in/a", source, missing="nan"))
    assert [each.is_relative_to(lab.work) for each in unpacked] == [True]
    assert not unpacked[0].parent.exists() and [each.name for each in (lab.folder / "in").iterdir()] == ["a"]


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_a_compressed_file_is_refused_by_its_own_name(lab, codec, monkeypatch):
    (temporary := lab.folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    packed = codec.compress(b"x,y\n" + b"".join(b"%d,2\n" % number for number in range(999)))
    for content, message in [
        (packed[:-3], "is truncated: its compressed content breaks off"),
        (packed[:99] + bytes(9) + packed[108:], "its compressed content is damaged"),
        (codec.compress(b""), "it is empty"),
        (codec.compress(b"x,y\n1,2\n3,4\n5\n"), "line 4 has 1 cells"),
    ]:
        (lab.folder / "a.z").write_bytes(content)
        for attempt in (lambda: lab.values("a.z", "x"), lambda: inspect(lab.folder / "a.z")):
            with pytest.raises(HpcdlError, match=rf"a\.z: .*{message}"):
                attempt()
        assert not list(temporary.iterdir())
    (lab.folder / "a.z").write_bytes(packed)
    with pytest.raises(HpcdlError, match=r"a\.z has no variable 'z'"):
        lab.values("a.z", "z")


@pytest.mark.parametrize(
    ("file", "module", "library", "message"),
    [
        ("atoms/test_eth_meth.xyz", "atoms", "ase.io", r"a trajectory of atoms.*hpcdl\[atoms\]"),
        ("table/total_0.parquet", "parquet", "pyarrow", r"Parquet.*hpcdl\[parquet\]"),
        ("mesh/notch_stress_fixed.vtk", "mesh", "meshio", r"a mesh.*hpcdl\[mesh\]"),
        ("adios2/heat.bp", "adios", "adios2", r"ADIOS2.*hpcdl\[adios2\]"),
        ("", "fits", "astropy.io", r"FITS.*hpcdl\[fits\]"),
    ],
)
def test_an_absent_library_is_named_with_its_extra(lab, corpus, monkeypatch, file, module, library, message):
    fits.writeto(lab.folder / "a", CUBE)
    monkeypatch.delitem(sys.modules, f"hpcdl.data.readers.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(HpcdlError, match=f"it is {message}"):
        inspect(corpus / file if file else lab.folder / "a")


def test_parquet_columns_lists_and_structs(lab):
    columns = {
        "big": pa.array([2**62 + 1, None, 3]),
        "flag": pa.array([True, None, False]),
        "kind": pa.array(["b", None, "a"]).dictionary_encode(),
        "price": pa.array([Decimal("1.25"), None, Decimal(2)]),
        "day": pa.array([date(1970, 1, 3), None, date(1970, 1, 1)]),
        "pair": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32(), 2)),
        "hits": pa.array([[1, 2], [], None]),
        "places": pa.array([[], [[1.0, 2.0], [3.0, 4.0]], [None]]),
        "jets": pa.array([[{"pt": 1.0, "n": 2}, None], [], [{"pt": 3.0, "n": 4}]]),
        "met": pa.array([{"x": 1.0}, None, {"x": 2.0}]),
        "uneven": pa.array([[[1]], [[1, 2]], []]),
    }
    schema = pa.schema([pa.field(name, each.type, metadata={"units": "m"}) for name, each in columns.items()])
    parquet.write_table(pa.table(columns, schema.with_metadata({"run": "7"})), path := lab.folder / "a", 2)
    for name, expected in {
        "big": [2**62 + 1, None, 3],
        "flag": [True, None, False],
        "kind": ["b", "", "a"],
        "price": [1.25, None, 2],
        "day": [2, None, 0],
        "pair": [[1, 2], [3, None], [5, 6]],
        "hits": [[1, 2], [], [None]],
        "places": [[], [[1, 2], [3, 4]], [[None, None]]],
        "jets/pt": [[1, None], [], [3]],
        "met/x": [1, None, 2],
    }.items():
        assert rows(path, name) == expected, name
    assert_array_equal(lab.values("a", "pair[::2, 1]", units="cm"), [200, 600])
    assert_array_equal(lab.values("a", "/@run"), [0])
    assert set(as_proposed(lab, path).ragged) == {"hits", "places", "pt", "n"}
    with pytest.raises(HpcdlError, match="a: 'uneven': among rows 0 to 2, its inner lists have 2 and 1 items"):
        lab.values("a", "uneven", pad=2)


def test_parquet_gives_any_rows_in_any_order_and_holds_few(lab, monkeypatch):
    monkeypatch.setattr("hpcdl.data.readers.parquet._VALUES_PER_BATCH", 16)
    lists = [[number] * (number % 4) for number in range(500)]
    parquet.write_table(pa.table({"n": range(500), "v": lists}), lab.folder / "a", row_group_size=170)
    random = np.random.default_rng(0)
    with closing(open_file(lab.folder / "a", Options())) as reader:
        plain, jagged = reader.variable("n"), reader.variable("v")
        for start, size, step in random.integers([0, 1, 1], [500, 200, 4], (100, 3)).tolist():
            some = slice(start, min(500, start + size), step)
            assert plain.read((some,)).tolist() == list(range(500))[some]
            assert jagged.read((some,)).values.tolist() == [value for row in lists[some] for value in row]
    parquet.write_table(pa.table({"n": random.random(1 << 20)}), lab.folder / "b", row_group_size=1 << 20)
    with closing(open_file(lab.folder / "b", Options())) as reader:
        before, column = pa.total_allocated_bytes(), reader.variable("n")
        column.read((slice(50, 60),))
        assert pa.total_allocated_bytes() - before < 5 << 20


def test_raw_bytes_in_parquet_are_text_only_if_the_step_says_so(lab):
    cells = [b"up", b"on", b"up"]
    kinds = {"plain": pa.binary(), "fixed": pa.binary(2), "large": pa.large_binary()}
    columns = {name: pa.array(cells, kind) for name, kind in kinds.items()}
    columns |= {"coded": pa.array(cells).dictionary_encode(), "listed": pa.array([cells] * 3)}
    parquet.write_table(pa.table(columns), lab.folder / "a")
    for name in columns:
        with pytest.raises(HpcdlError, match=f"a: '{name}': it holds raw bytes"):
            lab.values("a", name)
    lab.convert("a", {"x": {"source": "plain"}}, table={"text": ["plain"]})
    assert lab.read()["x"].tolist() == [1, 0, 1]


def test_a_damaged_page_of_parquet_is_named(lab):
    table = pa.table({"v": np.arange(2000.0)})
    parquet.write_table(table, path := lab.folder / "a", 1000, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(np.float64(1500).tobytes(), bytes(8)))
    with pytest.raises(HpcdlError, match="a: 'v': row group 1 is damaged"):
        lab.values("a", "v")


def test_inspect_groups_a_long_table_by_its_events(lab):
    lines = [f"{event},{event % 2},{'HO'[at % 2]},{at or ''}" for at in range(3) for event in range(4)]
    (path := lab.folder / "a").write_text("\n".join(["event_id,label,element,charge", *lines]))
    ds = as_proposed(lab, path)
    assert (set(ds.ragged), ds[:]["label"].tolist()) == ({"element", "charge"}, [0, 1, 0, 1])


def write_fits(path):
    primary = fits.PrimaryHDU(CUBE.astype("f4"))
    primary.header.update(BUNIT="K", EXPTIME=30.0, CTYPE1="WAVE", CRVAL1=500.0, CDELT1=2.0, CRPIX1=2, CUNIT1="nm")
    packed = fits.ImageHDU(CUBE.astype("i2"), name="PACKED")
    packed.header.update(BSCALE=0.5, BZERO=10, BLANK=1)
    columns = [
        fits.Column("flux", "2E", "Jy", array=[[1, 2], [3, 4], [5, 6]]),
        fits.Column("count", "J", null=-9, array=[1, -9, 3]),
        fits.Column("unsigned", "I", bzero=32768, array=np.array([0, 40000, 65535], "u2")),
        fits.Column("name", "4A", array=["ab", "c", ""]),
        fits.Column("good", "L", array=[True, False, True]),
        fits.Column("pulses", "PJ()", array=[[1, 2], [], [3]]),
        fits.Column("stamp", "6E", dim="(3,2)", array=np.arange(18).reshape(3, 2, 3)),
    ]
    hdus = [primary, packed, *(fits.ImageHDU(CUBE.astype("u2") + 40000 * n, name="SCI", ver=n + 1) for n in (0, 1))]
    hdus += [fits.CompImageHDU(CUBE.astype("i4"), name="TILED"), fits.BinTableHDU.from_columns(columns, name="CAT")]
    hdus += [fits.TableHDU.from_columns([fits.Column("n", "I4", null="99", array=[1, 99, 3])])]
    fits.HDUList(hdus).writeto(path, checksum=True)


def test_fits_images_tables_and_keywords(lab, capsys):
    write_fits(path := lab.folder / "a")
    assert_array_equal(lab.values("a", "PACKED", missing="nan"), np.where(CUBE == 1, NAN, CUBE / 2 + 10))
    assert_array_equal(lab.values("a", "TILED[1::2, :, 1:4]"), CUBE[1::2, :, 1:4])
    assert_array_equal(whole(path, "SCI,2"), (CUBE + 40000).astype("u2"), strict=True)
    for name, expected in {
        "CAT/count": [1, None, 3],
        "CAT/unsigned": [0, 40000, 65535],
        "CAT/name": ["ab", "c", ""],
        "CAT/good": [True, False, True],
        "CAT/pulses": [[1, 2], [], [3]],
        "CAT/stamp": np.arange(18).reshape(3, 2, 3).tolist(),
        "6/n": [1, None, 3],
    }.items():
        assert rows(path, name) == expected, name
    assert_array_equal(lab.values("a", "CAT/pulses[2:]", pad=2), [[3, 0]])
    assert_array_equal(lab.values("a", "CAT/flux[1:, 1]"), [4, 6])
    ds = open_dataset(lab.convert("a", {"x": {"source": "PRIMARY[:, 1:, ::2]"}, "t": {"source": "PRIMARY@EXPTIME"}}))
    assert_array_equal(ds[:]["x"], CUBE[:, 1:, ::2])
    assert (ds[3]["t"], ds.units["x"], ds.coordinates("x")["WAVE"].tolist()) == (30, "K", [498, 502, 506])
    inspect(path)
    assert "498 to 506 nm" in capsys.readouterr().out
    assert as_proposed(lab, path).shapes["PRIMARY"] == (3, 5)


def test_fits_that_is_cut_or_changed_is_refused(lab):
    write_fits(path := lab.folder / "a")
    content = path.read_bytes()
    for cut in (100, 2880, 2900, 2 * 2880 + 5, 2 * 2880 + 999, len(content) - 2879):
        path.write_bytes(content[:cut])
        with pytest.raises(HpcdlError, match=r"a: it is truncated"):
            lab.values("a", "PRIMARY")
    path.write_bytes(content[:2900] + b"!" + content[2901:])
    with pytest.raises(HpcdlError, match="a: HDU 0 is damaged"):
        lab.values("a", "PRIMARY")


def write_adios(path, engine):
    import adios2

    io = (library := adios2.Adios()).declare_io("test")
    io.set_engine(engine)
    with adios2.Stream(io, str(path), "w") as file:
        for step, _ in enumerate(file.steps(4)):
            file.write("T", CUBE[step, :1].astype("f4"), [3, 5], [0, 0], [1, 5])
            file.write("T", CUBE[step, 1:].astype("f4"), [3, 5], [1, 0], [2, 5])
            file.write("time", np.array(step / 2))
            file.write("name", f"s{step}")
            file.write("half", np.ones(2), [4], [0], [2])
            file.write("particles", np.full((step + 1, 2), step), [step + 1, 2], [0, 0], [step + 1, 2])
            if step % 2:
                file.write("rare", np.full(step, step), [step], [0], [step])
            if not step:
                file.write_attribute("units", "K", "T")
                file.write_attribute("mach", 0.5)
    del library


@pytest.mark.parametrize("engine", ["BP4", "BP5"])
def test_adios_steps_are_the_first_axis(lab, engine):
    write_adios(path := lab.folder / "a", engine)
    fields = {"x": {"source": "T[:, ::2, 1:]"}, "t": {"source": "time"}, "m": {"source": "/@mach"}}
    ds = open_dataset(lab.convert("a", fields))
    assert_array_equal(ds[:]["x"], CUBE[:, ::2, 1:])
    assert (ds[:]["t"].tolist(), ds[0]["m"], ds.units["x"]) == ([0, 0.5, 1, 1.5], 0.5, "K")
    assert rows(path, "name") == ["s0", "s1", "s2", "s3"]
    assert rows(path, "particles") == [[[step] * 2] * (step + 1) for step in range(4)]
    assert rows(path, "rare") == [[1], [3, 3, 3]]
    assert set(as_proposed(lab, path).ragged) == {"particles"}
    with pytest.raises(HpcdlError, match="a: 'half': step 0 has only 2 of its 4 values"):
        lab.values("a", "half")


def test_bp5_is_not_asked_for_steps_beyond_a_variables_last(lab, monkeypatch):
    from adios2 import Engine

    write_adios(path := lab.folder / "a", "BP5")
    asked, real = [], Engine.blocks_info
    monkeypatch.setattr(Engine, "blocks_info", lambda self, name, step: asked.append(step) or real(self, name, step))
    assert rows(path, "rare") == [[1], [3, 3, 3]] and set(asked) == {0, 1}


@pytest.mark.parametrize("engine", ["BP4", "BP5"])
def test_adios_with_a_short_or_absent_file_is_refused(lab, engine):
    write_adios(lab.folder / "whole", engine)
    for name in ("md.idx", "md.0", "data.0", *["mmd.0"] * (engine == "BP5")):
        content = (lab.folder / "whole" / name).read_bytes()
        for cut in (None, 10, len(content) // 2, len(content) - 64)[: 3 if name == "data.0" else 4]:
            shutil.copytree(lab.folder / "whole", lab.folder / "a", dirs_exist_ok=True)
            (lab.folder / "a" / name).unlink() if cut is None else (lab.folder / "a" / name).write_bytes(content[:cut])
            with pytest.raises(HpcdlError, match=r"a: .*truncated"):
                lab.values("a", "T")
