"""Nodes that lose their power, on real Slurm."""

import json
import signal
import subprocess
import time

import numpy as np
import pytest

from tests.clusters import wait_until
from tests.support import has_ended, is_agent, outermost
from tests.training import losses, write_numpy_training

DAWDLE = """
import os, time
def dawdle(sample, rng):
    if os.path.exists("slow"):
        time.sleep(0.05)
    return sample
"""


def slurm_says(*argv):
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout.strip()


def assert_all_gone(project, slurm):
    wait_until(lambda: not slurm.live_jobs(), "the jobs to end", 30)
    project.assert_nothing_left()


def test_a_training_goes_on_in_its_job_on_a_spare_and_then_on_the_survivors(project, slurm, numpy_learner):
    write_numpy_training(project)
    project.write("slow.py", DAWDLE)
    project.edit("      xla: false", "      xla: false\n      augment: slow.py:dawdle")
    project.run("fit", "--dir", "unbroken")
    project.edit("resources: {nodes: 2}", "resources: {nodes: 3, spare_nodes: 1, min_nodes: 2}")
    project.write("slow", "")
    driver = project.start("run", "w.yaml", "fit", "--site", slurm.site)

    def newest_checkpoint():
        return max(project.dir.glob("steps/fit/versions/*/work/checkpoints/[!.]*.json"), default=None)

    wait_until(lambda: newest_checkpoint() or driver.poll() is not None, "a checkpoint", 240)
    assert driver.poll() is None, project.finish(driver)
    first, *_, third, spare = project.attempts("fit")[0]["nodes"]
    slurm.control("kill-node", third)
    wait_until(lambda: project.attempts("fit")[0]["restarts"], "the restart")
    before = newest_checkpoint()
    wait_until(lambda: newest_checkpoint() != before, "the training to go on", 240)
    (layout,) = project.dir.glob("steps/fit/versions/*/out-1/layout.json")
    assert spare in json.loads(layout.read_text())["groups"][0]
    slurm.control("kill-node", spare)
    (project.folder / "slow").unlink()
    project.finish(driver)

    (attempt,) = project.attempts("fit")
    assert [(one["cause"], one["node"]) for one in attempt["failures"]] == [
        ("node_failure", third),
        ("node_failure", spare),
    ]
    (group,) = json.loads((project.out("fit") / "layout.json").read_text())["groups"]
    assert len(group) == 2 and first in group
    np.testing.assert_allclose(losses(project.out("fit")), losses(project.folder / "unbroken/steps/fit/out"), atol=1e-5)
    assert_all_gone(project, slurm)


def test_a_command_has_not_ended_well_if_its_last_rank_is_lost_with_its_node(project, slurm):
    command = "if [ $RANK = 1 ] && mkdir waiting; then sleep 600; fi; touch $(self.out)/$RANK ended$RANK"
    step = {"run": command, "ranks": "all", "resources": {"nodes": 2, "spare_nodes": 1}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    driver = project.start("run", "w.yaml", "--site", slurm.site)
    project.wait_for_file("waiting")
    project.wait_for_file("ended0")
    wait_until(lambda: not project.processes(lambda one: one.environ().get("RANK") == "0"), "rank 0 to end")
    slurm.control("kill-node", project.attempts("a")[0]["nodes"][1])
    project.finish(driver)
    assert sorted(path.name for path in project.out("a").iterdir()) == ["0", "1"]
    assert [attempt["restarts"] for attempt in project.attempts("a")] == [1]


def test_the_ranks_of_a_killed_launcher_end_before_the_next_start_and_a_requeued_job_yields(project, slurm):
    command = "flock -n lock$RANK sh -c 'echo x >> ran; until test -e open; do sleep 0.1; done'"
    step = {"run": command, "ranks": "all", "resumable": True, "resources": {"nodes": 2}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    driver = project.start("run", "w.yaml", "--site", slurm.site)
    wait_until(lambda: len(project.lines("ran")) == 2, "the first launch")
    (launcher,) = outermost(project.processes(lambda one: one.name() == "srun" and "--mpi=pmi2" in one.cmdline()))
    launcher.kill()
    wait_until(lambda: len(project.lines("ran")) == 4 or driver.poll() is not None, "the second launch")
    job = project.attempts("a")[0]["job"]
    slurm_says("scontrol", "update", f"JobId={job}", "Requeue=1")
    slurm_says("scontrol", "requeue", job)
    wait_until(lambda: len(project.lines("ran")) == 6 or driver.poll() is not None, "the next job")
    project.write("open", "")
    project.finish(driver)
    assert [(one["outcome"], one["restarts"]) for one in project.attempts("a")] == [("preempted", 1), ("ok", 0)]
    assert_all_gone(project, slurm)


def test_a_requeue_is_named_with_nobody_watching(project, slurm):
    project.workflow(
        json.dumps({"steps": {"a": {"run": "echo x >> ran; test -e again || { touch again; sleep 600; }"}}})
    )
    project.run("--site", slurm.site, "--detach")
    project.wait_for_file("again")
    job = project.attempts("a")[0]["job"]
    slurm_says("scontrol", "update", f"JobId={job}", "Requeue=1")
    slurm_says("scontrol", "requeue", job)
    wait_until(lambda: slurm_says("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "the job to wait")
    time.sleep(2)  # a node refuses a job that starts again within the second in which it was killed
    slurm_says("scontrol", "update", f"JobId={job}", "StartTime=now")
    project.wait_for_state("done", seconds=240)
    assert project.outcomes("a") == ["preempted", "ok"] and len(project.lines("ran")) == 2
    assert_all_gone(project, slurm)


def test_a_lost_batch_host_is_followed_by_the_successor_with_nobody_watching(project, slurm):
    command = "test -e again || { touch waiting; sleep 600; }"
    project.workflow(json.dumps({"steps": {"a": {"run": command, "resources": {"nodes": 2, "walltime": "2h"}}}}))
    project.run("--site", slurm.site, "--detach")
    project.wait_for_file("waiting")
    project.write("again", "")
    wait_until(lambda: project.processes(is_agent), "the second node's agent")
    host = slurm_says("squeue", "-h", "-j", project.attempts("a")[0]["job"], "-o", "%B")
    slurm.control("kill-node", host)
    project.wait_for_state("done", seconds=150)
    lost, successor = project.attempts("a")
    assert (lost["outcome"], lost["node"], successor["outcome"]) == ("node_failure", host, "ok")
    assert_all_gone(project, slurm)


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_lost_node_or_worker_costs_only_its_items(project, slurm, ranks):
    command = 'echo "$(item.i) $HPCDL_NODE" >> ran${RANK:-0}; until test -e open; do sleep 0.2; done'
    cores = {"ranks": 2} if ranks else {"cores": 2}
    step = {"run": command, "foreach": {"i": {"range": 6}}, "resources": {"nodes": 3}, **cores}
    project.workflow(json.dumps({"steps": {"a": step}}))
    keys = {"extends": str(slurm.site), "heartbeat_timeout": "20s", "node": {"cores": 2}}
    driver = project.start("run", "w.yaml", "--site", project.write("site.yaml", json.dumps(keys)))
    wait_until(lambda: len(project.lines("ran0")) == 3, "an item on each node", 150)
    held = {node: item for item, node in map(str.split, project.lines("ran0"))}
    _, other, victim = project.attempts("a")[0]["nodes"]
    again = [held[victim]]
    if not ranks:
        (shell,) = outermost(project.processes(lambda p: p.name() == "bash" and p.environ().get("HPCDL_NODE") == other))
        shell.parent().send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(shell.pid), "the worker's command to be ended")
        again.append(held[other])
    slurm.control("kill-node", victim)
    project.write("open", "")
    project.finish(driver)
    (attempt,) = project.attempts("a")
    started = [line.split()[0] for line in project.lines("ran0")]
    assert sorted(started) == sorted([*"012345", *again])
    assert ("node_failure", victim) in [(one["cause"], one["node"]) for one in attempt["failures"]]
    assert_all_gone(project, slurm)
