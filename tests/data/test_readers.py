"""Each format, as its own library writes it."""

import shutil
import struct

import awkward
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import uproot
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.errors import HpcdlError

CUBE = np.arange(4 * 6 * 5, dtype=np.int32).reshape(4, 6, 5)
NETCDF = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]


def write_netcdf(path, flavour, values, **attributes):
    with netCDF4.Dataset(path, "w", format=flavour) as file:
        file.createDimension("time", None)
        variable = file.createVariable("v", values.dtype, "time", fill_value=attributes.pop("_FillValue", None))
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:] = values


@pytest.mark.parametrize("flavour", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.int16([1, -9, 3]), {"_FillValue": -9, "scale_factor": 0.5, "add_offset": 10.0}, [10.5, np.nan, 11.5]),
        (np.int8([-1, -2, 3]), {"_Unsigned": "true", "_FillValue": -1}, [np.nan, 254, 3]),
        (np.int8([-1, -9, 3]), {"_Unsigned": "true", "valid_range": np.int8([0, -6])}, [np.nan, 247, 3]),
        (np.int8([-127, 0, 127]), {}, [-127, 0, 127]),
        (np.int16([-32767, 0, 1]), {}, [np.nan, 0, 1]),
        (np.int16([5, 50, 500]), {"scale_factor": 0.1, "valid_range": np.int16([10, 100])}, [np.nan, 5, np.nan]),
        (np.int16([5, 50, 500]), {"scale_factor": 0.1, "valid_range": [1.0, 50.0]}, [np.nan, 5, 50]),
        (np.float32([-1.8, 1e20, 7]), {"valid_min": -1.8, "missing_value": 1e20}, [-1.8, np.nan, 7]),
        (np.float32([1, -99, -98]), {"missing_value": np.float32([-99, -98])}, [1, np.nan, np.nan]),
        (np.float32([1, -999, 2]), {"missing_value": "-999."}, [1, np.nan, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:WARNING")
def test_netcdf_is_decoded_as_its_conventions_say(lab, flavour, stored, attributes, expected):
    write_netcdf(lab.folder / "a", flavour, stored, **attributes)
    assert_allclose(lab.values("a", "v", missing="nan"), expected, rtol=1e-6)


@pytest.mark.parametrize("flavour", NETCDF)
def test_netcdf_dimensions_text_and_truncation(lab, flavour):
    with netCDF4.Dataset(lab.folder / "a", "w", format=flavour) as file:
        for name, size in [("member", None), ("time", 6), ("x", 5), ("letter", 3)]:
            file.createDimension(name, size)
        file.createVariable("name", "S1", ("member", "letter"))[:] = np.array(["b", "abc", "b", "a"], "S3")[
            :, None
        ].view("S1")
        file.createVariable("v", "i4", ("member", "time", "x"))[:] = CUBE
        file.seed = 7
    assert_array_equal(lab.values("a", "v[1]", axis="x"), CUBE[1].T)
    assert_array_equal(lab.values("a", "name"), [2, 1, 2, 0])
    assert_array_equal(lab.values("a", "/@seed"), [7])
    with pytest.raises(HpcdlError, match="no dimension 'tim'; did you mean 'time'"):
        lab.values("a", "v", axis="tim")
    with pytest.raises(HpcdlError, match="no variable 'letter'"):
        lab.values("a", "letter")
    (lab.folder / "b").write_bytes((lab.folder / "a").read_bytes()[:-1])
    with pytest.raises(HpcdlError, match=r"b: .*truncated"):
        lab.values("b", "v")


@pytest.mark.parametrize("files", ["a", "[ab]"])
def test_a_fresh_worker_finds_the_right_filters_beside_those_of_netcdf4(lab, files):
    write_netcdf(lab.folder / "a", "NETCDF3_CLASSIC", np.arange(999, dtype=np.int16))
    with h5py.File(lab.folder / "b", "w") as file:
        file.create_dataset("v", data=np.arange(999), **hdf5plugin.Zstd())
    lab.convert(files, {"x": {"source": "v"}}, compression="zstd", workers=1)
    assert lab.read()["x"].tolist() == list(range(999)) * lab.results["files"]


def test_hdf5_types_filters_and_links(lab):
    table = np.zeros(4, [("id", ">i2"), ("hit", [("at", "f4", 3), ("name", "S4")])])
    table["id"], table["hit"]["at"], table["hit"]["name"] = [1, 2, 3, 4], CUBE[:, 0, :3], [b"b", b"a", b"b", b"c"]
    lab.hdf5("other.h5", v=CUBE)
    with h5py.File(lab.folder / "a.mat", "w", userblock_size=512) as file:
        file["deep/table"] = table
        file["linked"] = h5py.ExternalLink("other.h5", "v")
        file["broken"] = h5py.ExternalLink("gone.h5", "v")
        file["words"] = np.array(["é", "x", "é"], h5py.string_dtype())
        file["flags"], file["complex"] = [True, False], [1j]
        file.create_dataset("zstd", data=CUBE.astype(">f8"), **hdf5plugin.Zstd()).attrs["scale_factor"] = 0.5
        file["packed"], file["time"] = np.int16([2, 4]), [0, 1]
        file["packed"].attrs["scale_factor"] = 0.5
        file["packed"].dims[0].attach_scale(file["time"])
        file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))[:] = [np.int32([1, 2, 3]), np.int32([4])]
    assert_array_equal(lab.values("a.mat", "deep/table/id"), [1, 2, 3, 4])
    assert_array_equal(lab.values("a.mat", "/deep/table/hit/at[:, 1:]"), CUBE[:, 0, 1:3])
    assert_array_equal(lab.values("a.mat", "deep/table/hit/name"), [1, 0, 1, 2])
    assert_array_equal(lab.values("a.mat", "linked"), CUBE)
    assert_array_equal(lab.values("a.mat", "zstd"), CUBE)
    assert_array_equal(lab.values("a.mat", "packed", axis="time"), [1, 2])
    assert_array_equal(lab.values("a.mat", "words"), [1, 0, 1])
    assert lab.values("a.mat", "flags").tolist() == [True, False]
    assert_array_equal(lab.values("a.mat", "rows", pad=2), [[1, 2], [4, 0]])
    for source, message in [
        ("broken", "link to v in gone.h5"),
        ("complex", "neither real numbers nor text"),
        ("deep/table", "did you mean 'deep/table/id'"),
        ("id", "did you mean 'deep/table/id'"),
        ("zstd@scalefactor", "did you mean 'scale_factor'"),
    ]:
        with pytest.raises(HpcdlError, match=rf"a\.mat.*{message}"):
            lab.values("a.mat", source)


def test_what_was_never_written_is_missing_not_zero(lab):
    with h5py.File(lab.folder / "a.h5", "w") as file:
        file.create_dataset("crashed", CUBE.shape, "i4", chunks=(1, 3, 5))[:3] = CUBE[:3]
        file.create_dataset("untouched", (3,), "f4")
        file.create_dataset("sparse", (3,), "f4", chunks=(1,), fillvalue=0)[1] = 5
    for source, sample in [("crashed", 3), ("untouched", 0)]:
        with pytest.raises(HpcdlError, match=rf"a\.h5: field 'x' \({source}\), sample {sample}: .*never written"):
            lab.values("a.h5", source)
    assert_array_equal(lab.values("a.h5", "crashed[:, ::2]", missing="drop"), CUBE[:3, ::2])
    assert_array_equal(lab.values("a.h5", "sparse"), [0, 5, 0])
    lab.convert("a.h5", {"x": {"source": "crashed[:, 0, 1]"}}, sparse=True)
    assert lab.read()["x"].tolist() == [*CUBE[:3, 0, 1], 0]


def test_a_virtual_dataset_needs_all_its_sources(lab):
    layout = h5py.VirtualLayout((5, 6, 5), "i4")
    for number in range(2):
        lab.hdf5(f"run/part{number}.h5", v=CUBE[2 * number : 2 * number + 2])
        layout[2 * number : 2 * number + 2] = h5py.VirtualSource(f"part{number}.h5", "v", (2, 6, 5))
    with h5py.File(lab.folder / "run/all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with pytest.raises(HpcdlError, match="sample 4: a value is missing"):
        lab.values("run/all.h5", "v")
    assert_array_equal(lab.values("run/all.h5", "v[:4]"), CUBE)

    lab.hdf5("run/part1.h5", v=-CUBE[2:])
    lab.convert("run/all.h5", {"x": {"source": "v[:4]"}}, job={"earlier": [lab.work]})
    assert_array_equal(lab.read()["x"][2:], -CUBE[2:])
    lab.hdf5("run/part1.h5", v=CUBE[:1])
    with pytest.raises(HpcdlError, match=r"part1\.h5 was not written to the end"):
        lab.values("run/all.h5", "v[:4]")
    (lab.folder / "run/part1.h5").unlink()
    with pytest.raises(HpcdlError, match=r"all\.h5: 'v\[:4\]': .*source part1\.h5 is absent"):
        lab.values("run/all.h5", "v[:4]")


def test_a_damaged_chunk_names_file_and_variable(lab):
    with h5py.File(lab.folder / "a.h5", "w") as file:
        offset = file.create_dataset("v", data=CUBE, fletcher32=True).id.get_chunk_info(0).byte_offset
    with open(lab.folder / "a.h5", "r+b") as file:
        file.seek(offset + 5)
        file.write(b"\xff")
    with pytest.raises(HpcdlError, match=r"a\.h5: 'v': cannot be read"):
        lab.values("a.h5", "v")


def test_numpy_files(lab):
    wide = np.random.default_rng(0).random((3, 400, 400))
    for array in (CUBE, np.asfortranarray(CUBE), CUBE.astype(">i8"), wide):
        np.save(lab.folder / "a.npy", array)
        np.savez(lab.folder / "b.npz", other=[1], data=array)
        np.savez_compressed(lab.folder / "c.npz", data=array)
        for file in ("a.npy", "b.npz", "c.npz"):
            assert_array_equal(lab.values(file, "data[1:, ::-2, 1::3]"), array[1:, ::-2, 1::3])
    table = np.array([(1, 2.5), (3, 4.5)], [("a", "i4"), ("b", "f8")])
    np.savez(
        lab.folder / "d.npz",
        table=table,
        one=3.5,
        pickled=np.array([{}]),
        when=np.array(["1970-01-03", "NaT"], "M8[D]"),
    )
    assert_array_equal(lab.values("d.npz", "table/b"), [2.5, 4.5])
    assert_array_equal(lab.values("d.npz", "one"), [3.5])
    assert_array_equal(lab.values("d.npz", "when", missing=-1), [2, -1])
    with pytest.raises(HpcdlError, match="it is a pickle"):
        lab.values("d.npz", "pickled")
    for file in ("a.npy", "b.npz"):
        (lab.folder / "cut").write_bytes((lab.folder / file).read_bytes()[:-8])
        with pytest.raises(HpcdlError, match=r"cut: .*truncated"):
            lab.values("cut", "data")


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(lab, version):
    group = zarr.open_group(lab.folder / "a.zarr", mode="w", zarr_format=version, attributes={"seed": 3})
    group.create_array("deep/v", data=CUBE, chunks=(1, 4, 5))
    if version == 2:
        keys = {"fill_value": -9, "attributes": {"_ARRAY_DIMENSIONS": ["time"], "scale_factor": 2.0}}
    else:
        keys = {"dimension_names": ["time"], "attributes": {"_FillValue": -9, "scale_factor": 2.0}}
    group.create_array("packed", data=np.int16([0, -9, 2]), **keys)
    zarr.create_array(lab.folder / "single", data=CUBE, zarr_format=version)
    assert_array_equal(lab.values("a.zarr", "deep/v[:, 1::2]"), CUBE[:, 1::2])
    assert_array_equal(lab.values("a.zarr", "packed", axis="time", missing="nan"), [0, np.nan, 4])
    assert_array_equal(lab.values("a.zarr", "/@seed"), [3])
    assert_array_equal(lab.values("single", "data"), CUBE)
    with pytest.raises(HpcdlError, match="did you mean 'packed'"):
        lab.values("a.zarr", "paked")
    zipped = shutil.make_archive(lab.folder / "zipped", "zip", lab.folder / "a.zarr")
    assert_array_equal(lab.values(zipped, "deep/v"), CUBE)

    (lab.folder / "a.zarr/deep/v" / ("3.1.0" if version == 2 else "c/3/1/0")).unlink()
    with pytest.raises(HpcdlError, match=r"a\.zarr: 'deep/v': 1 of its 8 chunks are absent"):
        lab.values("a.zarr", "deep/v")
    lab.convert("a.zarr", {"x": {"source": "deep/v[3, :, 0]"}}, sparse=True)
    assert lab.read()["x"].tolist() == [*CUBE[3, :4, 0], 0, 0]


@pytest.mark.parametrize("make", ["mktree", "mkrntuple"])
def test_root(lab, make):
    branches = {"jets": awkward.Array([[1.0, 2.0, 3.0], [], [4.0], [5.0, 6.0]]), "fixed": CUBE[:, 0], "n": np.arange(4)}
    with open(lab.folder / "a:b", "w+b") as stream, uproot.recreate(stream) as file:
        getattr(file, make)("run/events", branches)
    assert_array_equal(lab.values("a:b", "run/events/jets", pad=2), [[1, 2], [0, 0], [4, 0], [5, 6]])
    assert lab.results["cut_rows"] == {"x": 1}
    assert_array_equal(lab.values("a:b", "run/events/jets[::-3]", pad=3), [[5, 6, 0], [1, 2, 3]])
    assert_array_equal(lab.values("a:b", "run/events;1/fixed[1:, 2]"), CUBE[1:, 0, 2])
    with pytest.raises(HpcdlError, match="rows differ in length; bring them to one with 'pad'"):
        lab.values("a:b", "run/events/jets")
    with pytest.raises(HpcdlError, match="did you mean 'run/events/jets'"):
        lab.values("a:b", "run/events/jet")


def write_gadget(path, gas, halo, *, order="<", version=1, parts=1, real="f4"):
    """Gas has its masses in a block; the halo's are in the header."""
    header = struct.pack(f"{order}6i6d", len(gas), len(halo), 0, 0, 0, 0, 0, 2.5, 0, 0, 0, 0).ljust(124, b"\0")
    header += struct.pack(f"{order}i2d", parts, 8, 0.3)
    both = np.concatenate([gas, halo])
    blocks = {
        "HEAD": header.ljust(256, b"\0"),
        "POS": both,
        "VEL": -both,
        "ID": np.arange(len(both)).astype(f"{order}u8"),
    }
    blocks |= {"MASS": gas[:, 0] + 1, "U": gas[:, 1]} if len(gas) else {}

    def record(data):
        return struct.pack(f"{order}i", len(data)) + data + struct.pack(f"{order}i", len(data))

    with open(path, "wb") as file:
        for label, data in blocks.items():
            data = data if label == "HEAD" else (data if label == "ID" else data.astype(order + real)).tobytes()
            file.write(record(label.ljust(4).encode() + struct.pack(f"{order}i", len(data) + 8)) * (version == 2))
            file.write(record(data))


@pytest.mark.parametrize(("order", "real"), [("<", "f4"), (">", "f4"), (">", "f8")])
@pytest.mark.parametrize("version", [1, 2])
def test_binary_gadget_in_parts(lab, order, real, version):
    gas, halo = np.arange(9.0).reshape(3, 3), np.arange(15.0).reshape(5, 3) / 2
    keys = {"order": order, "version": version, "parts": 3, "real": real}
    for number, part in enumerate([(gas[:0], halo[:2]), (gas[:1], halo[:0]), (gas[1:], halo[2:])]):
        write_gadget(lab.folder / f"snap_007.{number}", *part, **keys)
    for source, expected in [
        ("PartType1/Coordinates[1::2, 1:]", halo[1::2, 1:]),
        ("PartType0/Velocities", -gas),
        ("PartType0/Masses", gas[:, 0] + 1),
        ("PartType0/InternalEnergy", gas[:, 1]),
        ("PartType1/Masses", [2.5] * 5),
        ("PartType1/ParticleIDs", [0, 1, 2, 3, 4]),
        ("Header@Omega0", [0.3]),
    ]:
        lab.convert("snap*", {"x": {"source": source}}, key=r"snap_(\d+)")
        assert_array_equal(lab.read()["x"], expected)
    with pytest.raises(HpcdlError, match="one of 3 parts of a snapshot, but it was given with 1 others"):
        lab.convert("snap_007.[02]", {"x": {"source": "PartType1/Coordinates"}}, key=r"snap_(\d+)")


def test_gadget_hdf5_in_parts(lab):
    for number, count in enumerate([2, 0, 3]):
        path = lab.hdf5(f"snap.{number}.hdf5", **({"PartType1/Coordinates": np.ones((count, 3))} if count else {}))
        with h5py.File(path, "a") as file:
            header = {"NumPart_ThisFile": [0, count], "MassTable": [0, 0.5], "NumFilesPerSnapshot": 3, "BoxSize": 4}
            file.create_group("Header").attrs.update(header)
    grid = {"bins": 2, "box": "Header@BoxSize", "weights": "PartType1/Masses"}
    lab.convert("snap*", {"x": {"source": "PartType1/Coordinates", "grid": grid}}, key="snap")
    assert lab.read()["x"].ravel().tolist() == [2.5, 0, 0, 0, 0, 0, 0, 0]


def test_a_users_reader(lab):
    (lab.folder / "a.bin").write_bytes(CUBE.tobytes())
    reader = lab.function(
        "def f(path):\n    cube = np.fromfile(path, 'i4').reshape(4, 6, 5)\n"
        "    return {'v': cube, 'meta': {'name': path.stem}, 'rows': [[1], [2, 3], [], [4]], 'gaps': [1, None, 3, 4]}"
    )
    fields = {
        "v": {"source": "v"},
        "name": {"source": "meta/name"},
        "rows": {"source": "rows", "pad": 2},
        "gaps": {"source": "gaps", "missing": 9},
    }
    lab.convert("a.bin", fields, reader=reader)
    assert_array_equal(lab.read()["v"], CUBE)
    assert_array_equal(lab.read()["name"], [0] * 4)
    assert_array_equal(lab.read()["rows"], [[1, 0], [2, 3], [0, 0], [4, 0]])
    assert_array_equal(lab.read()["gaps"], [1, 9, 3, 4])
    (lab.folder / "a.bin").write_bytes(CUBE[:1].tobytes())
    with pytest.raises(HpcdlError, match=r"a\.bin: code\d+\.py:f failed at line 3: ValueError: cannot reshape"):
        lab.convert("a.bin", fields, reader=reader)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "it is empty"), (bytes(999), "it is not HDF5"), (b"\x28\xb5\x2f\xfd", "compressed as a whole")],
)
def test_other_content_is_refused(lab, content, message):
    (lab.folder / "a.h5").write_bytes(content)
    with pytest.raises(HpcdlError, match=rf"a\.h5: .*{message}"):
        lab.values("a.h5", "v")


def test_the_marker_in_unwritten_chunks_is_not_data(lab):
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:2] = h5py.VirtualSource(lab.hdf5("part.h5", v=[1, 1]), "v", (2,))
    with h5py.File(lab.folder / "a.h5", "w") as file:
        file.create_dataset("chunked", (4,), "f4", chunks=(2,), fillvalue=-999)[:2] = 1
        file.create_virtual_dataset("virtual", layout, fillvalue=-999)
    for source in ("chunked", "virtual"):
        assert_array_equal(lab.values("a.h5", source, missing="nan"), [1, 1, np.nan, np.nan])
        lab.convert("a.h5", {"x": {"source": source}}, sparse=True)
        assert lab.read()["x"].tolist() == [1, 1, -999, -999]


def test_whole_snapshots_are_not_summed_into_one_mesh(lab):
    for number in range(2):
        with h5py.File(lab.hdf5(f"run1/snap{number}.h5", **{"PartType1/Coordinates": np.ones((5, 3))}), "a") as file:
            file.create_group("Header").attrs.update(NumPart_ThisFile=[0, 5], NumFilesPerSnapshot=1)
    fields = {"x": {"source": "PartType1/Coordinates", "grid": {"bins": 1, "box": 4}}}
    with pytest.raises(HpcdlError, match=r"snap0\.h5.*whole snapshot"):
        lab.convert("run*/snap*", fields, key=r"run(\d+)")
    lab.convert("run*/snap*", fields)
    assert lab.read()["x"].ravel().tolist() == [5, 5]


def test_a_users_reader_may_unpack_on_demand(lab):
    with netCDF4.Dataset(lab.folder / "a.nc", "w") as file:
        file.createDimension("x", 2)
        packed = file.createVariable("v", "i2", ("x", "x"))
        packed.scale_factor = 0.25
        packed[:] = [[1.25, 2.5], [0.5, 0.75]]
    reader = lab.function("import netCDF4\ndef f(path): return netCDF4.Dataset(path).variables")
    lab.convert("a.nc", {"x": {"source": "v"}}, reader=reader)
    assert lab.read()["x"].tolist() == [[1.25, 2.5], [0.5, 0.75]]


@pytest.mark.parametrize(
    ("value", "field", "expected"),
    [
        ("[row, row]", {"source": "v"}, [[1, 7], [1, 7]]),
        ("[row, row[:1]]", {"source": "v", "pad": 2}, [[1, 7], [1, 0]]),
        ("[row[0], row[1]]", {"source": "v"}, [1, 7]),
        ("np.ma.array([(1,), (-9,)], [('m', 'i4')], mask=[(0,), (1,)])", {"source": "v/m"}, [1, 7]),
    ],
)
def test_the_masks_of_a_users_reader_are_kept(lab, value, field, expected):
    reader = lab.function(f"row = np.ma.masked_equal([1, -9], -9)\ndef f(path): return {{'v': {value}}}")
    lab.convert(lab.hdf5("a.h5"), {"x": {**field, "missing": 7}}, reader=reader)
    assert lab.read()["x"].tolist() == expected


@pytest.mark.parametrize("key", [None, "f"])
def test_files_must_agree_on_the_order_of_axes_and_the_unit_of_times(lab, key):
    for number, (dims, unit) in enumerate([("tyx", "D"), ("txy", "s")]):
        np.save(lab.folder / f"f{number}.npy", np.array(["2020-01-01"], f"M8[{unit}]"))
        with netCDF4.Dataset(lab.folder / f"f{number}.nc", "w") as file:
            for dim in dims:
                file.createDimension(dim, 2)
            file.createVariable("v", "f4", tuple(dims))[:] = number
    with pytest.raises(HpcdlError, match=r"f0\.nc.*\(t, y, x\) in one and \(t, x, y\) in the other"):
        lab.convert("*.nc", {"x": {"source": "v"}}, key=key)
    with pytest.raises(HpcdlError, match=r"f0\.npy.*datetime64\[D\] in one and datetime64\[s\] in the other"):
        lab.convert("*.npy", {"x": {"source": "data"}}, key=key)
    assert lab.values("f0.npy", "data").tolist() == [18262]
