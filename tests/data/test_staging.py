"""Staging over real MPI ranks, each with a folder that stands for its node's disk."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.data.feed import Chains, Feed
from hpcdl.data.group_feed import GroupFeed
from hpcdl.data.sources import folder_size
from hpcdl.data.staging.stage import rounds_of_reads
from hpcdl.errors import HpcdlError

MPIEXEC = Path(sys.executable).with_name("mpiexec")


class Staging:
    def __init__(self, folder):
        self.folder = folder

    def node(self, number):
        return self.folder / f"node{number}"

    def __call__(self, source, nodes, *options, code=0, **env):
        """Leaves the last line, and the bytes read and files written that it tells of."""
        script = 'HPCDL_DATA="$0/node${PMI_RANK:-0}" exec "$@"'
        argv = ["sh", "-c", script, self.folder, sys.executable, "-m", "hpcdl.data.staging", source, *map(str, options)]
        env = {**os.environ, "WORLD_SIZE": str(nodes), "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", **env}
        launcher = [MPIEXEC, "-n", str(nodes)] if nodes > 1 else []
        result = subprocess.run(launcher + argv, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == code if code is not None else result.returncode, result.stderr
        assert "Traceback" not in result.stderr
        self.output, self.line = result.stderr, result.stderr.strip().rpartition("\n")[2]
        if code == 0:
            self.read, self.written = (
                int(re.search(rf"{word} ([\d,]+)", self.line)[1].replace(",", "")) for word in ("read", "wrote")
            )


@pytest.fixture
def stage(tmp_path):
    return Staging(tmp_path)


@pytest.fixture
def dataset(lab):
    lab.hdf5("a.h5", n=np.arange(103), x=np.random.default_rng(0).random((103, 2000)))
    fields = {"n": {"source": "n"}, "x": {"source": "x", "missing": "drop"}}
    return lab.convert("a.h5", fields, split={"train": 0.97, "val": 0.03})


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".hpcdl-staged.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("nodes", [1, 3])
def test_the_source_is_read_once_and_only_damage_is_copied_again(stage, dataset, nodes):
    stage(dataset, nodes)
    assert stage.read == folder_size(dataset)
    assert all(content(stage.node(number)) == content(dataset) for number in range(nodes))
    stage(dataset, nodes)
    manifest = (dataset / "manifest.json").stat().st_size
    assert (stage.read, stage.written) == (manifest, 0)

    damaged = [stage.node(number % nodes) / f"train/0000{number}.h5" for number in range(3)]
    os.truncate(damaged[0], 0)
    damaged[1].unlink()
    with open(damaged[2], "r+b") as file:
        file.seek(9000)
        file.write(b"rot")
    (stage.node(0) / "manifest.json").write_text("{")
    stage(dataset, nodes)
    assert (stage.read, stage.written) == (manifest + sum(path.stat().st_size for path in damaged), 3)
    assert all(content(stage.node(number)) == content(dataset) for number in range(nodes))


@pytest.mark.parametrize("nodes", [1, 3, 100, 10_000])
@pytest.mark.parametrize("size", [0, 5, 2**30 + 5, 200 * 10**9])
def test_reads_stay_large_and_rounds_small_on_any_number_of_nodes(nodes, size):
    rounds = list(rounds_of_reads(size, nodes))
    reads = [piece for pieces in rounds for piece in pieces.values()]
    assert [0, *(piece.stop for piece in reads)] == [*(piece.start for piece in reads), size]
    assert all(len(piece) == 8 << 20 for piece in reads[:-1])
    assert all(sum(map(len, pieces.values())) <= 256 << 20 for pieces in rounds)
    turns = np.bincount([node for pieces in rounds for node in pieces], minlength=nodes)
    assert len(turns) == nodes and turns.max() - turns.min() <= 1


def test_a_copy_that_was_cut_short_is_no_dataset_and_is_finished_later(stage, dataset, faults):
    faults.arm("stage.write", path="train/00009.h5", folder="node1")
    stage(dataset, 2, code=None)
    assert faults.fired("stage.write")
    with pytest.raises(HpcdlError, match="not a finished dataset"):
        open_dataset(stage.node(1))
    stage(dataset, 2)
    assert stage.read < 0.6 * folder_size(dataset)
    assert content(stage.node(0)) == content(stage.node(1)) == content(dataset)


def test_any_folder_is_kept_up_to_date(stage, tmp_path):
    source = tmp_path / "raw data"
    (source / "deep/er").mkdir(parents=True)
    (source / "empty folder").mkdir()
    files = {"deep/er/big": os.urandom(21 << 20), "empty": b"", "manifest.json": b"[]", "tool": b"1", "z": b""}
    for name, data in files.items():
        (source / name).write_bytes(data)
    (source / "tool").chmod(0o755)
    (source / "link").symlink_to("tool")
    stage(source, 2, "--whole")
    assert content(stage.node(1)) == content(source)
    assert os.access(stage.node(1) / "tool", os.X_OK)
    assert (stage.node(1) / "empty folder").is_dir()

    (source / "tool").write_bytes(b"2")
    (source / "empty").unlink()
    (stage.node(1) / "manifest.json").write_bytes(b"{}")
    stage(source, 2, "--whole")
    assert (stage.read, stage.written) == (4, 5)
    assert content(stage.node(0)) == content(stage.node(1)) == content(source)


def test_each_node_cuts_the_windows_of_its_own_part(stage, lab):
    values = np.random.default_rng(0).random((120, 2000))
    lab.hdf5("a.h5", t=values, own=values[0])
    fields = {
        "x": {"source": "t", "window": 4},
        "y": {"source": "t", "shift": 4},
        "own": {"source": "own", "per": "file"},
    }
    dataset = lab.convert("a.h5", like=str(lab.convert("a.h5", fields)), shard_size="500kB")
    assert folder_size(dataset) < 1.5 * values.nbytes
    stage(dataset, 2, "--capacity", folder_size(dataset) * 2 // 3)
    assert "each with its own part" in stage.line
    feeds = [Feed(open_dataset(stage.node(node), forecasts=True), list(fields), node, [0, 1]) for node in (0, 1)]
    shares = [share for feed in feeds for share in feed.epoch(8, seed=1)]
    rows = np.concatenate([share.indices for share in shares])
    x, y, own = (np.concatenate([share.arrays[name] for share in shares]) for name in fields)
    assert sorted(rows) == list(range(120 - 3))
    np.testing.assert_array_equal(x, values[rows[:, np.newaxis] + np.arange(4)])
    np.testing.assert_array_equal(y, np.pad(values, [(0, 1), (0, 0)])[rows + 4])
    assert (own == values[0]).all()


def test_each_node_feeds_the_ragged_samples_of_its_own_part(stage, lab):
    samples = [np.random.default_rng(number).random((100 * (1 + number % 7), 20)) for number in range(16)]
    for number, sample in enumerate(samples):
        lab.hdf5(f"{number}.h5", x=sample)
    dataset = lab.convert("*.h5", {"x": {"source": "x", "per": "file", "ragged": True}})
    stage(dataset, 2, "--capacity", folder_size(dataset) * 3 // 4)
    assert "each with its own part" in stage.line
    feeds = [Feed(open_dataset(stage.node(node)), ["x"], node, [0, 1]) for node in (0, 1)]
    shares = [share for feed in feeds for share in feed.epoch(4, seed=1)]
    assert sorted(np.concatenate([share.indices for share in shares])) == list(range(16))
    for share in (*shares, *(feed.unlike_samples() for feed in feeds)):
        for index, found in zip(share.indices, share.arrays["x"], strict=True):
            np.testing.assert_array_equal(found, samples[index])


def test_what_does_not_fit_is_shared_out_and_every_sample_is_still_fed_once(stage, dataset):
    capacity = folder_size(dataset) // 2
    stage(dataset, 3, "--capacity", capacity)
    assert "each with its own part" in stage.line
    assert stage.read == folder_size(dataset)
    assert all(sum(map(len, content(stage.node(number)).values())) <= capacity for number in range(3))

    node_of_rank = [0, 0, 1, 2, 2]
    for split, numbers in [("train", range(100)), ("val", range(100, 103))]:
        parts = [open_dataset(stage.node(node), split) for node in node_of_rank]
        feeds = [Feed(part, ["n"], rank, node_of_rank) for rank, part in enumerate(parts)]
        steps = list(zip(*(feed.epoch(7, seed=1, epoch=2, shuffle=True) for feed in feeds), strict=True))
        sizes = [[len(share.indices) for share in step] for step in steps]
        assert [sum(step) for step in sizes] == [step[0].total for step in steps]
        assert np.max(sizes) <= 4
        assert sorted(n for step in steps for share in step for n in share.arrays["n"]) == list(numbers)
        resumed = feeds[3].epoch(7, seed=1, epoch=2, shuffle=True, start=5)
        assert [share.indices.tolist() for share in resumed] == [step[3].indices.tolist() for step in steps[5:]]
        assert parts[0].origins(range(len(numbers)))[1].tolist() == list(numbers)

    parts, groups = [open_dataset(stage.node(rank // 2)) for rank in range(6)], [range(1), range(1, 5), range(5, 6)]
    feeds = [GroupFeed(parts[rank], ["n"], rank, group, 6, None) for group in groups for rank in group]
    steps = list(zip(*(feed.epoch(9, seed=1) for feed in feeds), strict=True))
    assert sorted(n for step in steps for share in step for n in share.arrays["n"]) == list(range(100))
    for step in steps:
        totals = [sum(len(step[rank].indices) for rank in group) for group in groups for _ in group]
        assert [share.total for share in step] == totals

    part = open_dataset(stage.node(1))
    with pytest.raises(HpcdlError, match="holds only a part"):
        part[:]
    with pytest.raises(HpcdlError, match="only part 2 of 3"):
        Feed(part, ["n"], 1, [0, 1])
    with pytest.raises(HpcdlError, match=r"rollout: .* holds only a part"):
        Feed(part, ["n"], 1, [0, 1, 2], chains=Chains(np.arange(9), 2, lambda samples: samples + 1, ["n"]))
    stage(dataset, 2)
    assert content(stage.node(1)) == content(dataset)
    assert len(open_dataset(stage.node(1))[:]["n"]) == 100


def test_no_room_is_told_in_one_line(stage, dataset, faults):
    size = folder_size(dataset)
    for nodes, options in [(1, [size - 1]), (2, [size - 1, "--whole"]), (2, [size // 3])]:
        stage(dataset, nodes, "--capacity", *options, code=73)
        assert re.fullmatch(r".* does not fit: it takes 1\.\d MiB, and a node has room for .*\n", stage.output)
    faults.arm("stage.write", "disk_full", folder="node1")
    stage(dataset, 2, code=73)
    assert faults.fired("stage.write")
    assert re.search("No space left on device, while writing .*node1", stage.line)
    assert not list(stage.folder.glob("node*/manifest.json"))


def test_a_damaged_source_stops_all_nodes(stage, dataset):
    with open(dataset / "train/00003.h5", "r+b") as file:
        file.write(b"rot")
    stage(dataset, 3, code=1)
    assert stage.output.count("\n") == 1
    assert stage.line.endswith("train/00003.h5 is damaged: it does not match its checksum in the manifest")
    (dataset / "val/00000.h5").unlink()
    stage(dataset, 3, code=1)
    assert re.search("No such file.*val/00000.h5", stage.line)
    assert not list(stage.folder.glob("node*/manifest.json"))


def test_a_frozen_node_does_not_hang_the_others(stage, dataset, faults):
    faults.arm("stage.write", "freeze", folder="node1")
    stage(dataset, 2, code=None, HPCDL_STAGE_TIMEOUT="4")
    assert faults.fired("stage.write")
    assert re.search(r"staging gave up after \d s of copying", stage.output)


def test_bad_places_and_worlds_are_refused(stage, dataset, tmp_path):
    stage(tmp_path / "nowhere", 2, code=1)
    assert stage.line.endswith("nowhere: no such folder")
    stage(tmp_path, 1, code=1)
    assert stage.line.endswith("one lies inside the other")
    stage(dataset, 1, code=1, WORLD_SIZE="4")
    assert "started on 4 nodes, but MPI joined 1" in stage.line
    stage.node(0).mkdir()
    (stage.node(0) / "thesis.tex").write_text("mine")
    stage(dataset, 1, code=1)
    assert "holds other files, such as thesis.tex" in stage.line
    assert content(stage.node(0)) == {"thesis.tex": b"mine"}
