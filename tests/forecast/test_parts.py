"""Predictions that are stopped, killed and purged, and go on from their parts, with the NumPy learner."""

import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import xarray as xr

from hpcdl import open_dataset
from hpcdl.train.task import EXIT_STOPPED
from tests.forecast.ocean import converted, write_ocean
from tests.train.launches import Launch, run_together
from tests.training import ON_NUMPY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("parts")]

MODEL = f"{Path(__file__).with_name('numpy_models.py')}:Damped"
STACKED = {"source": ["sst", "wind"], "channel_axis": -1, "missing": "mask", "normalize": "standardize"}
FIELDS = {"now": STACKED, "next": STACKED | {"shift": 1}}
FORMATS, STEPS, MOST_STOPS = ("hdf5", "netcdf", "zarr"), 150, 12


def files_of(launch):
    files = {str(path.relative_to(launch.out)): path.read_bytes() for path in launch.out.rglob("*") if path.is_file()}
    assert "results.json" in files and len(files) > 2
    return files


def rounded(launch, name):
    return json.loads((launch.out / name).read_text(), parse_float=lambda text: f"{float(text):.10g}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each format unbroken on two ranks, and stopped after every batch or block, on two ranks and then on three."""
    folder, numbers = tmp_path_factory.mktemp("parts"), itertools.count()
    write_ocean(file := folder / "ocean.nc", 24 * np.arange(16))
    split = {"train": {"from": "2020-02-02"}, "test": {"until": "2020-02-01"}}
    data = converted(folder / "data", file, FIELDS, split=split)
    fit = Launch.of(folder / "fit", {"data": data, "model": MODEL, "inputs": "now", "targets": "next", "batch_size": 8})

    def predict(work, kind, stop=False, **keys):
        spec = {"model": str(fit.out), "data": data, "format": kind, "rollout": 3, "weights": {"area": True}} | keys
        launch = Launch.of(folder / f"launch{next(numbers)}", spec, "predict", folder / f"{work}-{kind}")
        if stop:
            launch.stop()
        return launch

    whole = {kind: predict("whole", kind) for kind in FORMATS}
    stopped = {kind: [predict("stopped", kind, stop=True) for _ in range(MOST_STOPS)] for kind in FORMATS}
    begun = [predict("moved", kind, stop=True, rollout=None) for kind in FORMATS]
    plain = {kind: predict("plain", kind, rollout=None) for kind in FORMATS}
    run_together(2, [fit, *whole.values(), *itertools.chain(*stopped.values()), *begun, *plain.values()], **ON_NUMPY)
    assert [each.outcome for each in begun] == [EXIT_STOPPED] * 3
    moved = {kind: predict("moved", kind, rollout=None) for kind in FORMATS}
    other_keys = predict("whole", "hdf5", rollout=2)
    edited = shutil.copytree(fit.out, folder / "edited")
    np.savez(edited / "model.npz", **{name: values + 1 for name, values in fit.weights().items()})
    other_weights = predict("plain", "hdf5", rollout=None, model=str(edited))
    long = {kind: predict("long", kind, rollout=STEPS) for kind in FORMATS}
    run_together(3, [*moved.values(), other_keys, other_weights, *long.values()], **ON_NUMPY)
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("kind", FORMATS)
def test_stopped_at_every_chance_it_gives_the_unbroken_files(runs, kind):
    outcomes = [each.outcome for each in runs.stopped[kind]]
    first = outcomes.index(0)
    assert first >= 5 and outcomes == [EXIT_STOPPED] * first + [0] * (MOST_STOPS - first)
    assert all(each.progress["saved"] for each in runs.stopped[kind][:first])
    assert files_of(runs.stopped[kind][first]) == files_of(runs.stopped[kind][-1]) == files_of(runs.whole[kind])
    assert not list(runs.whole[kind].work.rglob("parts"))


@pytest.mark.parametrize("kind", FORMATS)
def test_it_resumes_on_another_number_of_ranks(runs, kind):
    found, expected = files_of(runs.moved[kind]), files_of(runs.plain[kind])
    for name in ("results.json", "comparison.json"):
        del found[name], expected[name]
        assert rounded(runs.moved[kind], name) == rounded(runs.plain[kind], name)
    assert found == expected


def test_work_with_other_keys_is_not_taken_over(runs):
    with h5py.File(runs.other_keys.out / "predictions.h5") as file:
        assert file["next"].shape[1] == 2


def test_work_with_other_weights_is_not_taken_over(runs):
    assert runs.other_weights.outcome == 0
    assert not (runs.other_weights.out / "predictions.h5").samefile(runs.plain["hdf5"].out / "predictions.h5")


def test_every_block_of_every_format_has_its_own_values(runs):
    source = xr.load_dataset(runs.file)
    with h5py.File(runs.long["hdf5"].out / "predictions.h5") as file:
        values, rows = file["next"][()], file["origin/index"][()]
    assert values.nbytes > 3 << 16 and rows[0] > rows[-1]
    for at, name in enumerate(("sst", "wind")):
        now, later = (open_dataset(runs.data).normalization[field]["statistics"] for field in FIELDS)
        expected = source[name].values[rows]
        for lead in range(STEPS):
            expected = 0.8 * (expected - now["mean"][at]) / now["std"][at] * later["std"][at] + later["mean"][at]
            np.testing.assert_allclose(values[:, lead, ..., at], expected, atol=1e-4)
        for kind, file in (("netcdf", "predictions.nc"), ("zarr", "predictions.zarr")):
            found = xr.load_dataset(runs.long[kind].out / file)
            assert found.origin_index.values.tolist() == sorted(rows)
            np.testing.assert_array_equal(found[f"next_{name}"], values[np.argsort(rows), ..., at])


def test_killed_twice_it_repeats_little_and_purged_work_is_done_again(runs, tmp_path):
    write_ocean(file := tmp_path / "long.nc", 24 * np.arange(400))
    data = converted(tmp_path / "data", file, like=runs.data)
    spec = {"model": str(runs.fit.out), "data": data, "format": "zarr", "batch_size": 4}
    (faults := tmp_path / "faults").mkdir()
    count, numbers = tmp_path / "count", itertools.count()

    def launch(work, point=None, condition=""):
        made = Launch.of(tmp_path / f"launch{next(numbers)}", spec, "predict", tmp_path / work)
        if point:
            (faults / point).write_text(f"kill {condition}")
        result = made.run(2, **ON_NUMPY, HPCDL_FAULTS=str(faults), COUNT_FILE=str(count))
        assert bool(result.returncode) == bool(point) and not (point and (faults / point).exists()), result.stdout
        return made

    expected = files_of(launch("whole"))
    assert count.stat().st_size == 400
    count.unlink()
    launch("killed", "predict.batch", "row=46")
    launch("killed", "predict.batch", "row=190")
    launch("killed", "predict.copied")
    assert 400 < count.stat().st_size <= 440

    part = next((tmp_path / "killed").glob("*/parts/0-*.h5"))
    os.truncate(part, part.stat().st_size - 1)
    shutil.rmtree(next((tmp_path / "killed").glob("*/out/predictions.zarr/lat")))
    count.unlink()
    launch("killed", "predict.assembled")
    assert count.stat().st_size == int(part.name.split("-")[1])
    count.unlink()
    assert files_of(launch("killed")) == expected and not count.exists()


WORKFLOW = """
steps:
  data:
    convert: {files: ocean.nc, fields: FIELDS, split: {train: 0.5, test: 0.5}, shard_size: 40KB}
  fit:
    train: {data: $(steps.data.out), model: MODEL, inputs: now, targets: next, batch_size: 1000}
    stage: none
  one:
    predict: {model: $(steps.fit.out), data: $(steps.data.out), format: netcdf, batch_size: 50}
    resources: {nodes: 1}
    stage: none
  shared:
    predict: {model: $(steps.fit.out), data: $(steps.data.out), format: netcdf, batch_size: 50}
    resources: {nodes: 3}
    stage: small
"""


def test_a_job_goes_on_after_a_kill_with_data_that_is_shared_out(project, faults, numpy_learner):
    write_ocean(project.folder / "ocean.nc", 24 * np.arange(4000))
    project.workflow(WORKFLOW.replace("FIELDS", json.dumps(FIELDS)).replace("MODEL", json.dumps(MODEL)))
    site = project.site(storage={"small": {"scope": "node", "capacity": "600KB"}})
    faults.arm("predict.batch", row=17 * 30)
    project.run("--site", site)
    logs = project.cli("logs", project.dir, "shared")
    assert faults.fired("predict.batch") and "samples were predicted before" in logs
    assert "each with its own part" in project.all_logs()
    one, shared = (project.out(step) for step in ("one", "shared"))
    xr.testing.assert_identical(xr.load_dataset(shared / "predictions.nc"), xr.load_dataset(one / "predictions.nc"))
    found, expected = (json.loads((out / "results.json").read_text())["errors"]["next"] for out in (shared, one))
    assert found == pytest.approx(expected, rel=1e-12)
