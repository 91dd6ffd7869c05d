"""Runs that a released commit made, finished or not, go on after an upgrade to the code of this checkout."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import hpcdl
from tests.clusters import STANDINS, wait_until
from tests.released.installs import RELEASED, InstalledProject, copy_checkout, extract
from tests.released.old_workflow import write_workflow
from tests.training import losses, weights

# A test's time includes the runs that it is the first to need.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("released"), pytest.mark.timeout(1800)]

TRAININGS = ("sync", "hybrid", "pipeline")
STEPS = {"items", "gather", "shards", "dataset", "short", "search", *TRAININGS, "script", "score"}
VALUES = ["1", "11", "21", "31", "41", "51"]

# A checkpoint begins only when the one before is whole, so the place of the resume does not depend on timing.
STOPS = {
    "items": ("item.kept", {"done": 3}),
    "shards": ("convert.shard", {"file": 4}),
    **dict.fromkeys(TRAININGS, ("checkpoint.begin", {"epoch": 1, "step": 8})),
    "script": ("script.step", {"epoch": 2, "step": 2, "rank": 0}),
    "search": ("search.epoch", {"trial": 1, "epoch": 2}),
}

NEW_STEPS = """\
  rescore:
    predict: {model: $(steps.sync.out), data: $(steps.dataset.out), split: val}
  from_old:
    train: {<<: *training, init: $(steps.sync.out), args: {rate: 0.0}, epochs: 1, seed: 1}
"""


@pytest.fixture(scope="module", params=RELEASED, ids=lambda commit: commit[:7])
def old_code(request, tmp_path_factory):
    return extract(request.param, tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new_code(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("new"))


def old_project(old_code, tmp_path_factory):
    project = InstalledProject(tmp_path_factory.mktemp("upgrade").resolve())
    write_workflow(project)
    project.install(old_code)
    return contextlib.closing(project)


def look_at(project):
    """What the commands that only read make of the run."""
    page = project.folder / "page.html"
    page.unlink(missing_ok=True)
    project.cli("report", project.dir, "--output", page)
    status = json.loads(project.cli("status", project.dir, "--json"))
    return SimpleNamespace(status=status, table=project.cli("status", project.dir), page=page.read_text())


def run_to_the_end(project, *arguments):
    """A step that fails must fail its own test, and not all that share the fixture."""
    output = project.start("run", "w.yaml", *arguments).communicate(timeout=900)[0]
    assert project.status()["state"] in ("done", "failed"), output
    return output


def done(project, step):
    """The step's output."""
    assert project.status()["steps"][step]["state"] == "done", project.log(step)
    return project.out(step)


def epochs_trained(log):
    return [int(epoch) for epoch in re.findall(r"trained epoch (\d+)", log)]


def trials_in(out):
    return [json.loads(line) for line in (out / "trials.jsonl").read_text().splitlines()]


def assert_same_training(out, reference):
    assert losses(out) == losses(reference)
    assert weights(out) == weights(reference)


@pytest.fixture(scope="module")
def finished(old_code, tmp_path_factory):
    with old_project(old_code, tmp_path_factory) as project:
        output = run_to_the_end(project)
        assert project.status()["state"] == "done", output
        project.assert_nothing_left()
        project.assert_only_installed_code_ran()
        for step in STEPS:
            shutil.copytree(project.out(step), project.folder.parent / "unbroken" / step)
        yield project


@pytest.fixture(scope="module")
def unbroken(finished):
    """A folder with each step's output, as the old code alone made it."""
    return finished.folder.parent / "unbroken"


@pytest.fixture(scope="module")
def upgraded(finished, new_code):
    before = look_at(finished)
    finished.install(new_code)
    after = look_at(finished)
    output = run_to_the_end(finished)
    return SimpleNamespace(before=before, after=after, output=output, status=finished.status())


@pytest.fixture(scope="module")
def extended(finished, upgraded):
    finished.write("w.yaml", (finished.folder / "w.yaml").read_text() + NEW_STEPS)
    run_to_the_end(finished, "--set", "epochs=3")
    finished.assert_only_installed_code_ran()
    return finished


@pytest.fixture(scope="module")
def stopped(old_code, new_code, tmp_path_factory):
    with old_project(old_code, tmp_path_factory) as project:
        pythons = {step: project.stop_at(step, point, details) for step, (point, details) in STOPS.items()}
        imports, before = project.imports(), look_at(project)
        project.install(new_code)
        yield SimpleNamespace(project=project, pythons=pythons, imports=imports, before=before, after=look_at(project))


@pytest.fixture(scope="module")
def resumed(stopped):
    run_to_the_end(stopped.project, "gather", *STOPS)
    stopped.project.assert_only_installed_code_ran()
    return stopped.project


def history(status):
    return {
        name: (step["state"], [(attempt["job"], attempt["outcome"]) for attempt in step["attempts"]])
        for name, step in status["steps"].items()
    }


def assert_same_view(new, old):
    assert history(new.status) == history(old.status)
    for step in old.status["steps"]:
        assert step in new.table and step in new.page
    assert new.page.count("<svg") >= old.page.count("<svg") > 0


@pytest.mark.parametrize("step", [*TRAININGS, "script", "search"])
def test_every_process_of_a_stopped_training_ran_the_old_code(stopped, old_code, step):
    pythons = stopped.pythons[step]
    assert any("-I" in arguments for arguments in pythons) and any("-P" in arguments for arguments in pythons)
    assert [arguments for arguments in pythons if [old_code.name, arguments] not in stopped.imports] == []


def test_status_and_report_open_a_stopped_run(stopped):
    assert_same_view(stopped.after, stopped.before)


def test_a_finished_run_is_up_to_date(upgraded):
    assert "Nothing to do" in upgraded.output
    assert history(upgraded.status) == history(upgraded.before.status)
    assert {name for name, (state, _) in history(upgraded.status).items() if state == "done"} == STEPS


def test_status_and_report_open_a_finished_run(upgraded):
    assert_same_view(upgraded.after, upgraded.before)


def test_a_new_step_predicts_with_an_old_model(extended, unbroken):
    with (
        h5py.File(done(extended, "rescore") / "predictions.h5") as new,
        h5py.File(unbroken / "score" / "predictions.h5") as old,
    ):
        assert new["y"].shape == (47, 1)
        np.testing.assert_array_equal(new["y"], old["y"])
    assert extended.outcomes("sync") == ["ok"]


def test_a_new_training_starts_from_old_weights(extended, unbroken):
    """Its rate is 0, so it ends with the weights that it was given."""
    new, old = weights(done(extended, "from_old")), weights(unbroken / "sync")
    dense = [name for name in old if name.startswith("layers/dense")]
    assert len(dense) == 6
    assert [new[name] for name in dense] == [old[name] for name in dense]


def test_more_epochs_go_on_from_an_old_checkpoint(extended, unbroken):
    out, log = done(extended, "short"), extended.log("short")
    assert "resuming after" in log and epochs_trained(log) == [3]
    # The first trial is the same training with three epochs.
    assert_same_training(out, unbroken / "search" / "trials" / "0000")


def test_stopped_items_are_not_run_again(resumed):
    assert (done(resumed, "gather") / "values").read_text().split() == VALUES
    assert [resumed.lines("ran").count(item) for item in "012"] == [1, 1, 1]
    assert resumed.outcomes("items") == ["node_failure", "ok"]  # as the released code recorded it


def test_a_stopped_conversion_keeps_its_shards(resumed, unbroken):
    out = done(resumed, "shards")
    results = json.loads((out / "results.json").read_text())
    # A file gives two shards. With two workers, seven are whole when the ninth begins.
    assert 7 <= results["reused_shards"] < results["shards"] == 12
    np.testing.assert_array_equal(hpcdl.open_dataset(out)[:]["x"], hpcdl.open_dataset(unbroken / "shards")[:]["x"])


@pytest.mark.parametrize("step", TRAININGS)
def test_a_stopped_training_ends_as_the_old_code_would_have(resumed, unbroken, step):
    out, log = done(resumed, step), resumed.log(step)
    assert "resuming after step 4 of epoch 2" in log and epochs_trained(log) == [2, 3]
    assert resumed.outcomes(step) == ["node_failure", "ok"]  # as the released code recorded it
    assert_same_training(out, unbroken / step)


def test_a_stopped_script_ends_as_the_old_code_would_have(resumed, unbroken):
    out, log = done(resumed, "script"), resumed.log("script")
    # On a slow disk a script leaves out checkpoints, but never the first.
    saved = re.search(r"resumes after epoch ([12])", log)
    assert saved, log
    assert epochs_trained(log) == list(range(int(saved[1]) + 1, 5))
    assert_same_training(out, unbroken / "script")


def test_a_stopped_search_keeps_its_trials(resumed, unbroken):
    out = done(resumed, "search")
    trials, upgrade = trials_in(out), resumed.attempts("search")[-1]["started"]
    assert [trial["ended"] < upgrade for trial in trials] == [True, False, False]
    assert "resuming after" in resumed.log("search", "--item", "1")
    for trial, reference in zip(trials, trials_in(unbroken / "search"), strict=True):
        for key in ("trial", "params", "state", "curve"):
            assert trial[key] == reference[key]
    for folder in ("trials/0000", "trials/0001", "trials/0002", "best"):
        assert_same_training(out / folder, unbroken / "search" / folder)


def test_jobs_that_the_old_code_queued_run_after_an_upgrade(old_code, new_code, unbroken, pbs, tmp_path_factory):
    def scheduler(command, *arguments):
        argv = [STANDINS / "bin" / command, *arguments]
        return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60).stdout.strip()

    with old_project(old_code, tmp_path_factory) as project, contextlib.ExitStack() as cleanup:
        # Closing the project kills the stand-in's processes too, and its jobs would then never end.
        cleanup.callback(wait_until, pbs.cancel_all, "the test's jobs to end")
        project.run("dataset", "shards")
        # While the file `hold` exists, new jobs wait for this one.
        options = ["-N", "blocker", "-l", "select=1", "-l", "walltime=00:10:00", "-o", project.folder / "blocker.log"]
        blocker = scheduler("qsub", *options, project.write("blocker.sh", "#!/bin/bash\nsleep 600"))
        hold = project.write("hold", "")
        qsub = f"""
            #!/bin/bash
            test ! -e "{hold}" || set -- -W depend=afterany:{blocker} "$@"
            exec "{STANDINS}/bin/qsub" "$@"
        """
        project.write("bin/qsub", qsub).chmod(0o755)
        project.environ["PATH"] = f"{project.folder / 'bin'}:{os.environ['PATH']}"
        project.run("short", "gather", "--site", pbs.site, "--detach")
        queued = {step: project.attempts(step)[0]["job"] for step in ("items", "short")}
        assert set(pbs.live_jobs()) == {blocker, *queued.values()}
        assert [project.status()["steps"][step]["state"] for step in queued] == ["queued", "queued"]

        project.install(new_code)
        hold.unlink()
        scheduler("qdel", blocker)
        wait_until(lambda: not pbs.live_jobs(), "the jobs and those that they submit to end", 240)

        assert (done(project, "gather") / "values").read_text().split() == VALUES
        assert_same_training(done(project, "short"), unbroken / "short")
        for step, job in queued.items():
            assert history(project.status())[step] == ("done", [(job, "ok")])
        project.assert_only_installed_code_ran()
