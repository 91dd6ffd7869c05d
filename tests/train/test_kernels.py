"""Under `xla: auto`, a long training takes oneDNN's kernels or leaves them by timing, and keeps its choice."""

import dataclasses
import json
from pathlib import Path

import pytest

from hpcdl.train import checkpoint
from hpcdl.train.task import Task
from tests.train.launches import HERE, Launch, run_together
from tests.training import write_training

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kernels")]

CODE = HERE / "kernel_code.py"
TRAIN = "data: $(steps.dataset.out), model: 'model.py:build', inputs: x, targets: y, batch_size: 4"


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)


def write(project, step):
    write_training(project)
    project.write("model.py", CODE.read_text())
    start = (project.folder / "w.yaml").read_text().partition("  fit:")[0]
    project.workflow(f"{start}  fit: {step}\n")


def changed(notes):
    """For each build, whether it had other kernels than the first; and whether the first had oneDNN's."""
    kernels = [line.split()[1] == "True" for line in Path(notes).read_text().splitlines()]
    return [one != kernels[0] for one in kernels], kernels[0]


def card(out):
    return json.loads((out / "model.json").read_text())


def assert_no_failure(project):
    (attempt,) = project.attempts("fit")
    assert attempt["outcome"] == "ok" and not attempt["restarts"]
    assert "code 77" not in project.all_logs() and "BAD TERMINATION" not in project.all_logs()


def test_the_ranks_start_again_with_faster_kernels_and_a_longer_training_keeps_them(project):
    write(project, f"{{train: {{{TRAIN}, args: {{notes: notes}}, epochs: 3}}, resources: {{nodes: 2}}}}")
    project.run()
    builds, default = changed(project.folder / "notes")
    assert builds == [False, False, True, True, True]  # two ranks, the child, and two new ranks
    assert card(project.out("fit"))["onednn"] is not default
    assert f"computing without XLA and {'without' if default else 'with'} oneDNN" in project.all_logs()
    assert_no_failure(project)

    project.edit("epochs: 3}, r", "epochs: 4}, r")
    project.run()
    assert changed(project.folder / "notes")[0][5:] == [True, True]
    assert "resuming after epoch 3" in project.all_logs()


def test_all_groups_start_again(project):
    keys = "args: {notes: notes}, epochs: 6, strategy: local_sgd"
    write(project, f"{{train: {{{TRAIN}, {keys}}}, resources: {{nodes: 2}}}}")
    project.run()
    builds, default = changed(project.folder / "notes")
    assert builds[-2:] == [True, True] and card(project.out("fit"))["onednn"] is not default
    assert_no_failure(project)
    project.assert_nothing_left()


def test_a_worker_with_the_wrong_kernels_is_replaced(project):
    train = f"{{{TRAIN}, args: {{notes: notes}}, epochs: 3}}"
    space = "{xla: {choice: [auto, false]}}"
    write(
        project,
        f"{{search: {{train: {train}, space: {space}, sampler: grid, halving: false}}, resources: {{nodes: 1}}}}",
    )
    # The trial that times nothing has the default kernels, and need not wait with them.
    project.edit(
        "Waiting(first if is_first else other)",
        "Waiting(first * (Path(notes).read_text().count(' ') == 1))",
        "model.py",
    )
    project.run()
    builds, default = changed(project.folder / "notes")
    assert builds == [False, True, True, False]
    assert [card(out)["onednn"] for out in sorted(project.out("fit").glob("trials/*"))] == [not default, default]
    assert_no_failure(project)


def launch(folder, dataset, epochs=100, *, can_relaunch=True, **args):
    spec = {"data": dataset, "model": f"{CODE}:build", "inputs": "x", "targets": "y", "batch_size": 4}
    spec |= {"args": {"notes": str(folder / "notes"), "first": 0.1, **args}, "callbacks": f"{CODE}:one_step"}
    made = Launch.of(folder, spec | {"epochs": epochs})
    dataclasses.replace(Task.read(folder / "task.json"), can_relaunch=can_relaunch).write(folder / "task.json")
    return made


def test_the_kernels_stay_unless_the_others_are_known_to_be_faster(unvalidated, tmp_path):
    launches = {
        "slower": launch(tmp_path / "slower", unvalidated, other=0.6),
        "broken": launch(tmp_path / "broken", unvalidated, breaks=True),
        "short": launch(tmp_path / "short", unvalidated, epochs=5),
        "unsupervised": launch(tmp_path / "unsupervised", unvalidated, can_relaunch=False),
    }
    output = run_together(1, launches.values())
    for name, made in launches.items():
        builds, default = changed(made.folder / "notes")
        assert builds == [False] + [True] * (name in ("slower", "broken")), name
        _, saved = checkpoint.latest([made.work / checkpoint.FOLDER], 100)
        assert made.outcome == 0 and card(made.out)["onednn"] is saved.state["onednn"] is default
    assert "could not be timed" in output and "ValueError: no such kernel" in output


def test_the_users_setting_wins_over_timing_and_over_an_earlier_choice(unvalidated, tmp_path):
    chosen, fresh = (launch(tmp_path / name, unvalidated) for name in ("chosen", "fresh"))
    chosen.work.mkdir()
    (chosen.work / "choices.json").write_text(json.dumps({"format": 1, "xla": False, "onednn": False}))
    run_together(1, [chosen, fresh], TF_ENABLE_ONEDNN_OPTS="1")
    for made in (chosen, fresh):
        assert changed(made.folder / "notes") == ([False], True) and card(made.out)["onednn"]
