"""Runs one process group to its end, and leaves nothing of it behind."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from hpcdl.cluster.vitals import FROZEN_AFTER, Vitals, ask_for_stacks, signal_family
from hpcdl.job.stop_signal import SAVING_TIME, StopSignal
from hpcdl.steps.commands import FROZEN, Command, Exit, GiveUp, log_tail

_TICK = 0.1
_EXIT_TIME = 3.0
_DRAIN_TIME = 10.0
_STACK_TIME = 0.3


def run_process(
    command: Command,
    environ: Mapping[str, str],
    folder: str,
    stop_signal: StopSignal,
    give_up: GiveUp = bool,
    *,
    frozen_after: int = FROZEN_AFTER,
    started: Callable[[int], None] = lambda pid: None,
) -> Exit:
    """`environ` is the whole environment."""
    with open(command.log, "ab", buffering=0) as log:
        start = log.tell()
        try:
            process = subprocess.Popen(
                [*command.software, *command.argv],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environ,
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            return Exit(127, tail=f"cannot start {command.argv[0]} in {folder}: {error.strerror}")
    try:
        started(process.pid)
        exit = _watch(process, command, stop_signal, give_up, vitals := Vitals(process.pid, frozen_after))
    finally:
        _end_group(process)
    if exit.ok:
        return exit
    return replace(exit, tail=log_tail(command.log, start), killed_for_memory=vitals.ran_out_of_memory(exit.code))


def _watch(
    process: subprocess.Popen[bytes], command: Command, stop_signal: StopSignal, give_up: GiveUp, vitals: Vitals
) -> Exit:
    started = time.monotonic()
    end_by = None
    signalled = False
    while not _wait(process, _TICK):
        now = time.monotonic()
        if command.signal and not signalled and (stop_signal.warned or stop_signal.ending.is_set()):
            signalled = _signal_group(process, command.signal)
        if end_by is None and stop_signal.ending.is_set():
            end_by = now + (SAVING_TIME if command.saves_when_warned else 0)
        if command.timeout and now - started > command.timeout:
            return Exit(-signal.SIGTERM, timed_out=True)
        if why := (end_by is not None and now >= end_by) or give_up() or (vitals.frozen() and FROZEN):
            hung = why if isinstance(why, str) else ""
            if hung and ask_for_stacks(process.pid):
                time.sleep(_STACK_TIME)
            return Exit(-signal.SIGTERM, stopped=signalled, hung=hung)
    # The signal may have ended the shell while the program that it started still saves. A pipe may still be emptying.
    end_by = None if signalled else time.monotonic() + _DRAIN_TIME
    while (left := _group_members(process)) and (end_by is None or time.monotonic() < end_by):
        if end_by is None and stop_signal.ending.is_set():
            end_by = time.monotonic() + SAVING_TIME
        time.sleep(0.05)
    remark = f"processes that the command left behind were killed ({', '.join(left[:5])})" if left else ""
    return Exit(process.returncode, stopped=signalled, remark=remark)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> bool:
    if process.returncode is not None:
        return True
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
    else:
        # Popen.wait polls when it has a timeout, which would double the cost of a short item.
        waiter = select.poll()
        waiter.register(handle, select.POLLIN)
        waiter.poll(seconds * 1000)
        os.close(handle)
    return process.poll() is not None


def _signal_group(process: subprocess.Popen[bytes], number: int) -> bool:
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _group_members(process: subprocess.Popen[bytes]) -> list[str]:
    if not _signal_group(process, 0):
        return []
    import psutil

    names = []
    for other in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                names.append(other.name())
    return names


def _end_group(process: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if number == signal.SIGKILL and process.poll() is None:
            signal_family(process.pid, number)  # what mounts a container's image is in a group of its own
        if not _signal_group(process, number):
            return
        _signal_group(process, signal.SIGCONT)
        end_by = time.monotonic() + _EXIT_TIME
        while not (_wait(process, 0.02) and not _group_members(process)) and time.monotonic() < end_by:
            time.sleep(0.02)
