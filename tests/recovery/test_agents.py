"""The node agents: their loss, what they start without a launcher, the standbys, and who may talk to the supervisor."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import hpcdl
from hpcdl.control.client import ControlClient
from hpcdl.control.messages import encode
from hpcdl.control.server import ControlServer
from tests.clusters import STANDINS, wait_until
from tests.support import has_ended, is_agent, outermost, send
from tests.train.launches import MPIEXEC
from tests.training import weights, write_numpy_training

DAWDLE = """
import os, time
def dawdle(sample, rng):
    if os.path.exists("slow"):
        time.sleep(0.1)
    return sample
"""


def with_keys(project, site, **keys):
    return project.write("site.yaml", json.dumps({"extends": str(site), **keys}))


@pytest.mark.parametrize(
    ("number", "cause", "words"),
    [
        (signal.SIGKILL, "crash", "the agent on n2 was lost"),
        pytest.param(signal.SIGTERM, "crash", "on n2, was killed by signal 15", marks=pytest.mark.slow),
        pytest.param(signal.SIGSTOP, "hang", "ran on n2, whose agent stopped answering", marks=pytest.mark.slow),
    ],
)
def test_the_ranks_of_a_lost_agent_end_before_a_new_agent_starts_them_again(project, number, cause, words):
    wait = "trap : TERM; echo x >> ran; until test -e open; do sleep 0.1; done"
    step = {"run": f"flock -n lock$RANK sh -c '{wait}'", "ranks": 2, "resumable": True, "resources": {"nodes": 2}}
    project.workflow(json.dumps({"steps": {"a": step | {"signal": "USR1"}}}))
    driver = project.start("run", "w.yaml", "--site", project.site(heartbeat_timeout="12s"))
    wait_until(lambda: len(project.lines("ran")) == 2, "the first launch")
    (agent,) = outermost(project.processes(is_agent))
    agent.send_signal(number)
    wait_until(lambda: len(project.lines("ran")) == 4 or driver.poll() is not None, "the second launch")
    project.write("open", "")
    project.finish(driver)
    (attempt,) = project.attempts("a")
    (failure,) = attempt["failures"]
    assert (failure["cause"], failure["node"]) == (cause, "n2") and words in failure["message"]
    project.assert_nothing_left()


def test_a_rank_that_leaves_without_finalizing_mpi_does_not_cut_the_others_short(project):
    leave = "time.sleep(MPI.COMM_WORLD.rank); open(f'ended{MPI.COMM_WORLD.rank}', 'x'); os._exit(0)"
    step = {"run": ["python", "-c", f"import os, time; from mpi4py import MPI; {leave}"], "ranks": 2}
    project.workflow(json.dumps({"steps": {"a": step}}))
    project.run()
    assert (project.folder / "ended1").exists() and project.attempts("a")[0]["restarts"] == 0


def test_all_that_the_ranks_print_reaches_the_log_in_whole_lines(project):
    command = "seq -f '%0200g' 15000; printf 'caf\\351 without an end'"
    project.workflow(json.dumps({"steps": {"a": {"run": command, "ranks": 2, "resources": {"nodes": 2}}}}))
    project.run()
    lines = Path(project.attempts("a")[0]["log"]).read_bytes().splitlines()
    for label in (b"[0] ", b"[1] "):
        own = [line.removeprefix(label) for line in lines if line.startswith(label)]
        assert own == [*(b"%0200d" % number for number in range(1, 15001)), b"caf\xe9 without an end"]


@pytest.mark.slow
def test_groups_of_one_rank_cost_no_launch(project, numpy_learner):
    write_numpy_training(project)
    project.edit("      xla: false", "      xla: false\n      strategy: downpour")
    project.edit("  fit:\n", "  fit:\n    stage: none\n")
    launcher = project.write(
        "mpiexec", f'#!/bin/sh\necho "with $1" >> "{project.folder}/launches"\nexec {MPIEXEC} "$@"\n'
    )
    launcher.chmod(0o755)
    site = project.site(launcher=str(launcher))
    project.run("fit", "--site", site)
    assert json.loads((project.out("fit") / "layout.json").read_text())["groups"] == [["n1"], ["n2"]]
    assert project.lines("launches") == []
    project.edit("strategy: downpour", "strategy: sync")
    project.run("fit", "--site", site)
    assert project.lines("launches").count("with -n") == 1


@pytest.mark.slow
def test_a_standby_takes_over_from_a_killed_rank_and_changes_no_result(project, numpy_learner):
    write_numpy_training(project)
    project.write("slow.py", DAWDLE)
    project.edit("      xla: false", "      xla: false\n      augment: slow.py:dawdle")
    project.run("fit", "--dir", "unbroken", "--set", "epochs=12")
    project.write("slow", "")
    driver = project.start("run", "w.yaml", "fit", "--set", "epochs=12")

    def ranks(is_standby):
        return project.processes(
            lambda one: one.cmdline()[2:4] == ["-m", "hpcdl.train"] and is_waiting(one) == is_standby
        )

    def is_waiting(process):
        return Path(f"/proc/{process.pid}/oom_score_adj").read_text().strip() == "1000"

    def has_mpi(process):
        return "libmpi" in Path(f"/proc/{process.pid}/maps").read_text()

    standbys = wait_until(lambda: len(found := ranks(True)) == 2 and found, "the standbys")
    wait_until(lambda: all("pipe" in Path(f"/proc/{one.pid}/wchan").read_text() for one in standbys), "them to wait")
    first = ranks(False)
    assert len(first) == 2 and all(map(has_mpi, first)) and not any(map(has_mpi, standbys))
    first[1].kill()
    wait_until(lambda: all(map(has_mpi, standbys)), "the standbys to start MPI")
    assert all(has_ended(one.pid) for one in first) and not any(map(is_waiting, standbys))
    (project.folder / "slow").unlink()
    project.finish(driver)
    assert [attempt["restarts"] for attempt in project.attempts("fit")] == [1]
    assert weights(project.out("fit")) == weights(project.folder / "unbroken/steps/fit/out")
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "module"), [("keras", "tensorflow"), ("torch", "torch")])
def test_a_framework_loads_for_a_standby_without_starting_mpi(framework, module):
    code = f"import sys, hpcdl.train.launch, hpcdl.frameworks.{framework} as f; f.preload('auto'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200).stdout.split()
    assert module in loaded and "mpi4py.MPI" not in loaded


@pytest.mark.slow
def test_lost_pools_of_conversion_workers_are_replaced(project, pbs, faults):
    for number in range(4):
        with h5py.File(project.folder / f"{number}.h5", "w") as file:
            file["x"] = np.arange(10.0) + 10 * number
    step = {"convert": {"files": "*.h5", "fields": {"x": {"source": "x"}}}, "resources": {"nodes": 2}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    faults.arm("convert.shard", "freeze")
    site = with_keys(project, pbs.site, heartbeat_timeout="12s", node={"cores": 1})
    driver = project.start("run", "w.yaml", "--site", site)
    project.wait_until_frozen()
    pools = outermost(
        project.processes(lambda one: "parsl.executors.high_throughput.process_worker_pool" in one.cmdline())
    )
    assert len(pools) == 2
    send(pools, signal.SIGKILL)
    project.finish(driver)
    assert project.outcomes("a") == ["ok"] and project.all_logs().count("starting another") == 2
    assert hpcdl.open_dataset(project.out("a"))[:]["x"].tolist() == list(range(40))


@pytest.mark.slow
def test_nodes_that_cannot_reach_the_supervisor_are_told_what_to_set(project, pbs):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    cut_off = f'unshare --net sh -c \'ip link set lo up; exec "$0" "$@"\' {STANDINS / "pals" / "mpiexec"} "$@"'
    launcher = project.write("mpiexec", f"#!/bin/sh\nexec {cut_off}\n")
    launcher.chmod(0o755)
    project.workflow("steps: {a: {run: 'true', ranks: 2, resources: {nodes: 2}}}")
    said = project.run("--site", with_keys(project, pbs.site, launcher=str(launcher), command_timeout="5s"), code=1)
    assert "cannot reach the job's supervisor at tcp://127.0.0.1" in said and "address_interface" in said


@pytest.mark.slow
def test_a_spare_takes_the_place_of_a_node_on_which_no_agent_starts(project, pbs):
    broken = 'case "$STANDIN_HOST $*" in "127.0.1.2 "*node_agent*) exit 1;; esac; exec "$@"'
    project.write("broken", f"#!/bin/sh\n{broken}\n").chmod(0o755)
    step = {"run": "touch $(self.out)/$HPCDL_NODE", "ranks": "all", "resources": {"nodes": 2, "spare_nodes": 1}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    keys = {"launcher_args": [str(project.folder / "broken")], "command_timeout": "5s"}
    project.run("--site", with_keys(project, pbs.site, **keys))
    assert sorted(path.name for path in project.out("a").iterdir()) == ["127.0.1.1", "127.0.1.3"]
    assert [(one["cause"], one["node"]) for one in project.attempts("a")[0]["failures"]] == [
        ("node_failure", "127.0.1.2")
    ]


def test_only_a_peer_with_the_key_is_heard(tmp_path):
    server = ControlServer(tmp_path / "control.json")
    client = ControlClient(tmp_path / "control.json")
    try:
        assert stat.S_IMODE((tmp_path / "control.json").stat().st_mode) == 0o600
        for is_encrypted in (False, True):
            with zmq.Context.instance().socket(zmq.DEALER) as peer, peer.get_monitor_socket() as monitor:
                peer.linger, monitor.rcvtimeo = 0, 30_000
                if is_encrypted:
                    peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
                    peer.curve_serverkey = zmq.curve_keypair()[0]
                peer.connect(client.address)
                peer.send(encode("put", key="stop", value=True))
                while (event := recv_monitor_message(monitor)["event"]) != zmq.EVENT_DISCONNECTED:
                    assert event != zmq.EVENT_HANDSHAKE_SUCCEEDED
                peer.disable_monitor()
        client.put("progress", 3)
        assert client.flush(30) and (server.get("progress"), server.get("stop")) == (3, None)
    finally:
        client.close()
        server.close()


@pytest.mark.slow
def test_a_rank_that_the_end_of_its_job_reaches_first_is_not_blamed(project, pbs):
    command = "test $RANK = 0 -o -e pid || { echo $$ > new; mv new pid; exec sleep 500; }"
    step = {"run": command, "ranks": 2, "resumable": True, "resources": {"nodes": 2}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    driver = project.start("run", "w.yaml", "--site", pbs.site)
    (pid,) = wait_until(lambda: project.lines("pid"), "the rank")
    supervisor = project.supervisor("a")
    launch = [int(pid), *(one.pid for one in psutil.Process(int(pid)).parents() if supervisor in one.parents())]
    os.kill(int(pid), signal.SIGTERM)
    wait_until(lambda: all(map(has_ended, launch)), "the end of the rank and its launcher")
    time.sleep(0.5)
    supervisor.terminate()
    project.finish(driver)
    assert [attempt["failures"] for attempt in project.attempts("a")] == [[], []]
