"""One to four real ranks against a plain loop. One start of each number of ranks does all the trainings."""

import numpy as np
import pytest
import torch

from hpcdl import open_dataset
from hpcdl.train.task import EXIT_STOPPED
from tests.pytorch import models, plain
from tests.pytorch.cases import assert_like_plain, cases
from tests.pytorch.plain import CODE, own_step, spec_for
from tests.train.launches import Launch, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pytorch_equal")]

RANKS = (1, 2, 3, 4)
TWO_THREADS = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
"""With these the ranks sum in DistributedDataParallel, and with one thread after the backward pass."""


def others(dataset):
    noisy = {"args": {"schedule": "step", "dropout": 0.3}, "shuffle": True, "augment": f"{CODE}:jitter"}
    return {
        "dropout": spec_for(dataset, "mlp", args={"dropout": 0.3}),
        "statistics": spec_for(dataset, "normalized", epochs=1, batch_size=8, accumulate=2),
        "bfloat16": spec_for(dataset, "mlp", precision="mixed_bfloat16"),
        "float16": spec_for(dataset, "normalized", precision="mixed_float16", batch_size=16, loss=f"{CODE}:quartic"),
        "noisy": own_step(dataset, "Scheduled", **noisy),
        "noisy_lag": own_step(dataset, "Scheduled", gradient_lag=True, **noisy),
    }


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    """By ranks and name. `stopped` ends after a step, and `resumed` goes on from it; `moved` does with a rank more."""
    folder, made = tmp_path_factory.mktemp("equal"), {}
    specs = {name: spec for name, (spec, _) in cases(dataset).items()} | others(dataset)
    for ranks in RANKS:
        own = {name: Launch.of(folder / f"{name}-{ranks}", spec) for name, spec in specs.items()}
        for name in ("noisy", "noisy_lag", "float16", "schedule_step"):
            own[f"{name}_stopped"] = stopped = Launch.of(folder / f"{name}-stopped-{ranks}", specs[name])
            stopped.stop()
            own[f"{name}_resumed"] = Launch.of(folder / f"{name}-resumed-{ranks}", specs[name], earlier=[stopped.work])
        if ranks > 1:
            earlier = [made[ranks - 1, "schedule_step_stopped"].work]
            own["moved"] = Launch.of(folder / f"moved-{ranks}", specs["schedule_step"], earlier=earlier)
        made[ranks, "log"] = run_together(ranks, own.values(), **TWO_THREADS if ranks == 3 else {})
        made |= {(ranks, name): launch for name, launch in own.items()}
    return made


@pytest.mark.parametrize("name", cases(""))
def test_any_number_of_ranks_equals_the_plain_loop(trained, dataset, name):
    for ranks in RANKS:
        assert_like_plain(trained[ranks, name], *cases(dataset)[name])


def test_one_rank_draws_the_dropout_of_the_plain_loop_and_more_ranks_draw_their_own(trained, dataset):
    assert_like_plain(trained[1, "dropout"], others(dataset)["dropout"], {})
    assert plain.difference(*(plain.weights(trained[ranks, "dropout"].out) for ranks in (1, 2))) > 1e-3


@pytest.mark.parametrize("name", ["noisy", "noisy_lag", "float16"])
def test_a_stopped_training_goes_on_bit_for_bit(trained, name):
    for ranks in RANKS:
        stopped, resumed, unbroken = (trained[ranks, key] for key in (f"{name}_stopped", f"{name}_resumed", name))
        assert (stopped.outcome, resumed.outcome) == (EXIT_STOPPED, 0)
        assert f"resuming after step 1 of epoch 1, from {stopped.work}" in trained[ranks, "log"]
        assert plain.difference(plain.weights(resumed.out), plain.weights(unbroken.out)) == 0
        assert resumed.history() == unbroken.history()


def test_it_goes_on_with_another_number_of_ranks(trained, dataset):
    for ranks in RANKS[1:]:
        assert f"from {trained[ranks - 1, 'schedule_step_stopped'].work}" in trained[ranks, "log"]
        assert_like_plain(trained[ranks, "moved"], *cases(dataset)["schedule_step"])


def test_a_running_mean_moves_once_in_a_step_by_the_whole_batch(trained, dataset):
    inputs, mean = open_dataset(dataset)[:]["x"], np.zeros(5)
    for start in range(0, 41, 8):
        mean = (mean + inputs[start : start + 8].mean(axis=0)) / 2
    for ranks in RANKS:
        weights = plain.weights(trained[ranks, "statistics"].out)
        assert weights["0.running_mean"].numpy() == pytest.approx(mean, abs=1e-6)
        assert weights["0.num_batches_tracked"] == 6


def test_metrics_are_those_of_the_whole_split(trained, dataset):
    held_out = {name: torch.tensor(array) for name, array in open_dataset(dataset, "val")[:].items()}
    for ranks in RANKS:
        regressor, classifier = models.mlp(), models.mlp(outputs=1)
        regressor.load_state_dict(plain.weights(trained[ranks, "adam"].out))
        classifier.load_state_dict(plain.weights(trained[ranks, "binary"].out))
        errors = (regressor(held_out["x"]) - held_out["y"]).abs().detach()
        expected = {"val_mae": errors.mean(), "val_rmse": errors.square().mean().sqrt()}
        expected["val_largest_error"] = errors.amax(1).mean()
        results = trained[ranks, "adam"].record("out/results.json")
        assert {name: results[name] for name in expected} == pytest.approx(
            {n: v.item() for n, v in expected.items()}, rel=1e-5
        )
        assert (results["device"], results["learning_rate"], "warnings" in results) == ("cpu", 0.01, False)
        assert results["flop_per_second"] == pytest.approx(results["samples_per_second"] * 3 * 2 * (40 + 16), rel=0.01)
        right = ((classifier(held_out["x"]) > 0) == held_out["flag"]).float().mean()
        assert trained[ranks, "binary"].history()[-1]["val_accuracy"] == pytest.approx(right.item())
        line = trained[ranks, "named"].history()[-1]
        assert line["val_loss"] == pytest.approx(line["val_values_loss"] + 0.3 * line["val_kinds_loss"])


def test_mixed_precision_rounds_the_steps_and_keeps_the_weights_in_32_bits(trained):
    for ranks in RANKS:
        narrow, wide = (plain.weights(trained[ranks, name].out) for name in ("bfloat16", "adam"))
        assert 1e-6 < plain.difference(narrow, wide) < 0.02
        assert {tensor.dtype for tensor in narrow.values()} == {torch.float32}
        # Its first steps overflow, so that the scale falls.
        lines = trained[ranks, "float16"].history()
        assert 1 < lines[-1]["loss_scale"] < 2**16 and lines[-1]["loss"] < lines[0]["loss"]


def test_pytorch_has_nothing_to_warn_of(trained):
    assert "find_unused_parameters" not in trained[3, "log"] and "lr_scheduler.step()" not in trained[3, "log"]
