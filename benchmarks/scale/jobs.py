"""Real jobs on many virtual nodes: their calls on the run folder, and what their supervisor takes.

python -m benchmarks scale_jobs [--nodes N...] [--kinds sync hybrid command]
"""

import argparse
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.recovery.trainings import Training, wait_for
from benchmarks.results import at_most, figure, report, report_text
from benchmarks.strategies.common import synthetic
from tests.training import ON_NUMPY

KINDS = ("sync", "hybrid", "command")
NODES_IN_A_GROUP = 8
SAMPLES = 25_600
MODEL = """
import time
from tests.numpy_framework import Network, Sgd

class Slow(Network):
    def update(self, gradients):
        time.sleep(0.5)
        super().update(gradients)

def build(shapes):
    return Slow([*shapes["x"], 8, 1], Sgd(0.01))
"""
COMMAND = """
exec 9<> <(:)  # to wait on, as 256 new `sleep`s a second would take both cores
trap 'echo stopped $EPOCHREALTIME; exit' USR1
echo started
while :; do read -t 1 -u 9 || :; echo step; done
"""
TRACED = "%file,getdents64,write,pwrite64,fsync"
TRACED_AT_ONCE = 128
"""With a thousand processes under `strace`, the job stands still."""


def is_traced(process: psutil.Process) -> bool:
    """Or gone."""
    try:
        return process.status() == "zombie" or "TracerPid:\t0\n" not in Path(f"/proc/{process.pid}/status").read_text()
    except (OSError, psutil.Error):
        return True


def calls_a_second(training: Training, processes: list[psutil.Process], seconds: float) -> float:
    """Those that these running processes, and their new children, make on the run folder."""
    trace = training.folder / f"calls-{processes[0].pid}"
    to_file = f"|grep --line-buffered -F {shlex.quote(str(training.dir))} > {shlex.quote(str(trace))}"
    argv = ["strace", "-f", "-y", "-qq", "-s0", f"-etrace={TRACED}", "-o", to_file]
    strace = subprocess.Popen([*argv, *(f"-p{process.pid}" for process in processes)], stderr=subprocess.DEVNULL)

    def calls() -> int:
        return sum("resumed>" not in line for line in trace.read_text().splitlines())

    try:
        wait_for(lambda: trace.exists() and all(map(is_traced, processes)), "strace to attach", 300)
        before = calls()
        time.sleep(seconds)
        return (calls() - before) / seconds
    finally:
        strace.terminate()
        strace.wait(120)


def measure(kind: str, nodes: int, folder: Path, data: str, seconds: float = 10) -> dict[str, float]:
    keys = {"data": data, "batch_size": nodes, "epochs": 1000}
    if kind == "hybrid":
        keys |= {"strategy": "hybrid", "groups": max(2, nodes // NODES_IN_A_GROUP), "batch_size": NODES_IN_A_GROUP}
    site = {"extends": "local", "warm_restarts": False}  # one machine has no memory for twice the ranks
    training = Training(folder, site, keys, {"nodes": nodes}, MODEL)
    if kind == "command":
        step = {"run": COMMAND, "ranks": "all", "resumable": True, "signal": "USR1", "resources": {"nodes": nodes}}
        (folder / "workflow.yaml").write_text(json.dumps({"steps": {"fit": step}}))
    training.environ |= ON_NUMPY | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}

    def output() -> list[str]:
        log = training.attempt_folder() / "output.log" if training.attempts() else folder / "none"
        return log.read_text().split() if log.exists() else []

    def work_done() -> int:
        assert training.status()["state"] != "failed", training.status()
        return output().count("step") // nodes if kind == "command" else training.progress().get("done", 0)

    try:
        training.start_driver("fit", "--detach")
        least = 2 * keys.get("groups", 1)
        wait_for(
            lambda: work_done() >= least and (kind != "command" or output().count("started") == nodes), "work", 900
        )
        supervisor = training.supervisor()
        cpu = sum(supervisor.cpu_times()[:2])
        time.sleep(seconds)
        figures = {"cpu": (sum(supervisor.cpu_times()[:2]) - cpu) / seconds, "memory": supervisor.memory_info().rss}
        done, processes = work_done(), training.processes()
        turns = [processes[at : at + TRACED_AT_ONCE] for at in range(0, len(processes), TRACED_AT_ONCE)]
        figures["calls"] = sum(calls_a_second(training, some, seconds) for some in turns)
        assert work_done() > done and figures["calls"], "the job stood still while it was traced"
        assert [one["restarts"] for one in training.attempts()] == [0], training.attempts()
        if kind == "command":
            log, warned = training.attempt_folder() / "output.log", time.time()
            supervisor.send_signal(signal.SIGUSR1)
            wait_for(lambda: log.read_text().count("stopped") == nodes, "all ranks to stop")
            stops = (float(line.split()[-1]) for line in log.read_text().splitlines() if "stopped" in line)
            figures["stop"] = max(stops) - warned
        return figures
    finally:
        training.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    if not shutil.which("strace"):
        sys.exit("this benchmark needs strace")
    # A rank that waits in MPI sleeps this long between looks. Otherwise 256 of them leave no core for the work.
    Path("/proc/self/timerslack_ns").write_text("20000000")
    with tempfile.TemporaryDirectory() as scratch:
        data = synthetic(Path(scratch, "data"), validated=False, x=[[0.0] * 6] * SAMPLES, y=[[0.0]] * SAMPLES)
        for kind in options.kinds:
            runs = [measure(kind, nodes, Path(scratch, f"{kind}-{nodes}"), data) for nodes in options.nodes]

            def each(name: str, factor: float = 1, runs: list[dict[str, float]] = runs) -> str:
                return ", ".join(figure(factor * run[name]) for run in runs)

            what = "A command" if kind == "command" else f"`{kind}`"
            what += f" on {', '.join(map(str, options.nodes))} nodes: most calls on the run folder"
            report(what, max(run["calls"] for run in runs), "a second", at_most(50), each("calls"))
            report_text("… its supervisor", f"{each('cpu', 100)}% of a core; {each('memory', 1e-6)} MB")
            if kind == "command":
                report("… a warning reaches the last rank", runs[-1]["stop"], "s", at_most(2), f"{each('stop')} s")


if __name__ == "__main__":
    main()
