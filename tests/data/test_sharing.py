"""Rows that windows, shifts and static fields have in common are stored once, and read as if they were copied."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hpcdl.data.dataset import open_dataset
from hpcdl.data.manifest import all_shards, read_manifest
from hpcdl.data.sources import folder_size
from tests.data.climate_files import maps
from tests.released.installs import RELEASED, extract

WINDOWS = {"past": {"source": "t", "window": 8, "normalize": "standardize"}, "next": {"source": "t", "shift": 8}}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def views(out):
    """For each shard, the fields that it stores as views."""
    return [{name for name, at in shard["fields"].items() if "view" in at} for shard in all_shards(read_manifest(out))]


def checksums(out):
    return [shard["xxh3"] for shard in all_shards(read_manifest(out))]


def with_h5py(out, split, name):
    parts = []
    for path in sorted(out.glob(f"{split}/*.h5")):
        with h5py.File(path) as shard:
            parts.append(shard[name][:])
    return np.concatenate(parts)


@pytest.mark.parametrize("shape", [(240, 37, 49), (1500, 32, 32), (100_000,)], ids=str)
def test_a_window_of_eight_takes_a_tenth_more_than_its_source_at_most(lab, shape):
    values = noise(*shape)
    source = lab.hdf5("a.h5", t=values)
    out = lab.convert("a.h5", WINDOWS, split={"train": 0.9, "val": 0.1})
    assert folder_size(out) <= 1.1 * source.stat().st_size
    chosen = np.array([0, len(values) // 2, 7, len(values) * 9 // 10 - 9])
    batch = open_dataset(out, raw=True).take(chosen)
    assert_array_equal(batch["past"], values[chosen[:, np.newaxis] + np.arange(8)])
    assert_array_equal(batch["next"], values[chosen + 8])


def test_files_of_one_row_and_static_fields_are_stored_once_too(lab):
    grid = {"lat": np.arange(64), "lon": np.arange(64)}
    for hour in range(30):
        maps(lab.folder / f"t{hour}.nc", noise(64, 64, seed=hour), times=[hour], container="NETCDF3_64BIT_DATA", **grid)
    maps(lab.folder / "depth.nc", noise(64, 64, seed=99), name="depth", **grid)
    static = {"depth": {"source": "depth[0]", "files": "depth.nc", "per": "file"}, "lat": {"source": "lat"}}
    fields = {"now": {"source": "t", "store": False}, "past": {"from": "now", "window": 8}, "next": WINDOWS["next"]}
    out = lab.convert("t*.nc", fields | static, join=True)
    assert folder_size(out) < 1.1 * (30 + 3) * 64 * 64 * 8
    assert_array_equal(with_h5py(out, "train", "depth"), [noise(64, 64, seed=99)] * 22)


@settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.integers(12, 45), min_size=1, max_size=2),
    reads=st.lists(st.tuples(st.integers(-2, 4), st.sampled_from([None, 1, 2, 4])), min_size=2, max_size=3),
    tile=st.sampled_from([[], [4], [4, 16]]),
    keeps=st.sampled_from([1, 1, 0.9, 0.4]),
    join=st.booleans(),
    compression=st.sampled_from(["none", "none", "zstd", "gzip"]),
    shard_size=st.sampled_from([None, 150_000]),
)
def test_views_give_the_samples_and_statistics_that_copies_give(
    lab, rows, reads, tile, keeps, join, compression, shard_size
):
    """TFRecords always hold whole samples."""
    files = [
        lab.hdf5(f"{number}.h5", t=noise(count, 8, 32, seed=number), own=noise(8, 32, seed=count)).name
        for number, count in enumerate(rows)
    ]
    fields = {
        f"f{number}": {"source": "t", "shift": shift, "window": window, "tile": tile, "normalize": "standardize"}
        for number, (shift, window) in enumerate(reads)
    }
    fields |= {"own": {"source": "own", "per": "file", "tile": tile}, "whole": {"source": "own", "per": "file"}}
    fields |= {"again": {"from": "f0", "shift": 1}, "other": {"source": "t[:, ::-1]", "window": 2}}
    keys = {"join": join, "shard_size": shard_size}
    if keeps < 1:
        keys["where"] = lab.function(f"def f(b): return b['f0'].reshape(len(b['f0']), -1)[:, 0] < {keeps}")
    copies = open_dataset(lab.convert(files, fields, format="tfrecord", **keys), raw=True)
    ds = open_dataset(lab.convert(files, fields, compression=compression, **keys), raw=True)
    assert ds.normalization == copies.normalization
    assert any(views(ds.path)) or keeps < 1
    chosen = np.random.default_rng(0).integers(0, len(ds), 50)
    for name, expected in copies[:].items():
        assert_array_equal(ds[:][name], expected)
        assert_array_equal(ds.take(chosen, [name])[name], expected[chosen])
        assert_array_equal(with_h5py(ds.path, "train", name), expected)


def test_fields_that_read_one_source_in_other_units_share_nothing(lab):
    for name, units in {"kelvin": "K", "celsius": "degC"}.items():
        maps(lab.folder / name, 0, times=range(99), lon=range(99), units=units)
    like = lab.convert("kelvin", {"old": {"source": "t", "window": 2}})
    lab.convert("celsius", {"new": {"source": "t", "window": 2}}, like=str(like))
    assert views(lab.out)[0] == {"old", "new"}
    assert (lab.read()["old"] == 273.15).all() and (lab.read()["new"] == 0).all()


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_the_same_files_give_the_same_bytes_and_undamaged_shards_are_reused(lab, compression):
    lab.hdf5("a.h5", t=noise(200, 500), own=noise(100))
    fields, keys = (
        WINDOWS | {"own": {"source": "own", "per": "file"}},
        {"compression": compression, "shard_size": 10**5},
    )
    first = lab.convert("a.h5", fields, **keys)
    expected, work = checksums(first), lab.work
    assert len(expected) > 3 and all(each == set(fields) for each in views(first))
    with h5py.File(first / "train/00000.h5") as shard:
        assert not any(h5py.h5g.get_objinfo(shard.id, name.encode()).mtime for name in [*fields, "@rows"])
    (first / "train/00001.h5").write_bytes(b"purged")
    assert checksums(lab.convert("a.h5", fields, job={"earlier": [work]}, **keys)) == expected
    assert lab.results["reused_shards"] == len(expected) - 1


RELEASED_CONVERSION = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec

base, spec = Path(sys.argv[1]), ConvertSpec.model_validate(json.loads(sys.argv[2]))
convert(spec, Conversion(base=base, out=base / "old", work=base / "work", executor=ThreadPoolExecutor(1), workers=1))
"""


@pytest.mark.parametrize("commit", RELEASED, ids=lambda commit: commit[:7])
def test_released_work_is_finished_with_copied_windows(lab, tmp_path_factory, commit):
    lab.hdf5("a.h5", t=noise(200, 500))
    spec = json.dumps({"files": "a.h5", "fields": WINDOWS})
    code = extract(commit, tmp_path_factory.mktemp("old"))
    subprocess.run([sys.executable, "-c", RELEASED_CONVERSION, lab.folder, spec], cwd=code, check=True, timeout=120)
    old = lab.folder / "old"
    assert not any(views(old))
    for shard in sorted(lab.folder.glob("work/*/*.h5"))[::2]:
        shard.unlink()
    assert checksums(lab.convert("a.h5", WINDOWS, job={"work": lab.folder / "work"})) == checksums(old)
    assert lab.results["reused_shards"] == lab.results["shards"] // 2 > 0
    assert all(views(lab.convert("a.h5", WINDOWS)))
    assert_array_equal(open_dataset(lab.out)[:]["past"], open_dataset(old)[:]["past"])
