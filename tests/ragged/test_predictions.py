"""Predictions for graphs of very different sizes."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import xarray as xr

from hpcdl import open_dataset
from hpcdl.errors import HpcdlError
from hpcdl.report.predictions import prediction_facts, prediction_figures
from hpcdl.train.predict.given_arrays import load_samples
from hpcdl.train.task import EXIT_STOPPED
from tests.data.conftest import Lab
from tests.forecast.ocean import results, rmse
from tests.ragged.conftest import FIELDS
from tests.train.launches import Launch, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ragged_predictions")]

CODE = Path(__file__).with_name("potentials.py")
STILL = {"optimizer": {"name": "SGD", "lr": 0.0}, "batch_size": 6}
TARGETS = {"targets": ["force", "holes", "kind", "energy"], "loss": ["mse", "mse", "cross_entropy", "mse"]}
TARGETS |= {"weights": {"force": "weight", "holes": "trust"}}
MODELS = {
    "concat": {
        "model": f"{CODE}:Joined",
        "inputs": ["x", "x_batch", "weight", "edges"],
        "collate": "concat",
        **TARGETS,
    },
    "pad": {"model": f"{CODE}:Padded", "inputs": ["x", "x_mask"], **TARGETS},
    "own_concat": {"model": f"{CODE}:OwnStep", "collate": "concat"},
    "own_pad": {"model": f"{CODE}:OwnStep"},
}
COLLATES = ("concat", "pad")


@pytest.fixture(scope="module")
def truth(graphs):
    """The source's fields, and what the models give, for all samples end to end."""
    splits = [open_dataset(graphs, split) for split in ("train", "val")]
    paths = [str(Path(graphs).with_name(name)) for name in splits[0].files]
    files = list(map(h5py.File, paths))
    found = {name: np.concatenate([np.atleast_1d(file[name][()]) for file in files]) for name in files[0]}
    x = [sample["x"] for split in splits for sample in map(split.__getitem__, range(len(split)))]
    energies = splits[0].denormalize("energy", np.array([np.square(each).sum() / 200 for each in x]))
    lengths = np.array(list(map(len, x)))
    return SimpleNamespace(**found, files=paths, loaded=np.concatenate(x), lengths=lengths, energies=energies)


@pytest.fixture(scope="module")
def runs(graphs, truth, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("predictions"), {}
    lab = Lab(folder)
    for number, file in enumerate(truth.files):
        with h5py.File(file) as source:
            lab.hdf5(f"bare/{number:02}.h5", **{name: source[name][()] for name in ("x", "edges", "weight")})
    fields = {name: FIELDS[name] | {"per": "file", "ragged": True} for name in ("x", "edges")}
    bare = lab.convert("bare/*.h5", fields | {"weight": {"source": "weight", "per": "file"}}, like=graphs)

    def predict(name, model, work=None, **keys):
        spec = {"model": str(folder / f"fit_{model}" / "out"), "data": graphs} | keys
        made[name] = Launch.of(folder / name, spec, "predict", work)
        return made[name]

    for name, keys in MODELS.items():
        made[f"fit_{name}"] = Launch.of(folder / f"fit_{name}", {"data": graphs} | STILL | keys)
        predict(name, name)
    for how, kind in zip(COLLATES, ("netcdf", "zarr"), strict=True):
        predict(kind, how, format=kind)
        predict(f"bare_{how}", how, data=str(bare))
        predict(f"stopped_{how}", how).stop()
        predict(f"resumed_{how}", how, made[f"stopped_{how}"].work)
    predict("rollout", "pad", rollout=2)
    stiffer = {"data": graphs, "args": {"stiffness": 1.5}} | STILL | MODELS["pad"]
    made["fit_stiffer"] = Launch.of(folder / "fit_stiffer", stiffer)
    (both := folder / "fit_both" / "out").mkdir(parents=True)
    members = {"0000": made["fit_pad"], "0001": made["fit_stiffer"]}
    (both / "results.json").write_text(json.dumps({"members": [{"name": name, "item": {}} for name in members]}))
    for name, fit in members.items():
        (both / name).symlink_to(fit.out)
    predict("both", "both")
    predict("both_netcdf", "both", format="netcdf")
    run_together(2, made.values())
    return made


@pytest.mark.parametrize("name", [*COLLATES, "bare_concat", "bare_pad"])
def test_each_sample_keeps_its_length_and_energies_their_digits(runs, truth, name):
    assert runs[name].outcome == 0
    with h5py.File(runs[name].out / "predictions.h5") as file:
        assert set(file["lengths"]) == {"force", "holes", "kind", "kind_class"}
        assert all(each[()].tolist() == truth.lengths.tolist() for each in file["lengths"].values())
        np.testing.assert_allclose(file["force"], -truth.loaded[:, :2], atol=1e-6)
        assert file["kind_class"][()].tolist() == truth.loaded.argmax(axis=1).tolist()
        assert file["energy"].dtype == np.float64
        np.testing.assert_allclose(file["energy"], truth.energies, rtol=0, atol=1e-6)
        if name in COLLATES:
            has_values = np.repeat([np.isfinite(part).any() for part in split(truth.holes, truth)], truth.lengths)
            assert (np.isnan(file["holes"]) == np.isnan(truth.holes) & has_values[:, None]).all()


def split(rows, truth):
    return np.split(rows, np.cumsum(truth.lengths)[:-1])


@pytest.mark.parametrize("how", COLLATES)
def test_only_real_rows_are_scored(runs, truth, how):
    found, forces = results(runs[how]), -truth.loaded[:, :2]
    expected = {
        "force": rmse(forces - truth.force, np.repeat(truth.weight, truth.lengths)[:, None]),
        "holes": rmse(forces - truth.holes, truth.trust[:, None]),
        "energy": rmse(truth.energies - truth.energy),
    }
    assert {name: found["errors"][name]["rmse"] for name in expected} == pytest.approx(expected, 1e-5)
    assert found["errors"]["kind"]["accuracy"] == np.mean(truth.loaded.argmax(axis=1) == truth.kind)
    r2 = 1 - rmse((truth.energies - truth.energy)[:13]) ** 2 / truth.energy[:13].var()
    assert found["splits"]["train"]["scores"]["energy"]["r2"] == pytest.approx(r2, 1e-5)
    comparison = runs[how].record("out/comparison.json")
    points = next(panel["points"] for panel in comparison["panels"] if panel["target"] == "force[0]")
    pairs = np.stack([truth.force[:, 0], forces[:, 0]], axis=1)
    assert len(points) == 11 and all(np.abs(pairs - point).sum(axis=1).min() < 1e-5 for point in points)
    assert list(prediction_facts(found)) and any(each is not None for each in prediction_figures(comparison))


@pytest.mark.parametrize("how", COLLATES)
def test_a_stopped_prediction_resumes(runs, how):
    assert runs[f"stopped_{how}"].outcome == EXIT_STOPPED
    for file in runs[how].out.iterdir():
        assert (runs[f"resumed_{how}"].out / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("how", COLLATES)
def test_without_targets_the_shapes_tell_what_is_ragged(runs, truth, how):
    assert runs[f"own_{how}"].outcome == 0
    with h5py.File(runs[f"own_{how}"].out / "predictions.h5") as file:
        assert list(file["lengths"]) == ["output_force"] and file["output_energy"].shape == (18,)
        np.testing.assert_allclose(file["output_force"], -truth.loaded[:, :2], atol=1e-6)


@pytest.mark.parametrize(("kind", "file"), [("netcdf", "predictions.nc"), ("zarr", "predictions.zarr")])
def test_cf_files_have_contiguous_ragged_arrays(runs, truth, kind, file):
    found = xr.load_dataset(runs[kind].out / file)
    assert found.force.dims[0] == found.force_count.sample_dimension and found.kind_class.dims == found.kind.dims[:1]
    assert found.force_count.dims == found.energy.dims and found.force_count.values.tolist() == truth.lengths.tolist()
    np.testing.assert_allclose(found.force, -truth.loaded[:, :2], atol=1e-6)


def test_an_ensembles_spread_has_the_lengths_and_the_holes_of_its_mean(runs, truth):
    forces, in_netcdf = -truth.loaded[:, :2], xr.load_dataset(runs["both_netcdf"].out / "predictions.nc")
    with h5py.File(runs["both"].out / "predictions.h5") as file:
        assert file["lengths/force_spread"][()].tolist() == truth.lengths.tolist()
        for found in (file, in_netcdf):
            np.testing.assert_allclose(found["force"], 2 * forces, atol=1e-5)
            np.testing.assert_allclose(found["force_spread"], np.abs(forces), atol=1e-5)
            assert (
                np.isnan(found["holes"]).any() and (np.isnan(found["holes_spread"]) == np.isnan(found["holes"])).all()
            )
    assert in_netcdf.force_spread.dims[0] == in_netcdf.force_count.sample_dimension
    expected = rmse(2 * forces - truth.force, np.repeat(truth.weight, truth.lengths)[:, None])
    assert results(runs["both"])["errors"]["force"]["rmse"] == pytest.approx(expected, 1e-5)


def test_refusals(runs, graphs):
    assert "rollout: it does not go with ragged fields such as 'x'" in runs["rollout"].outcome
    like, x = open_dataset(graphs), [np.ones((2, 3))]
    with pytest.raises(HpcdlError, match=r"'x' is ragged, so give a list with an array of \(rows, 3\)"):
        load_samples({"x": x[0]}, like, ["x"])
    with pytest.raises(HpcdlError, match="sample 0 of 'edges': it has the index 2"):
        load_samples({"x": x, "edges": [[[0, 2]]]}, like, ["edges"])


LOAD_MODEL = """
import sys, json, h5py, hpcdl
files = json.loads(sys.argv[1])
samples = {name: [h5py.File(file)[name][()] for file in files] for name in ("x", "edges", "weight")}
found = [hpcdl.load_model(model).predict(data) for model in sys.argv[2:] for data in (files, samples)]
print(json.dumps([[sample.tolist() for sample in each["force"]] for each in found]))
"""


def loaded_forces(truth, *launches):
    command = [sys.executable, "-c", LOAD_MODEL, json.dumps(truth.files), *(each.out for each in launches)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    assert len(found) == 2 * len(launches) and all(list(map(len, each)) == truth.lengths.tolist() for each in found)
    return [[row for sample in each for row in sample] for each in found]


def test_a_loaded_model_gives_an_array_for_each_sample(runs, truth):
    for forces in loaded_forces(truth, runs["fit_concat"], runs["fit_pad"]):
        np.testing.assert_allclose(forces, -truth.loaded[:, :2], atol=1e-6)


def test_keras_predicts_from_padded_batches(graphs, truth, tmp_path):
    model = {"model": f"{CODE.with_name('keras_models.py')}:deep_set", "inputs": ["x", "x_mask"], "xla": False}
    fit = Launch.of(tmp_path / "fit", model | {"data": graphs, "targets": TARGETS["targets"], "batch_size": 13})
    predict = Launch.of(tmp_path / "predict", {"model": str(fit.out), "data": graphs, "batch_size": 9}, "predict")
    run_together(1, [fit, predict])
    errors, last = results(predict)["splits"]["val"]["errors"], fit.history()[-1]
    assert errors["force"]["mae"] == pytest.approx(last["val_force_mae"], 1e-5)
    assert errors["kind"]["accuracy"] == pytest.approx(last["val_kind_accuracy"], 1e-5)
    with h5py.File(predict.out / "predictions.h5") as file:
        assert file["lengths/force"][()].tolist() == truth.lengths.tolist()
        for forces in loaded_forces(truth, fit):
            np.testing.assert_allclose(forces, file["force"], atol=1e-5)
