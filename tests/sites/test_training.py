"""The demo, and long trainings, on schedulers."""

import json
import re

import pytest

from tests.clusters import wait_until
from tests.training import weights, write_numpy_training

pytestmark = pytest.mark.slow

# The nodes of the test clusters share two cores.
CROWDED = {"OMP_NUM_THREADS": "1"}
PARSL = {"parsl": {"provider": "SlurmProvider"}}
NUMPY_DEMO = """
import numpy as np
from tests.numpy_framework import Network, Sgd

class Forecast(Network):
    '''As the demo's: the mean of the past years, corrected from the departures from it around each place.'''

    def patches(self, past):
        departures = np.pad(10 * (past - past.mean(axis=1, keepdims=True)), [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(departures, (3, 3), (2, 3))
        return np.moveaxis(windows, 1, 3).reshape(-1, 9 * past.shape[1])

    def predict(self, past):
        return past.mean(axis=1) + 0.1 * super().predict(self.patches(past)).reshape(len(past), *past.shape[2:])

    def loss_and_gradients(self, past, next):
        wanted = 10 * (next - past.mean(axis=1))
        loss, gradients = super().loss_and_gradients(self.patches(past), wanted.reshape(-1, 1))
        factor = 0.01 / (past.shape[2] * past.shape[3])
        return factor * loss, {name: factor * value for name, value in gradients.items()}

def build(shapes):
    model = Forecast([9 * shapes["past"][0], 1], Sgd(3.0))
    model.write({name: 0 * model.values[name] for name in model.learned})
    return model
"""


@pytest.mark.parametrize(
    ("scheduler", "keys"),
    [("slurm", {}), ("slurm", PARSL), ("slurm_with_accounting", {}), ("pbs", {}), ("lsf", {})],
    ids=["slurm", "parsl", "accounting", "pbs", "lsf"],
)
def test_the_demo_runs_on_four_nodes(project, request, scheduler, keys):
    """Unchanged on plain Slurm. To the other schedulers the framework makes no difference."""
    cluster = request.getfixturevalue(scheduler)
    site = project.write("site.yaml", json.dumps({"extends": str(cluster.site), **keys}))
    project.cli("init", "climate_forecast", ".")
    if keys or scheduler != "slurm":
        request.getfixturevalue("numpy_learner")
        project.write("model.py", NUMPY_DEMO)
        project.edit("model_$(params.framework).py", "model.py", "workflow.yaml")
    project.cli("run", "workflow.yaml", "--site", site, "--dir", project.dir, "--set", "nodes=4", env=CROWDED)
    assert json.loads((project.out("forecast") / "results.json").read_text())["errors"]["next"]["rmse"] <= 0.72
    (group,) = json.loads((project.out("fit") / "layout.json").read_text())["groups"]
    assert sorted(group) == sorted(set(project.attempts("fit")[0]["nodes"]))
    assert len(group) == 4
    wait_until(lambda: not cluster.live_jobs(), "the jobs to end", 30)


def test_groups_follow_the_switches_and_training_reads_only_the_staged_copy(project, slurm, numpy_learner):
    write_numpy_training(project)
    project.edit("xla: false", "xla: false\n      groups: 2\n      augment: watch.py:note")
    project.edit("nodes: 2", "nodes: 4")
    project.write(
        "watch.py",
        """
        import os, pathlib, socket, time, psutil
        while not os.path.exists("away"):
            time.sleep(0.1)
        def note(sample, rng):
            if os.path.exists(f"rank{os.environ['RANK']}"):
                return sample
            process = psutil.Process()
            paths = [f.path for f in process.open_files()] + [m.path for m in process.memory_maps()]
            shards = sorted({path for path in paths if path.endswith(".h5")})
            pathlib.Path(f"rank{os.environ['RANK']}").write_text("\\n".join([socket.gethostname(), *shards]))
            return sample
        """,
    )
    project.run("--site", slurm.site, "dataset")
    # Once the copies are made, the shared side goes away.
    shared = project.out("dataset").resolve()
    size = sum(file.stat().st_size for file in [*shared.rglob("*.h5"), shared / "manifest.json"])
    driver = project.start("run", "w.yaml", "--site", slurm.site, "fit", env=CROWDED)
    summary = wait_until(lambda: re.search(r"read ([\d,]+) of", project.all_logs()), "staging")
    (shared / "train").rename(project.folder / "away")
    project.finish(driver)
    assert int(summary[1].replace(",", "")) <= 1.05 * size
    assert json.loads((project.out("fit") / "layout.json").read_text())["groups"] == [["n1", "n3"], ["n2", "n4"]]
    seen = [project.lines(f"rank{rank}") for rank in range(4)]
    assert [lines[0] for lines in seen] == ["n1", "n3", "n2", "n4"]
    assert all(lines[1:] and all(path.startswith("/mnt/nvme/") for path in lines[1:]) for lines in seen)
    assert seen[1][1].split("/")[3] not in slurm.control("exec", "n3", "ls", "/mnt/nvme")


def test_a_copy_that_is_cut_short_or_damaged_is_repaired_on_the_cluster(project, slurm):
    write_numpy_training(project)
    project.edit("resources: {nodes: 1}", "resources: {nodes: 2}")  # converts on Parsl's workers
    project.run("--site", slurm.site, "dataset")
    project.write(
        "job.sh",
        """
        #!/bin/bash -e
        trap 'srun rm -rf /mnt/nvme/copy' EXIT
        hpcdl stage runs/w/steps/dataset/out /mnt/nvme/copy
        srun -N1 -w n2 bash -c 'truncate -s 100 /mnt/nvme/copy/train/*.h5'
        srun -N1 -w n3 bash -c 'printf damage | dd of=$(ls /mnt/nvme/copy/val/*.h5) bs=1 seek=3000 conv=notrunc'
        hpcdl stage runs/w/steps/dataset/out /mnt/nvme/copy
        for split in train val; do srun diff -r runs/w/steps/dataset/out/$split /mnt/nvme/copy/$split; done
        """,
    )
    output = slurm.batch(project.folder, "-N4", "job.sh")
    assert "wrote 2 files" in output


def test_a_training_of_three_walltimes_finishes_alone_with_the_weights_of_an_unbroken_run(
    project, slurm, numpy_learner
):
    write_numpy_training(project)
    project.run("fit", "--dir", "unbroken", "--set", "epochs=6", env=CROWDED)
    # Each job trains two epochs at full speed, then crawls until its time is up.
    project.write(
        "slow.py",
        """
        import time
        epochs_in_this_job = []
        class Crawl:
            def on_epoch_end(self, model, epoch, logs):
                epochs_in_this_job.append(epoch)
            def on_train_batch_end(self, model, batch, logs):
                time.sleep(4 if len(epochs_in_this_job) >= 2 else 0)
        """,
    )
    project.edit("xla: false", "xla: false\n      callbacks: slow.py:Crawl")
    project.edit("nodes: 2", "nodes: 2, walltime: 1m")
    project.run("fit", "--site", slurm.site, "--detach", "--set", "epochs=6", env=CROWDED)
    assert not project.processes(slurm.is_on_login_node)
    project.wait_for_state("done", seconds=400)
    *cut_short, last = project.outcomes("fit")
    assert (len(cut_short) >= 2, set(cut_short), last) == (True, {"walltime"}, "ok")
    assert weights(project.out("fit")) == weights(project.folder / "unbroken/steps/fit/out")
    wait_until(lambda: not slurm.live_jobs(), "the jobs to end", 30)
