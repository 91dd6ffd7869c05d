"""A project with its own installation of hpcdl, which can be replaced as an upgrade does."""

import compileall
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hpcdl
from tests.clusters import wait_until
from tests.conftest import STARTUP, Faults
from tests.support import Project

RELEASED = [
    "d9c3274ffd25b0ef7fd8724a14a4e2061061a237",  # format 1
]

CHECKOUT = Path(hpcdl.__file__).parents[1]
SHIPPED = ("hpcdl", "workflows", "site_configs")

# It goes into the package itself, because a Python started with `-I -S` loads no other hook.
STAMP = """

INSTALLED = {name!r}
import json as _json, sys as _sys
with open({log!r}, "a") as _log:
    _log.write(_json.dumps([INSTALLED, _sys.orig_argv[1:]]) + "\\n")
"""


def extract(commit, folder):
    try:
        archive = subprocess.run(["git", "archive", commit, *SHIPPED], cwd=CHECKOUT, capture_output=True, timeout=120)
        problem = archive.returncode and archive.stderr.decode().strip()
    except FileNotFoundError:
        problem = "git is not installed"
    if problem:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the released commit {commit[:7]} is not available: {problem}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True, timeout=120)
    return _compiled(folder)


def copy_checkout(folder):
    for name in SHIPPED:
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    return _compiled(folder)


def _compiled(folder):
    assert compileall.compile_dir(folder / "hpcdl", quiet=1)
    return folder


class InstalledProject(Project):
    """Its commands run in this virtual environment, with the project's hpcdl before the checkout on the path."""

    def __init__(self, root):
        super().__init__(root / "my project")
        for name in ("my project", "faults", "nodes"):
            (root / name).mkdir()
        self.faults = Faults(root / "faults")
        self._packages, self._imports = root / "packages", root / "imports.jsonl"
        self._installed = None
        self.environ = {
            "PYTHONPATH": os.pathsep.join([str(self._packages), STARTUP]),
            "TEST_PROJECT": str(self.folder),
            "HPCDL_FAULTS": str(self.faults.folder),
            "HPCDL_SITE": str(self.site(node={"cores": 2})),
            "XDG_CONFIG_HOME": str(root / "config"),
            "XDG_CACHE_HOME": str(root / "cache"),
            "TMPDIR": str(root / "nodes"),
            # Sums depend on the device and the threads, and a step's cores depend on what runs beside it.
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TF_NUM_INTRAOP_THREADS": "1",
        }

    def start(self, *arguments, env=None):
        return super().start(*arguments, env=self.environ | (env or {}))

    def install(self, code):
        """Puts the folder `code` in the place of what was installed."""
        if self._installed:
            self.assert_only_installed_code_ran()
            shutil.rmtree(self._packages)
        shutil.copytree(code, self._packages)
        with (self._packages / "hpcdl" / "__init__.py").open("a") as file:
            file.write(STAMP.format(name=code.name, log=str(self._imports)))
        self._installed = code.name
        self._imports.write_text("")
        self.write("imported", "")

    def imports(self):
        """For each process that imported the project's hpcdl: which one it got, and its arguments."""
        return [json.loads(line) for line in self._imports.read_text().splitlines()]

    def assert_only_installed_code_ran(self):
        """Ranks, servers and workers also add to `imported`, where the checkout's hpcdl would show."""
        assert {name for name, _ in self.imports()} == {self._installed}
        assert set(self.lines("imported")) == {self._installed}

    def stop_at(self, step, point, details):
        """Runs the step up to a fault point and kills everything. Gives the arguments of its Python processes."""
        self.faults.arm(point, "freeze", **details)
        driver = self.start("run", "w.yaml", step)
        wait_until(lambda: self.faults.fired(point) or driver.poll() is not None, f"{step} to reach {point}", 240)
        assert self.faults.fired(point), self.finish(driver)
        pythons = []
        for process in self.processes(lambda one: os.path.samefile(one.exe(), sys.executable)):
            with contextlib.suppress(psutil.Error):
                pythons.append(process.cmdline()[1:])
        self.kill_all()
        return [arguments for arguments in pythons if arguments]

    def log(self, step, *options):
        return self.cli("logs", self.dir, step, *options)

    def close(self):
        self.kill_all()
        for process in self.started:
            process.wait(10)
            process.stdout.close()
