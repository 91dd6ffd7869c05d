"""Stands between the launcher and each rank, so that all launchers behave alike.

It gives the rank its variables, cores and GPUs, labels its output, warns it, notices if it freezes, and records the
first one to fail. It needs only the standard library, as the step's `setup` may have changed what Python finds.
"""

import dataclasses
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.cluster.binding import RANK_VARIABLE, launcher_rank
from hpcdl.cluster.vitals import FROZEN_AFTER, STACK_SIGNAL, Vitals, ask_for_stacks, signal_family
from hpcdl.job.binding import Binding
from hpcdl.job.pmi_relay import relay_pmi
from hpcdl.job.stop_signal import SAVING_TIME, StopSignal
from hpcdl.steps.commands import FROZEN, Command, Exit, last_lines
from hpcdl.store.atomic import create_record, read_record

DESCRIPTION, FAILURE = "launch.json", "failure.json"
FINISHED, STOPPED, HUNG = "finished", "stopped", "hung"
STACK_TIME = 0.5

_RANK_PATH = str(Path(__file__).with_name("rank_path"))
_TICK = 0.2
_DRAIN_TIME = 2.0
_KEPT_BYTES = 16384


def main(launch_folder: str) -> None:
    folder = Path(launch_folder)
    launch = read_record(folder / DESCRIPTION)
    rank = launcher_rank(os.environ)
    if launch is None or rank is None:
        problem = "the launcher gave it no rank" if launch else f"it cannot see {folder}, which all nodes must share"
        sys.exit(f"hpcdl: a process on {os.uname().nodename} cannot start: {problem}")
    command = Command(**launch["command"])
    node, environ = _bind(launch, command, rank)
    if (
        launch["mpi"]
        and launch.get("bundled_mpi")
        and environ.get(RANK_VARIABLE) == "SLURM_PROCID"
        and "PMI_FD" in environ
    ):
        environ["PMI_FD"] = str(relay_pmi(int(environ["PMI_FD"])))
    rank += command.first_rank or 0
    label = f"[{rank}] ".encode() if launch["size"] > 1 or command.first_rank is not None else b""
    supervised = _Rank(command, StopSignal(*launch["stop_signal"]), label, folder, launch["mpi"])
    supervised.identity = Exit(0, rank=rank if label else None, node=node)
    code = supervised.run(environ, launch["folder"])
    if supervised.signalled or code == command.stop_code:
        # A failure would make the launcher kill the ranks that still save.
        if not (folder / STOPPED).exists():
            (folder / STOPPED).touch()
        sys.exit(0)
    if not code and supervised.end_by and command.stop_code is None:
        code = -signal.SIGTERM  # it was told to end, so 0 does not say that its work is done
    if code and not supervised.end_by:
        supervised.record_failure(code)
    elif not code and rank == (command.first_rank or 0):
        (folder / FINISHED).touch()
    sys.exit(128 - code if code < 0 else code)


def time_to_end(period: float) -> float:
    """From the appearance of HUNG until every wrapper has ended its rank."""
    return 3 * (period + _TICK) + STACK_TIME


def python_hooks(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a Python load `rank_path/sitecustomize.py`."""
    path = os.pathsep.join(filter(None, [_RANK_PATH, environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "HPCDL_STACK_SIGNAL": str(STACK_SIGNAL)}


def _bind(launch: dict[str, Any], command: Command, rank: int) -> tuple[str, dict[str, str]]:
    local_rank = rank
    for node in launch["nodes"]:
        if local_rank < node["ranks"]:
            break
        local_rank -= node["ranks"]
    environ = {**command.defaults, **os.environ, **launch["setup"], **command.env, **node["env"]}
    if launch["mpi"]:
        environ |= {"RANK": str(rank), "WORLD_SIZE": str(launch["size"])}
        environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(node["ranks"])}
    if launch["mpi"] or command.stop_code is not None:
        environ |= python_hooks(environ)
    if node["binding"]:
        first = Binding(**node["binding"])
        binding = dataclasses.replace(first, index=first.index + local_rank)
        neighbours = range(first.index, first.index + node["ranks"])
        environ = binding.apply(environ, neighbours if command.gpu_binding == "local_rank" else None)
        cores = binding.cores()
        if launch["bind"] and hasattr(os, "sched_setaffinity") and environ["OMP_NUM_THREADS"] == str(len(cores)):
            os.sched_setaffinity(0, cores)
    return node["name"], environ


class _Rank:
    def __init__(self, command: Command, stop_signal: StopSignal, label: bytes, folder: Path, mpi: bool) -> None:
        self.command, self.stop_signal, self.label, self.folder, self.mpi = command, stop_signal, label, folder, mpi
        self.identity = Exit(0)
        self.hang = StopSignal(str(folder / HUNG), None, stop_signal.period)
        self.stacks_at: float | None = None
        self.output = b""
        self.unfinished_line = b""
        self.signalled = False
        self.end_by: float | None = None

    def run(self, environ: dict[str, str], folder: str) -> int:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._end)
        # Outside MPI it may be a pool of workers, which look after their own commands first.
        patience = FROZEN_AFTER * (1 if self.mpi or self.command.stop_code is not None else 2)
        try:
            # The launcher talks to MPI through an inherited descriptor, and ends a rank through its process group.
            self.process = subprocess.Popen(
                [*self.command.software, *self.command.argv],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environ,
                cwd=folder,
                close_fds=False,
            )
        except OSError as error:
            self._forward(f"cannot start {self.command.argv[0]} in {folder}: {error.strerror}\n".encode())
            return 127
        self.vitals = Vitals(self.process.pid, patience)
        for chunk in self._chunks():
            self._forward(chunk)
        if self.unfinished_line:
            self._forward(b"\n")
        return self.process.wait()

    def record_failure(self, code: int, hung: str = "") -> None:
        if not (self.folder / FAILURE).exists() and not self.hang.warned:
            for_memory = code != 127 and not hung and self.vitals.ran_out_of_memory(code)
            tail = last_lines(self.output)
            exit = dataclasses.replace(self.identity, code=code, tail=tail, hung=hung, killed_for_memory=for_memory)
            with suppress(OSError):
                create_record(self.folder / FAILURE, dataclasses.asdict(exit), durable=False)

    def _look_for_hang(self) -> None:
        """All ranks print their stacks. A frozen one goes last, since it has to be woken for that."""
        if self.stacks_at is None and (frozen := self.vitals.frozen()):
            if not self.mpi and self.command.stop_code is None:
                with suppress(ProcessLookupError):
                    os.kill(frozen, signal.SIGKILL)
                return
            self.record_failure(-signal.SIGSTOP, FROZEN)
            with suppress(OSError):
                self.hang.warn()
            self.stacks_at = time.monotonic() + self.hang.period + _TICK
        elif self.stacks_at is None and self.hang.warned:
            self.stacks_at = time.monotonic()
        if self.stacks_at is not None and time.monotonic() >= self.stacks_at:
            self.stacks_at = math.inf
            self._forward(f"hpcdl: the launch hangs. Python's stacks on {self.identity.node}:\n".encode())
            ask_for_stacks(self.process.pid)
            self.end_by = self.end_by or time.monotonic() + 2 * (self.hang.period + _TICK) + STACK_TIME

    def _end(self, *_: object) -> None:
        self.end_by = self.end_by or time.monotonic() + (SAVING_TIME if self.command.saves_when_warned else 1)

    def _chunks(self) -> Iterator[bytes]:
        assert self.process.stdout
        pipes, drain_by = [self.process.stdout.fileno()], None
        while pipes or self.process.poll() is None:
            if select.select(pipes, [], [], _TICK if pipes else 0.01)[0]:
                if chunk := os.read(pipes[0], 65536):
                    yield chunk
                else:
                    pipes.clear()
            if self.command.signal and not self.signalled and self.process.poll() is None and self.stop_signal.warned:
                self.signalled = True
                signal_family(self.process.pid, self.command.signal)
            self._look_for_hang()
            if self.end_by and time.monotonic() > self.end_by:
                signal_family(self.process.pid, signal.SIGKILL)
                return
            if self.process.poll() is not None and not self.signalled:
                drain_by = drain_by or time.monotonic() + _DRAIN_TIME
                if time.monotonic() > drain_by:
                    return

    def _forward(self, chunk: bytes) -> None:
        self.output = (self.output + chunk)[-_KEPT_BYTES:]
        lines = (self.unfinished_line + chunk).splitlines(keepends=True)
        is_unfinished = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _KEPT_BYTES
        self.unfinished_line = lines.pop() if is_unfinished else b""
        with suppress(BrokenPipeError):
            # Short whole lines keep a launcher from mixing the ranks' output within a line.
            for line in lines:
                sys.stdout.buffer.write(self.label + line.rstrip(b"\r\n") + b"\n")
                sys.stdout.buffer.flush()
