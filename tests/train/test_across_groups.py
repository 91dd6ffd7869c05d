"""Three groups of 2, 1 and 1 ranks, with real servers and relays. One start of them does all the trainings.

41 samples in batches of 4 make rounds of 12 in lockstep. In the last, one group has 4 samples, one has 1 and one none.
"""

import re

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.train.task import EXIT_STOPPED
from tests.train.cluster_launches import cluster_launch, run_clusters
from tests.train.launches import HERE, largest_difference, plain_fits

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_across_groups")]

SIZES = [2, 1, 1]
CASES, CODE = HERE / "cases.py", HERE / "group_code.py"
LOCKSTEP = {"strategy": "downpour", "max_staleness": 0}
SPREAD = {"servers": 2, "relays": 2}
CALLBACKS = {"callbacks": f"{CASES}:epoch_callbacks", "epochs": 5}

LIKE_FIT = {
    "sgd": ("sgd", LOCKSTEP),
    "hybrid": ("wide_momentum", LOCKSTEP | {"strategy": "hybrid"}),
    "hybrid_servers": ("wide_momentum", LOCKSTEP | {"strategy": "hybrid", "servers": 2}),
    "hybrid_relays": ("wide_momentum", LOCKSTEP | {"strategy": "hybrid"} | SPREAD),
    "nadam_schedule": ("wide_nadam", LOCKSTEP | {"servers": 2, "relays": 1, "xla": True}),
    "constraint": ("nadam_constraint", LOCKSTEP | SPREAD),
    "lamb": ("lamb", LOCKSTEP | SPREAD),
    "adafactor": ("adafactor", LOCKSTEP | SPREAD),
    "global_clipnorm": ("adam_global_clipnorm", LOCKSTEP | SPREAD),
    "ema": ("rmsprop_ema", LOCKSTEP),
    "loss_scale": ("dynamic_loss_scale", LOCKSTEP),
    "frozen_base": ("frozen_base", {"strategy": "local_sgd", "period": 1} | SPREAD),
    "callbacks": ("callbacks", LOCKSTEP | SPREAD | CALLBACKS),
    "local_sgd": ("sgd", {"strategy": "local_sgd", "period": 1}),
    "local_sgd_relays": ("sgd", {"strategy": "local_sgd", "period": 1} | SPREAD),
}
RESUMED = LOCKSTEP | SPREAD | {"model": f"{CASES}:build", "args": {"case": "wide_nadam"}, "shuffle": True}
RESUMED |= {"callbacks": f"{CODE}:signalling"}
QUADRATIC = {"model": f"{CODE}:quadratic"}
EASGD = QUADRATIC | {"strategy": "easgd", "max_staleness": 0, "period": 2, "elasticity": 0.6}
SLOW = QUADRATIC | {"augment": f"{CODE}:slow_in_last_group", "batch_size": 1, "epochs": 1, "args": {"rate": 0.05}}
SLOW |= {"checkpoint_every": 1000}  # at a checkpoint the groups meet, and their leads start from nothing
OTHERS = {
    "stopped": RESUMED,
    "resumed": RESUMED,
    "unbroken": RESUMED | {"checkpoint_every": 4},
    "easgd": EASGD,
    "easgd_relays": EASGD | SPREAD,
    "unbounded": SLOW | {"strategy": "downpour"},
    "bounded": SLOW | {"strategy": "downpour", "max_staleness": 2, "relays": 2},
    "bounded_easgd": SLOW | {"strategy": "easgd", "max_staleness": 1, "period": 1},
    "bounded_local_sgd": SLOW | {"strategy": "local_sgd", "max_staleness": 1, "period": 2},
    "moving_mean": {"model": f"{CODE}:constant_batch_norm", "strategy": "downpour", "servers": 2},
    "batch_norm": {"model": f"{CODE}:batch_norm", "strategy": "local_sgd", "period": 1, "epochs": 1},
    "replaced": QUADRATIC | {"strategy": "hybrid", "callbacks": f"{CODE}:replacing", "args": {"momentum": 0.0}},
    "replaced_easgd": QUADRATIC | {"strategy": "easgd", "callbacks": f"{CODE}:replacing"},
    "halted": QUADRATIC | {"strategy": "local_sgd", "period": 1, "callbacks": f"{CODE}:halting"},
    "lag": QUADRATIC | LOCKSTEP | {"gradient_lag": True, "args": {"pull": 0.0}, "epochs": 1},
    "compressed": LOCKSTEP | {"model": f"{CASES}:build", "args": {"case": "sgd"}, "gradient_compression": "bfloat16"},
    "summed": LOCKSTEP | {"model": f"{CASES}:build", "args": {"case": "sum_regularized"}, "epochs": 1},
    "momentum": QUADRATIC | {"strategy": "hybrid", "args": {"rate": 0.01, "momentum": 0.9}},
}


def spec_of(dataset, keys):
    common = {"data": dataset, "inputs": "x", "targets": "y", "seed": 7, "xla": False, "shuffle": False}
    return common | {"epochs": 2, "batch_size": 4} | keys


def fit_spec(dataset, case, keys):
    return spec_of(dataset, {"model": f"{CASES}:build", "args": {"case": case}} | keys)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("across")


@pytest.fixture(scope="module")
def trained(dataset, folder):
    specs = {name: fit_spec(dataset, *entry) for name, entry in LIKE_FIT.items()}
    specs |= {name: spec_of(dataset, keys) for name, keys in OTHERS.items()}
    works = {"resumed": folder / "stopped" / "work"}
    launches = {name: cluster_launch(folder / name, spec, SIZES, works.get(name)) for name, spec in specs.items()}
    run_clusters(list(launches.values()), folder / "log", RECORD_FOLDER=str(folder))
    return launches


@pytest.fixture(scope="module")
def reference(dataset, tmp_path_factory):
    specs = {case: fit_spec(dataset, case, keys) | {"batch_size": 12} for case, keys in LIKE_FIT.values()}
    with plain_fits(specs, tmp_path_factory.mktemp("reference")) as of:
        yield of


def weights_of(launch):
    return [array for name, array in launch.weights().items() if not name.startswith("optimizer")]


def batches(dataset, field):
    values = open_dataset(dataset, "train")[:][field].astype(float)
    return [values[start : start + 4] for start in range(0, 41, 4)]


@pytest.mark.parametrize("name", LIKE_FIT)
def test_lockstep_equals_fit_with_three_times_the_batch(reference, trained, name):
    launch, (weights, history) = trained[name], reference(LIKE_FIT[name][0])
    tolerance = 5e-4 if name == "loss_scale" else 1e-5  # float16 rounds each rank's gradient to 11 bits
    assert launch.outcome == 0
    assert largest_difference(launch.weights(), weights) <= tolerance
    lines = launch.history()
    for metric, values in history.items():
        assert [line[metric] for line in lines] == pytest.approx(values, rel=tolerance, abs=tolerance), metric
    for line in lines:
        assert (line["staleness_mean"], line["staleness_max"], line["group_samples"]) == (0, 0, [16, 13, 12])


def test_servers_change_no_bit_and_relays_only_the_rounding(trained):
    assert largest_difference(trained["hybrid"].weights(), trained["hybrid_servers"].weights()) == 0
    assert largest_difference(trained["hybrid"].weights(), trained["hybrid_relays"].weights()) <= 1e-6


def test_an_optimizer_that_cannot_be_divided_says_so(trained):
    assert "one server" in trained["global_clipnorm"].record("out/results.json")["warnings"][0]
    assert "warnings" not in trained["lamb"].record("out/results.json")


def test_a_loss_for_which_lockstep_is_not_exact_says_so(trained):
    assert "3 times the batch" in trained["summed"].record("out/results.json")["warnings"][0]
    assert "warnings" not in trained["sgd"].record("out/results.json")


def test_lockstep_resumes_bit_for_bit_within_an_epoch(trained, folder):
    assert [trained[name].outcome for name in ("stopped", "resumed")] == [EXIT_STOPPED, 0]
    # The signal comes in the second round, and the third is finished if another group has begun it.
    (step,) = re.findall(
        r"stopped as asked, with a checkpoint after step ([69]) of epoch 1", (folder / "log").read_text()
    )
    assert f"resuming after step {step} of epoch 1" in (folder / "log").read_text()
    assert largest_difference(trained["resumed"].weights(), trained["unbroken"].weights()) == 0
    for line, expected in zip(trained["resumed"].history(), trained["unbroken"].history(), strict=True):
        assert line.pop("group_samples") == expected.pop("group_samples")
        assert line == pytest.approx(expected, rel=1e-6)
    assert trained["unbroken"].record("progress.json")["saved"] >= 5


@pytest.mark.parametrize("name", ["easgd", "easgd_relays"])
def test_easgd_follows_its_rule_on_a_quadratic(trained, dataset, name):
    targets, alpha = [batch.mean(axis=0) for batch in batches(dataset, "y")], 0.6 / 3
    centre, own = np.ones(2), np.ones((3, 2))
    for first in (0, 6, 0, 6):
        for step in range(first, min(first + 6, 11)):
            own[step % 3] -= 0.5 * (own[step % 3] - targets[step])
        difference = alpha * (own - centre)
        own, centre = own - difference, centre + difference.sum(axis=0)
    assert weights_of(trained[name])[0] == pytest.approx(centre, abs=1e-6)
    held_out = open_dataset(dataset, "val")[:]["y"]
    assert trained[name].history()[-1]["val_loss"] == pytest.approx(
        np.square(centre - held_out).sum(1).mean() / 2, 1e-5
    )


@pytest.mark.parametrize(
    ("name", "bound", "period"), [("bounded", 2, 1), ("bounded_easgd", 1, 1), ("bounded_local_sgd", 1, 2)]
)
def test_no_group_gets_further_ahead_than_the_bound(trained, name, bound, period):
    (line,) = trained[name].history()
    samples = line["group_samples"]
    assert line["staleness_max"] == bound
    assert sum(samples) == 41 and max(samples) - min(samples) <= (bound + 2) * period - 1
    assert line["staleness_mean"] > 0


def test_without_a_bound_the_quick_groups_do_the_slow_ones_work(trained):
    (line,) = trained["unbounded"].history()
    assert sum(line["group_samples"]) == 41
    assert line["staleness_max"] > 2 and line["group_samples"][2] < 41 / 4
    assert trained["unbounded"].weights()["optimizer/vars/0"] == 41


def test_every_batch_reaches_the_moving_mean_although_groups_push_out_of_step(trained):
    mean = trained["moving_mean"].weights()["layers/batch_normalization/vars/2"]
    assert mean == pytest.approx(np.full(5, 1 - 0.9**22), abs=1e-5)


def test_local_sgd_averages_the_statistics(trained, dataset):
    inputs, mean = batches(dataset, "x"), np.zeros(5)
    for first in range(0, 11, 3):
        mean = (mean + np.concatenate(inputs[first : first + 3]).mean(axis=0)) / 2
    assert trained["batch_norm"].weights()["layers/batch_normalization/vars/2"] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("name", ["replaced", "replaced_easgd"])
def test_weights_and_rate_that_a_callback_sets_reach_servers_and_groups(trained, dataset, name):
    assert weights_of(trained[name])[0].tolist() == [7, -7]
    targets = np.concatenate(batches(dataset, "y"))
    assert trained[name].history()[1]["loss"] == pytest.approx(np.square([7, -7] - targets).sum(1).mean() / 2, 1e-5)


def test_a_rate_set_between_batches_reaches_the_other_groups_a_round_later(trained, dataset):
    steps = [0.5 * (batch.mean(axis=0) - 1) for batch in batches(dataset, "y")[1:3]]
    assert weights_of(trained["halted"])[0] == pytest.approx(1 + sum(steps) / 3, abs=1e-6)


def test_a_lagging_gradient_is_pushed_a_round_late(trained):
    assert weights_of(trained["lag"])[0] == pytest.approx([-0.25, -0.25], abs=1e-6)


def test_compressed_pushes_differ_by_their_rounding(trained):
    assert 1e-6 < largest_difference(trained["compressed"].weights(), trained["sgd"].weights()) < 2e-3


def test_only_hybrid_out_of_lockstep_corrects_the_momentum(trained, folder):
    corrections = [line for line in (folder / "log").read_text().splitlines() if "in place of" in line]
    assert len(corrections) == 1 and "for 3 groups, the momentum is" in corrections[0]
