"""Starts real groups, servers and relays as the supervisor does, for many trainings in turn."""

import dataclasses
import subprocess
import sys
import time

from hpcdl.spec.train import TrainSpec
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE, ClusterSpec
from hpcdl.train.task import Task
from tests.train.launches import HERE, MPIEXEC, Launch, environment, supervisor


def cluster_launch(folder, spec, sizes, work=None):
    launch = Launch.of(folder, spec, work=work)
    servers = spec.get("servers", 1) * TrainSpec.model_validate(spec).stages
    cluster = ClusterSpec(folder / "cluster", sizes, servers, spec.get("relays", 0), shared=supervisor() / folder)
    cluster.create()
    dataclasses.replace(Task.read(folder / "task.json"), cluster=cluster.folder).write(folder / "task.json")
    return launch


def run_clusters(launches, log, seconds=500, **variables):
    """All must have the same groups. Returns what was printed."""
    tasks = [str(launch.folder / "task.json") for launch in launches]
    clusters = [ClusterSpec.read(launch.folder / "cluster") for launch in launches]
    commands = [
        (
            [MPIEXEC, "-n", str(size), sys.executable, "-m", "mpi4py", HERE / "many_tasks.py", *tasks],
            environment(size) | {GROUP_VARIABLE: str(group)},
        )
        for group, size in enumerate(clusters[0].group_sizes)
    ]
    for role in ("server", "relay"):
        for number in range(max(getattr(cluster, f"{role}s") for cluster in clusters)):
            commands.append(([sys.executable, HERE / "many_helpers.py", role, str(number), *tasks], environment(1)))
    with log.open("a") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        processes = [subprocess.Popen(argv, env=env | variables, **options) for argv, env in commands]
    try:
        deadline = time.monotonic() + seconds
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            outcomes = [launch.folder / "outcome.json" for launch in launches]
            failed = [text for file in outcomes if file.exists() and (text := file.read_text()).startswith('"')]
            assert not failed and time.monotonic() < deadline, f"{failed}\n{log.read_text()[-6000:]}"
            time.sleep(0.2)
        assert not any(codes), log.read_text()[-6000:]
    finally:
        for process in processes:
            process.kill()
            process.wait(30)
    return log.read_text()
