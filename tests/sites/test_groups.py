"""Hybrid training on the Slurm cluster."""

import json

import pytest

from tests.clusters import wait_until
from tests.sites.test_training import CROWDED
from tests.training import write_numpy_training


@pytest.mark.slow
def test_hybrid_takes_one_group_per_switch_and_stops_with_a_checkpoint(project, slurm, numpy_learner):
    write_numpy_training(project)
    project.edit("xla: false", "xla: false\n      strategy: hybrid\n      callbacks: watch.py:Note")
    project.edit("nodes: 2", "nodes: 4")
    project.write(
        "watch.py",
        """
        import os, pathlib, signal, sys
        from hpcdl.train.param_server.cluster_spec import ClusterSpec
        from hpcdl.train.task import Task
        class Note:
            def on_epoch_end(self, model, epoch, logs):
                cluster = ClusterSpec.read(Task.read(pathlib.Path(sys.argv[1])).cluster)
                for number in range(cluster.servers):
                    pathlib.Path(f"server-{number}").write_text(cluster.address(f"server {number}"))
                if epoch == 0:
                    os.kill(os.getpid(), signal.SIGUSR1)
        """,
    )
    project.run("--site", slurm.site, "fit", env=CROWDED)
    assert project.outcomes("fit") == ["walltime", "ok"]
    assert "[0] resuming after epoch 1" in project.cli("logs", project.dir, "fit")
    layout = json.loads((project.out("fit") / "layout.json").read_text())
    assert (layout["groups"], layout["servers"]) == ([["n1", "n3"], ["n2", "n4"]], ["n3", "n4"])
    for number, node in enumerate(layout["servers"]):
        own = slurm.control("exec", node, "getent", "hosts", node).split()[0]
        assert f"tcp://{own}:" in (project.folder / f"server-{number}").read_text()
    lines = [json.loads(line) for line in (project.out("fit") / "metrics.jsonl").read_text().splitlines()]
    assert [sum(line["group_samples"]) for line in lines] == [320] * 3
    assert lines[-1]["loss"] < lines[0]["loss"]
    wait_until(lambda: not slurm.live_jobs(), "the jobs to end", 30)
