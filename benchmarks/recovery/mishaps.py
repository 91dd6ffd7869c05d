"""The faults of the chaos benchmark. Each returns only when it has proof that it struck."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.machine import SLURM_CLUSTER
from benchmarks.recovery.trainings import wait_for
from hpcdl.store.atomic import replacing


def command(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True, timeout=300).stdout


class Mishaps:
    def __init__(self, training, random):
        self.training, self.random = training, random
        self.frozen_driver = None

    def _setbacks(self):
        return [
            cause
            for attempt in self.training.attempts()
            for cause in (*(failure["cause"] for failure in attempt["failures"]), attempt["cause"])
            if cause
        ]

    @contextlib.contextmanager
    def _expecting(self, *causes):
        """Also checks the diagnosis."""
        before = len(self._setbacks())
        yield
        cause = wait_for(lambda: self._setbacks()[before:], "the fault to be noticed")[0]
        assert cause in causes, f"the fault was taken for {cause}, not for {causes}"

    def _signal(self, processes, number, *causes):
        with self._expecting(*causes):
            self.random.choice(processes).send_signal(number)

    def _servers(self):
        return [one for one in self.training.processes("-m", "hpcdl.train.param_server") if "server" in one.cmdline()]

    def kill_rank(self):
        self._signal(self.training.ranks(), signal.SIGKILL, "crash")

    def freeze_rank(self):
        self._signal(self.training.ranks(), signal.SIGSTOP, "hang")

    def kill_server(self):
        self._signal(self._servers(), signal.SIGKILL, "crash")

    def freeze_server(self):
        self._signal(self._servers(), signal.SIGSTOP, "hang")

    def _working_agents(self):
        """Those whose node has a rank. Each host of the test cluster has a network of its own."""
        busy = {os.readlink(f"/proc/{rank.pid}/ns/net") for rank in self.training.ranks()}
        return [agent for agent in self.training.agents() if os.readlink(f"/proc/{agent.pid}/ns/net") in busy]

    def kill_agent(self):
        self._signal(self._working_agents(), signal.SIGKILL, "crash")

    def freeze_agent(self):
        self._signal(self._working_agents(), signal.SIGSTOP, "hang")

    def kill_supervisor(self):
        is_local = self.training.site["extends"] == "local"
        self._signal([self.training.supervisor()], signal.SIGKILL, "killed" if is_local else "node_failure")

    def freeze_supervisor(self):
        self._signal([self.training.supervisor()], signal.SIGSTOP, "hang")

    def _driver(self):
        if self.frozen_driver:
            self.frozen_driver.send_signal(signal.SIGCONT)
            self.frozen_driver = None
        if self.training.drivers[-1].poll() is not None:
            self.training.start_driver()
        time.sleep(self.random.uniform(0.2, 2.5))
        assert self.training.drivers[-1].poll() is None, "the driver has left"
        return self.training.drivers[-1]

    def kill_driver(self):
        """No other is started, so the run has to meet the next faults alone."""
        driver = self._driver()
        driver.kill()
        driver.wait(10)

    def freeze_driver(self):
        """Until the next fault that needs a driver."""
        self.frozen_driver = self._driver()
        self.frozen_driver.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(self.frozen_driver.pid).status() == "stopped", "the driver to stop")

    def _arm(self, point, action):
        (self.training.faults / f"{point}.fired").unlink(missing_ok=True)
        with replacing(self.training.faults / point) as temporary:
            temporary.write_text(action)
        wait_for((self.training.faults / f"{point}.fired").exists, point)

    def kill_while_saving(self):
        with self._expecting("crash"):
            self._arm(f"checkpoint.{self.random.choice(['begin', 'arrays', 'record', 'rotate'])}", "kill")

    def tear_checkpoint(self):
        ranks, log = self.training.ranks(), self.training.attempt_folder() / "output.log"
        before = log.stat().st_size
        for rank in ranks:
            rank.suspend()
        newest = max(self.training.dir.glob("steps/fit/versions/*/work/checkpoints/[!.]*.json")).with_suffix(".bin")
        with newest.open("r+b") as file:
            file.truncate(self.random.randrange(newest.stat().st_size))
        self._signal(ranks, signal.SIGKILL, "crash")
        wait_for(lambda: newest.stem.encode() in log.read_bytes()[before:], "a warning of the torn checkpoint")

    def damage_staged_shard(self):
        rank = self.random.choice(self.training.ranks())
        copy = Path(f"/proc/{rank.pid}/root{rank.environ()['HPCDL_DATA']}")
        shard = self.random.choice(sorted(copy.glob("train/*.h5")))
        with self._expecting("error", "crash"), shard.open("r+b") as file:
            if self.random.random() < 0.5:
                file.truncate(100)
            else:
                file.seek(shard.stat().st_size // 2)
                file.write(self.random.randbytes(2000))

    def fill_disk(self):
        """The one fault that needs a person, who runs again."""
        with self._expecting("disk_full"):
            self._arm("checkpoint.arrays", "disk_full")
        failed = len(self.training.attempts())

        def is_tried_again():
            """A driver that was frozen before it had begun is itself the next run."""
            if self.training.status()["state"] == "failed" and None not in (
                one.poll() for one in self.training.drivers
            ):
                self.training.start_driver()
            return len(self.training.attempts()) > failed

        self.release_driver()
        wait_for(is_tried_again, "the step to be tried again")

    def release_driver(self):
        if self.frozen_driver:
            self.frozen_driver.send_signal(signal.SIGCONT)
            self.frozen_driver = None

    def warn_of_walltime(self):
        self._signal([self.training.supervisor()], signal.SIGUSR1, "walltime")

    def _job(self):
        return self.training.attempts()[-1]["job"]

    def cut_walltime(self):
        """To a limit that has passed, or will within a minute, so no warning comes."""
        with self._expecting("walltime"):
            command("scontrol", "update", f"JobId={self._job()}", "TimeLimit=1")

    def requeue(self):
        with self._expecting("preempted"):
            command("scontrol", "update", f"JobId={self._job()}", "Requeue=1")
            command("scontrol", "requeue", self._job())

    def _kill_node(self, node):
        with self._expecting("node_failure"):
            command(SLURM_CLUSTER, "kill-node", node)
            # The next job may need this node, if it avoids one that failed before.
            wait_for(lambda: "down" in command("sinfo", "-hN", "-n", node, "-o", "%t"), "Slurm to notice")
            command(SLURM_CLUSTER, "revive-node", node)

    def _batch_host(self):
        return command("squeue", "-h", "-j", self._job(), "-o", "%B").strip()

    def kill_node(self):
        working = {rank.environ()["HPCDL_NODE"] for rank in self.training.ranks()}
        self._kill_node(self.random.choice(sorted(working - {self._batch_host()})))

    def kill_batch_host(self):
        self._kill_node(self._batch_host())

    def fail_scheduler_commands(self):
        """Across the change from one job to the next, when they are needed most."""
        switch, failed = self.training.folder / "broken", self.training.folder / "failed-commands"
        failed.unlink(missing_ok=True)
        switch.touch()
        self.warn_of_walltime()
        wait_for(failed.exists, "a command to fail")
        time.sleep(self.random.uniform(2, 8))
        switch.unlink()
