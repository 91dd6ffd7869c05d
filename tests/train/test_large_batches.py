"""Rate scaling, LARC, growing batches, accumulation and mixed precision on two ranks, with 41 samples."""

import json
import subprocess
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from tests.train.batch_formulas import CODE, by_formula, flat_weights, spec_of
from tests.train.launches import HERE, Launch, environment, largest_difference, read_weights, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_large_batches")]

TRACED = {"callbacks": f"{CODE}:tracing"}
WARM = {"base_batch": 2, "warmup_epochs": 1.5}
SQRT = WARM | {"rule": "sqrt", "base_batch": 3, "schedule_in": "base_batches"}
GROWING = {1: 8, 2: 10, 3: 100}
STEP_BY_STEP = {
    "linear_growing": TRACED | {"lr_scaling": WARM, "batch_size": GROWING, "args": {"schedule": True}},
    "sqrt": TRACED | {"lr_scaling": SQRT, "args": {"schedule": True, "decay": 0.5}},
    "plateau": {"callbacks": f"{CODE}:plateau", "lr_scaling": WARM, "accumulate": 3},
    "larc": TRACED | {"larc": True, "args": {"rate": 0.003, "decay": 0.5}, "lr_scaling": WARM, "xla": True},
    "lars_scaled": TRACED | {"larc": {"trust_coefficient": 2, "clip": False, "epsilon": 0.1}, "args": {"scale": 256.0}},
}
SHARDED = {"larc": {"trust_coefficient": 0.01}, "lr_scaling": WARM, "args": {"width": 2**16, "rate": 0.02}}
MASKED = {"model": "embedding", "inputs": "tokens", "targets": "tags", "epochs": 1, "batch_size": 16}
MASKED |= TRACED | {"larc": {"trust_coefficient": 0.1}}
HALF = {name: {"model": "mlp", "precision": name, "epochs": 2} for name in ("mixed_float16", "mixed_bfloat16")}
EVERYTHING = {"model": "mlp", "args": {"noisy": True}, "precision": "mixed_float16", "accumulate": 2, "shuffle": True}
EVERYTHING |= {"larc": True, "lr_scaling": WARM | {"warmup_epochs": 2.5}, "batch_size": {1: 20, 2: 40}}
OTHERS = {
    "sharded": SHARDED,
    "unsplit": MASKED,
    "accumulated": MASKED | {"accumulate": 4},
    "bursting": TRACED | {"model": "bursting", "precision": "mixed_float16", "epochs": 1},
    "too_large": HALF["mixed_float16"] | {"augment": f"{CODE}:too_large", "batch_size": 2},
    "typed": {"model": "typed", "precision": "mixed_bfloat16"},
    "assorted": {"model": "assorted", "epochs": 1, "batch_size": 41, "accumulate": 2},
    "cosine": {"lr_decay": "cosine", "lr_scaling": {"base_batch": 2}, "batch_size": 8},
    "decayed_twice": {"lr_decay": "linear", "callbacks": f"{CODE}:scheduled"},
    "decayed_schedule": {"lr_decay": "linear", "args": {"schedule": True}},
    "unbroken": EVERYTHING | {"checkpoint_every": 4},
}


@pytest.fixture(scope="module")
def runs(dataset, unvalidated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    specs = {name: spec_of(dataset, **keys) for name, keys in (STEP_BY_STEP | HALF | OTHERS).items()}
    for name in [*STEP_BY_STEP, "sharded", "too_large", "assorted", "unbroken"]:
        specs[name]["data"] = unvalidated
    made = {name: Launch.of(folder / name, spec) for name, spec in specs.items()}
    # Of the unbroken run's checkpoints, only that of step 4 lies within two epochs.
    two = made["two"] = Launch.of(folder / "two", specs["unbroken"] | {"epochs": 2}, earlier=[made["unbroken"].work])
    made["resumed"] = Launch.of(folder / "resumed", specs["unbroken"], earlier=[two.work])
    for name in HALF:
        predict = {"model": str(made[name].out), "data": dataset, "split": "val"}
        made[f"predict_{name}"] = Launch.of(folder / f"predict_{name}", predict, "predict")
    log = run_together(2, made.values())
    return SimpleNamespace(**made, specs=specs, log=log)


@pytest.mark.parametrize("name", STEP_BY_STEP)
def test_each_step_follows_the_formulas(runs, name):
    expected = by_formula(runs.specs[name], halvings=(0, 0, name == "plateau"))
    for line, (trace, rate) in zip(getattr(runs, name).history(), expected, strict=True):
        np.testing.assert_allclose(line["trace"], trace, rtol=0, atol=1e-6)
        assert line["learning_rate"] == pytest.approx(rate, rel=1e-5)


def test_the_rate_decays_by_epochs(runs):
    assert [line["learning_rate"] for line in runs.cosine.history()] == pytest.approx([0.04, 0.03, 0.01])
    assert "lr_decay needs an optimizer with one learning rate that is a number" in runs.decayed_schedule.outcome
    assert "LearningRateScheduler, which would undo lr_decay" in runs.decayed_twice.outcome


def test_a_growing_batch_shows_in_the_records(runs):
    lines = runs.linear_growing.history()
    assert [(line["batch_size"], line["steps"]) for line in lines] == [(8, 6), (10, 5), (41, 1)]
    assert lines[-1]["learning_rate"] == pytest.approx(4 * 0.01 * 0.5 ** (11 / 8))
    progress = runs.linear_growing.progress
    assert progress["done"] == progress["total"] == 12


def test_larc_on_slices_uses_the_norms_of_whole_tensors(runs):
    spec = runs.specs["sharded"]
    assert runs.log.count("each rank updates its own slice") == 1
    trace, rate = by_formula(spec)[-1]
    assert np.abs(trace - by_formula(spec | {"larc": False})[-1][0]).max() > 0.01
    np.testing.assert_allclose(flat_weights(runs.sharded), trace[-1], rtol=0, atol=1e-6)
    assert runs.sharded.history()[-1]["learning_rate"] == pytest.approx(rate)


def test_larc_bounds_the_step_of_a_sparse_gradient(runs):
    trace = np.array(runs.unsplit.history()[0]["trace"])
    steps = np.linalg.norm(np.diff(trace, axis=0), axis=1)
    assert steps == pytest.approx(0.1 * np.linalg.norm(trace[:-1], axis=1), rel=1e-5)


def test_accumulate_equals_the_unsplit_batch(runs):
    (whole,), (split,) = runs.unsplit.history(), runs.accumulated.history()
    np.testing.assert_allclose(split["trace"], whole["trace"], rtol=0, atol=1e-7)
    assert [split["loss"], split["val_loss"]] == pytest.approx([whole["loss"], whole["val_loss"]], rel=1e-6)


def test_statistics_move_once_in_an_accumulated_step(runs, dataset):
    mean = open_dataset(dataset, "train")[:]["x"].mean(axis=0)
    np.testing.assert_allclose(runs.assorted.weights()["layers/batch_normalization/vars/2"], 0.5 * mean, atol=1e-6)


def test_an_overflow_on_one_rank_skips_the_step_on_all(runs):
    """The trace is rank 0's, and the overflows are rank 1's: of a gradient in step 2, and of the loss in step 4."""
    (line,) = runs.bursting.history()
    assert np.diff(line["trace"], axis=0).any(axis=1).tolist() == [False, True, False, True, True]
    assert line["scales"] == [64, 32, 32, 16, 16, 16] and line["loss_scale"] == 16
    assert all(0 < line[name] < 10 for name in ("loss", "mae", "val_loss"))
    assert all(np.isfinite(array).all() for array in runs.bursting.weights().values())


def test_lasting_overflows_and_a_precision_without_effect_are_errors(runs):
    assert "the loss is nan in step 16 of epoch 1" in runs.too_large.outcome
    assert "no layer of" in runs.typed.outcome and "took mixed_bfloat16" in runs.typed.outcome


@pytest.fixture(scope="module")
def plain_keras(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    specs = {name: runs.specs[name] | {"args": {"policy": name}} for name in HALF}
    specs = {name: spec | {"saved": str(getattr(runs, name).out / "model.keras")} for name, spec in specs.items()}
    (folder / "specs").write_text(json.dumps(specs))
    command = [sys.executable, HERE / "fit_reference.py", folder / "specs", folder]
    result = subprocess.run(command, env=environment(1), capture_output=True, text=True, timeout=540)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize(("name", "tolerance"), [("mixed_float16", 1e-3), ("mixed_bfloat16", 8e-3)])
def test_mixed_precision_equals_plain_keras(runs, plain_keras, dataset, name, tolerance):
    """The tolerance is the type's resolution, to which each rank rounds its own gradient."""
    launch = getattr(runs, name)
    assert largest_difference(launch.weights(), read_weights(plain_keras / f"{name}.weights.h5")) <= tolerance
    loaded = np.load(plain_keras / f"{name}.npz")
    assert loaded["policy"] == name
    with h5py.File(getattr(runs, f"predict_{name}").out / "predictions.h5") as file:
        predicted = file["y"][:]
    assert predicted.dtype == np.float32
    np.testing.assert_allclose(predicted, loaded["predicted"], rtol=0, atol=tolerance)
    error = np.mean(np.square(predicted - open_dataset(dataset, "val")[:]["y"]))
    assert error == pytest.approx(launch.history()[-1]["val_loss"], rel=tolerance)


def test_all_of_it_resumes_bit_for_bit(runs):
    assert "resuming after step 1 of epoch 2" in runs.log and "resuming after epoch 2" in runs.log
    assert largest_difference(runs.resumed.weights(), runs.unbroken.weights()) == 0
    assert runs.resumed.history() == runs.unbroken.history()


def test_times_add_up_and_operations_are_counted(runs):
    for line in runs.resumed.history(timing=True):
        parts = [line[f"{kind}_seconds"] for kind in ("data", "compute", "communication", "waiting")]
        assert min(parts) >= 0 and line["compute_seconds"] > 0 and line["communication_seconds"] > 0
        assert sum(parts) == pytest.approx(41 / line["samples_per_second"], rel=1e-3, abs=3e-4)
    (line,) = runs.assorted.history(timing=True)
    assert line["flop_per_second"] / line["samples_per_second"] == pytest.approx(3 * 1696, rel=1e-3)
    assert "flop_per_second" not in runs.unsplit.history(timing=True)[0]
