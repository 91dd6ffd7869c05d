"""What is refused before a search runs."""

import json

import pytest

from hpcdl.spec.search import SearchSpec
from tests.search.searches import write_search

TRAIN = "data: $(steps.dataset.out), model: 'model.py:build', inputs: x, targets: y, epochs: 9"
RATE = "space: {args.rate: {log: [1e-3, 1]}}"
MISTAKES = [
    ("space: {batch_sise: {choice: [8]}}", "space.batch_sise: unknown key; did you mean 'batch_size'?"),
    ("space: {args.rat: {log: [1e-3, 1]}}", "space.args.rat: model.py:build takes no 'rat'; did you mean 'rate'?"),
    ("space: {batch_size: {log: [8, 64]}}", "space.batch_size: this key takes whole numbers, so use int or choice"),
    ("space: {epochs: {int: [0, 4]}}", "space.epochs: should be greater than or equal to 1"),
    ("space: {strategy: {choice: [sync, easdg]}}", "space.strategy: 'easdg' is not a choice; did you mean 'easgd'?"),
    ("space: {strategy: {choice: [easgd, sync]}, period: {int: [1, 4]}}", "space.period: strategy sync has no period"),
    ("space: {model: {choice: ['model.py:build', 'model.py:biuld']}}", "space.model: model.py has no function 'biuld'"),
    ("space: {targets: {choice: [y, z]}}", "space.targets: the dataset has no field 'z'"),
    ("space: {init: {choice: [gone.keras]}}", "space.init: there is no "),
    ("space: {inputs.x.y: {choice: [1]}}", "train.inputs: expected a mapping, as the space has inputs.x.y"),
    ("space: {args.rate: {log: [-4, -1]}}", "space.args.rate: log takes the bounds themselves"),
    ("space: {args.rate: {uniform: [1, 0]}}", "space.args.rate: uniform is [LOW, HIGH], with LOW below HIGH"),
    ("space: {args.rate: {uniform: [0, .inf]}}", "space.args.rate.uniform[1]: should be a finite number"),
    ("space: {args.rate: {unifrom: [0, 1]}}", "space.args.rate.unifrom: unknown key; did you mean 'uniform'?"),
    ("space: {args.rate: [1, 2]}", "space.args.rate: expected one of {log: [LOW, HIGH]}"),
    ("space: {args.rate: {choice: [1, 1]}}", "space.args.rate: choice needs one or more values, and none twice"),
    ("space: {}", "space: should have at least 1 item"),
    (f"{RATE}, sampler: grid", "space.args.rate: a grid takes only choice and int"),
    ("space: {args.rate: {int: [1, 3]}}, sampler: grid", "trials: the grid has only 3 points"),
    (f"{RATE}, metric: val_accuracy", "metric: the default goal is the least val_accuracy; add goal: max"),
    (f"{RATE}, halving: {{first: 9}}", "halving.first: no trial has more epochs than that"),
    ("space: {rollout: {choice: [1, 2]}}", "space.rollout: val_loss would be over rollouts of different lengths"),
    (f"{RATE}, ranks: 2", "search.ranks is 2, but the job has 1 rank"),
    ("space: {strategy: {choice: [easgd]}, groups: {int: [1, 2]}}", "train.groups is 2, but a trial has 1 rank"),
]


def test_each_mistake_is_named_with_its_line(project):
    write_search(project)
    start = (project.folder / "w.yaml").read_text().partition("  tune:")[0]
    for first in range(0, len(MISTAKES), 15):  # only so many are shown at once
        some = MISTAKES[first : first + 15]
        steps = [f"  s{n}: {{search: {{train: {{{TRAIN}}}, trials: 4, {keys}}}}}\n" for n, (keys, _) in enumerate(some)]
        project.workflow(start + "".join(steps))
        lines = project.cli("validate", "w.yaml", code=2).splitlines()
        assert len(lines) == len(some), lines
        for number, (line, (_, words)) in enumerate(zip(lines, some, strict=True)):
            assert f"w.yaml:{start.count(chr(10)) + 1 + number}: steps.s{number}." in line and words in line


def test_the_space_may_complete_train_and_a_second_search_may_start_from_the_first(project):
    write_search(project, "{model: {choice: ['model.py:build']}, strategy: {choice: [easgd, local_sgd]}}")
    project.edit("model: model.py:build", "period: 2")
    finer = f"{{train: {{{TRAIN}, args: $(steps.tune.results.best.args)}}, {RATE}, trials: 2}}"
    project.write("w.yaml", (project.folder / "w.yaml").read_text() + f"  finer: {{search: {finer}}}\n")
    assert "finer    would run" in project.run("--dry-run")
    project.edit("local_sgd", "sync")
    assert "train.period: with model=model.py:build, strategy=sync from the space" in project.run(code=2)


def spec(**keys):
    train = {"data": "d", "model": "m.py:f", "inputs": "x"} | keys.pop("train")
    return SearchSpec.model_validate({"train": train, "space": {"args.a": {"int": [1, 2]}}, "trials": 1} | keys)


@pytest.mark.parametrize(
    ("keys", "rungs"),
    [
        ({"train": {"epochs": 1}}, []),
        ({"train": {"epochs": 10}}, [1, 3]),
        ({"train": {"epochs": 100}}, [10, 30]),
        ({"train": {"epochs": 100}, "halving": {"first": 2, "factor": 4}}, [2, 8, 32]),
        ({"train": {"epochs": 100}, "halving": False}, []),
        ({"train": {"epochs": 30, "lr_scaling": {"base_batch": 8, "warmup_epochs": 4}}}, [5, 15]),
    ],
)
def test_rungs_come_after_the_warm_up_and_survive_being_stored(keys, rungs):
    search = spec(**keys)
    assert search.rungs == rungs
    assert SearchSpec.model_validate(json.loads(json.dumps(search.dump()))).rungs == rungs
