import shutil
import subprocess
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from hpcdl.train.task import EXIT_STOPPED
from tests.train.launches import HERE, Launch, run_together, spec_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_predict")]


@pytest.fixture(scope="module")
def runs(dataset, make_dataset, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("predict"), {}

    def predict(name, model, data=dataset, **keys):
        made[name] = Launch.of(folder / name, {"model": str(model), "data": data, **keys}, "predict")
        return made[name]

    # The code removes itself once it is loaded, so that `plain` can only be predicted from model.keras.
    code = shutil.copy(HERE / "user_code.py", folder / "passing.py")
    code.write_text(
        code.read_text() + "\n\nos.remove(__file__) if MPI.COMM_WORLD.allreduce(1) and not RANK else None\n"
    )
    targets = {"value": "kelvin", "kind": "kind", "flag": "flag"}
    made["fit"] = Launch.of(folder / "fit", spec_for(dataset, "heads", targets=targets, args={"custom": True}))
    made["plain"] = Launch.of(folder / "plain", spec_for(dataset, "plain") | {"model": f"{code}:plain"})
    weighted = spec_for(dataset, "heads", targets=targets, weights={"value": "w"})
    predict("weighted", made.setdefault("with_weights", Launch.of(folder / "with_weights", weighted)).out)
    trained = made["fit"].out
    predict("all", trained)
    predict("val", trained, split="val", batch_size=5)
    predict("unlabelled", trained, make_dataset(["x"]))
    predict("other_statistics", trained, make_dataset())
    predict("no_inputs", trained, make_dataset(["y"]))
    predict("no_model", dataset)
    predict("without_code", made["plain"].out, split="val")
    predict("stopped", trained).stop()
    run_together(2, made.values())
    return SimpleNamespace(**made)


@pytest.fixture(scope="module")
def expected(runs, source):
    """The source's fields, and the model's outputs worked out in NumPy."""
    with h5py.File(source) as file:
        fields = {name: file[name][()] for name in file}
    weights, outputs = runs.fit.weights(), {}
    for name in (name for name in weights if name.startswith("layers") and name.endswith("/0")):
        outputs[weights[name].shape[1]] = (fields["x"] + 1) @ weights[name] + weights[name[:-1] + "1"]
    kelvin = outputs[2] * fields["kelvin"][:41].std() + fields["kelvin"][:41].mean()
    return fields, {"kelvin": kelvin, "kind_class": outputs[3].argmax(axis=1), "flag": outputs[1]}


@pytest.mark.parametrize(("name", "first"), [("all", 0), ("val", 41), ("unlabelled", 0)])
def test_predictions_are_in_order_and_in_the_sources_units(runs, expected, source, name, first):
    with h5py.File(getattr(runs, name).out / "predictions.h5") as file:
        for field, values in expected[1].items():
            np.testing.assert_allclose(file[field][()], values[first:], rtol=1e-6, atol=1e-5)
        np.testing.assert_allclose(file["kind"][()].sum(axis=1), 1, rtol=1e-5)
        assert file["origin/index"][()].tolist() == list(range(first, 52))
        assert set(file["origin/files"].asstr()[()][file["origin/file"][()]]) == {str(source)}
        if name == "all":
            assert list(file["origin/splits"].asstr()[()][file["origin/split"][()]]) == ["train"] * 41 + ["val"] * 11


def test_errors(runs, expected):
    fields, outputs = expected
    whole, val = runs.all.record("out/results.json"), runs.val.record("out/results.json")
    for found, rows in ((whole, slice(None)), (whole["splits"]["val"], slice(41, None)), (val, slice(41, None))):
        difference = (outputs["kelvin"] - fields["kelvin"])[rows]
        assert found["samples"] == len(difference)
        assert found["errors"] == {
            "kelvin": pytest.approx({"rmse": np.sqrt(np.mean(difference**2)), "mae": np.abs(difference).mean()}, 1e-5),
            "kind": {"accuracy": np.mean((outputs["kind_class"] == fields["kind"])[rows])},
            "flag": {"accuracy": np.mean(((outputs["flag"] > 0) == fields["flag"])[rows])},
        }
    assert runs.unlabelled.record("out/results.json")["errors"] == {}


def test_the_comparison_for_the_report_covers_all_ranks(runs, expected):
    fields, outputs = expected
    panels = {(panel["target"], panel["split"]): panel for panel in runs.all.record("out/comparison.json")["panels"]}
    for split, rows in (("train", slice(41)), ("val", slice(41, None))):
        true, predicted = fields["kelvin"][rows, 1], outputs["kelvin"][rows, 1]
        np.testing.assert_allclose(panels["kelvin[1]", split]["points"], np.stack([true, predicted], 1), rtol=1e-5)
        assert panels["kelvin[1]", split]["r2"] == pytest.approx(
            1 - np.mean((predicted - true) ** 2) / true.var(), 1e-4
        )
        confusion = np.zeros((3, 3), int)
        np.add.at(confusion, (fields["kind"][rows], outputs["kind_class"][rows]), 1)
        assert panels["kind", split]["confusion"] == confusion.tolist()
        scores = runs.all.record("out/results.json")["splits"][split]["scores"]
        assert scores["kelvin"]["r2"] == [panels[f"kelvin[{column}]", split]["r2"] for column in range(2)]
        pairs = [(fields["kind"][rows] == kind, outputs["kind_class"][rows] == kind) for kind in range(3)]
        assert scores["kind"]["iou"] == [(true & chosen).sum() / (true | chosen).sum() for true, chosen in pairs]
    assert runs.unlabelled.record("out/comparison.json")["panels"] == []


def test_an_output_is_scored_with_its_own_weights(runs, expected):
    with h5py.File(runs.weighted.out / "predictions.h5") as file:
        squares = np.mean((file["kelvin"][()] - expected[0]["kelvin"]) ** 2, axis=1)
    found = runs.weighted.record("out/results.json")
    assert found["weights"] == {"kelvin": "w"}
    assert found["errors"]["kelvin"]["rmse"] ** 2 == pytest.approx(np.average(squares, weights=expected[0]["w"]), 1e-5)


def test_a_model_whose_code_is_gone_is_loaded_by_keras(runs):
    rmse = runs.without_code.record("out/results.json")["errors"]["y"]["rmse"]
    assert rmse**2 == pytest.approx(runs.plain.history()[-1]["val_loss"], rel=1e-5)


LOAD_MODEL = """
import sys, h5py, numpy, hpcdl
model = hpcdl.load_model(sys.argv[1])
assert "keras" not in sys.modules
import tensorflow
tensorflow.ones(2) + 1  # a notebook has used it before
found = [model.predict(data) for data in (sys.argv[2], {"x": h5py.File(sys.argv[2])["x"][()]})]
numpy.savez(sys.argv[3], **{name: [each[name] for each in found] for name in found[0]})
"""


def test_a_loaded_model_predicts_the_same_from_a_file_and_from_arrays(runs, expected, source, tmp_path):
    subprocess.run([sys.executable, "-c", LOAD_MODEL, runs.fit.out, source, tmp_path / "found.npz"], check=True)
    with np.load(tmp_path / "found.npz") as found:
        for field, values in expected[1].items():
            np.testing.assert_allclose(found[field], [values, values], rtol=1e-6, atol=1e-5)


def test_refusals(runs):
    assert "'kelvin'" in runs.other_statistics.outcome and "other statistics" in runs.other_statistics.outcome
    assert "lacks the field 'x'" in runs.no_inputs.outcome
    assert "is not the output of a train step" in runs.no_model.outcome
    assert runs.stopped.outcome == EXIT_STOPPED and not (runs.stopped.out / "results.json").exists()
