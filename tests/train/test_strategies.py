"""The strategies' rules, on the NumPy learner in three groups of 2, 1 and 1 ranks. One start does all the trainings.

41 samples in batches of 4 make rounds of 12 in lockstep. In the last, one group has 4 samples, one has 1 and one none.
"""

import re

import numpy as np
import pytest

from hpcdl.data.dataset import open_dataset
from hpcdl.train.task import EXIT_STOPPED
from tests.numpy_framework import MEAN, UPDATES
from tests.train.cluster_launches import cluster_launch, run_clusters
from tests.train.launches import HERE, Launch, largest_difference
from tests.training import ON_NUMPY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_strategies")]

SIZES = [2, 1, 1]
CODE, POINT = HERE / "numpy_code.py", "weights/bias0"
LOCKSTEP = {"strategy": "downpour", "max_staleness": 0}
SPREAD = {"servers": 2, "relays": 2}
WIDE = {"model": f"{CODE}:wide"}
RESUMED = LOCKSTEP | SPREAD | WIDE | {"shuffle": True, "callbacks": f"{CODE}:SignalOnce"}
QUADRATIC = {"model": f"{CODE}:Quadratic"}
EASGD = QUADRATIC | {"strategy": "easgd", "max_staleness": 0, "period": 2, "elasticity": 0.6}
SLOW = QUADRATIC | {"augment": f"{CODE}:slow_in_last_group", "batch_size": 1, "epochs": 1, "args": {"rate": 0.05}}
SLOW |= {"checkpoint_every": 1000}  # at a checkpoint the groups meet, and their leads start from nothing
TRAININGS = {
    "downpour": LOCKSTEP | WIDE,
    "hybrid": LOCKSTEP | SPREAD | WIDE | {"strategy": "hybrid"},
    "stopped": RESUMED,
    "resumed": RESUMED,
    "unbroken": RESUMED | {"checkpoint_every": 4},
    "easgd": EASGD,
    "easgd_relays": EASGD | SPREAD,
    "unbounded": SLOW | {"strategy": "downpour"},
    "bounded": SLOW | {"strategy": "downpour", "max_staleness": 2, "relays": 2},
    "bounded_easgd": SLOW | {"strategy": "easgd", "max_staleness": 1, "period": 1},
    "bounded_local_sgd": SLOW | {"strategy": "local_sgd", "max_staleness": 1, "period": 2},
    "moving_mean": {"model": f"{CODE}:mean_of_ones", "augment": f"{CODE}:ones", "strategy": "downpour", "servers": 2},
    "statistics": {"model": f"{CODE}:mean_of_inputs", "strategy": "local_sgd", "period": 1, "epochs": 1},
    "replaced": QUADRATIC | {"strategy": "hybrid", "callbacks": f"{CODE}:Replace"},
    "replaced_easgd": QUADRATIC | {"strategy": "easgd", "callbacks": f"{CODE}:Replace"},
    "compressed": LOCKSTEP | WIDE | {"gradient_compression": "bfloat16"},
}


def spec_of(dataset, keys):
    common = {"data": dataset, "inputs": "x", "targets": "y", "seed": 7, "shuffle": False}
    return common | {"epochs": 2, "batch_size": 4} | keys


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("strategies")


@pytest.fixture(scope="module")
def trained(dataset, folder):
    works = {"resumed": folder / "stopped" / "work"}
    specs = {name: spec_of(dataset, keys) for name, keys in TRAININGS.items()}
    launches = {name: cluster_launch(folder / name, spec, SIZES, works.get(name)) for name, spec in specs.items()}
    run_clusters(list(launches.values()), folder / "log", RECORD_FOLDER=str(folder), **ON_NUMPY)
    return launches


def batches(dataset, field):
    values = open_dataset(dataset, "train")[:][field].astype(float)
    return [values[start : start + 4] for start in range(0, 41, 4)]


def test_lockstep_equals_one_rank_with_three_times_the_batch(trained, dataset, tmp_path):
    alone = Launch.of(tmp_path, spec_of(dataset, WIDE | {"batch_size": 12}))
    result = alone.run(1, **ON_NUMPY)
    assert result.returncode == 0, result.stdout
    for name in ("downpour", "hybrid"):
        assert largest_difference(trained[name].weights(), alone.weights()) <= 1e-5
        for line, expected in zip(trained[name].history(), alone.history(), strict=True):
            for metric in ("loss", "seen", "val_loss", "val_seen"):
                assert line[metric] == pytest.approx(expected[metric], rel=1e-5)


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
    assert trained["unbroken"].progress["saved"] >= 5


@pytest.mark.parametrize("name", ["easgd", "easgd_relays"])
def test_easgd_follows_its_rule_on_a_quadratic(trained, dataset, name):
    targets, alpha = [batch.mean(axis=0) for batch in batches(dataset, "y")], 0.6 / 3
    centre, own = np.ones(2), np.ones((3, 2))
    for first in (0, 6, 0, 6):
        for step in range(first, min(first + 6, 11)):
            own[step % 3] -= 0.5 * (own[step % 3] - targets[step])
        difference = alpha * (own - centre)
        own, centre = own - difference, centre + difference.sum(axis=0)
    assert trained[name].weights()[POINT] == pytest.approx(centre, abs=1e-6)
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
    assert trained["unbounded"].weights()[UPDATES] == 41


def test_every_batch_reaches_the_moving_mean_although_groups_push_out_of_step(trained):
    mean = trained["moving_mean"].weights()[MEAN]
    assert mean == pytest.approx(np.full(5, 1 - 0.9**22), abs=1e-5)


def test_local_sgd_averages_the_statistics(trained, dataset):
    inputs, mean = batches(dataset, "x"), np.zeros(5)
    for first in range(0, 11, 3):
        mean = (mean + np.concatenate(inputs[first : first + 3]).mean(axis=0)) / 2
    assert trained["statistics"].weights()[MEAN] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("name", ["replaced", "replaced_easgd"])
def test_weights_and_rate_that_a_callback_sets_reach_servers_and_groups(trained, dataset, name):
    assert trained[name].weights()[POINT].tolist() == [7, -7]
    targets = np.concatenate(batches(dataset, "y"))
    assert trained[name].history()[1]["loss"] == pytest.approx(np.square([7, -7] - targets).sum(1).mean() / 2, 1e-5)


def test_compressed_pushes_differ_by_their_rounding(trained):
    assert 1e-6 < largest_difference(trained["compressed"].weights(), trained["downpour"].weights()) < 2e-3
