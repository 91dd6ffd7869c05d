import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from hpcdl.control.key import Key
from hpcdl.spec.train import TrainSpec
from hpcdl.train.task import Task, rank_environment

BASE = {"data": "d", "model": "m.py:build", "inputs": "x"}


@pytest.mark.parametrize(("written", "meant"), [("auto", "auto"), (50, 50), ("2m", 120.0)])
def test_checkpoint_every_keeps_steps_and_times_apart(written, meant):
    spec = TrainSpec.model_validate(BASE | {"checkpoint_every": written})
    again = TrainSpec.model_validate(spec.dump()).checkpoint_every
    assert (again, type(again)) == (meant, type(meant))


@pytest.mark.parametrize(
    "keys",
    [
        {"checkpoint_every": 0},
        {"checkpoint_every": True},
        {"checkpoint_every": 1.5},
        {"xla": 1},
        {"xla": "yes"},
        {"inputs": []},
        {"targets": {"a": 3}},
        {"batch_size": 0},
        {"batch_size": True},
        {"batch_size": {}},
        {"batch_size": {2: 8}},
        {"batch_size": {1: 8, "1": 16}},
        {"batch_size": {1: 8, "later": 16}},
        {"batch_size": {1: 8, 3: 0}},
        {"accumulate": 0},
        {"precision": "float16"},
        {"seed": -1},
        {"model": "m.py"},
    ],
    ids=str,
)
def test_mistakes(keys):
    with pytest.raises(ValidationError) as caught:
        TrainSpec.model_validate(BASE | keys)
    assert [error["loc"] for error in caught.value.errors()] == [tuple(keys)]


@pytest.mark.parametrize("sizes", [{5: 64, 1: 8}, {0: 8, 4: 64}])
def test_the_keys_for_large_batches_survive_a_dump(sizes):
    keys = {"batch_size": sizes, "larc": {}, "lr_scaling": {"base_batch": 4}}
    spec = TrainSpec.model_validate(BASE | keys)
    assert list(spec.batch_sizes.items()) == [(1, 8), (5, 64)] and spec.larc
    assert TrainSpec.model_validate(json.loads(json.dumps(spec.dump()))) == spec


def test_task_round_trip(tmp_path):
    task = Task(
        "train", BASE, tmp_path / "out", tmp_path / "work", (tmp_path / "old",), stop=Key("control.json") / "stop"
    )
    task.write(tmp_path / "task.json")
    assert Task.read(tmp_path / "task.json") == task


def test_ranks_yield_only_when_they_outnumber_cores():
    assert "MPIR_CVAR_ENABLE_HEAVY_YIELD" in rank_environment(3, 2)
    assert "MPIR_CVAR_ENABLE_HEAVY_YIELD" not in rank_environment(2, 2)


def test_the_supervisors_imports_are_light():
    program = "import sys, hpcdl.train.task, hpcdl.spec.train; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"precision": "mixed_float16", "gradient_lag": True}, "gradient_lag would make the loss scale"),
        ({"rollout": {1: 1, 3: 2}, "partitions": 2}, "partitions cannot be combined with rollout"),
        ({"rollout": {3: 2}}, "the first epoch has no length"),
        ({"servers": 2}, "strategy sync has no servers"),
        ({"strategy": "sync", "max_staleness": 0}, "strategy sync has no max_staleness"),
        ({"strategy": "hybrid", "period": 2}, "strategy hybrid has no period; it is for easgd, local_sgd"),
        ({"strategy": "local_sgd", "elasticity": 0.9}, "strategy local_sgd has no elasticity"),
        ({"strategy": "easgd", "elasticity": 1.5}, "less than 1"),
        ({"strategy": "downpour", "groups": 2, "relays": 3}, "3 relays are more than the 2 groups"),
    ],
    ids=str,
)
def test_options_that_do_not_fit_the_strategy(keys, words):
    with pytest.raises(ValidationError, match=words) as caught:
        TrainSpec.model_validate(BASE | keys)
    assert [error["loc"] for error in caught.value.errors()] == [(list(keys)[-1],)]
