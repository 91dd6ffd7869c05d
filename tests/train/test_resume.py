"""A training that was stopped, killed or lengthened ends exactly as an unbroken one. An epoch has six steps."""

from types import SimpleNamespace

import pytest

from hpcdl.train import checkpoint
from hpcdl.train.task import EXIT_DISK_FULL, EXIT_STOPPED
from tests.train.launches import HERE, Launch, largest_difference, read_weights, run_together, spec_for, user

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train_resume")]


def full_spec(dataset, **keys):
    options = {"callbacks": user("remembering"), "augment": user("jitter"), "epochs": 5, "checkpoint_every": 4}
    return spec_for(dataset, "stateful_everywhere", **options | keys)


@pytest.fixture(scope="module")
def runs(dataset, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("resume"), {}

    def add(name, spec, **options):
        made[name] = Launch.of(folder / name, spec, **options)
        return made[name]

    add("unbroken", full_spec(dataset))
    three = add("three", full_spec(dataset, epochs=3))
    signalled = add("signalled", full_spec(dataset, augment=user("jitter_and_signal")), earlier=[three.work])
    add("five", full_spec(dataset), work=signalled.work, earlier=[three.work])

    plain = spec_for(dataset, "plain", epochs=2, args={"metrics": ["mae"]})
    add("plain", plain)
    add("stopped", plain).stop()
    add("finished_again", plain, work=made["plain"].work)
    add("shorter", plain | {"epochs": 1}, earlier=[made["plain"].work])

    writing = spec_for(dataset, "plain", callbacks=user("writing"))
    two = add("writing_two", writing | {"epochs": 2})
    add("writing_nine", writing | {"epochs": 9}, earlier=[two.work])

    by_length = spec_for(dataset, "plain", callbacks=user("by_length"))
    one = add("by_length_one", by_length)
    add("by_length_two", by_length | {"epochs": 2}, earlier=[one.work])

    with_xla = add("with_xla", spec_for(dataset, "plain", xla=True))
    add("xla_kept", spec_for(dataset, "plain", xla="auto", epochs=2), earlier=[with_xla.work])

    (folder / "written").mkdir()
    log = run_together(2, made.values(), CALLBACK_FOLDER=str(folder / "written"))
    return SimpleNamespace(**made, log=log, written=folder / "written")


def assert_same(launch, unbroken):
    assert largest_difference(launch.weights(), unbroken.weights()) == 0
    assert launch.history() == unbroken.history()


def positions(folder):
    return sorted(checkpoint.read(path).position for path in (folder / "checkpoints").glob("*.json"))


def test_outputs(runs):
    unbroken = runs.unbroken
    lines = unbroken.history(timing=True)
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5]
    assert {"loss", "val_loss", "val_mae", "seconds", "samples_per_second", "mean_loss"} <= set(lines[0])
    assert unbroken.record("out/results.json") == {"format": 1, **lines[-1], "device": "cpu"}
    assert positions(unbroken.out) == positions(unbroken.work) == [(4, 4), (5, 0)]
    progress = unbroken.progress
    assert (progress["done"], progress["total"], progress["saved"]) == (30, 30, 8)
    assert progress["text"].startswith("epoch 5/5 loss ")


def test_three_epochs_then_a_signal_to_one_rank_then_five(runs):
    assert runs.signalled.outcome == EXIT_STOPPED
    assert not (runs.signalled.out / "model.keras").exists()
    assert "resuming after step 1 of epoch 4" in runs.log and "updates its own slice" in runs.log
    assert_same(runs.five, runs.unbroken)
    assert runs.five.history(timing=True)[:3] == runs.three.history(timing=True)
    assert positions(runs.three.work) == [(2, 4), (3, 0)]


def test_a_finished_training_only_writes_its_outputs_again(runs):
    assert runs.finished_again.history(timing=True) == runs.plain.history(timing=True)
    assert_same(runs.finished_again, runs.plain)
    assert positions(runs.finished_again.out) == [(2, 0)]


def test_a_shorter_training_does_not_take_a_later_checkpoint(runs):
    assert runs.shorter.history() == runs.plain.history()[:1]
    assert largest_difference(runs.shorter.weights(), runs.plain.weights()) > 0


def test_callbacks_write_once_and_keep_their_memory(runs):
    assert (runs.written / "epochs.txt").read_text().split() == ["0", "1", "2", "3"]
    assert [line.split(",")[0] for line in (runs.written / "log.csv").read_text().split()] == ["epoch", *"0123"]
    assert [path.name for path in runs.written.glob("worst-*")] == ["worst-1.weights.h5"]
    first = {k: v for k, v in read_weights(runs.written / "worst-1.weights.h5").items() if k.startswith("layers")}
    assert largest_difference(first, {name: runs.writing_nine.weights()[name] for name in first}) == 0


def test_a_callback_that_knows_the_length_makes_a_longer_training_start_again(runs):
    assert runs.by_length_two.history(timing=True)[0] != runs.by_length_one.history(timing=True)[0]
    assert runs.by_length_two.history()[0] == runs.by_length_one.history()[0]


def test_the_choice_of_xla_is_kept(runs):
    assert runs.xla_kept.record("out/model.json")["xla"] and not runs.plain.record("out/model.json")["xla"]


def test_stop_file_then_another_number_of_ranks(runs, dataset, tmp_path):
    assert runs.stopped.outcome == EXIT_STOPPED
    assert positions(runs.stopped.work) == [(0, 1)]
    launch = Launch.of(tmp_path, runs.stopped.record("task.json")["spec"], work=runs.stopped.work)
    result = launch.run(1)
    assert result.returncode == 0, result.stdout
    first_words = [line.split()[0] for line in result.stdout.splitlines()]
    assert first_words == ["computing", "training", "resuming", "epoch", "epoch"]
    assert largest_difference(launch.weights(), runs.plain.weights()) < 1e-6
    for line, expected in zip(launch.history(), runs.plain.history(), strict=True):
        assert line == pytest.approx(expected, rel=1e-5)


def test_kills_a_full_disk_and_damage(runs, dataset, faults, tmp_path):
    work = tmp_path / "work"

    def attempt(name):
        launch = Launch.of(tmp_path / name, full_spec(dataset), work=work)
        return launch, launch.run(2)

    faults.arm("train.step", "kill", step=13, rank=1)
    assert attempt("killed")[1].returncode != 0
    assert faults.fired("train.step")

    faults.arm("checkpoint.record", "disk_full", epoch=3, step=6)
    _, result = attempt("full")
    assert faults.fired("checkpoint.record")
    assert "the disk or the quota is full" in result.stdout and "resuming after step" in result.stdout
    assert positions(work) == [(2, 4), (3, 2)]

    newest = max((work / "checkpoints").glob("*.bin"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"\x55")
    launch, result = attempt("last")
    assert result.returncode == 0, result.stdout
    assert "is damaged" in result.stdout and "resuming after step 4 of epoch 3" in result.stdout
    assert_same(launch, runs.unbroken)
    assert len(list((work / "checkpoints").iterdir())) == 4


def test_a_full_disk_has_its_own_exit_code(dataset, faults, tmp_path, numpy_learner):
    faults.arm("checkpoint.arrays", "disk_full")
    launch = Launch.of(tmp_path, spec_for(dataset, "plain") | {"model": f"{HERE / 'numpy_code.py'}:wide"})
    assert launch.run(1).returncode == EXIT_DISK_FULL
    assert faults.fired("checkpoint.arrays")
    assert not list((launch.work / "checkpoints").iterdir())
