"""Does for one local job what a scheduler's daemon does: starts it, enforces its walltime, and clears up."""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.cluster.processes import FROZEN_AFTER, ProcessMonitor, kill_marked
from hpcdl.store.atomic import read_record, write_record

MARK = "HPCDL_LOCAL_JOB"
"""Every process of a job inherits this variable, which finds them even after their parents were killed."""

_GRACE = {"walltime": 5.0, "cancelled": 30.0}
_START_TIME = 60.0


def end_record(record: Path) -> Path:
    return record.with_suffix(".end.json")


def main(record: str) -> None:
    cancelled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: cancelled.append(number))
    select.select([sys.stdin], [], [], _START_TIME)
    job = read_record(Path(record))
    if job is None or job["keeper"]["pid"] != os.getpid():
        return
    os.mkdir(job["node_folder"], 0o700)
    environ = {**os.environ, MARK: job["name"]}
    script = subprocess.Popen(["bash", job["script"]], stdin=subprocess.DEVNULL, env=environ)
    reason, kill_at = None, float("inf")
    monitor = ProcessMonitor(script.pid, 2 * FROZEN_AFTER, with_children=False)
    while script.poll() is None:
        if monitor.frozen():
            reason, kill_at = reason or "hang", 0
        if reason is None and (cancelled or time.time() > (job["ends"] or float("inf"))):
            reason = "cancelled" if cancelled else "walltime"
            kill_at = time.monotonic() + _GRACE[reason]
            script.terminate()
        if time.monotonic() > kill_at:
            script.kill()
        with suppress(subprocess.TimeoutExpired):
            script.wait(0.2)
    clean_up(job)
    code = script.returncode
    detail = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
    reason = reason or ("killed" if code < 0 else "error" if code else None)
    write_record(end_record(Path(record)), {"reason": reason, "detail": detail}, durable=False)
    if code and job["epilogue"]:
        os.execv(job["epilogue"][0], job["epilogue"])


def clean_up(job: Mapping[str, Any]) -> None:
    kill_marked(MARK, job["name"])
    shutil.rmtree(job["node_folder"], ignore_errors=True)
