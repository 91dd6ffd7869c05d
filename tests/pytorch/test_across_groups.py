"""Three groups of 2, 1 and 1 ranks with real servers. In lockstep, batches of 4 make rounds of 12."""

import pytest

from hpcdl.train.task import EXIT_STOPPED
from tests.pytorch import plain
from tests.pytorch.cases import SGD, assert_like_plain, cases
from tests.pytorch.plain import own_step, spec_for
from tests.rollout.series import across_groups, assert_groups_roll_out
from tests.train.cluster_launches import cluster_launch, run_clusters

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pytorch_groups")]

LOCKSTEP = {"strategy": "hybrid", "max_staleness": 0, "servers": 2, "batch_size": 4}
LIKE_PLAIN = (
    "adam",
    "wide",
    "clipped",
    "odd",
    "larc",
    "sparse_rows",
    "schedule_epoch",
    "schedule_step",
    "schedule_plateau",
)


def lockstep_cases(dataset):
    known = cases(dataset)
    spec = known["sparse"][0]
    known["sparse_rows"] = (
        {key: value for key, value in spec.items() if key != "augment"},
        {"loss_of": lambda model, batch: plain.functional.cross_entropy(model(batch["tokens"]), batch["tags"])},
    )
    local = {"strategy": "local_sgd", "period": 1}
    found = {name: (known[name][0] | LOCKSTEP, known[name][1]) for name in LIKE_PLAIN}
    return found | {"local_sgd": (spec_for(dataset, "mlp", optimizer=SGD | {"momentum": 0}, **LOCKSTEP | local), {})}


@pytest.fixture(scope="module")
def trained(dataset, series, tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    specs = {name: spec for name, (spec, _) in lockstep_cases(dataset).items()}
    noisy = {"args": {"schedule": "epoch", "dropout": 0.3, "width": 700}, "shuffle": True, "lr_decay": "linear"}
    specs |= dict.fromkeys(("stopped", "resumed", "unbroken"), own_step(dataset, "Scheduled", **LOCKSTEP | noisy))
    apart = {"batch_size": 4, "epochs": 6, "optimizer": SGD | {"lr": 0.01}}
    specs |= {name: spec_for(dataset, "mlp", strategy=name, **apart) for name in ("downpour", "hybrid", "easgd")}
    specs["counted"] = spec_for(dataset, "normalized", strategy="downpour", **apart)
    specs["decayed"] = own_step(dataset, "Scheduled", args={"schedule": "epoch"}, strategy="easgd", lr_decay="linear")
    specs["compressed"] = specs["adam"] | {"gradient_compression": "bfloat16"}
    specs["float16"] = specs["adam"] | {"precision": "mixed_float16"}
    specs |= across_groups("torch", series)
    works = {"resumed": folder / "stopped" / "work"}
    launches = {name: cluster_launch(folder / name, spec, [2, 1, 1], works.get(name)) for name, spec in specs.items()}
    launches["stopped"].stop()
    return launches | {"log": run_clusters(list(launches.values()), folder / "log")}


@pytest.mark.parametrize("name", lockstep_cases(""))
def test_lockstep_equals_the_plain_loop_with_three_times_the_batch(trained, dataset, name):
    spec, options = lockstep_cases(dataset)[name]
    assert_like_plain(trained[name], spec | {"batch_size": 12}, options)


def test_lockstep_goes_on_bit_for_bit_with_dropout_and_schedules(trained):
    assert [trained[name].outcome for name in ("stopped", "resumed")] == [EXIT_STOPPED, 0]
    assert "resuming after step" in trained["log"]
    assert plain.difference(*(plain.weights(trained[name].out) for name in ("resumed", "unbroken"))) == 0


@pytest.mark.parametrize("name", ["downpour", "hybrid", "easgd"])
def test_groups_that_train_apart_learn(trained, name):
    lines = trained[name].history()
    assert lines[-1]["val_loss"] < lines[0]["val_loss"] and sum(lines[-1]["group_samples"]) == 41


def test_every_strategy_trains_on_rollouts(trained):
    assert_groups_roll_out(trained)


def test_every_batch_is_counted_in_a_buffer_on_the_servers(trained):
    assert plain.weights(trained["counted"].out)["0.num_batches_tracked"] == 6 * 11


def test_a_scheduler_and_lr_decay_multiply(trained):
    for name in ("decayed", "unbroken"):
        rates = [line["learning_rate"] for line in trained[name].history()]
        assert rates == pytest.approx([0.01, 0.005 * 2 / 3, 0.0025 / 3])


def test_only_hybrid_out_of_lockstep_corrects_the_momentum(trained):
    (line,) = [line for line in trained["log"].splitlines() if "in place of" in line]
    assert "for 3 groups, the momentum is 0.233 in place of 0.9" in line


@pytest.mark.parametrize("name", ["compressed", "float16"])
def test_narrow_gradients_differ_by_their_rounding(trained, name):
    assert 1e-7 < plain.difference(*(plain.weights(trained[key].out) for key in (name, "adam"))) < 0.03
