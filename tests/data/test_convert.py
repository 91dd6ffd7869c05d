"""Splits, `like`, the files on disk, workers, and reuse."""

import errno
import gzip
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from hpcdl.data.dataset import open_dataset
from hpcdl.data.sources import folder_size, source_files
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec

X = {"x": {"source": "x", "normalize": "standardize"}}
SHARES = {"train": 0.8, "val": 0.2}


def simulate(lab, numbers, shape=(4, 8)):
    for number in numbers:
        lab.hdf5(
            f"sim{number}.h5", x=np.random.default_rng(number).random(shape) + number, kind=b"ab"[number % 2 :][:1]
        )


def files_of(out, split):
    ds = open_dataset(out, split)
    return {ds.files[number] for number in ds.origins(range(len(ds)))[0]}


def content(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_land_on_one_side_and_stay_when_more_are_added(lab):
    earlier = {"train": set(), "val": set()}
    for count in (2, 5, 7, 10, 50):
        simulate(lab, range(count))
        out = lab.convert("sim*.h5", X, split=SHARES)
        now = {split: files_of(out, split) for split in SHARES}
        assert now["train"].isdisjoint(now["val"])
        assert all(earlier[split] <= now[split] for split in SHARES)
        assert len(now["val"]) == count // 5 or count % 5
        earlier = now
    assert len({int(name[3:-3]) % 5 for name in now["val"]}) > 2


def test_no_window_spans_two_splits(lab):
    lab.hdf5("a.h5", t=np.arange(13))
    lab.hdf5("b.h5", t=np.arange(13, 20))
    fields = {"past": {"source": "t", "window": 2, "shift": -1}, "next": {"source": "t", "shift": 1}}
    lab.convert("*.h5", fields, join=True, split={"test": 0.25, "val": 0.25, "train": 0.5})
    for split, rows in [("train", range(10)), ("val", range(10, 15)), ("test", range(15, 20))]:
        assert lab.read(split)["past"].tolist() == [[row - 1, row] for row in rows[1:-1]]
        assert lab.read(split)["next"].tolist() == list(rows[2:])
    lab.convert(["a.h5", {"glob": "b.h5", "split": "test"}], fields, join=True)
    assert (lab.read()["next"].max(), lab.read("test")["past"].min()) == (12, 13)


def test_a_random_split_is_exact_and_keeps_tiles_together(lab):
    lab.hdf5("a.h5", row=np.arange(7000).repeat(2).reshape(-1, 2))
    lab.hdf5("b.h5", row=np.arange(7000, 10_000).repeat(2).reshape(-1, 2))
    lab.convert("*.h5", {"row": {"source": "row", "tile": [1]}}, split=SHARES, split_by="random")
    train, val = (lab.read(split)["row"][:, 0] for split in SHARES)
    assert (len(train), len(val), set(train) & set(val), len({*train, *val})) == (16_000, 4000, set(), 10_000)
    assert np.histogram(val, 10)[0].min() > 300
    assert_array_equal(open_dataset(lab.out, "val").origins(range(100))[1] // 2, val[:100])


def test_bad_sets_of_files(lab):
    simulate(lab, range(2))
    for files, keys, message in [
        ("nothing*.h5", {}, r"no file matches 'nothing\*\.h5'"),
        (["sim*.h5", "sim1.h5"], {}, "sim1.h5 would be converted twice"),
        ("sim*.h5", {"key": r"run(\d)"}, "sim0.h5 does not match the key"),
        ("sim*.h5", {"split": {"train": 0.6, "val": 0.2, "test": 0.2}}, "split 'test' would be empty: 2 files"),
        ([{"glob": "sim*.h5", "split": "test"}], {}, "statistics come from the split 'train'"),
        (".", {}, "it is a folder"),
    ]:
        with pytest.raises(HpcdlError, match=message):
            lab.convert(files, X, **keys)


def test_like_reuses_fields_statistics_classes_and_code(lab):
    simulate(lab, range(2))
    (lab.folder / "factor.py").write_text("FACTOR = 3\n")
    tripled = lab.function("from factor import FACTOR\ndef f(x): return FACTOR * x")
    fields = {"x": {**X["x"], "map": tripled}, "kind": {"source": "kind"}, "again": {"from": "kind"}}
    old = open_dataset(shutil.move(lab.convert("sim*.h5", fields), lab.folder / "moved"))
    os.remove(tripled.removesuffix(":f"))
    os.remove(lab.folder / "factor.py")

    new = open_dataset(lab.convert("sim1.h5", like="moved", workers=1))
    assert new.normalization == old.normalization
    assert_array_equal(new[:]["x"], old[4:]["x"])
    assert new[:]["kind"].tolist() == [1] * 4
    lab.hdf5("unlabelled.h5", x=np.ones((1, 8)))
    assert list(open_dataset(lab.convert("unlabelled.h5", like="moved")).shapes) == ["x"]
    lab.hdf5("novel.h5", x=np.ones((1, 8)), kind=b"c")
    lab.hdf5("narrow.h5", x=np.ones((1, 7)))
    lab.hdf5("unrelated.h5", y=[1])
    for files, message in [
        ("novel.h5", "class 'c' in split 'train', which the dataset of 'like' lacks"),
        ("narrow.h5", r"its shape is \(7,\) here, but \(8,\)"),
        ("unrelated.h5", "none of the fields of 'like'"),
        (["sim1.h5", "unlabelled.h5"], r"other files have it, but .*unlabelled\.h5 has no variable 'kind'"),
    ]:
        with pytest.raises(HpcdlError, match=message):
            lab.convert(files, like="moved")


@pytest.mark.parametrize("compression", ["none", "zstd", "gzip"])
def test_plain_h5py_reads_the_shards(lab, compression):
    rng = np.random.default_rng(0)
    arrays = {
        "noise": rng.integers(0, 256, (90, 20_000), np.uint8),
        "smooth": np.ones((90, 99)),
        "flag": rng.random(90) < 0.5,
    }
    lab.hdf5("a.h5", **arrays)
    out = lab.convert("a.h5", {name: {"source": name} for name in arrays}, compression=compression)
    shards = [h5py.File(path) for path in sorted(out.glob("train/*.h5"))]
    assert len(shards) == lab.results["shards"] > 1
    assert all(set(shard) == set(arrays) for shard in shards)
    assert (shards[0]["smooth"].id.get_storage_size() < shards[0]["smooth"].nbytes) == (compression != "none")
    chosen = rng.integers(0, 90, 200)
    for name, array in arrays.items():
        assert_array_equal(np.concatenate([shard[name] for shard in shards]), array)
        assert_array_equal(open_dataset(out).take(chosen)[name], array[chosen])
    assert folder_size(out) == sum(map(len, content(out).values()))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 70, 70), (3, 700, 700)])
def test_tensorflow_reads_the_tfrecords(lab, shape):
    import tensorflow as tf

    arrays = {"x": np.random.default_rng(0).random(shape, np.float32), "y": np.arange(shape[0], dtype=np.int16)}
    lab.hdf5("a.h5", **arrays)
    for compression, flag in [("none", ""), ("gzip", "GZIP")]:
        out = lab.convert(
            "a.h5", {name: {"source": name} for name in arrays}, format="tfrecord", compression=compression
        )
        records = tf.data.TFRecordDataset(sorted(map(str, out.glob("train/*.tfrecord"))), flag).batch(99)
        parsed = tf.io.parse_example(next(iter(records)), dict.fromkeys(arrays, tf.io.FixedLenFeature([], tf.string)))
        for name, array in arrays.items():
            assert_array_equal(tf.io.decode_raw(parsed[name], array.dtype).numpy().reshape(array.shape), array)


def test_gzipped_tfrecords_are_only_for_other_tools(lab):
    simulate(lab, [0])
    plain = (lab.convert("sim0.h5", X, format="tfrecord") / "train/00000.tfrecord").read_bytes()
    out = lab.convert("sim0.h5", X, format="tfrecord", compression="gzip")
    assert gzip.decompress((out / "train/00000.tfrecord").read_bytes()) == plain
    with pytest.raises(HpcdlError, match="only for other tools"):
        open_dataset(out)


@pytest.mark.slow
def test_one_worker_and_eight_write_the_same_bytes(lab):
    simulate(lab, range(11), (9, 300))
    simulate(lab, [11], (900, 300))
    fields, seen = {**X, "kind": {"source": "kind"}}, []
    keys = {"split": SHARES, "split_by": "random", "compression": "zstd"}
    one = content(lab.convert("sim*.h5", fields, workers=1, **keys))
    job = {"progress": lambda *report: seen.append(report)}
    assert content(lab.convert("sim*.h5", fields, workers=8, job=job, **keys)) == one
    assert len(one) > 16
    assert seen[-1][0] == "writing shards"
    assert seen[-1][1] == seen[-1][2] >= lab.results["shards"]


def counting_map(lab):
    """A map that notes which file each sample that it sees is from, and a function that collects the notes."""
    log = lab.folder / "calls"

    def calls():
        seen = set(map(int, log.read_text().split())) if log.exists() else set()
        log.unlink(missing_ok=True)
        return seen

    code = f"def f(x):\n    with open({str(log)!r}, 'a') as log: print(int(x[0]), file=log)\n    return x"
    return {"x": {**X["x"], "map": lab.function(code)}}, calls


def test_added_files_cost_only_their_own_conversion(lab):
    fields, calls = counting_map(lab)
    simulate(lab, range(10))
    lab.convert("sim*.h5", fields, split=SHARES)
    assert calls() == set(range(10))

    (lab.folder / "new").mkdir()
    simulate(lab, range(10, 13))
    for path in lab.folder.glob("sim*.h5"):
        os.link(path, lab.folder / "new" / path.name)
    first_out, first_work = lab.out, lab.work
    grown = lab.convert("new/*.h5", fields, split=SHARES, job={"earlier": [first_work]})
    assert calls() == {10, 11, 12}
    shutil.rmtree(first_out), shutil.rmtree(first_work)
    lab.convert("new/*.h5", fields, split=SHARES, job={"earlier": [first_work, lab.work]})
    assert calls() == set()

    fresh = lab.convert("new/*.h5", fields, split=SHARES)
    for split in SHARES:
        assert open_dataset(grown, split).normalization == open_dataset(fresh, split).normalization
        assert_array_equal(open_dataset(grown, split)[:]["x"], open_dataset(fresh, split)[:]["x"])


def test_nothing_stale_is_reused(lab):
    simulate(lab, range(3))
    (lab.folder / "offsets.py").write_text("OFFSET = 0\n")
    fields = {"x": {"source": "x", "map": lab.function("import offsets\ndef f(x): return x + offsets.OFFSET")}}

    def again():
        lab.convert("sim*.h5", fields, shard_size=512, workers=1, job={"work": lab.folder / "work"})
        return lab.results["reused_shards"], lab.read()["x"]

    _, original = again()
    assert again()[0] == 3
    with h5py.File(lab.out / "train/00001.h5", "r+") as shard:
        shard["x"][:] = 0
    reused, repaired = again()
    assert (reused, repaired.tolist()) == (2, original.tolist())

    before = os.stat(lab.folder / "sim2.h5")
    with h5py.File(lab.folder / "sim2.h5", "r+") as source:
        source["x"][:] = 7
    os.utime(lab.folder / "sim2.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    reused, edited = again()
    assert (reused, edited[-1, 0]) == (2, 7)
    (lab.folder / "offsets.py").write_text("OFFSET = 100\n")
    reused, shifted = again()
    assert (reused, shifted[-1, 0]) == (0, 107)


@pytest.mark.parametrize(
    ("action", "message"), [("kill", "worker was killed"), ("disk_full", "disk or its quota is full")]
)
def test_a_broken_conversion_keeps_its_finished_shards(lab, faults, action, message):
    simulate(lab, range(6))
    whole = content(lab.convert("sim*.h5", X, shard_size=256))
    job = {"work": lab.folder / "work"}
    faults.arm("convert.shard", action, file=4)
    with pytest.raises(HpcdlError, match=message) as caught:
        lab.convert("sim*.h5", X, shard_size=256, workers=1, job=job)
    assert faults.fired("convert.shard")
    assert action == "kill" or caught.value.__cause__.errno == errno.ENOSPC
    assert not list(lab.out.iterdir())
    assert content(lab.convert("sim*.h5", X, shard_size=256, job=job)) == whole
    assert 4 <= lab.results["reused_shards"] < 6
    assert not list(lab.work.rglob("*.tmp"))


@pytest.mark.parametrize("keys", [{}, {"compression": "gzip"}, {"format": "tfrecord"}], ids=str)
def test_a_write_that_the_system_refuses_is_an_error(lab, keys):
    simulate(lab, [0], (2, 30_000))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(HpcdlError, match="cannot write the dataset: File too large"):
            lab.convert("sim0.h5", X, workers=1, **keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(lab.out.iterdir()) + list(lab.work.rglob("*.h5"))


def test_a_source_that_another_process_has_locked_is_read(lab):
    simulate(lab, [0])
    hold = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+', locking=True); print(flush=True); sys.stdin.read()"
    environ = {**os.environ, "HDF5_USE_FILE_LOCKING": "TRUE"}
    argv = [sys.executable, "-c", hold, lab.folder / "sim0.h5"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ) as holder:
        holder.stdout.readline()
        assert lab.values("sim0.h5", "x").shape == (4, 8)


def test_a_newer_manifest_is_refused(lab):
    simulate(lab, [0])
    path = lab.convert("sim0.h5", X) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with pytest.raises(HpcdlError, match="needs a newer hpcdl"):
        open_dataset(lab.out)


def test_planning_lists_every_input_without_heavy_imports(lab):
    simulate(lab, [2, 10])
    lab.hdf5("labels.h5", y=[1])
    like = lab.convert("sim2.h5", X).name
    spec = ConvertSpec.model_validate(
        {"files": "sim*", "like": like, "fields": {"y": {"source": "y", "files": "lab*"}}}
    )
    assert source_files(spec, lab.folder) == ["sim2.h5", "sim10.h5", "labels.h5", f"{like}/manifest.json"]
    code = "import sys, hpcdl.data.sources, hpcdl.data.convert; print({'numpy', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("field", "keys", "message"),
    [
        ({}, {}, "needs either 'source' or 'from'"),
        ({"source": "T[:, a]"}, {}, "'a' in .* is not an index"),
        ({"source": "T[::0]"}, {}, "step of 0"),
        ({"source": "T[0"}, {}, "brackets"),
        ({"source": "@lable"}, {"files": {"glob": "a", "values": {"label": 1}}}, "did you mean 'label'"),
        ({"from": "xx"}, {}, "did you mean 'x'"),
        ({"from": "x"}, {}, "in a circle"),
        ({"source": "T", "normalize": "standardise"}, {}, "did you mean 'standardize'"),
        ({"source": "T", "normalize": ["minmax", "log1p"]}, {}, "in that order"),
        ({"source": "T", "missing": "dorp"}, {}, "did you mean 'drop'"),
        ({"source": "T", "missing": "nan", "dtype": "int8"}, {}, "cannot hold NaN"),
        ({"source": "T", "dtype": "flaot32"}, {}, "did you mean 'float32'"),
        ({"source": "T", "per": "file", "axis": 0}, {}, "'axis' does not go with 'per'"),
        ({"source": "T", "grid": {"bins": [2, 2], "box": [1, 1, 1]}}, {}, "same number of axes"),
        ({"source": "T", "store": False}, {}, "at least one that is stored"),
        ({"source": "T", "window": 2}, {"split_by": "random"}, "same rows on both sides"),
        ({"source": "T"}, {"split": {"train": 0.8, "val": 0.1}}, "add up to 0.9"),
        ({"source": "T"}, {"split": {"../up": 1}}, "cannot be a name"),
        ({"source": "T"}, {"key": "("}, "not a regular expression"),
        ({"source": "T"}, {"format": "tfrecord", "compression": "zstd"}, "cannot be compressed with zstd"),
    ],
)
def test_mistakes_are_found_without_opening_data(field, keys, message):
    with pytest.raises(ValidationError, match=message):
        ConvertSpec.model_validate({"files": "a", "fields": {"x": field}, **keys})
