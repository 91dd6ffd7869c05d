"""The keys for large batches, with two groups of one rank and two servers."""

import numpy as np
import pytest

from tests.train.batch_formulas import CODE, by_formula, flat_weights, spec_of
from tests.train.cluster_launches import cluster_launch, run_clusters

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_large_batches_across")]

WARM = {"base_batch": 2, "warmup_epochs": 2.5}
KEYS = {"lr_scaling": WARM, "batch_size": {1: 4, 3: 8}}
WIDE = {"args": {"width": 512, "rate": 0.02, "schedule": True}, "servers": 2, "max_staleness": 0}
LOCKSTEP = {
    "larc": KEYS | WIDE | {"strategy": "hybrid", "accumulate": 2, "larc": {"trust_coefficient": 0.01}},
}
HALF = {"model": "mlp", "precision": "mixed_float16", "larc": {"trust_coefficient": 0.1}} | KEYS
OTHERS = {
    "hybrid": HALF | {"strategy": "hybrid"},
    "local_sgd": HALF | {"strategy": "local_sgd", "period": 2},
    "too_large": HALF | {"strategy": "hybrid", "augment": f"{CODE}:too_large", "epochs": 1, "batch_size": 8},
}


@pytest.fixture(scope="module")
def trained(dataset, unvalidated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large_across")
    specs = {name: spec_of(dataset, **keys) for name, keys in (LOCKSTEP | OTHERS).items()}
    for name in [*LOCKSTEP, "local_sgd"]:
        specs[name]["data"] = unvalidated
    launches = {name: cluster_launch(folder / name, spec, [1, 1]) for name, spec in specs.items()}
    run_clusters(list(launches.values()), folder / "log")
    return launches


@pytest.mark.parametrize("name", LOCKSTEP)
def test_lockstep_follows_the_formulas_for_the_batch_of_all_groups(trained, dataset, name):
    expected = by_formula(spec_of(dataset, **LOCKSTEP[name]), groups=2)
    np.testing.assert_allclose(flat_weights(trained[name]), expected[-1][0][-1], rtol=0, atol=1e-6)
    lines = trained[name].history()
    assert [line["learning_rate"] for line in lines] == pytest.approx([rate for _, rate in expected], rel=1e-5)
    assert [line["batch_size"] for line in lines] == [4, 4, 8]


@pytest.mark.parametrize("name", ["hybrid", "local_sgd"])
def test_other_groups_scale_by_their_own_batch_and_learn_in_float16(trained, name):
    first, second, last = trained[name].history(timing=True)
    assert 0.05 < first["learning_rate"] < second["learning_rate"] < last["learning_rate"] == pytest.approx(0.1)
    assert last["loss"] < 0.7 * first["loss"] and last["loss_scale"] >= 2**12
    assert min(last[f"{kind}_seconds"] for kind in ("compute", "communication", "waiting")) > 0


def test_a_server_skips_each_push_that_overflowed(trained):
    (line,) = trained["too_large"].history()
    assert line["loss_scale"] == 2**15 / 2**6 and line["loss"] is None and 0 < line["val_loss"] < 10
