import subprocess
import sys
from concurrent.futures import CancelledError

import pytest

from hpcdl.job.executors import ProcessExecutor, RetryingExecutor
from tests.clusters import wait_until


def test_workers_that_are_ended_after_an_error_are_not_reported_as_lost(tmp_path):
    losses, workers = [], ProcessExecutor(1)
    waiting = ["sh", "-c", 'touch "$0"; while kill -0 $PPID; do sleep 0.1; done', tmp_path / "begun"]
    task = RetryingExecutor(workers, losses.append).submit(subprocess.call, waiting, stderr=subprocess.DEVNULL)
    wait_until((tmp_path / "begun").exists, "the task to begin")
    workers.shutdown()
    with pytest.raises(CancelledError):
        task.result(30)
    assert losses == []


RACE = """
import os, time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.util import spawnv_passfds
from hpcdl.job.executors import ProcessExecutor

def start_many():
    return {os.waitpid(spawnv_passfds(b"/bin/true", [b"true"], []), 0)[1] for _ in range(1000)}

ProcessExecutor(1)
with ThreadPoolExecutor(1) as thread:
    statuses = thread.submit(start_many)
    while not statuses.done():
        for number in range(200):
            os.environ[f"PASSING_{number}"] = "1"
            time.sleep(0)
        for number in range(200):
            del os.environ[f"PASSING_{number}"]
print(*statuses.result())
"""


@pytest.mark.slow
def test_a_process_starts_while_another_thread_changes_the_environment():
    """In a Python of its own, since each fork of this one would have to copy the page tables of all it has imported."""
    assert subprocess.check_output([sys.executable, "-c", RACE], text=True, timeout=200) == "0\n"
