"""Watches the supervisor from a second node, and ends the job if it is lost, so that the successor can start.

Slurm keeps a job that has lost its batch host on its other nodes, idle, until the time limit.
"""

import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.cluster.providers.base import Provider, Unanswered
from hpcdl.cluster.providers.table import provider_for
from hpcdl.errors import HpcdlError
from hpcdl.job.launcher import Launcher
from hpcdl.spec.base import format_duration
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Command
from hpcdl.steps.ranks import Silence
from hpcdl.store.records import HEARTBEAT, Result, TaskRecord, last_beat
from hpcdl.store.run_dir import AttemptDir

_LONGEST_PAUSE = 300.0
_SHORT_JOB = 2.0
"""A job that is over by then need not pay for a watchdog."""


@contextmanager
def supervisor_watchdog(launcher: Launcher, attempt: AttemptDir, nodes: list[str]) -> Iterator[None]:
    """`nodes` are those that it may stand on."""
    relieved = threading.Event()
    argv = [sys.executable, "-P", "-m", "hpcdl.job.supervisor_watchdog", str(attempt.path), launcher.job]
    command = Command(argv, str(launcher.scratch / "supervisor_watchdog.log"))

    def post() -> None:
        for tries in itertools.count():
            if relieved.wait(min(_SHORT_JOB * (1 + tries**2), _LONGEST_PAUSE)) or launcher.stop_signal.ending.is_set():
                return
            if not (
                others := [node for node in nodes if not launcher.is_here(node) and node not in launcher.health.lost]
            ):
                return
            with suppress(OSError, HpcdlError):
                launcher.run_aside(command, others[-1 - tries % len(others)], relieved.is_set)

    thread = threading.Thread(target=post, daemon=True)
    if launcher.site.scheduler == "slurm" and nodes:
        thread.start()
    try:
        yield
    finally:
        relieved.set()
        if thread.is_alive():
            thread.join(launcher.site.command_timeout)


def main(folder: str, job: str) -> None:
    attempt = AttemptDir(Path(folder), Path(), "")
    site = Site.model_validate(TaskRecord.require(attempt.task).site)
    provider, silence, ask_after = provider_for(site, attempt.scratch), Silence(), 0.0
    while not attempt.result.exists():
        time.sleep(1)
        seconds = silence.look(last_beat(attempt.progress))
        if seconds < 2 * HEARTBEAT:
            ask_after = 0
        elif seconds >= ask_after:
            ask_after = min(seconds * 1.2, seconds + 30)
            with suppress(Unanswered):
                if verdict := _verdict(provider, job, seconds):
                    with suppress(OSError):
                        verdict.create(attempt.verdict)
                    provider.cancel([job])


def _verdict(provider: Provider, job: str, silent: float) -> Result | None:
    if host := provider.status([job])[job].host_lost:
        return Result.of_lost_host(host)
    limit = provider.site.heartbeat_timeout
    return Result.of_silence(format_duration(limit)) if silent > limit else None


if __name__ == "__main__":
    main(*sys.argv[1:])
