"""Keras on three groups of 2, 1 and 1 ranks, with real servers and relays. One start of them does all the trainings.

41 samples in batches of 4 make rounds of 12 in lockstep. In the last, one group has 4 samples, one has 1 and one none.
"""

import pytest

from hpcdl.data.dataset import open_dataset
from tests.rollout.series import across_groups, assert_groups_roll_out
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
QUADRATIC = {"model": f"{CODE}:quadratic"}
OTHERS = {
    "halted": QUADRATIC | {"strategy": "local_sgd", "period": 1, "callbacks": f"{CODE}:halting"},
    "lag": QUADRATIC | LOCKSTEP | {"gradient_lag": True, "args": {"pull": 0.0}, "epochs": 1},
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
def trained(dataset, series, folder):
    specs = {name: fit_spec(dataset, *entry) for name, entry in LIKE_FIT.items()}
    specs |= {name: spec_of(dataset, keys) for name, keys in OTHERS.items()} | across_groups("keras", series)
    launches = {name: cluster_launch(folder / name, spec, SIZES) for name, spec in specs.items()}
    run_clusters(list(launches.values()), folder / "log")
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


def test_a_rate_set_between_batches_reaches_the_other_groups_a_round_later(trained, dataset):
    steps = [0.5 * (batch.mean(axis=0) - 1) for batch in batches(dataset, "y")[1:3]]
    assert weights_of(trained["halted"])[0] == pytest.approx(1 + sum(steps) / 3, abs=1e-6)


def test_a_lagging_gradient_is_pushed_a_round_late(trained):
    assert weights_of(trained["lag"])[0] == pytest.approx([-0.25, -0.25], abs=1e-6)


def test_only_hybrid_out_of_lockstep_corrects_the_momentum(trained, folder):
    corrections = [line for line in (folder / "log").read_text().splitlines() if "in place of" in line]
    assert len(corrections) == 1 and "for 3 groups, the momentum is" in corrections[0]


def test_every_strategy_trains_on_rollouts(trained):
    assert_groups_roll_out(trained)
