"""Whole runs on real Slurm, and on the stand-ins for PBS and LSF."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.clusters import wait_until
from tests.support import NASTY

pytestmark = pytest.mark.slow

GATE = "echo start >> ran; touch waiting; until test -e open; do sleep 0.1; done"


def extend(project, cluster, **keys):
    return project.write("site.yaml", json.dumps({"extends": str(cluster.site), **keys}))


def wrap(project, monkeypatch, command, body):
    """Puts a script before a scheduler's command. `real` is the command itself."""
    script = f'#!/bin/bash\nreal() {{ {shutil.which(command)} "$@"; }}\nstate="{project.folder}"\n{body}\n'
    project.write(f"bin/{command}", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}:{os.environ['PATH']}")


def assert_no_jobs(cluster):
    wait_until(lambda: not cluster.live_jobs(), "the jobs to end", 30)


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "lsf"])
def test_items_and_ranks_spread_over_the_nodes_in_a_folder_with_an_odd_name(project, request, scheduler):
    cluster = request.getfixturevalue(scheduler)
    project.dir = project.folder / f"{NASTY} %j\n#SBATCH -x\n#PBS -x\n#BSUB -x"
    project.write("data/file", "staged")
    project.write(
        "r.py", "import os\nfrom mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce([os.environ['HPCDL_NODE']]))"
    )
    project.workflow("""
        params: {v: x}
        steps:
          items:
            foreach: {i: {range: 6}}
            data: data
            setup: export S=set
            run: |
              touch "seen-$HPCDL_NODE"; until test $(ls seen-* | wc -l) = 2; do sleep 0.1; done
              echo $(item.i) $(params.v) $S $(cat $(self.data)/file) > $(self.out)/v
            timeout: 100s
            cores: 1
            resources: {nodes: 2}
          ranks:
            foreach: {i: [0, 1]}
            after: items
            ranks: 2
            timeout: 100s
            run: touch at$(item.i); until test -e at0 -a -e at1; do sleep 0.1; done; python r.py > $(self.out)/$RANK
            resources: {nodes: 4, ranks_per_node: 1}
    """)
    project.run("--site", cluster.site, "--dir", project.dir, "--set", f"v={NASTY}")
    written = [(project.out("items") / f"000{i}/v").read_text() for i in range(6)]
    assert written == [f"{i} {NASTY} set staged\n" for i in range(6)]
    nodes = project.attempts("ranks")[0]["nodes"]
    worlds = sorted((project.out("ranks") / f"000{i}/0").read_text() for i in (0, 1))
    assert worlds == sorted([f"{nodes[:2]}\n", f"{nodes[2:]}\n"])
    assert_no_jobs(cluster)


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "lsf"])
def test_cancel_leaves_no_job_and_no_successor(project, request, scheduler):
    cluster = request.getfixturevalue(scheduler)
    project.workflow(f"steps:\n  a: {{run: '{GATE}'}}\n  b: {{run: 'true', after: a}}")
    project.run("--site", cluster.site, "--detach")
    project.wait_for_file("waiting")
    assert len(cluster.live_jobs()) == 2
    project.cli("cancel", project.dir)
    assert_no_jobs(cluster)
    assert (project.status()["state"], project.outcomes("a"), project.lines("ran")) == (
        "cancelled",
        ["cancelled"],
        ["start"],
    )
    project.write("open", "")
    project.cli("run", project.dir, "--detach")
    project.wait_for_state("done")
    assert_no_jobs(cluster)


@pytest.mark.parametrize("scheduler", ["pbs", "lsf"])
def test_a_resumable_command_outlasts_its_walltime_with_nobody_watching(project, request, monkeypatch, scheduler):
    cluster = request.getfixturevalue(scheduler)
    monkeypatch.setenv("STANDIN_MINUTE", "12")
    command = "echo x >> $(self.out)/legs; test $(wc -l < $(self.out)/legs) = 3 || sleep 600"
    project.workflow(f"steps: {{a: {{run: '{command}', resumable: true, signal: USR1, resources: {{walltime: 12s}}}}}}")
    project.run("--site", cluster.site, "--detach")
    project.wait_for_state("done")
    assert project.outcomes("a") == ["walltime", "walltime", "ok"]
    assert_no_jobs(cluster)


def test_a_job_that_its_owner_cancels_is_not_followed_by_another(project, slurm):
    project.workflow(f"steps: {{a: {{run: '{GATE}'}}}}")
    project.run("--site", slurm.site, "--detach")
    project.wait_for_file("waiting")
    subprocess.run(["scancel", project.attempts("a")[0]["job"]], check=True)
    project.wait_for_state("cancelled")
    assert_no_jobs(slurm)
    assert project.lines("ran") == ["start"]


def test_the_successor_takes_over_from_a_killed_supervisor_and_inherits_nothing(project, slurm, faults):
    project.workflow("""
        steps:
          a: {foreach: {i: {range: 4}}, cores: 64, run: echo $(item.i) >> ran, resources: {nodes: 1}}
          b: {after: a, run: 'echo ${SLURM_MEM_PER_CPU-} ${SLURM_ARRAY_JOB_ID-} $SLURM_JOB_NUM_NODES > env', resources: {nodes: 2}}
    """)
    faults.arm("item.kept", done=2)
    inherited = {"SLURM_MEM_PER_CPU": "999999", "SLURM_ARRAY_JOB_ID": "7", "SLURM_CPU_BIND": "mask_cpu:0x80"}
    project.run("--site", slurm.site, "--detach", env=inherited)
    project.wait_for_state("done")
    assert faults.fired("item.kept")
    assert (project.outcomes("a"), project.lines("ran"), project.lines("env")) == (
        ["node_failure", "ok"],
        list("0123"),
        ["2"],
    )
    assert_no_jobs(slurm)


@pytest.mark.parametrize("moment", ["before", "during", "after", "timeout", "late"])
def test_one_job_works_whatever_happens_around_sbatch(project, slurm, faults, monkeypatch, moment):
    project.workflow(f"steps: {{a: {{run: '{GATE}'}}}}")
    mishap = {
        "during": 'real "$@"; kill -9 $PPID',
        "timeout": 'real "$@" > /dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        "late": '(until test -e "$state/waiting"; do sleep 0.1; done; real "$@" > "$state/late") >&- 2>&- & exit 1',
    }
    if moment in mishap:
        wrap(
            project,
            monkeypatch,
            "sbatch",
            f'mkdir "$state/fired" 2> /dev/null || {{ real "$@"; exit; }}\n{mishap[moment]}',
        )
    else:
        faults.arm(f"submit.{moment}")
    if moment in ("before", "during", "after"):
        project.run("--site", slurm.site, code=-signal.SIGKILL)
    driver = project.start("run", "w.yaml", "--site", slurm.site)
    project.wait_for_file("waiting")
    if moment == "late":
        wait_until(
            lambda: project.lines("late") and project.lines("late")[0] not in slurm.live_jobs(), "the loser to exit"
        )
    project.write("open", "")
    project.finish(driver)
    assert faults.fired(f"submit.{moment}") or (project.folder / "fired").exists()
    assert (project.lines("ran"), project.outcomes("a")) == (["start"], ["ok"])
    assert_no_jobs(slurm)


def test_a_job_repeats_a_submission_that_got_no_answer(project, slurm, monkeypatch):
    fail_once = 'grep -q hpcdl-b job.sh && mkdir "$state/fired" && { echo Socket timed out >&2; exit 1; }; real "$@"'
    wrap(project, monkeypatch, "sbatch", fail_once)
    project.workflow("steps:\n  a: {run: 'true'}\n  b: {run: 'true', after: a}")
    project.run("--site", slurm.site, "--detach")
    project.wait_for_state("done")
    assert (project.folder / "fired").exists()


def test_two_runs_at_once_and_coming_back_after_ctrl_c(project, slurm):
    project.workflow(f"steps: {{a: {{run: '{GATE}'}}}}")
    drivers = [project.start("run", "w.yaml", "--site", slurm.site) for _ in range(2)]
    project.wait_for_file("waiting")
    refused = wait_until(lambda: [driver for driver in drivers if driver.poll() is not None], "one to be refused")[0]
    assert "is running" in project.finish(refused, code=2)
    drivers.remove(refused)
    drivers[0].send_signal(signal.SIGINT)
    assert "hpcdl cancel runs/w" in project.finish(drivers[0], code=130)
    assert len(slurm.live_jobs()) == 2
    back = project.start("run", project.dir)
    project.write("open", "")
    project.finish(back)
    assert project.lines("ran") == ["start"]


def test_a_status_command_that_fails_hangs_or_forgets_changes_nothing(project, slurm, monkeypatch):
    body = """
        echo >> "$state/polls"
        test -e "$state/waiting" && case $(( $(wc -l < "$state/polls") / 3 % 3 )) in
          0) echo "slurm_load_jobs error: Unable to contact slurm controller" >&2; exit 1;;
          1) exit 0;;
          2) exec sleep 60;;
        esac
        real "$@"
    """
    wrap(project, monkeypatch, "squeue", body)
    project.workflow(f"steps: {{a: {{run: '{GATE}'}}}}")
    driver = project.start(
        "run", "w.yaml", "--site", extend(project, slurm, command_timeout="1s", poll_interval="0.02s")
    )
    project.wait_for_file("waiting")
    polls = len(project.lines("polls"))
    wait_until(lambda: len(project.lines("polls")) > polls + 9, "every kind of bad answer")
    project.write("open", "")
    project.finish(driver)
    (project.folder / "bin/squeue").unlink()
    assert (project.lines("ran"), project.outcomes("a")) == (["start"], ["ok"])


def test_where_jobs_may_not_submit_detach_says_so_and_once_does_the_work(project, slurm):
    project.workflow("steps:\n  a: {run: 'true'}\n  b: {run: 'true', after: a}")
    site = extend(project, slurm, submit_from_jobs=False)
    assert "hpcdl run --once" in project.run("--site", site, "--detach", code=2)
    project.run("--site", site, "--once")
    assert_no_jobs(slurm)
    assert project.attempts("b") == []
    wait_until(
        lambda: "Done" in project.cli("run", "--once", project.dir) or project.status()["state"] == "done", "cron"
    )


def test_a_refusal_and_a_broken_site_setup_are_shown(project, slurm):
    project.workflow("steps: {a: {run: 'true'}}")
    assert "invalid partition" in project.run("--site", extend(project, slurm, queue="nope"), code=1)
    output = project.run("--site", extend(project, slurm, setup="echo no such module; false"), code=1)
    assert "before hpcdl started in it" in output
    assert "no such module" in output


def test_a_large_input_is_hashed_in_the_job_and_a_touch_reruns_nothing(project, slurm):
    with (project.folder / "big").open("wb") as big:
        big.truncate(600 << 20)
    project.workflow("steps:\n  a: {run: echo >> ran, inputs: big}\n  b: {run: echo >> ran, after: a}")
    project.run("--site", slurm.site)
    assert "Nothing to do" in project.run("--site", slurm.site)
    os.utime(project.folder / "big")
    assert "the job checks whether" in project.run("--site", slurm.site)
    assert len(project.lines("ran")) == 2
    with (project.folder / "big").open("r+b") as big:
        big.write(b"x")
    project.run("--site", slurm.site)
    assert len(project.lines("ran")) == 4


def test_here_uses_the_allocation_and_later_steps_reuse_its_staged_copies(project, slurm):
    project.write("data/file", "x")
    step = "{run: 'echo $SLURM_JOB_ID $(hostname) $(stat -c %i $(self.data)/file) >> ran', data: data, ranks: all, resources: {nodes: 2}"
    project.workflow(f"steps:\n  a: {step}}}\n  b: {step}, after: a}}")
    assert "not inside an allocation" in project.run("--site", slurm.site, "--here", code=2)
    script = f"""
        hpcdl run w.yaml --here --site {slurm.site} && srun ls -A /mnt/nvme > left && echo $SLURM_JOB_ID > job
    """
    slurm.batch(project.folder, "-N2", f"--wrap={script}")
    (job,) = project.lines("job")
    ran = project.lines("ran")
    assert (len(ran), len(set(ran)), {line.split()[0] for line in ran}) == (4, 2, {job})
    assert "wrote 0 files" in project.cli("logs", project.dir, "b")
    assert not [name for name in project.lines("left") if job in name]


def test_doctor_passes_a_good_site_and_says_what_to_change_in_a_bad_one(project, slurm):
    assert "The site works" in project.cli("doctor", "--site", slurm.site, "--framework", "none")
    assert not list(project.folder.glob("hpcdl-doctor-*"))
    bad = extend(project, slurm, launcher_args=["--mpi=none"], storage={"nvme": {"path": "/proc/none"}})
    output = project.cli("doctor", "--site", bad, "--framework", "none", code=1)
    assert "worlds of 1" in output
    assert "→ set launcher: mpiexec" in output
    assert "→ correct the first tier of storage" in output
    assert "→ correct account, queues" in project.cli("doctor", "--site", extend(project, slurm, queue="nope"), code=1)


def test_a_signal_to_the_batch_shell_warns_the_command(project, slurm):
    command = "test -e $(self.out)/saved && exit; save() { touch $(self.out)/saved; exit; }; trap save USR2; touch waiting; sleep 600"
    project.workflow(json.dumps({"steps": {"a": {"run": command, "resumable": True, "signal": "USR2"}}}))
    project.run("--site", slurm.site, "--detach")
    project.wait_for_file("waiting")
    subprocess.run(["scancel", "--batch", "--signal=USR1", project.attempts("a")[0]["job"]], check=True)
    project.wait_for_state("done")
    assert project.outcomes("a") == ["walltime", "ok"]
    assert_no_jobs(slurm)


def test_a_lost_node_is_not_the_commands_fault(project, slurm):
    command = "test -e again || { touch waiting$RANK; sleep 600; }"
    project.workflow(json.dumps({"steps": {"a": {"run": command, "ranks": "all", "resources": {"nodes": 2}}}}))
    project.run("--site", slurm.site, "--detach")
    project.wait_for_file("waiting0")
    project.wait_for_file("waiting1")
    project.write("again", "")
    victim = project.attempts("a")[0]["nodes"][1]
    slurm.control("kill-node", victim)
    project.wait_for_state("done")
    assert project.outcomes("a") == ["node_failure", "ok"]
    assert victim in project.attempts("a")[0]["message"]
    excluded = ["squeue", "-h", "-t", "all", "-j", project.attempts("a")[1]["job"], "-o", "%x"]
    assert subprocess.run(excluded, capture_output=True, text=True, timeout=60).stdout.split() == [victim]
