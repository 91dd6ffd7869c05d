"""Starts the processes that send to trackers: once for `sync`, and again and again beside a run's driver."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from pydantic import ValidationError

from hpcdl.engine.run import Run
from hpcdl.spec.base import format_duration
from hpcdl.store.records import Record

log = logging.getLogger(__name__)

_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
_NO_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
"""A request that the library repeated might arrive twice. The next sending asks the tracker what it has instead."""
_IDLE_SHARE = 4
"""A follower rests at least so many times as long as it has worked, to spare the login node."""


class SendingOutcome(Record):
    points: int = 0
    runs: int = 0
    problem: str = ""
    has_hung: bool = False


class SenderProcess:
    def __init__(self, run: Run, tracker: str, *, follows: bool) -> None:
        self._run = run
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  a pipe could be held open by a tracker's own helper
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "hpcdl.tracking.sender",
                run.dir.path,
                tracker,
                "follow" if follows else "sync",
            ],
            env={**os.environ, **_NO_TELEMETRY, **_NO_RETRIES},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait(self) -> SendingOutcome:
        """Waits for the outcome. The sender enforces its own deadline, which holds even if this process is killed."""
        code = self._process.wait()
        with self._output as output:
            output.seek(0)
            last = output.read().strip().rpartition(b"\n")[2]
        try:
            outcome = SendingOutcome.model_validate_json(last)
        except ValidationError:
            if code != -signal.SIGALRM:
                return SendingOutcome(problem=f"the process that sends ended with code {code}")
            waited = format_duration(self._run.workflow.track.timeout)
            return SendingOutcome(problem=f"it gave no answer for {waited} (track.timeout)", has_hung=True)
        outcome.problem = self._run.secrets.hide(outcome.problem)
        return outcome

    def kill(self) -> None:
        self._process.kill()


def send_once(run: Run) -> dict[str, SendingOutcome]:
    """Sends the run to all its trackers side by side."""
    processes = {name: SenderProcess(run, name, follows=False) for name in run.workflow.track.trackers}
    try:
        return {name: process.wait() for name, process in processes.items()}
    finally:
        for process in processes.values():
            process.kill()


class _Follower(threading.Thread):
    """Sends to one tracker until it is told to finish, and then once more."""

    def __init__(self, run: Run, tracker: str) -> None:
        super().__init__(daemon=True)
        self._run, self.tracker, self.outcome = run, tracker, SendingOutcome()
        self.finishing = threading.Event()
        self._lock, self._is_killed = threading.Lock(), False
        self._process: SenderProcess | None = None

    def run(self) -> None:
        while True:
            is_last, started, before = self.finishing.is_set(), time.monotonic(), self.outcome
            self.outcome = self._send()
            if self._is_killed or is_last or (self.outcome.has_hung and self.finishing.is_set()):
                return
            if self.outcome.problem and not before.problem and not self.finishing.is_set():
                log.warning("cannot send to %s for now, and the run goes on: %s", self.tracker, self.outcome.problem)
            rest = max(self._run.workflow.track.every, _IDLE_SHARE * (time.monotonic() - started))
            self.finishing.wait(min(rest, threading.TIMEOUT_MAX))

    def kill(self) -> None:
        with self._lock:
            self._is_killed = True
            if self._process:
                self._process.kill()
        self.finishing.set()

    def _send(self) -> SendingOutcome:
        try:
            with self._lock:
                if self._is_killed:
                    return self.outcome
                process = self._process = SenderProcess(self._run, self.tracker, follows=True)
            return process.wait()
        except OSError as error:
            return SendingOutcome(problem=str(error))


@contextmanager
def tracking(driving: AbstractContextManager[Run], say: Callable[[str], None] = log.info) -> Iterator[Run]:
    """Wraps `driving`, and sends metrics during the block and once more after it. A tracker's failure only warns."""
    followers: list[_Follower] = []
    try:
        try:
            with driving as run:
                followers = [_Follower(run, tracker) for tracker in run.workflow.track.trackers]
                for follower in followers:
                    follower.start()
                yield run
        except Exception as error:
            if followers and not isinstance(error.__context__, KeyboardInterrupt):
                _finish(run, followers, say)
            raise
        if followers:
            _finish(run, followers, say)
    finally:
        for follower in followers:
            follower.kill()


def _finish(run: Run, followers: list[_Follower], say: Callable[[str], None]) -> None:
    say(f"Sending the metrics to {', '.join(follower.tracker for follower in followers)}.")
    for follower in followers:
        follower.finishing.set()
    for follower in followers:
        follower.join()
        if follower.outcome.problem:
            again = f"hpcdl sync {shlex.quote(str(run.dir.path))}"
            log.warning(
                "could not send to %s: %s\nTry again with: %s", follower.tracker, follower.outcome.problem, again
            )
