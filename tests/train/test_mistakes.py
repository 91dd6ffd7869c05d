"""What cannot be done right is refused or warned of by name, and a failing rank says why and leaves."""

from pathlib import Path

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.train import checkpoint
from hpcdl.train.task import EXIT_NOT_FINITE
from tests.conftest import STARTUP
from tests.train.launches import Launch, largest_difference, run_together, spec_for, user

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_mistakes")]

REFUSED = {
    "OwnStep has its own train_step": ("own_step", {}),
    "must return a compiled model": ("uncompiled", {}),
    "must return a Keras model, but returned list": ("poisoning", {}),
    "takes no 'rat'; did you mean 'rate'?": ("plain", {"args": {"rat": 1}}),
    "has no field 'sid'; did you mean 'side'?": ("plain", {"inputs": "sid"}),
    "does not take samples of 'side' (2,)": ("plain", {"inputs": "side"}),
    "the model has 1 outputs, but the step gives 2": ("plain", {"targets": ["y", "side"]}),
    "'feature' is not among the model's inputs; did you mean": ("heads", {"inputs": {"feature": "x"}}),
    "the model's outputs have names": ("heads", {"targets": ["y", "kind", "flag"]}),
    "the loss is nan in step 2 of epoch 2": (
        "plain",
        {"callbacks": user("poisoning"), "epochs": 3, "checkpoint_every": 6},
    ),
}
WITHOUT_DRIVER = """
import os
import tensorflow as tf

def no_devices(kind=None):
    os.write(2, b"E0000 00:00:17.5 42 cuda_platform.cc:51] failed call to cuInit: UNKNOWN ERROR (303)\\n")
    return []

tf.test.is_built_with_gpu_support, tf.config.list_physical_devices = lambda: True, no_devices
"""


def at_start(folder, code):
    """With the folder as its PYTHONPATH, a Python runs the code as it starts, after the tests' own shortcuts."""
    (folder / "sitecustomize.py").write_text(f"{Path(STARTUP, 'sitecustomize.py').read_text()}\n{code}")


@pytest.fixture(scope="module")
def runs(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    specs = {message: spec_for(dataset, model, **keys) for message, (model, keys) in REFUSED.items()}
    specs |= {
        "whole_batch": spec_for(dataset, "whole_batch_loss"),
        "masks": spec_for(dataset, "masks", batch_size=41, shuffle=False),
        "batch_norm": spec_for(dataset, "batch_norm", shuffle=False),
        "auto": spec_for(dataset, "plain", xla="auto"),
        "off": spec_for(dataset, "plain"),
        "broadcast": spec_for(dataset, "plain", targets="flag"),
    }
    made = {name: Launch.of(folder / str(number), spec) for number, (name, spec) in enumerate(specs.items())}
    init = {"init": str(made["off"].out), "args": {"rate": 0.0}, "seed": 5}
    made["init"] = Launch.of(folder / "init", spec_for(dataset, "plain", **init))
    run_together(2, made.values())
    return made


@pytest.mark.parametrize("message", REFUSED)
def test_refused(runs, message):
    assert message in runs[message].outcome
    assert not (runs[message].out / "model.keras").exists()


def test_nan_leaves_the_good_checkpoint(runs):
    _, found = checkpoint.latest([runs["the loss is nan in step 2 of epoch 2"].work / "checkpoints"], 3)
    assert found.position == (0, 6)
    assert all(np.isfinite(array).all() for array in found.arrays.values())


def test_a_loss_over_the_whole_batch_is_warned_of(runs):
    (warning,) = runs["whole_batch"].record("out/results.json")["warnings"]
    assert warning.startswith("'loss' is not a mean over samples")


def test_an_output_that_does_not_fit_its_target_is_warned_of(runs):
    (warning,) = runs["broadcast"].record("out/results.json")["warnings"]
    assert warning.startswith("the model gives the shape (2,) for a sample, but its target 'flag' has (1,)")
    assert "warnings" not in runs["off"].record("out/results.json")


def test_ranks_drop_different_units(runs):
    _, found = checkpoint.latest([runs["masks"].work / "checkpoints"], 1)
    assert found.arrays["random"][0, 0] != found.arrays["random"][1, 0]
    # A bias moves by how many of the 41 samples kept its unit. Equal masks on two ranks would double the variance.
    kept = found.arrays["weights/1"] / (-0.01 * 2 / 2000 / 41)
    assert kept.mean() == pytest.approx(41 / 2, rel=0.05) and kept.var() == pytest.approx(41 / 4, rel=0.2)


def test_batch_norm_follows_the_mean_of_the_whole_batch(runs, dataset):
    x, mean = open_dataset(dataset)[:]["x"], 0
    for start in range(0, 41, 8):
        mean = 0.5 * mean + 0.5 * x[start : start + 8].mean(axis=0)
    np.testing.assert_allclose(runs["batch_norm"].weights()["layers/batch_normalization/vars/2"], mean, atol=1e-6)


def test_timing_leaves_no_trace(runs):
    assert largest_difference(runs["auto"].weights(), runs["off"].weights()) == 0
    assert runs["auto"].history() == runs["off"].history()


def test_init_takes_the_weights_but_not_the_optimizer(runs):
    trained, started = runs["off"].weights(), runs["init"].weights()
    layers = [name for name in trained if name.startswith("layers")]
    assert largest_difference({name: trained[name] for name in layers}, {name: started[name] for name in layers}) == 0
    assert started["optimizer/vars/0"] == 6


@pytest.mark.parametrize(
    ("keys", "last_words"),
    [
        ({"model": user("worst_metric")}, "error: the metric 'worst' cannot be shared between ranks"),
        ({"callbacks": user("freezing")}, "error: a callback changed dense.trainable"),
    ],
)
def test_what_only_the_leader_finds_ends_all_ranks(dataset, tmp_path, keys, last_words):
    result = Launch.of(tmp_path, spec_for(dataset, "plain") | keys).run(2)
    assert result.returncode != 0 and last_words in result.stdout and "Traceback" not in result.stdout


def test_an_exception_on_one_rank_shows_only_the_users_frames(dataset, tmp_path):
    result = Launch.of(tmp_path, spec_for(dataset, "plain", augment=user("broken_on_one_rank"))).run(2)
    assert result.returncode != 0 and "ZeroDivisionError" in result.stdout
    frames = [line for line in result.stdout.splitlines() if line.startswith("  File")]
    assert len(frames) == 1 and "broken_on_one_rank" in frames[0]


def test_a_last_step_that_overflows_the_weights_publishes_nothing(unvalidated, tmp_path):
    """The loss of the only batch is finite, and no validation looks at the weights."""
    launch = Launch.of(tmp_path, spec_for(unvalidated, "overflowing", batch_size=41))
    result = launch.run(1)
    assert result.returncode == EXIT_NOT_FINITE and "the weights have turned infinite" in result.stdout
    assert {file.name for file in launch.out.iterdir()} <= {"metrics.jsonl"} and not [*launch.work.rglob("*.bin")]


@pytest.mark.parametrize("gpus", ["required", "present"])
def test_gpus_that_tensorflow_does_not_find(unvalidated, tmp_path, gpus):
    at_start(tmp_path, WITHOUT_DRIVER)
    auto, cpu = (Launch.of(tmp_path / kind, spec_for(unvalidated, "plain", device=kind)) for kind in ("auto", "cpu"))
    run_together(1, [auto, cpu], HPCDL_GPUS=gpus, PYTHONPATH=str(tmp_path))
    if gpus == "required":
        words = auto.outcome
        assert words.startswith("the step asked for GPUs") and not (auto.out / "model.keras").exists()
    else:
        (words,) = auto.record("out/results.json")["warnings"]
        assert words.startswith("it ran on the CPU although the node has GPUs")
    assert "(it says: failed call to cuInit: UNKNOWN ERROR (303))" in words
    results = cpu.record("out/results.json")
    assert results["device"] == "cpu" and "warnings" not in results


def test_a_launcher_that_does_not_match_mpi(dataset, tmp_path):
    result = Launch.of(tmp_path, spec_for(dataset, "plain")).run(1, WORLD_SIZE="4")
    assert result.returncode == 1 and "4 ranks were launched, but MPI sees 1" in result.stdout


def test_another_backend_or_keras_is_refused_by_name(dataset, tmp_path):
    launch = Launch.of(tmp_path, spec_for(dataset, "plain"))
    result = launch.run(1, KERAS_BACKEND="jax")
    assert result.returncode == 1 and "error: KERAS_BACKEND is jax" in result.stdout
    at_start(tmp_path, "import keras\nkeras.__version__ = '2.15.0'")
    result = launch.run(1, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1 and "need Keras 3, but found Keras 2.15.0" in result.stdout
