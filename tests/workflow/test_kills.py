"""Whatever is killed, and whenever, the same command finishes the run."""

import collections
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.clusters import wait_until
from tests.support import send

WORKFLOW = """
steps:
  a:
    foreach: {i: {range: 8}}
    run: echo $(item.i) >> ran; echo half > $(self.out)/v; sleep 0.05; echo $(item.i) > $(self.out)/v
  b:
    run: cat $(steps.a.out)/*/v > $(self.out)/all; echo b >> ran
"""


def assert_whole(project):
    assert (project.out("b") / "all").read_text().split() == list("01234567")
    project.assert_nothing_left()
    assert not os.listdir(os.environ["TMPDIR"])


def finished_items(project):
    return {str(int(folder.name)) for folder in project.dir.glob("steps/a/versions/*/out/*")}


@pytest.mark.parametrize(
    ("point", "details"),
    [
        pytest.param("submit.before", {"step": "a"}, marks=pytest.mark.slow),
        ("submit.after", {"step": "a"}),
        pytest.param("job.claimed", {"step": "a"}, marks=pytest.mark.slow),
        ("item.kept", {"done": 3}),
        pytest.param("job.performed", {"step": "a"}, marks=pytest.mark.slow),
        ("job.after_result", {"step": "a"}),
        pytest.param("engine.committed", {"step": "a"}, marks=pytest.mark.slow),
        pytest.param("submit.after", {"step": "b"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_everything_is_killed_at_a_named_point(project, faults, point, details):
    project.workflow(WORKFLOW)
    faults.arm(point, "freeze", **details)
    project.start("run", "w.yaml")
    wait_until(lambda: faults.fired(point), point)
    project.kill_all()
    finished, before = finished_items(project), collections.Counter(project.lines("ran"))
    assert project.status()["state"] != "done" or point == "job.after_result"
    project.run()
    after = collections.Counter(project.lines("ran"))
    assert all(after[item] == before[item] for item in finished)
    assert len(finished) >= {"item.kept": 3, "job.performed": 8}.get(point, 0)
    assert_whole(project)


@pytest.mark.slow
def test_everything_is_killed_again_and_again_at_random_moments(project):
    project.workflow(WORKFLOW.replace("0.05", "0.2"))
    moments, runs_when_finished = random.Random(1), {}
    for _ in range(12):
        project.start("run", "w.yaml")
        time.sleep(moments.uniform(0.2, 1.5))
        project.kill_all()
        for item in finished_items(project):
            runs_when_finished.setdefault(item, project.lines("ran").count(item))
    project.run()
    assert {item: project.lines("ran").count(item) for item in runs_when_finished} == runs_when_finished
    assert_whole(project)


@pytest.mark.slow
def test_a_detached_run_outlives_its_supervisor(project, faults):
    project.workflow(WORKFLOW)
    faults.arm("item.kept", done=3)
    project.run("--detach")
    project.wait_for_state("done")
    assert faults.fired("item.kept")
    assert project.outcomes("a") == ["killed", "ok"]
    assert_whole(project)


SLEEPER = "steps:\n  a: {run: 'echo $$ >> pids; test -e again || sleep 600'}\n  b: {run: 'true', after: a}"


@pytest.mark.slow
def test_the_orphans_of_a_killed_job_end_before_the_next_attempt_starts(project):
    project.workflow(SLEEPER)
    project.start("run", "w.yaml")
    project.wait_for_file("pids")
    send(project.processes(lambda process: "python" in process.exe()), signal.SIGSTOP, signal.SIGKILL)
    wait_until(lambda: "its job has ended" in project.cli("status"), "status to tell")
    assert project.processes()
    project.write("again", "")
    project.run()
    project.assert_nothing_left()


@pytest.mark.parametrize("how", ["ctrl-c", pytest.param("cancel", marks=pytest.mark.slow)])
def test_stopping_a_run_leaves_no_process_and_run_goes_on(project, how):
    project.workflow(SLEEPER)
    driver = project.start("run", "w.yaml")
    project.wait_for_file("pids")
    assert "is running" in project.run(code=2)
    if how == "cancel":
        assert "Cancelled 1 job" in project.cli("cancel", project.dir)
    else:
        driver.send_signal(signal.SIGINT)
    assert "hpcdl run runs/w" in project.finish(driver, code=1 if how == "cancel" else 130)
    project.assert_nothing_left()
    assert [step["state"] for step in project.status()["steps"].values()] == ["cancelled"] * 2
    project.cli("run", project.dir, "--once", code=1)
    project.write("again", "")
    project.run()
    assert project.outcomes("a") == ["cancelled", "ok"]


def test_a_lease_has_one_holder_and_expires_when_its_host_is_gone(tmp_path):
    from hpcdl.store.atomic import write_record
    from hpcdl.store.lease import LeaseBusy, lease

    count = tmp_path / "count"
    count.write_text("0")
    worker = f"""
from pathlib import Path
from hpcdl.store.lease import lease
count = Path({str(count)!r})
for _ in range(50):
    with lease(count.parent / "lease", 60):
        count.write_text(str(int(count.read_text()) + 1))
"""
    workers = [subprocess.Popen([sys.executable, "-c", worker]) for _ in range(4)]
    assert [worker.wait(120) for worker in workers] == [0] * 4
    assert count.read_text() == "200"
    foreign = tmp_path / "lease" / "1000"
    write_record(foreign, {"host": "login2", "machine": "login2", "pid": 1, "born": "1"})
    with pytest.raises(LeaseBusy, match="login2"), lease(tmp_path / "lease", 0):
        pass
    os.utime(foreign, (time.time() - 61,) * 2)
    with lease(tmp_path / "lease", 0):
        assert not foreign.exists()
