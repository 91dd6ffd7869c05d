"""Samples of varying size: conversion, shards and batches."""

import os
import pickle
import resource

import h5py
import numpy as np
import pytest
import uproot

from hpcdl.data.collate import collate, uncollate
from hpcdl.data.convert import row_groups
from hpcdl.data.dataset import open_dataset
from hpcdl.data.manifest import read_manifest
from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError

MESH = {
    "x": {"source": "points", "per": "file", "ragged": True},
    "edges": {"source": "edges", "per": "file", "ragged": True, "indexes": "x"},
    "y": {"source": "y", "per": "file"},
}
ROWS = {"x": {"source": "x", "ragged": True}}


def same(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def meshes(lab, sizes):
    rng, made = np.random.default_rng(0), []
    for number, size in enumerate(sizes):
        made.append({"points": rng.normal(5, 2, (size, 3)), "edges": rng.integers(0, size or 1, (2 * size, 2))})
        lab.hdf5(f"mesh{number}.h5", **made[-1], y=float(number))
    return made


def jagged(lab, name="a.h5", **columns):
    with h5py.File(lab.folder / name, "w") as file:
        for key, rows in columns.items():
            rows = [np.asarray(row) for row in rows]
            dataset = file.create_dataset(key, len(rows), h5py.vlen_dtype(np.result_type(*filter(len, rows))))
            for number, row in enumerate(rows):
                dataset[number] = row
    return name


@pytest.mark.parametrize("compression", ["none", "zstd", "gzip"])
def test_meshes_keep_their_lengths_for_the_loader_and_for_h5py(lab, compression):
    made = meshes(lab, [4, 0, 3000, 1, 17, 0])
    lab.convert("mesh*.h5", MESH, compression=compression, shard_size="40kB")
    ds, order = pickle.loads(pickle.dumps(open_dataset(lab.out))), [4, 2, 1, 2, 0, 5, 3]
    assert ds.shapes == {"edges": (None, 2), "x": (None, 3), "y": ()}
    same(ds[order]["x"], [made[at]["points"] for at in order])
    same([ds[at]["edges"] for at in order], [made[at]["edges"] for at in order])
    same([each["x"] for each in ds.__getitems__(order)], ds[order]["x"])
    assert ds.lengths("x", order).tolist() == [17, 3000, 0, 3000, 4, 0, 1]
    shards, found = read_manifest(lab.out)["splits"]["train"]["shards"], []
    assert [shard["samples"] for shard in shards] == [2, 1, 3]
    for shard in shards:
        with h5py.File(lab.out / shard["path"]) as file:
            offsets = file["@offsets/x"][:]
            found += [file["x"][offsets[at] : offsets[at + 1]] for at in range(shard["samples"])]
    same(found, [each["points"] for each in made])


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_split_may_have_no_rows_at_all(lab, compression):
    fields = {"x": ROWS["x"] | {"normalize": "standardize", "missing": "mask"}}
    lab.convert(
        jagged(lab, x=[[1.0], [2.0, 3.0], [], []]), fields, split={"train": 0.5, "val": 0.5}, compression=compression
    )
    batch = next(open_dataset(lab.out, "val").batches(2))
    assert batch["x"].tolist() == batch["x_mask"].tolist() == [[0], [0]]


def test_the_jets_of_real_events_are_stacked_filtered_split_and_normalized(lab, corpus):
    path, names = corpus / "root/uproot-HZZ.root", ["Jet_Px", "Jet_Py"]
    with uproot.open(path) as file:
        events = [np.stack(each, -1) for each in zip(*file["events"].arrays(names, library="np").values(), strict=True)]
    fields = {"jets": {"source": [f"events/{name}" for name in names], "ragged": True, "normalize": "standardize"}}
    where = lab.function("def f(b): return np.array([len(jets) != 2 for jets in b['jets']])")
    lab.convert(path, fields, where=where, split={"train": 0.8, "val": 0.2}, split_by="random")
    train, val = (open_dataset(lab.out, split) for split in ("train", "val"))
    assert len(train) + len(val) == sum(len(each) != 2 for each in events)
    rows = np.concatenate([events[at] for at in train.origins(range(len(train)))[1]]).astype(float)
    expected = [(events[at] - rows.mean(0)) / rows.std(0) for at in val.origins(range(len(val)))[1]]
    assert val[:]["jets"].counts.tolist() == [*map(len, expected)]
    np.testing.assert_allclose(val[:]["jets"].values, np.concatenate(expected), atol=1e-5)


def test_a_map_gives_neighbour_lists_also_when_the_first_files_have_none(lab):
    made = meshes(lab, [1, 1, 6, 30])
    code = "def f(x): return [(i, j) for i in range(len(x)) for j in range(i) if abs(x[i, 0] - x[j, 0]) < 2]"
    exec(code, scope := {})
    fields = MESH | {
        "edges": {"from": "x", "map": lab.function(code), "ragged": True, "indexes": "x", "dtype": "int16"},
        "size": {"from": "x", "map": lab.function("f = len")},
        "first": {"from": "x", "pad": 2},
        "twice": {"from": ["x", "x"], "ragged": True, "dtype": "float32"},
    }
    lab.convert("mesh*.h5", fields)
    found = lab.read()
    same(found["edges"], [np.reshape(scope["f"](each["points"]), (-1, 2)) for each in made])
    same(found["twice"], [np.stack([each["points"]] * 2, -1).astype("f4") for each in made])
    assert (found["edges"].values.dtype, found["size"].tolist(), found["first"].shape) == (
        "i2",
        [1, 1, 6, 30],
        (4, 2, 3),
    )


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("missing", "expected"),
    [("drop", [[1, 3], []]), (7, [[1, 3], [7, 5], []]), ("mask", [[1, 3], [0, 5], []])],
)
def test_missing_values(lab, missing, expected, mapped):
    field = {"map": lab.function("def f(x): return np.where(x == 4, np.nan, x)")} if mapped else {}
    file = jagged(lab, x=[[1.0, 3.0], [4.0 if mapped else np.nan, 5.0], []])
    lab.convert(file, {"x": ROWS["x"] | field | {"missing": missing}})
    same(lab.read(raw=False)["x"], expected)
    if missing == "mask":
        padded, joined = (next(open_dataset(lab.out).batches(3, collate=how)) for how in ("pad", "concat"))
        assert padded.keys() == {"x", "x_mask"} and padded["x_mask"].tolist() == [[1, 1], [0, 1], [0, 0]]
        assert joined.keys() == {"x", "x_mask", "x_batch"} and joined["x_mask"].tolist() == [1, 1, 0, 1]


def test_a_shifted_field_is_absent_from_the_last_sample_of_a_forecast(lab):
    file = jagged(lab, x=[[1.0], [2.0, 3.0], [4.0, 5.0, 6.0]])
    lab.convert(file, like=str(lab.convert(file, ROWS | {"next": ROWS["x"] | {"shift": 1}})))
    same(lab.read()["next"], [[2, 3], [4, 5, 6]])
    found = open_dataset(lab.out, forecasts=True)[:]
    same(found["x"], [[1], [2, 3], [4, 5, 6]])
    same(found["next_mask"], [[1, 1], [1, 1, 1], [0, 0, 0]])


def test_ragged_fields_go_beside_windows_and_tiles_of_others(lab):
    grid = np.arange(40 * 512.0).reshape(40, 512)
    jagged(lab, x=(rows := [np.arange(1.0 + at % 5) for at in range(40)]))
    with h5py.File(lab.folder / "a.h5", "a") as file:
        file["grid"] = grid
    lab.convert("a.h5", ROWS | {"grid": {"source": "grid", "window": 3, "tile": [256]}})
    same(lab.read()["x"], [row for row in rows[:38] for _ in range(2)])
    np.testing.assert_array_equal(lab.read()["grid"][3], grid[1:4, 256:])


def test_large_energies_keep_their_digits(lab):
    energies = np.concatenate([-4210.0 + 0.001 * np.arange(50), -3141.0 + 0.001 * np.arange(50)])
    lab.hdf5("a.h5", energy=energies, x=energies.reshape(-1, 1))
    fields = {"energy": {"source": "energy"}} | ROWS
    lab.convert("a.h5", {name: each | {"normalize": "standardize"} for name, each in fields.items()})
    ds = open_dataset(lab.out)
    for name, values in next(ds.batches(100, collate="concat")).items():
        if name in fields:
            np.testing.assert_allclose(ds.denormalize(name, values), energies, rtol=0, atol=5e-5)
    np.testing.assert_allclose(ds.denormalize("x", ds[:]["x"])[7], energies[7:8], rtol=0, atol=5e-5)


def test_finished_shards_are_reused_and_like_repeats_the_statistics(lab):
    meshes(lab, [900, 1200, 800])
    fields = MESH | {"x": MESH["x"] | {"normalize": "minmax", "channel_axis": -1}}
    first, work = lab.convert("mesh*.h5", fields), lab.work
    lab.hdf5("mesh9.h5", points=np.full((2, 3), 99.0), edges=[[0, 1]], y=9.0)
    lab.convert("mesh*.h5", fields, job={"earlier": [work]})
    assert (lab.results["reused_shards"], lab.results["shards"]) == (3, 4)
    lab.convert("mesh9.h5", like=str(first))
    rows = open_dataset(first, raw=True)[:]["x"].values
    np.testing.assert_allclose(open_dataset(lab.out)[0]["x"][0], (99 - rows.min(0)) / np.ptp(rows, axis=0), 1e-6)


@pytest.mark.parametrize("adjacent", [True, False])
def test_group_by_gathers_the_rows_of_a_table(lab, monkeypatch, adjacent):
    monkeypatch.setattr(row_groups, "_ROWS_PER_READ", 16)
    rng = np.random.default_rng(1)
    events = np.repeat(rng.permutation(30), rng.integers(1, 9, 30))
    events = events if adjacent else rng.permutation(events)
    lines = [f"e{event},{row},{'HCO'[row % 3]},{event / 2}" for row, event in enumerate(events)]
    (lab.folder / "a.csv").write_text("\n".join(["event,charge,kind,energy", *lines]))
    fields = {
        "x": {"source": ["charge", "energy"], "ragged": True},
        "kind": {"source": "kind", "ragged": True},
        "two": {"source": "charge", "pad": 2},
        "total": {"source": "charge", "map": lab.function("f = np.sum")},
        "energy": {"source": "energy"},
    }
    lab.convert("a.csv", like=str(lab.convert("a.csv", fields, group_by="event", shard_size="2kB")), shard_size="2kB")
    found, order = lab.read(), list(dict.fromkeys(events.tolist()))
    rows = [np.flatnonzero(events == event) for event in order]
    assert lab.results["shards"] > 1
    same(found["x"], [np.stack([own, events[own] / 2], -1) for own in rows])
    same(found["kind"], [np.array([1, 0, 2])[own % 3] for own in rows])
    same(found["two"], [np.append(own, 0)[:2] for own in rows])
    same(found["total"], [own.sum() for own in rows])
    same(found["energy"], np.array(order) / 2)


@pytest.mark.parametrize(
    ("field", "keys", "message"),
    [
        ({"source": "q"}, {}, r"t\.h5: 'q': it differs between the rows whose event is 7; .*ragged: true"),
        ({"source": "short"}, {}, r"t\.h5: 'short': it has 2 rows, and 'event' of 'group_by' has 3"),
        ({"source": "q"}, {"group_by": "evnt"}, r"group_by: .*t\.h5 has no variable 'evnt'; did you mean 'event'"),
        ({"source": "q"}, {"group_by": "holes"}, r"t\.h5: group_by 'holes': row 1 has no value"),
        ({"source": "q"}, {"group_by": "wide"}, "it must be a column"),
        ({"source": "q", "ragged": True}, {"group_by": None}, "single values; .*'per: file'.*'group_by'"),
    ],
)
def test_mistakes_with_group_by(lab, field, keys, message):
    lab.hdf5("t.h5", event=[5, 7, 7], q=[1, 2, 3], short=[1, 2], holes=[1, np.nan, 2], wide=np.ones((3, 2)))
    with pytest.raises(HpcdlError, match=message):
        lab.convert("t.h5", {"x": field}, **{"group_by": "event"} | keys)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_its_field_names_the_file_and_the_sample(lab, index):
    file = jagged(lab, x=[[1.0, 2.0, 3.0], [], [4.0, 5.0]], pick=[[2, 0], [], [1, index]])
    with pytest.raises(
        HpcdlError, match=rf"a\.h5: field 'pick', sample 2: it has the index {index}, but 'x' has 2 rows"
    ):
        lab.convert(file, ROWS | {"pick": {"source": "pick", "ragged": True, "indexes": "x"}})


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"x": {"window": 2}}, {}, "'window' does not go with 'ragged'"),
        ({"x": {"tile": [2]}}, {}, "'tile' does not go with 'ragged'"),
        ({"x": {"pad": 2}}, {}, "'pad' does not go with 'ragged'"),
        ({}, {"format": "tfrecord"}, "'x' is ragged, which 'format: tfrecord' cannot store"),
        ({"edges": {"ragged": False}}, {}, "'indexes' is for a field with 'ragged: true'"),
        ({"edges": {"indexes": "xx"}}, {}, "indexes 'xx', which is no field; did you mean 'x'"),
        ({"edges": {"indexes": "y"}}, {}, "indexes 'y', which must then be stored, with 'ragged: true'"),
        ({"edges": {"normalize": "minmax"}}, {}, "'normalize' does not go with 'indexes'"),
        ({"edges": {"missing": -1}}, {}, "with 'indexes', missing is error or drop"),
        ({"edges": {"source": "points"}}, {}, "'indexes' needs integers, not float64"),
        ({"edges": {"source": "points", "dtype": "int32"}}, {}, r"mesh0\.h5: field 'edges' .*not a whole number"),
        ({"x": {"normalize": "minmax", "channel_axis": 0}}, {}, "channel_axis 0 is the ragged axis"),
        ({"x_batch": MESH["y"]}, {}, "'x_batch' needs another name"),
        ({"other": {"source": "points", "per": "file"}}, {}, r"\(4, 3\) in .*\(5, 3\) in .*say 'ragged: true'"),
        ({"other": {"from": "x"}}, {}, "keep them with 'ragged: true'"),
    ],
)
def test_keys_that_do_not_fit_are_refused(lab, changes, keys, message):
    meshes(lab, [4, 5])
    with pytest.raises((HpcdlError, ValueError), match=message):
        lab.convert("mesh*.h5", MESH | {name: MESH.get(name, {}) | each for name, each in changes.items()}, **keys)


def test_concat_gives_what_pytorch_geometric_takes_and_pad_a_mask(lab):
    made = meshes(lab, [3, 0, 300, 2])
    lab.convert("mesh*.h5", MESH | {"edges": MESH["edges"] | {"dtype": "uint16"}})
    joined, padded = (next(open_dataset(lab.out).batches(4, collate=how)) for how in ("concat", "pad"))
    assert (joined["edges"].shape, joined["edges"].dtype, joined["y"].shape) == ((2, 610), np.int64, (4,))
    assert joined["x_batch"].tolist() == [0] * 3 + [2] * 300 + [3] * 2
    same(joined["x"][joined["edges"].T], np.concatenate([each["points"][each["edges"]] for each in made]))
    assert (padded["x"].shape, padded["edges"].shape, padded["edges"].dtype) == ((4, 300, 3), (4, 600, 2), np.int64)
    same(padded["x"][padded["x_mask"] == 1], joined["x"])
    assert not padded["x"][padded["x_mask"] == 0].any()
    for how, batch in (("concat", joined), ("pad", padded)):
        same(uncollate(batch["x"], np.array([3, 0, 300, 2]), how), [each["points"] for each in made])


def test_few_lengths_waste_under_half():
    longest = np.arange(1, 1025)
    padded = np.array([collate({"x": Ragged.of([np.ones(n)])}, "pad", True)["x"].shape[1] for n in longest])
    assert len(set(padded)) == 15 and (padded >= longest).all() and (padded[8:] < 1.5 * longest[8:]).all()


def test_augment_may_change_lengths_but_not_leave_indexes_outside(lab):
    meshes(lab, [3, 5])
    ds = open_dataset(lab.convert("mesh*.h5", MESH))

    def longer(sample, rng):
        return sample | {"x": np.concatenate([sample["x"], rng.normal(size=(1, 3))])}

    batch = next(ds.batches(2, augment=longer, collate="concat"))
    assert np.bincount(batch["x_batch"]).tolist() == [4, 6]
    same(batch["edges"].T[6:], ds[1]["edges"] + 4)
    with pytest.raises(HpcdlError, match=r"augment spoilt 'edges' in sample 0: it has the index \d, but 'x' has 1 row"):
        next(ds.batches(2, augment=lambda sample, rng: sample | {"x": sample["x"][:1]}))


def test_a_batch_may_come_from_more_shards_than_can_be_open(lab):
    rows = [np.arange(1.0 + at % 3) for at in range(120)]
    lab.convert(jagged(lab, x=rows), ROWS, shard_size=1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        same(lab.read()["x"], rows)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert lab.results["shards"] == 120


def test_validate_knows_the_arrays_that_collate_adds(project):
    project.write("model.py", "def build(): ...")
    project.write("a.csv", "x\n1\n")
    workflow = """
    steps:
      data:
        convert: {files: a.csv, fields: {x: {source: x, per: file, ragged: true}}}
      fit:
        train: {data: $(steps.data.out), model: model.py:build, inputs: [x, x_batch], KEYS}
    """
    for keys, message in {
        "epochs: 1": "batches have 'x_batch' only with 'collate: concat'",
        "collate: concat": "concat is for PyTorch",
    }.items():
        project.workflow(workflow.replace("KEYS", keys))
        assert message in project.cli("validate", "w.yaml", code=2)


def test_keys_that_floats_cannot_tell_apart_are_refused(lab):
    (lab.folder / "a").write_text("event,x\n18446744073709551000,1\n18446744073709551001,2\n")
    with pytest.raises(HpcdlError, match="group_by 'event': row 0 has a float too large to tell groups apart"):
        lab.convert("a", ROWS, group_by="event")
    lab.convert("a", ROWS, group_by="event", table={"text": ["event"]})
    same(lab.read()["x"], [[1], [2]])
