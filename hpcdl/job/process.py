"""Watches one process group to its end, and leaves nothing of it behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from hpcdl.cluster.processes import STACK_SIGNAL, ProcessMonitor, ask_for_stacks, signal_tree
from hpcdl.job.stop_signal import SAVING_TIME, StopSignal
from hpcdl.steps.commands import FROZEN, Command, Exit, GiveUp, log_tail

STUB = (sys.executable, "-I", "-S", str(Path(__file__).with_name("rank_stub.py")))

_RANK_PATH = str(Path(__file__).with_name("rank_path"))
_TICK = 0.1
_EXIT_TIME = 3.0
_DRAIN_TIME, _DRAIN_TIME_AFTER_FAILURE = 10.0, 1.0
_STACK_TIME = 0.3


class GroupLeader(Protocol):
    """A process whose id is also that of its process group."""

    pid: int

    def code(self, seconds: float = 0) -> int | None:
        """The process's exit code, if it ends within this time."""


class _Child:
    """A thread waits for it: `Popen.wait` polls when it has a timeout, and conda's Python has no `os.pidfd_open`."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self.pid = process, process.pid
        self._exited = threading.Event()
        threading.Thread(target=self._await_exit, daemon=True).start()

    def code(self, seconds: float = 0) -> int | None:
        self._exited.wait(seconds)
        return self._process.poll()

    def _await_exit(self) -> None:
        with suppress(ChildProcessError):  # `code` has already collected it
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._exited.set()


def python_hooks(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a Python load `rank_path/sitecustomize.py`."""
    path = os.pathsep.join(filter(None, [_RANK_PATH, environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "HPCDL_STACK_SIGNAL": str(STACK_SIGNAL)}


def run_process(
    command: Command, environ: Mapping[str, str], folder: str, stop_signal: StopSignal, give_up: GiveUp = bool
) -> Exit:
    """Runs a command as a child of this process. `environ` is the whole environment."""
    argv = [*command.software, *command.argv]
    with open(command.log, "ab", buffering=0) as log:
        start = log.tell()
        try:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environ, cwd=folder, start_new_session=True
            )
        except OSError as error:
            return Exit(127, tail=f"cannot start {command.argv[0]} in {folder}: {error.strerror}")
    exit = watch_process(_Child(process), command, stop_signal, give_up)
    return exit if exit.ok else replace(exit, tail=log_tail(command.log, start))


def watch_process(
    process: GroupLeader,
    command: Command,
    stop_signal: StopSignal,
    give_up: GiveUp,
    on_frozen: Callable[[], object] = bool,
) -> Exit:
    """Warns the process when the job is about to end, and ends it if it times out, freezes or is given up."""
    monitor = ProcessMonitor(process.pid)
    try:
        exit = _watch(process, command, stop_signal, give_up, monitor, on_frozen)
    finally:
        # To hpcdl's own ranks SIGTERM is a request for a checkpoint, which is of no use by now.
        _end_group(process, gently=not command.stop_code)
    return exit if exit.ok else replace(exit, killed_for_memory=monitor.ran_out_of_memory(exit.code))


def _watch(
    process: GroupLeader,
    command: Command,
    stop_signal: StopSignal,
    give_up: GiveUp,
    monitor: ProcessMonitor,
    on_frozen: Callable[[], object],
) -> Exit:
    started = time.monotonic()
    end_by = None
    signalled = False
    while (code := process.code(_TICK)) is None:
        now = time.monotonic()
        if command.signal and not signalled and stop_signal.warned:
            signalled = True
            signal_tree(process.pid, command.signal, monitor.parents)
        if end_by is None and stop_signal.ending.is_set():
            end_by = now + (SAVING_TIME if command.saves_when_warned else 0)
        if command.timeout and now - started > command.timeout:
            return Exit(-signal.SIGTERM, timed_out=True)
        why = (end_by is not None and now >= end_by) or give_up()
        frozen = monitor.frozen() if not why and command.if_frozen != "ignore" else None
        if frozen and command.if_frozen == "kill" and frozen != process.pid:
            with suppress(ProcessLookupError):
                os.kill(frozen, signal.SIGKILL)
        elif frozen:
            why = FROZEN
            on_frozen()
            time.sleep(_STACK_TIME)  # it has to be woken to print its stacks, so the other ranks go first
        if why:
            hung = why if isinstance(why, str) else ""
            if hung and ask_for_stacks(process.pid):
                time.sleep(2 * _STACK_TIME)
            return Exit(-signal.SIGTERM, stopped=signalled, hung=hung)
    # The signal may have ended the shell while the program that it started still saves. A pipe may still be emptying.
    end_by = None if signalled else time.monotonic() + (_DRAIN_TIME_AFTER_FAILURE if code else _DRAIN_TIME)
    while (left := _group_members(process)) and (end_by is None or time.monotonic() < end_by) and not give_up():
        if end_by is None and stop_signal.ending.is_set():
            end_by = time.monotonic() + SAVING_TIME
        time.sleep(0.05)
    remark = f"processes that the command left behind were killed ({', '.join(left[:5])})" if left else ""
    return Exit(code, stopped=signalled or (bool(code) and code == command.stop_code), remark=remark)


def _signal_group(process: GroupLeader, number: int) -> bool:
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _group_members(process: GroupLeader) -> list[str]:
    if not _signal_group(process, 0):
        return []
    import psutil

    names = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == process.pid and (other := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                names.append(other.name())
    return names


def _end_group(process: GroupLeader, *, gently: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL) if gently else (signal.SIGKILL,):
        if number == signal.SIGKILL and process.code() is None:
            signal_tree(process.pid, number)  # what mounts a container's image is in a group of its own
        if not _signal_group(process, number):
            return
        _signal_group(process, signal.SIGCONT)
        end_by = time.monotonic() + _EXIT_TIME
        while (process.code(0.02) is None or _group_members(process)) and time.monotonic() < end_by:
            time.sleep(0.02)
