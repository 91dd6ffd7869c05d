"""Fixtures for the schedulers: a real Slurm with four nodes, and stand-ins for PBS and LSF."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

SLURM_CLUSTER = Path(__file__).resolve().parents[2] / "shared" / "slurm-cluster"
STANDINS = Path(__file__).resolve().parent / "standins"
SLURM_FIXTURES = ("slurm", "slurm_with_accounting", "slurm_with_gpus")
QUICK = {"poll_interval": "0.2s", "file_grace": "2s"}


def fixtures_of(item):
    """With those that it names in a parameter."""
    parameters = item.callspec.params if hasattr(item, "callspec") and "request" in item.fixturenames else {}
    return {*item.fixturenames, *(value for value in parameters.values() if isinstance(value, str))}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker gets all the Slurm tests."""
    for item in items:
        if item.get_closest_marker("slurm") or set(SLURM_FIXTURES) & fixtures_of(item):
            for mark in (pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm")):
                if not item.get_closest_marker(mark.name):
                    item.add_marker(mark)


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return result


def _run(*argv):
    return subprocess.run(argv, capture_output=True, text=True, timeout=500, stdin=subprocess.DEVNULL)


def _write_site(folder, name, keys):
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(keys | QUICK, indent=1))
    return path


class SlurmCluster:
    """Brings the cluster up when a test needs it. One that was up already is left as it is."""

    def __init__(self):
        self.is_ours = False
        self.problem = None

    def ensure(self, accounting, gpus):
        if not SLURM_CLUSTER.exists():
            self._unavailable(f"there is no {SLURM_CLUSTER}")
        if self.problem:
            self._unavailable(self.problem)
        is_up = _run(SLURM_CLUSTER, "status").returncode == 0
        if is_up and ("gpu:" in _run("sinfo", "--noheader", "--format=%G").stdout) != gpus:
            if not self.is_ours:
                self._unavailable(
                    f"it is already up {'without' if gpus else 'with'} GPUs; run `slurm-cluster down` first"
                )
            _run(SLURM_CLUSTER, "down")
        elif is_up and (_run("sacct", "-X").returncode == 0) != accounting:
            if self.is_ours:
                _run(SLURM_CLUSTER, "down")
            elif accounting:
                self._unavailable("it is already up without accounting; run `slurm-cluster down` first")
        self.is_ours |= not is_up
        # On a cluster that is up, this revives the nodes that a test has killed.
        result = _run(SLURM_CLUSTER, "up", *["--accounting"] * accounting, *["--gpus", "2"] * gpus)
        if result.returncode:
            self.problem = result.stderr.strip()[-500:]
            self._unavailable(self.problem)

    def _unavailable(self, reason):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the Slurm test cluster is not available: {reason}")


class Slurm:
    """Its jobs are those that this test submitted from a temporary folder."""

    def __init__(self, site, temporary_root):
        self.site = site
        self._root = str(temporary_root)
        self._earlier = ()
        self._earlier = self.live_jobs()

    def live_jobs(self):
        listing = _run("squeue", "--noheader", "--format=%i %Z")
        assert listing.returncode == 0, listing.stderr
        rows = (line.partition(" ") for line in listing.stdout.splitlines())
        return [job for job, _, folder in rows if folder.startswith(self._root) and job not in self._earlier]

    def control(self, *arguments):
        """Runs `slurm-cluster`, for example with `kill-node n2`."""
        result = _run(SLURM_CLUSTER, *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def batch(self, folder, *arguments):
        """Runs a job of the user's own to its end, and returns what it printed."""
        environ = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        argv = ["sbatch", "--wait", "--output=batch.log", *arguments]
        result = subprocess.run(argv, cwd=folder, env=environ, capture_output=True, text=True, timeout=300)
        output = (folder / "batch.log").read_text()
        assert result.returncode == 0, result.stderr + output
        return output

    def is_on_login_node(self, process):
        with contextlib.suppress(OSError):  # for a process that is ending, Linux has three different errors
            return os.readlink(f"/proc/{process.pid}/ns/uts") == os.readlink("/proc/self/ns/uts")

    def cancel_all(self):
        if jobs := self.live_jobs():
            _run("scancel", *reversed(jobs))
        return not jobs


class Standin:
    def __init__(self, site, state, id_format):
        self.site = site
        self._state = state
        self._id_format = id_format

    def live_jobs(self):
        jobs = [json.loads(record.read_text()) for record in self._state.glob("*/job.json")]
        return [self._id_format.format(n) for n in sorted(job["number"] for job in jobs if job["state"] != "ended")]

    def cancel_all(self):
        for folder in self._state.iterdir():
            (folder / "cancel").touch()
        return not self.live_jobs()


@pytest.fixture(scope="session")
def _slurm_cluster():
    cluster = SlurmCluster()
    yield cluster
    if cluster.is_ours:
        _run(SLURM_CLUSTER, "down")


def _slurm(cluster, tmp_path_factory, monkeypatch, accounting, gpus=False):
    if SLURM_CLUSTER.exists():
        monkeypatch.setenv("SLURM_CONF", _run(SLURM_CLUSTER, "env").stdout.strip().partition("=")[2])
    cluster.ensure(accounting, gpus)
    keys = {"extends": "slurm", "storage": {"nvme": {"scope": "node", "path": "/mnt/nvme"}}}
    slurm = Slurm(_write_site(tmp_path_factory.mktemp("site"), "testslurm", keys), tmp_path_factory.getbasetemp())
    yield slurm
    wait_until(slurm.cancel_all, "the test's jobs to end")


@pytest.fixture
def slurm(_slurm_cluster, tmp_path_factory, monkeypatch):
    yield from _slurm(_slurm_cluster, tmp_path_factory, monkeypatch, accounting=False)


@pytest.fixture
def slurm_with_accounting(_slurm_cluster, tmp_path_factory, monkeypatch):
    yield from _slurm(_slurm_cluster, tmp_path_factory, monkeypatch, accounting=True)


@pytest.fixture
def slurm_with_gpus(_slurm_cluster, tmp_path_factory, monkeypatch):
    """Each node has four CPUs and two stand-in GPUs, which Slurm deals out and no framework can use."""
    yield from _slurm(_slurm_cluster, tmp_path_factory, monkeypatch, accounting=False, gpus=True)


def _standin(keys, id_format, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("standin")
    (folder / "jobs").mkdir()
    python_folder = Path(sys.executable).parent
    monkeypatch.setenv("PATH", os.pathsep.join([str(STANDINS / "bin"), str(python_folder), os.environ["PATH"]]))
    monkeypatch.setenv("STANDIN_STATE", str(folder / "jobs"))
    monkeypatch.setenv("STANDIN_HYDRA", str(python_folder / "mpiexec"))
    # The pretend hosts share this machine's disk.
    keys = keys | {"address_interface": "lo", "storage": {"burst": {"scope": "shared", "path": str(folder / "burst")}}}
    standin = Standin(_write_site(folder, f"test{keys['extends']}", keys), folder / "jobs", id_format)
    yield standin
    wait_until(standin.cancel_all, "the test's jobs to end")


@pytest.fixture
def pbs(tmp_path_factory, monkeypatch):
    keys = {"extends": "pbs", "directives": ["-V"], "launcher": str(STANDINS / "pals" / "mpiexec")}
    yield from _standin(keys, "{}.standin", tmp_path_factory, monkeypatch)


@pytest.fixture
def lsf(tmp_path_factory, monkeypatch):
    yield from _standin({"extends": "lsf", "launcher": "jsrun"}, "{}", tmp_path_factory, monkeypatch)
