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
from hpcdl.store.records import HEARTBEAT, Result, TaskRecord, last_beat
from hpcdl.store.run_dir import AttemptDir
from hpcdl.train.watchdog import Silence

_LONGEST_PAUSE = 60.0
_SHORT_JOB = 2.0
"""A job that is over by then need not pay for agents."""


@contextmanager
def supervisor_watchdog(launcher: Launcher, attempt: AttemptDir, nodes: list[str]) -> Iterator[None]:
    """Sees to it that one of `nodes` has an agent, which runs this module whenever the supervisor is silent."""
    finished = threading.Event()

    def keep_an_agent() -> None:
        for tries in itertools.count():
            if finished.wait(min(_SHORT_JOB * (1 + tries**2), _LONGEST_PAUSE)) or launcher.stop_signal.ending.is_set():
                return
            others = [node for node in nodes if not launcher.is_here(node) and node not in launcher.health.lost]
            with suppress(OSError, HpcdlError):
                if others:
                    launcher.agents.watchdog = [sys.executable, "-P", "-m", __name__, str(attempt.path), launcher.job]
                if others and launcher.agents.absent(others) == others:
                    launcher.start_agents([others[tries % len(others)]])

    if launcher.site.scheduler == "slurm":
        threading.Thread(target=keep_an_agent, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def main(folder: str, job: str) -> None:
    attempt = AttemptDir(Path(folder), Path(), "")
    site = Site.model_validate(TaskRecord.require(attempt.task).site)
    provider, silence, ask_after = provider_for(site, attempt.scratch), Silence(), 0.0
    while not attempt.result.exists():
        time.sleep(1)
        seconds = silence.look(last_beat(attempt.progress))
        if not seconds:
            ask_after = 0
        elif seconds >= ask_after:
            ask_after = min(seconds * 1.2 + HEARTBEAT, seconds + 30)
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
