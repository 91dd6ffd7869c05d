"""A user's folder, and the `hpcdl` command run in it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import hpcdl
from tests.clusters import wait_until

HPCDL = str(Path(sys.executable).with_name("hpcdl"))
NASTY = "a b; $(rm x) \"q'"


def _those(pids, wanted):
    """Any process may end between two questions, so all are asked in here."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if wanted(process := psutil.Process(pid)):
                found.append(process)
    return found


def outermost(processes):
    """Without the forks, which look like their parent until they start another program."""
    pids = [process.pid for process in processes]
    return _those(pids, lambda process: process.ppid() not in pids)


def has_ended(pid):
    return not _those([pid], lambda process: process.status() != psutil.STATUS_ZOMBIE)


def is_agent(process):
    return "python" in process.name() and any("hpcdl.job.node_agent" in word for word in process.cmdline())


def send(processes, *signals):
    """Each signal goes to all that are still there, before the next goes to any."""
    for number in signals:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.dir = folder / "runs" / "w"
        self.started = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def workflow(self, text):
        return self.write("w.yaml", text)

    def edit(self, old, new, name="w.yaml"):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def site(self, **keys):
        """A local site with other values, such as more cores."""
        return self.write("site.yaml", json.dumps({"extends": "local", **keys}))

    def cli(self, *arguments, code=0, env=None):
        """What the command printed, on both streams."""
        return self.finish(self.start(*arguments, env=env), code)

    def run(self, *arguments, code=0, env=None):
        return self.cli("run", "w.yaml", *arguments, code=code, env=env)

    def start(self, *arguments, env=None):
        process = subprocess.Popen(
            [HPCDL, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, code=0):
        output = process.communicate(timeout=500)[0]
        assert process.returncode == code, f"{output}\n{self.all_logs()}"
        assert 'File "' + str(Path(hpcdl.__file__).parent) not in output, output
        return output

    def all_logs(self):
        logs = sorted(self.dir.glob("steps/*/attempts/**/*.log"))[-20:]
        return "\n".join(f"== {log.relative_to(self.dir)}\n{log.read_text(errors='replace')[-3000:]}" for log in logs)

    def status(self):
        return hpcdl.status(self.dir)

    def attempts(self, step):
        return self.status()["steps"][step]["attempts"]

    def outcomes(self, step):
        return [attempt["outcome"] for attempt in self.attempts(step)]

    def out(self, step):
        return self.dir / "steps" / step / "out"

    def lines(self, name):
        """Of a file that commands append to, to show that they ran."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def wait_for_file(self, name):
        wait_until((self.folder / name).exists, name)

    def wait_for_state(self, *states, seconds=90):
        wait_until(lambda: self.status()["state"] in ("done", "failed", *states), states, seconds)
        assert self.status()["state"] in states, self.all_logs()

    def processes(self, wanted=lambda process: True):
        """Those that this project's commands started, however they were detached.

        Ask for a name, a command line or a variable in `wanted`, where a process that has just ended does no harm.
        """
        others = [pid for pid in psutil.pids() if pid != os.getpid()]
        return _those(others, lambda one: one.environ().get("TEST_PROJECT") == str(self.folder) and wanted(one))

    def wait_until_frozen(self):
        """Gives the frozen processes. A fault counts as fired a moment before it has stopped anything."""
        return wait_until(lambda: self.processes(lambda one: one.status() == psutil.STATUS_STOPPED), "a frozen process")

    def supervisor(self, step):
        token = Path(self.attempts(step)[-1]["log"]).parent.name.partition("-")[2]
        (supervisor,) = outermost(self.processes(lambda one: one.cmdline()[-2:] == [step, token]))
        return supervisor

    def warn(self, step, frozen=()):
        """As a scheduler does when the time limit is near. Frozen ranks get the signal too, and go on."""
        send([self.supervisor(step), *frozen], signal.SIGUSR1, signal.SIGCONT)

    def kill_all(self):
        """`kill -9` of hpcdl and all its children, at one moment."""
        while processes := self.processes():
            send(processes, signal.SIGSTOP, signal.SIGKILL)

    def assert_nothing_left(self):
        wait_until(lambda: not self.processes(), "the run's processes to end", 20)


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    project = Project(tmp_path.resolve() / "my project")
    project.folder.mkdir()
    monkeypatch.setenv("TEST_PROJECT", str(project.folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("nodes")))
    for name in ("HPCDL_SITE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    yield project
    project.kill_all()
    for process in project.started:
        process.wait(10)
        process.stdout.close()
