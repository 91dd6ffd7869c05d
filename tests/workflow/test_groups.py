"""Trainings across groups, through the command line."""

import json

import pytest

from tests.training import write_numpy_training, write_training


def across(project, options, resources, write=write_training):
    write(project)
    project.edit("xla: false", "\n      ".join(["xla: false", *options]))
    project.edit("{nodes: 2}", resources)


def test_more_groups_than_ranks_are_refused_before_anything_runs(project):
    across(project, ["strategy: hybrid", "groups: 3"], "{nodes: 2}")
    assert "train.groups is 3, but the job has 2 ranks" in project.run(code=2)
    assert not project.dir.exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["strategy: hybrid"], "one group per switch"),
        (["strategy: easgd"], "one group per rank"),
        (["strategy: hybrid", "groups: 3"], "3 groups of 1 or 2 ranks"),
    ],
)
def test_a_dry_run_names_the_groups(project, options, words):
    across(project, options, "{nodes: 2, ranks_per_node: 2}")
    assert words in project.run("--dry-run")


@pytest.mark.slow
def test_a_groups_error_that_is_no_accident_ends_the_step_and_fewer_groups_can_go_on(project, faults, numpy_learner):
    options = ["strategy: local_sgd", "period: 1", "servers: 2", "relays: 1"]
    across(project, options, "{nodes: 1, ranks_per_node: 2}", write_numpy_training)
    # The checkpoint of step 30 has waited for that of step 26 to be written.
    faults.arm("train.step", "disk_full", step=32, rank=1)
    output = project.run(code=1)
    assert "rank 1 of the training (group 1), on n1," in output and "the disk or the quota is full" in output
    assert faults.fired("train.step") and project.attempts("fit")[0]["restarts"] == 0
    project.assert_nothing_left()

    project.edit("{nodes: 1, ranks_per_node: 2}", "{nodes: 1}")
    # The other group may save once more while it is being ended.
    newest = max(project.dir.glob("steps/fit/versions/*/work/checkpoints/[!.]*.json"))
    assert newest.name >= "000001-00000006"
    project.run()
    assert f"of epoch 2, from {newest}" in project.cli("logs", project.dir, "fit", "--rank", "0")
    lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]
    assert [line["group_samples"] for line in lines] == [[160, 160], [320], [320]]
    assert json.loads((project.out("score") / "results.json").read_text())["errors"]["y"]["rmse"] ** 2 == pytest.approx(
        lines[-1]["val_loss"], rel=1e-4
    )
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("hidden(width),", "keras.layers.SpectralNormalization(hidden(width)),", "assigns to its trainable weight"),
        ('"adam"', "keras.optimizers.SGD(lambda rate=keras.Variable(0.1, name='knob'): rate * 1)", "reads knob"),
    ],
    ids=["layer", "rate"],
)
def test_downpour_refuses_what_its_servers_could_not_follow(project, old, new, words):
    across(project, ["strategy: downpour"], "{nodes: 1}")
    project.edit(old, new, "model.py")
    assert words in project.run(code=1)
    project.assert_nothing_left()
