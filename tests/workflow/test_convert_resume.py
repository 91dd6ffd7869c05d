"""A conversion reuses shards, but never stale ones."""

import json
import os

import h5py
import numpy as np
import pytest

import hpcdl
from tests.data.climate_files import maps
from tests.released.installs import RELEASED, extract


def values(project):
    return hpcdl.open_dataset(project.out("d"))[:]["x"]


@pytest.mark.slow
def test_a_change_behind_a_virtual_dataset_is_seen(project):
    def write_part(value):
        with h5py.File(project.folder / "part.h5", "w") as file:
            file["x"] = np.full(4, value, "f4")

    write_part(1)
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("part.h5", "x", (4,))
    with h5py.File(project.folder / "whole.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    project.workflow("""
        steps:
          d: {convert: {files: whole.h5, fields: {x: {source: x}}}}
          then: {run: echo >> ran, after: d}
    """)
    project.run()
    os.utime(project.folder / "part.h5")
    assert "Nothing to do" in project.run()
    write_part(2)
    assert "a file that its inputs point to" in project.run()
    assert (values(project).tolist(), len(project.lines("ran"))) == ([2] * 4, 2)


@pytest.mark.slow
def test_an_edit_that_keeps_size_and_time_and_a_new_env_are_seen(project):
    file = project.folder / "x.npy"
    np.save(file, np.zeros(1 << 18, "f4"))
    project.write("f.py", "import os\ndef add(x):\n    return x + float(os.environ['OFFSET'])")
    project.workflow(
        "steps: {d: {convert: {files: x.npy, fields: {x: {source: data, per: file, map: 'f.py:add'}}}, env: {OFFSET: 0}}}"
    )
    project.run()
    before = file.stat()
    np.load(file, mmap_mode="r+")[5000] = 7
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.run()
    assert values(project)[0, 5000] == 7
    project.edit("OFFSET: 0", "OFFSET: 1")
    project.run()
    assert values(project)[0, 5000] == 8


FLIPPED = """
    steps:
      d: {convert: {files: "?.nc", fields: {x: {source: "t[:, :, 0]"}}, shard_size: 24}}
      same: {convert: {files: "[ac].nc", fields: {x: {source: t}}}}
"""


@pytest.fixture
def released(project, tmp_path):
    """The environment that runs the released hpcdl, on one core. Of four maps, the second has south first."""
    for number, name in enumerate("abcd"):
        step = -1 if name == "b" else 1
        maps(project.folder / f"{name}.nc", [[1], [2], [3]][::step], lat=(60, 0, -60)[::step], times=[number])
    project.workflow(FLIPPED)
    (tmp_path / "old").mkdir()
    return {
        "PYTHONPATH": str(extract(RELEASED[0], tmp_path / "old")),
        "HPCDL_SITE": str(project.site(node={"cores": 1})),
    }


@pytest.mark.slow
def test_a_finished_old_conversion_is_kept_with_one_warning(project, released):
    project.run(env=released)
    shown = project.run()
    assert "Nothing to do" in shown
    assert shown.count("warning") == 1
    assert "its files would now be read differently (reordered lat of t in b.nc)" in shown
    assert values(project)[1].tolist() == [3, 2, 1]
    assert hpcdl.open_dataset(project.out("d")).coordinates("x") == {}
    assert "warning" not in project.run()
    assert "4 train; reordered lat of t in b.nc" in project.run("--force", "d")
    project.cli("stage", project.out("d"), "copy")
    assert hpcdl.open_dataset(project.folder / "copy").times(range(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_interrupted_old_conversion_keeps_only_the_shards_that_are_still_right(project, released, faults):
    faults.arm("convert.manifest", "freeze")
    project.start("run", "w.yaml", "d", env=released)
    project.wait_until_frozen()
    project.kill_all()
    project.run("d")
    assert values(project).tolist() == [[1, 2, 3]] * 4
    assert json.loads((project.out("d") / "results.json").read_text())["reused_shards"] == 3
