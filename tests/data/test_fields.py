"""Every key of a field, against the same thing done in plain NumPy."""

import itertools

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcdl.data.dataset import open_dataset
from hpcdl.errors import HpcdlError

CUBE = np.arange(4 * 6 * 4, dtype=np.int16).reshape(4, 6, 4)


def tiles_of(sample, tile):
    corners = itertools.product(*(range(0, size, step) for size, step in zip(sample.shape, tile, strict=False)))
    return [sample[tuple(slice(at, at + step) for at, step in zip(corner, tile, strict=True))] for corner in corners]


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_slice_axis_tile_window_and_drop_equals_numpy(lab, seed):
    rng = np.random.default_rng(seed)
    axis, shift, window = int(rng.integers(3)), int(rng.integers(-2, 3)), int(rng.integers(4))
    tile, join = [[], [2], [2, 3], [4, 1]][rng.integers(4)], bool(rng.integers(2))
    series = [rng.random((rng.integers(1 if join else 6, 9) + 5 * (n == 1), 4, 6)) for n in range(3)]
    for number, rows in enumerate(series):
        rows[rng.random(rows.shape) < 0.004] = np.nan
        stored = np.moveaxis(rows, 0, axis)
        lab.hdf5(f"f{number}.h5", v=np.stack([0 * stored, stored[::-1]], axis=-1), number=number)
    field = {"source": ["v[::-1, ..., 1]"] * 2, "axis": axis, "shift": shift, "window": window or None, "tile": tile}
    field |= {"missing": "drop"} | ({"map": lab.function("def f(x): return x + 0")} if seed % 3 == 0 else {})
    keys = [{}, {"format": "tfrecord"}, {"compression": "gzip"}, {"compression": "zstd"}][seed % 4]
    lab.convert(
        "f*.h5", {"x": field, "n": {"source": "number"}}, join=join, shard_size=int(rng.integers(50, 5000)), **keys
    )

    rows = [(number, at, row) for number, some in enumerate(series) for at, row in enumerate(some)]
    expected = []
    for anchor, (number, at, _) in enumerate(rows):
        span = range(anchor + shift, anchor + shift + (window or 1))
        if span[0] < 0 or span[-1] >= len(rows) or not (join or all(rows[each][0] == number for each in span)):
            continue
        cut = [tiles_of(np.stack([rows[each][2]] * 2, axis=-1), tile) for each in span]
        for place, sample in enumerate(zip(*cut, strict=True)):
            if not np.isnan(cut if "map" in field else sample).any():
                expected.append((number, at * len(cut[0]) + place, sample if window else sample[0]))
    ds = open_dataset(lab.out)
    files, places, samples = zip(*expected, strict=True)
    assert_array_equal(ds[:]["x"], samples)
    assert_array_equal(ds[:]["n"], files)
    assert_array_equal(ds.origins(range(len(ds))), [files, places])


@pytest.mark.parametrize("shard_size", [16, 40, 100, None])
def test_tiles_of_a_file_share_its_label_and_line_up(lab, shard_size):
    lab.hdf5("a.h5", fine=CUBE, coarse=CUBE[::2, ::2], label=[0.3, 0.8])
    fields = {
        "fine": {"source": "fine", "per": "file", "tile": [2, 2]},
        "coarse": {"source": "coarse", "per": "file", "tile": [1, 1, 4]},
        "label": {"source": "label", "per": "file"},
        "total": {"from": "fine", "map": lab.function("def f(tile): return tile.sum()")},
    }
    lab.convert("a.h5", fields, shard_size=shard_size)
    assert_array_equal(lab.read()["fine"], tiles_of(CUBE, [2, 2]))
    assert_array_equal(lab.read()["coarse"], lab.read()["fine"][:, :1, :1])
    assert_array_equal(lab.read()["label"], [[0.3, 0.8]] * 6)
    assert_array_equal(lab.read()["total"], lab.read()["fine"].sum(axis=(1, 2, 3)))


def test_fields_made_from_fields(lab):
    u, v = np.int16([300, 0, 5, 8]), np.array([400, np.nan, 12, 15])
    lab.hdf5("a.h5", u=u, v=v)
    fields = {
        "u": {"source": "u", "store": False, "dtype": "float32"},
        "v": {"source": "v", "store": False, "missing": "drop"},
        "speed": {"from": ["u", "v"], "map": lab.function("def f(u, v): return np.sqrt(u * u + int(v) ** 2)")},
        "both": {"from": ["v", "u"]},
        "size": {"from": "speed", "map": lab.function("def f(x): return 'large' if x > 15 else 'small'")},
    }
    lab.convert("a.h5", fields)
    assert {name: array.tolist() for name, array in lab.read().items()} == {
        "speed": [500, 13, 17],
        "both": [[400, 300], [12, 5], [15, 8]],
        "size": [0, 1, 0],
    }
    lab.convert("a.h5", {**fields, "next": {"from": "speed", "shift": 1}})
    assert (lab.read()["speed"].tolist(), lab.read()["next"].tolist()) == ([13], [17])


def test_where_comes_before_errors_classes_and_statistics(lab):
    lab.hdf5("a.h5", x=[1, np.nan, 3, 1e9], kind=[b"a", b"bad", b"b", b"bad"], wide=[1, 2, 3, 99])
    fields = {
        "x": {"source": "x", "normalize": "minmax"},
        "kind": {"source": "kind"},
        "w": {"source": "wide", "dtype": "int8"},
    }
    ds = open_dataset(lab.convert("a.h5", fields, where=lab.function("def f(block): return block['kind'] != 'bad'")))
    assert (ds[:]["x"].tolist(), ds.normalization["kind"]["classes"]) == ([0, 1], ["a", "b"])
    assert (ds.origins([0, 1])[1].tolist(), lab.results["dropped"]) == ([0, 2], 2)
    for code, message in [("block['w'] < 0", "split 'train' is empty"), ("block['w']", "one true or false for each")]:
        with pytest.raises(HpcdlError, match=message):
            lab.convert("a.h5", fields, where=lab.function(f"def f(block): return {code}"))
    lab.hdf5("b.h5", wide=[200, 1])
    with pytest.raises(HpcdlError, match=r"sample 0: .*range of int8"):
        lab.convert("b.h5", {"w": fields["w"]}, where=lab.function("def f(block): return block['w'] > 0"))


def test_padding_stays_zero_and_out_of_statistics(lab):
    rows = {"a": [[1, 2, 3, 99], [], [0]], "b": [[10], [20, 40], []]}
    with h5py.File(lab.folder / "a.h5", "w") as file:
        for name, values in rows.items():
            file.create_dataset(name, (3,), h5py.vlen_dtype("f4"))[:] = [np.float32(row) for row in values]
    fields = {
        "x": {"source": ["a", "b"], "pad": 3, "normalize": "standardize"},
        "a": {"source": "a", "store": False},
        "b": {"source": "b", "store": False},
        "same": {"from": ["a", "b"], "pad": 3, "normalize": "standardize"},
        "count": {"from": "a", "map": lab.function("def f(row): return len(row)")},
        "large": {"from": "a", "map": lab.function("def f(row): return row[row > 2]"), "pad": 2},
    }
    ds = open_dataset(lab.convert("a.h5", fields))
    a, b = ((np.array(values) - np.mean(values)) / np.std(values) for values in ([1, 2, 3, 0], [10, 20, 40]))
    assert_allclose(ds[:]["x"][..., 0], [a[:3], [0, 0, 0], [a[3], 0, 0]], rtol=1e-6)
    assert_allclose(ds[:]["x"][..., 1], [[b[0], 0, 0], [*b[1:], 0], [0, 0, 0]], rtol=1e-6)
    assert_array_equal(ds[:]["same"], ds[:]["x"])
    assert (ds[:]["count"].tolist(), ds[:]["large"].tolist()) == ([4, 0, 1], [[3, 99], [0, 0], [0, 0]])
    assert lab.results["cut_rows"] == {"x": 1, "same": 1, "large": 0}
    windowed = open_dataset(lab.convert("a.h5", {"x": {**fields["x"], "window": 3}}))
    assert_array_equal(windowed[0]["x"], ds[:]["x"])


def test_files_of_different_lengths_are_padded(lab):
    lab.hdf5("a.h5", v=[[1, 2]])
    lab.hdf5("b.h5", v=[[3, 4], [5, 6]])
    assert lab.values("*.h5", "v", per="file", pad=2).tolist() == [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]
    with pytest.raises(HpcdlError, match=r"'v' have the shape \(1, 2\) in a\.h5, but \(2, 2\) in b\.h5"):
        lab.values("*.h5", "v", per="file")


def test_cloud_in_cell_shares_a_particle_and_wraps(lab):
    lab.hdf5("a.h5", at=[[0.25, 2.0]], x=[-3.75], y=[6.0], mass=[8.0], outside=[[9.0, 1.0], [0.1, 4.0]])
    grid = {"bins": [4, 2], "box": 4, "weights": "mass"}
    shared = [[[3, 3], [0, 0], [0, 0], [1, 1]]]
    assert_array_equal(lab.values("a.h5", "at", grid=grid), shared)
    assert_array_equal(lab.values("a.h5", ["x", "y"], grid=grid), shared)
    assert_array_equal(lab.values("a.h5", ["at", "at"], grid=grid)[..., 1], shared)
    assert lab.values("a.h5", "at", grid={**grid, "method": "ngp", "origin": [-1, 0]})[0, 1].tolist() == [0, 8]
    assert lab.values("a.h5", "outside", grid={"bins": 2, "box": 4, "periodic": False}).tolist() == [[[0, 1], [0, 0]]]


def test_gridding_conserves_mass_over_blocks_and_tiles(lab):
    rng = np.random.default_rng(0)
    at, mass = rng.uniform(-50, 150, (1_100_000, 3)).astype(np.float32), rng.random(1_100_000)
    at[:3] = [[100] * 3, [0] * 3, [-1e-20] * 3]
    lab.hdf5("a.h5", at=at, mass=mass, broken=[[1.0, np.nan]])
    field = {"source": "at", "grid": {"bins": 8, "box": 100, "weights": "mass"}, "tile": [4, 4, 4]}
    lab.convert("a.h5", {"x": field}, split={"train": 0.6, "val": 0.4})
    parts = [lab.read(split)["x"] for split in ("train", "val")]
    assert [part.shape for part in parts] == [(5, 4, 4, 4), (3, 4, 4, 4)]
    assert sum(part.sum(dtype=float) for part in parts) == pytest.approx(mass.sum(), rel=1e-7)
    with pytest.raises(HpcdlError, match="particle 0 has a missing"):
        lab.values("a.h5", "broken", grid={"bins": 2, "box": 1})


def test_companions_pair_by_key_or_order(lab):
    for number in (1, 2, 10):
        lab.hdf5(f"data{number}.h5", x=[number] * 2)
        lab.hdf5(f"label{number}.h5", y=[number, -number])
    fields = {"x": {"source": "x"}, "y": {"source": "y", "files": "label*.h5"}}
    lab.convert("data*.h5", fields)
    assert lab.read()["y"].tolist() == [1, -1, 2, -2, 10, -10]
    with pytest.raises(HpcdlError, match=r"label2\.h5 is left over"):
        lab.convert("data1*.h5", fields, key=r"(\d+)\.h5")
    (lab.folder / "label2.h5").unlink()
    for keys in ({}, {"key": r"(\d+)\.h5"}):
        with pytest.raises(HpcdlError, match=r"data\d+\.h5 is left over"):
            lab.convert("data*.h5", fields, **keys)
    for missing, expected in [(0.5, [1, -1, 0.5, 0.5, 10, -10]), ("drop", [1, -1, 10, -10])]:
        lab.convert("data*.h5", {**fields, "y": {**fields["y"], "missing": missing}}, key=r"(\d+)\.h5")
        assert lab.read()["y"].tolist() == expected


def test_parts_hold_pieces_of_a_variable_or_different_variables(lab):
    lab.hdf5("sim1_a.h5", x=CUBE[:, :2], t=np.arange(6), seed=1)
    lab.hdf5("sim1_b.h5", x=CUBE[:, 2:], seed=2)
    lab.convert("sim*", {"x": {"source": "x[1]"}, "t": {"source": "t"}}, key=r"sim(\d)")
    assert_array_equal(lab.read()["x"], CUBE[1])
    with pytest.raises(HpcdlError, match="it is 1 in one part and 2 in another"):
        lab.convert("sim*", {"seed": {"source": "seed"}}, key=r"sim(\d)")


def test_values_of_files_and_items(lab):
    for name in ("signal1", "signal2", "noise1"):
        lab.hdf5(f"{name}.h5", x=[1, 2])
    files = [
        {"glob": "signal*", "values": {"label": "yes", "weight": 2}},
        {"glob": "noise*", "values": {"label": "no"}},
    ]
    fields = {
        "x": {"source": "x"},
        "label": {"source": "@label"},
        "weight": {"source": "@weight", "missing": 0.5},
        "both": {"source": ["x", "@item.size"]},
    }
    lab.convert(files, fields, job={"item_values": lambda path: {"size": len(path.name)}})
    assert lab.read()["label"].tolist() == [1, 1, 1, 1, 0, 0]
    assert lab.read()["weight"].tolist() == [2, 2, 2, 2, 0.5, 0.5]
    assert lab.read()["both"].tolist() == [[1, 10], [2, 10]] * 2 + [[1, 9], [2, 9]]
    with pytest.raises(HpcdlError, match=r"signal1\.h5 has no value 'item\.size': it was not written by one item"):
        lab.convert(files, fields)


def test_statistics_come_from_training_alone_and_are_undone(lab):
    rng = np.random.default_rng(0)
    x = rng.gamma(2, size=(500, 3, 40)) * [[1], [100], [0]]
    x[400:] *= 50
    x[3, 0, 0] = np.nan
    late = 1e9 + rng.normal(size=500)
    lab.hdf5("a.h5", x=x, late=late)
    fields = {
        "x": {"source": "x", "normalize": ["log1p", "standardize"], "channel_axis": 0, "missing": "nan"},
        "late": {"source": "late", "normalize": "standardize"},
        "pair": {"source": ["x[:, 1, 0]", "late"], "normalize": "minmax"},
    }
    val = open_dataset(lab.convert("a.h5", fields, split={"val": 0.2, "train": 0.8}), "val")
    logs = np.log1p(x)
    mean, std = (f(logs[:400], axis=(0, 2), keepdims=True) for f in (np.nanmean, np.nanstd))
    assert_allclose(val[:]["x"], (logs[400:] - mean) / np.where(std, std, 1), atol=1e-5)
    assert_allclose(val[:]["late"], (late[400:] - late[:400].mean()) / late[:400].std(), atol=1e-5)
    pair = lab.read(raw=False)["pair"]
    assert (pair.min(axis=0).tolist(), pair.max(axis=0).tolist(), pair.dtype) == ([0, 0], [1, 1], np.float32)
    assert_allclose(val.denormalize("x", val[:]["x"]), x[400:], rtol=1e-5)
    assert_allclose(val.denormalize("late", val[:]["late"]), late[400:], rtol=0, atol=1e-5)
    assert_array_equal(lab.read("val")["x"], x[400:])


def test_types_widen_across_files_and_for_missing_values(lab):
    lab.hdf5("a.h5", v=np.uint8([200]))
    lab.hdf5("b.h5", v=np.float32([0.5]))
    assert lab.values("*.h5", "v").tolist() == [200, 0.5]
    with h5py.File(lab.folder / "a.h5", "a") as file:
        file.create_dataset("w", data=np.uint8([200, 7])).attrs["_FillValue"] = np.uint8(7)
    assert lab.values("a.h5", "w", missing=-1).tolist() == [200, -1]
    assert lab.values("a.h5", "w", missing=0).dtype == np.uint8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": {"source": "cub"}}, r"a\.h5 has no variable 'cub'; did you mean 'cube'"),
        ({"x": {"source": "cube[9]"}}, r"a\.h5: 'cube\[9\]': axis 0 has no index 9"),
        ({"x": {"source": "cube[0, 0, 0, 0]"}}, "the slice has 4 axes"),
        ({"x": {"source": "cube[:, 9:]"}}, "its samples are empty"),
        ({"x": {"source": "cube", "axis": 3}}, "there is no axis 3"),
        ({"x": {"source": "cube", "tile": [4]}}, r"does not divide samples of the shape \(6, 4\)"),
        ({"x": {"source": "cube", "tile": [2, 2, 2]}}, "say 'per: file'"),
        ({"x": {"source": "cube", "tile": [2]}, "y": {"source": "cube", "tile": [3]}}, "different numbers of tiles"),
        ({"x": {"source": "cube"}, "y": {"source": "odd"}}, "'cube' has 4 and 'odd' has 3"),
        ({"x": {"source": ["cube", "cube[:, 0]"]}}, "cannot be stacked"),
        ({"x": {"source": "cube", "window": 5}}, "split 'train' would be empty.*spans 5 rows"),
        ({"x": {"source": "odd", "dtype": "int64"}}, r"a\.h5: field 'x' \(odd\), sample 0: .*not a whole number"),
        ({"x": {"source": "odd", "dtype": "float16"}}, "sample 2: a value is too large for float16"),
        ({"x": {"source": "large", "dtype": "uint8"}}, "sample 1: .*range of uint8"),
        ({"x": {"source": "odd", "normalize": "log1p"}}, "sample 1: log1p needs values above -1"),
        ({"x": {"source": "infinite"}}, "sample 1: a value is missing"),
        ({"x": {"source": "infinite[1:]", "missing": "nan", "normalize": "minmax"}}, "has only NaN"),
        ({"x": {"source": "cube", "normalize": "minmax", "channel_axis": 2}}, "no channel_axis 2"),
        ({"x": {"source": "odd", "map": "return np.nan if x < 0 else x"}}, "sample 1: a value is missing"),
        ({"x": {"source": "odd", "map": "return 0 if x > 0 else x / 4"}}, "sample 1: .*not a whole number"),
        ({"x": {"source": "odd", "map": "return [x] * (1 + (x < 0))"}}, r"sample 1: 'map' gave .*\(2,\)"),
        ({"x": {"source": "odd", "map": "x + 1"}}, "'map' must return one array, number or text"),
        ({"x": {"source": "odd", "map": "return 1 // int(x)"}}, "sample 0: .*line 2: ZeroDivisionError"),
    ],
)
def test_mistakes_name_file_variable_and_cause(lab, fields, message):
    lab.hdf5("a.h5", cube=CUBE, odd=[0.5, -2, 1e9], large=[255, 256], infinite=[1, np.inf])
    for name, field in fields.items():
        if "map" in field:
            fields = {name: {**field, "map": lab.function(f"def f(x): {field['map']}")}}
    with pytest.raises(HpcdlError, match=message):
        lab.convert("a.h5", fields)
    assert not list(lab.out.iterdir())


def test_args_reach_the_map_function_and_a_later_dataset(lab):
    file, scale = lab.hdf5("a.h5", v=np.arange(3)), lab.function("def f(x, reference): return x * reference")
    first = lab.convert(file, {"x": {"source": "v", "map": scale, "args": {"reference": 2}}})
    assert lab.read()["x"].tolist() == [0, 2, 4]
    lab.convert(file, {"x": {"source": "v", "map": scale, "args": {"reference": 3}}}, job={"work": lab.work})
    assert lab.read()["x"].tolist() == [0, 3, 6]
    lab.convert(lab.hdf5("b.h5", v=np.arange(3, 5)), like=str(first))
    assert lab.read()["x"].tolist() == [6, 8]
    with pytest.raises(ValueError, match="'args' are for the function of 'map'"):
        lab.convert(file, {"x": {"source": "v", "args": {"reference": 2}}})


@pytest.mark.parametrize(("dtype", "steps"), [("int16", ["standardize"]), ("uint8", ["log1p", "standardize"])])
def test_the_statistics_of_many_narrow_integers_are_those_of_their_values(lab, dtype, steps):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, (600, 500, 2), dtype, endpoint=True)
    field = {"source": "x", "per": "file", "normalize": steps, "channel_axis": -1}
    found = open_dataset(lab.convert(lab.hdf5("a.h5", x=values), {"x": field})).normalization["x"]["statistics"]
    exact = np.log1p(values.astype(float)) if "log1p" in steps else values.astype(float)
    for key in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(found[key], getattr(exact, key)(axis=(0, 1)), rtol=1e-10)
