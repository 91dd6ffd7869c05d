"""Runs a step's `setup` once, and keeps the environment that it leaves for the step's commands.

The supervisor itself stays outside it, so the jobs that it submits inherit nothing from this step.
"""

import json
import resource
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.job.launcher import INHERITED_LIMITS, Launcher, ProcessContext
from hpcdl.job.process import run_process
from hpcdl.steps.commands import Command
from hpcdl.steps.job import StepFailed

_REPORT = (
    f"import json, os, resource, sys; limits = [resource.getrlimit(kind) for kind in {list(INHERITED_LIMITS)}]; "
    "json.dump([os.getcwd(), dict(os.environ), limits], open(sys.argv[1], 'w'))"
)
_TIMEOUT = 3600.0


@contextmanager
def keeping_limits() -> Iterator[None]:
    """Restores the resource limits after the block. Commands inherit those of `setup`, but later jobs must not."""
    before = {kind: resource.getrlimit(kind) for kind in INHERITED_LIMITS}
    try:
        yield
    finally:
        for kind, limit in before.items():
            resource.setrlimit(kind, limit)


def run_setup(
    launcher: Launcher, script: str, env: Mapping[str, str], log: Path, subject: str = "setup"
) -> ProcessContext:
    report = launcher.scratch / "setup.json"
    report.touch(mode=0o600)
    # With -a, plain variables and functions reach the commands too.
    text = f"{script}\n{shlex.join([sys.executable, '-I', '-S', '-c', _REPORT, str(report)])}"
    command = Command(["bash", "-e", "-a", "-c", text], str(log), timeout=_TIMEOUT)
    try:
        exit = run_process(
            command, {**launcher.process_context.environ, **env}, launcher.process_context.folder, launcher.stop_signal
        )
        if not exit.ok or not report.stat().st_size:
            raise StepFailed(exit.describe(subject))
        folder, environ, limits = json.loads(report.read_text())
    finally:
        report.unlink()
    for kind, (soft, _) in zip(INHERITED_LIMITS, limits, strict=True):
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
    launcher.allow_open_files()
    return ProcessContext(folder, environ)
