"""An ensemble's mean and spread, against the predictions of each member alone."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import hpcdl
from tests.forecast.ocean import SEA, results, rmse
from tests.forecast.test_rollouts import opened

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("forecast")]


@pytest.fixture
def runs(launched):
    return launched["ensembles"]


def alone(runs, name, count):
    return xr.concat([opened(getattr(runs, f"{name}{n}")) for n in range(count)], "member", data_vars="all")


def assert_mean_and_spread(found, name, members):
    members = np.asarray(members, float)
    np.testing.assert_allclose(found[name], members.mean(axis=0), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(found[f"{name}_spread"], members.std(axis=0), rtol=1e-4, atol=1e-6)


def test_each_member_rolls_out_by_itself_and_they_are_averaged_in_the_sources_units(runs):
    found, members = opened(runs.rolled), alone(runs, "rolled", 3)
    for name, units in (("next_sst", "K"), ("next_wind", "m s-1")):
        assert_mean_and_spread(found, name, members[name])
        spread = found[f"{name}_spread"]
        assert (spread.dims, spread.units) == (("time", "lead", "lat", "lon"), units) and spread.max() > 1
    assert (found.next_sst_spread.notnull() == SEA).all()
    scored, errors = results(runs.rolled), found.next_wind.sel(lead=1) - runs.source.wind
    assert scored["leads"]["next"]["channels"]["wind"]["rmse"][0] == pytest.approx(rmse(errors.values), 1e-5)
    assert scored["members"] == 3 and scored["leads"]["next"]["climatology"][0] > 0


def test_logits_are_averaged_as_probabilities(runs):
    found, powers = opened(runs.classes), np.exp(alone(runs, "classes", 2).warm.astype(float))
    assert_mean_and_spread(found, "warm", powers / powers.sum("class"))
    assert found.warm_spread.dims == found.warm.dims
    assert np.array_equal(found.warm_class, found.warm.fillna(0).argmax("class"))
    found = opened(runs.binary)
    assert_mean_and_spread(found, "warm", 1 / (1 + np.exp(-alone(runs, "binary", 2).warm)))
    assert np.array_equal(found.warm_class, found.warm > 0.5) and len(np.unique(found.warm_class)) == 2


def test_load_model_gives_the_same(runs):
    found, written = hpcdl.load_model(runs.folder / "rolled_model").predict(runs.file, rollout=3), opened(runs.rolled)
    np.testing.assert_allclose(found["next"][:-1, ..., 0], written.next_sst, rtol=1e-5)
    np.testing.assert_allclose(found["next_spread"][:-1, ..., 1], written.next_wind_spread, rtol=1e-4, atol=1e-5)


def test_what_has_no_mean_is_refused_and_one_member_gets_a_warning(runs):
    assert "member 0000 gives scores for the classes of 'warm' that are no prob" in runs.unknown_scores.outcome
    assert "but 0000 has ['next', 'now'] and 0001 has ['next_spread', 'now']" in runs.other_targets.outcome
    assert "member 0001: data: 'now' in" in runs.other_statistics.outcome
    assert "the spread of 'next' needs the name of the target 'next_spread'" in runs.same_name.outcome
    assert "only one member, so its spread is 0" in results(runs.single)["warnings"][0]


def test_keras_tells_which_outputs_are_logits_and_where_their_classes_are(tmp_path):
    (tmp_path / "model.py").write_text("""
from keras import Input, Model, layers, losses
def build():
    x, sparse = Input([3, 3]), losses.SparseCategoricalCrossentropy
    softmax = layers.Dense(3, "softmax")
    outputs = [
        (layers.Dense(3)(x), sparse(from_logits=True)),
        (softmax(x), sparse()),
        (layers.Dense(3)(x), losses.CategoricalCrossentropy(from_logits=True)),
        (softmax(2 * x), sparse(from_logits=True)),
        (layers.Dense(1)(x), losses.BinaryCrossentropy(from_logits=True)),
        (layers.Flatten()(layers.Dense(1, "sigmoid")(x)), losses.BinaryCrossentropy(from_logits=True)),
        (layers.Dense(3)(x), losses.CategoricalCrossentropy(from_logits=True, axis=-2)),
    ]
    model = Model(x, [output for output, _ in outputs])
    model.compile(loss=[loss for _, loss in outputs])
    return model
""")
    code = """
from pathlib import Path
import numpy as np
from hpcdl.data.feed import Share
from hpcdl.frameworks.keras import make_predictor
from hpcdl.frameworks.keras.model import build_model
from hpcdl.frameworks.keras.wiring import describe_targets, wire
from hpcdl.spec.train import TrainSpec
from hpcdl.train.outputs import code_digest
samples = Share({"x": np.ones((2, 3, 3)), "y": np.ones((2, 3))}, np.arange(2), 2)
spec = TrainSpec(data="", model="model.py:build", inputs="x", targets=list("yyxyyyx"), epochs=1)
model = build_model(spec, {})
wiring = wire(model, spec, samples)
data = wiring.batch(samples).data
model.compute_loss(y=data.y, y_pred=model(data.x))
model.save("model.keras")
card = {"spec": spec.dump(), "code": code_digest(spec.model), "shapes": {}, "inputs": "x"}
for each in make_predictor(Path(), card | {"targets": describe_targets(model, wiring)}, samples).targets:
    print(each["classes"], each["logits"], each.get("class_axis", -1))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=540)
    expected = ["argmax True -1", "argmax False -1"] * 2 + ["0.0 True -1", "0.5 False -1", "argmax True 1"]
    assert done.stdout.splitlines() == expected, done.stderr
