"""Commands, items and conversions that meet accidents on the local site, and how each ending is named."""

import json
import os
import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcdl
from tests.clusters import wait_until
from tests.support import send

COUNT = """
import os, pathlib, signal, sys, time
from mpi4py import MPI

def meet_the_others():
    MPI.COMM_WORLD.barrier()

out, once = pathlib.Path(sys.argv[1]), pathlib.Path("once")
for step in range(len(list(out.glob("step*"))), 4):
    meet_the_others()
    if step == 2 and MPI.COMM_WORLD.rank == 1 and not once.exists():
        once.touch()
        print("last words", flush=True)
        ACCIDENT
    meet_the_others()
    if MPI.COMM_WORLD.rank == 0:
        (out / f"step{step}").touch(exist_ok=False)
"""


def steps(project, **steps):
    project.workflow(json.dumps({"steps": steps}))


def count(project, accident, **keys):
    project.write("count.py", COUNT.replace("ACCIDENT", accident))
    steps(project, a={"run": "python count.py $(self.out)", "ranks": 2, "resources": {"nodes": 2}, **keys})


def only_attempt(project, step="a"):
    (attempt,) = project.attempts(step)
    return attempt


def test_a_killed_rank_is_named_and_a_resumable_command_goes_on_in_the_same_job(project):
    count(project, "os.kill(os.getpid(), signal.SIGKILL)", resumable=True)
    project.run()
    attempt = only_attempt(project)
    (failure,) = attempt["failures"]
    assert (attempt["outcome"], attempt["restarts"]) == ("ok", 1)
    assert (failure["cause"], failure["rank"], failure["node"]) == ("crash", 1, "n2")
    assert failure["message"].endswith("| last words")
    assert "crash (restart): rank 1 of the command, on n2," in project.cli("status")
    assert len(list(project.out("a").glob("step*"))) == 4
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accident", "keys", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", {}, "rank 1 of the command, on n2, was frozen"),
        ("time.sleep(600)", {"hang_timeout": "6s"}, "the command printed nothing for 6s"),
    ],
)
def test_a_hang_leaves_every_ranks_stack_and_the_command_starts_in_an_empty_folder(project, accident, keys, words):
    count(project, accident, **keys)
    project.run()
    (failure,) = only_attempt(project)["failures"]
    assert failure["cause"] == "hang" and words in failure["message"]
    assert "in meet_the_others" in project.cli("logs", project.dir, "a", "--rank", 0)
    assert 'count.py", line 13 in <module>' in project.cli("logs", project.dir, "a", "--rank", 1)
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("accident", "outcome", "cause"),
    [
        ("1 / 0", "error", "exception"),
        ("bytearray(2**60)", "oom", "oom"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "error", "disk_full"),
        ("os.abort()", "error", "crash"),
        ("sys.exit(255)", "error", "error"),
    ],
)
def test_what_would_only_happen_again_is_named_and_not_repeated(project, accident, outcome, cause):
    count(project, accident, resumable=True)
    project.run(code=1)
    attempt = only_attempt(project)
    assert [attempt[key] for key in ("outcome", "cause", "rank", "node", "restarts")] == [outcome, cause, 1, "n2", 0]
    assert "| last words" in project.cli("status")
    project.assert_nothing_left()


def test_kills_without_progress_end_after_three(project):
    steps(project, a={"run": "echo x >> ran; kill -9 $$", "resumable": True})
    assert "3 launches in a row got no further" in project.run(code=1)
    assert len(project.lines("ran")) == 3 and project.outcomes("a") == ["error"]


@pytest.mark.slow
def test_a_command_that_always_hangs_is_not_kept_alive_by_its_log(project):
    steps(project, a={"run": "date +%N >> $(self.out)/log; sleep 600", "resumable": True, "hang_timeout": "1s"})
    assert "3 hangs in one job" in project.run(code=1)
    assert project.outcomes("a") == ["hang"]


@pytest.fixture
def little_memory():
    """A control group that holds 100 MB."""
    for root, file in (("/sys/fs/cgroup/memory", "memory.limit_in_bytes"), ("/sys/fs/cgroup", "memory.max")):
        group = Path(root, f"hpcdl-test-{os.getpid()}")
        if os.access(Path(root, "cgroup.procs"), os.W_OK):
            group.mkdir()
            try:
                if (group / file).exists():
                    (group / file).write_text(str(100 << 20))
                    yield group
                    return
            finally:
                wait_until(lambda group=group: not (group / "cgroup.procs").read_text(), "the group to empty")
                group.rmdir()
    pytest.skip("cannot make a control group with a memory limit")


def test_the_kernels_kill_for_memory_is_told_from_any_other(project, little_memory):
    join = f"open('{little_memory}/cgroup.procs', 'w').write(str(os.getpid()))"
    count(project, f"{join}; b'x' * 2**30", resumable=True)
    assert "rank 1 of the command, on n2, ran out of memory" in project.run(code=1)
    assert project.outcomes("a") == ["oom"]


@pytest.mark.parametrize("how", ["KILL", pytest.param("STOP", marks=pytest.mark.slow)])
def test_an_item_that_meets_an_accident_is_done_again_alone(project, how):
    command = (
        f"echo $(item.i) >> ran; touch $(self.out)/$$; if [ $(item.i) = 2 ] && mkdir once; then kill -{how} $$; fi"
    )
    steps(project, a={"run": command, "foreach": {"i": {"range": 5}}})
    project.run()
    assert sorted(project.lines("ran")) == list("012234")
    assert len(list(project.out("a").glob("*/*"))) == 5
    assert only_attempt(project)["restarts"] == 1
    project.assert_nothing_left()


def test_an_items_own_crash_is_not_repeated(project):
    steps(project, a={"run": "echo x >> ran; kill -SEGV $$", "foreach": {"i": [1]}})
    project.run(code=1)
    assert project.lines("ran") == ["x"] and only_attempt(project)["cause"] == "crash"


@pytest.mark.parametrize("action", ["kill", pytest.param("freeze", marks=pytest.mark.slow)])
def test_a_lost_conversion_worker_costs_its_shard(project, faults, action):
    for number in range(4):
        with h5py.File(project.folder / f"{number}.h5", "w") as file:
            file["x"] = np.arange(10.0) + 10 * number
    steps(project, a={"convert": {"files": "*.h5", "fields": {"x": {"source": "x"}}}})
    faults.arm("convert.shard", action)
    project.run()
    assert faults.fired("convert.shard") and only_attempt(project)["restarts"] == 1
    assert hpcdl.open_dataset(project.out("a"))[:]["x"].tolist() == list(range(40))
    project.assert_nothing_left()


@pytest.mark.slow
def test_a_detached_run_outlives_a_frozen_supervisor(project, faults):
    steps(project, a={"run": "true"})
    faults.arm("job.performed", "freeze")
    project.run("--detach")
    project.wait_for_state("done")
    assert faults.fired("job.performed") and project.outcomes("a") == ["hang", "ok"]
    project.assert_nothing_left()


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_is_not_taken_for_frozen(project):
    # Five seconds of a suspension count as silence, and so does all the time that the command runs.
    command = "touch waiting; until test -e open; do sleep 0.1; done"
    steps(project, a={"run": command, "ranks": 2, "hang_timeout": "14s"})
    driver = project.start("run", "w.yaml")
    project.wait_for_file("waiting")
    everyone = project.processes()
    send(everyone, signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        driver.wait(15)
    send(everyone, signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        driver.wait(1.5)
    project.write("open", "")
    project.finish(driver)
    assert only_attempt(project)["restarts"] == 0


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_run_directory_that_really_fills_up_is_named_and_goes_on_once_there_is_room(project, small_disk):
    project.dir = small_disk / "run"
    fill = f"test -e filled || {{ touch filled; cat /dev/zero > {small_disk}/junk || {{ sleep 1; false; }}; }}"
    steps(project, a={"run": fill, "retries": 3})
    project.run("--dir", project.dir, code=1)
    assert only_attempt(project)["cause"] == "disk_full"
    (small_disk / "junk").unlink()
    project.run("--dir", project.dir)


def test_status_and_logs_work_on_a_read_only_run_directory(project, small_disk):
    project.dir = small_disk / "run"
    steps(project, a={"run": "echo hello"})
    project.run("--dir", project.dir)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "done" in project.cli("status", project.dir) and "hello" in project.cli("logs", project.dir, "a")


def test_a_heartbeat_that_a_dying_node_left_empty_stops_nothing(project, faults):
    steps(project, a={"run": "true"})
    faults.arm("job.before_result", "freeze")
    project.start("run", "w.yaml")
    wait_until(lambda: faults.fired("job.before_result"), "the end of the job")
    project.kill_all()
    (progress,) = project.dir.glob("steps/a/attempts/1-*/progress.json")
    progress.write_text("")
    project.cli("status")
    project.run()


def test_two_jobs_stage_the_same_data_to_one_node_and_the_first_leaves(project, tmp_path):
    project.write("data/file", "staged")
    wait = "until test -e {}; do sleep 0.05; done".format
    first = {"run": f"echo $(self.data) > first; {wait('second')}", "data": "data"}
    second = {"run": f"touch second; {wait('after')}; cp $(self.data)/file $(self.out)", "data": "data"}
    steps(project, a=first, b=second, c={"run": "touch after", "after": "a"})
    project.run("--site", project.site(storage={"nvme": {"path": str(tmp_path / "nvme")}}, node={"cores": 4}))
    assert project.lines("first")[0].startswith(str(tmp_path / "nvme"))
    assert (project.out("b") / "file").read_text() == "staged"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"run": "true", "resources": {"nodes": 2, "min_nodes": 3}}, "min_nodes is 3, which is more than nodes (2)"),
        ({"run": "true", "foreach": {"i": [1]}, "hang_timeout": "1m"}, "`timeout` limits an item"),
    ],
)
def test_keys_that_make_no_sense_are_refused(project, step, words):
    steps(project, a=step)
    assert words in project.run(code=2)


def test_spares_are_asked_for_and_paid_for(project):
    steps(project, a={"run": "true", "resources": {"nodes": 3, "spare_nodes": 1, "walltime": "2h"}})
    plan = project.run("--dry-run", "--site", "slurm")
    assert all(part in plan for part in ("3 nodes, 1 spare", "8 node-hours", "--nodes=4"))
