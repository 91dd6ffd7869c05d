"""A command, its cores and GPUs, and how it ended. Every node agent imports this module, so it imports little."""

import math
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hpcdl.errors import DAMAGED_COPY

GiveUp = Callable[[], bool | str | None]
"""Polled while a command runs. True ends the command. Text says how it hangs, and ends it with its stacks logged."""

FROZEN = "was frozen: a signal had stopped it"
_TAIL_LINES, _TAIL_BYTES = 20, 16384
_DISK_FULL = ("No space left on device", "Disk quota exceeded")
_MEMORY_ERROR = re.compile(r"^(\[\d+\] )?[\w.]*(MemoryError|ResourceExhaustedError)\b|std::bad_alloc", re.MULTILINE)


@dataclass(frozen=True)
class Shape:
    """The ranks, cores and GPUs of a whole command. None stands for as many as the job has for it."""

    ranks: int = 0
    """0 for a command that needs no launcher."""
    cores: int | None = None
    gpus: int | None = None

    @property
    def processes(self) -> int:
        return max(self.ranks, 1)

    @property
    def cores_each(self) -> int | None:
        return self.cores and max(1, self.cores // self.processes)

    @property
    def gpus_each(self) -> int | None:
        return self.gpus and math.ceil(self.gpus / self.processes)


@dataclass(frozen=True)
class Command:
    """What to run, where its output goes, and how it is to be stopped."""

    argv: Sequence[str]
    log: str
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Variables that are set only where the user has not set them."""
    timeout: float | None = None
    signal: int | None = None
    """The signal that the command is sent when the job is about to end."""
    stop_code: int | None = None
    """The exit code of a command that learns by itself that the job is about to end, and has saved its work."""
    first_rank: int | None = None
    """The number that rank 0 has in logs and messages, if the command is one of several launches of a step."""
    gpu_binding: str = "own"
    """With `local_rank`, a rank sees the GPUs of all the launch's ranks on its node, in their order."""
    software: Sequence[str] = ()
    """The words that go before `argv` to run it in the step's software."""
    own_log: bool = False
    """Whether no other command writes to `log`. The command then writes it directly, not through the supervisor."""
    alone_without_mpi: bool = False
    """Whether the command starts no MPI when it is a single rank, and so needs no launcher."""
    takes_standby: bool = False
    """Whether the command can be started ahead of a restart, as `train.standby` describes."""
    if_frozen: Literal["end", "kill", "ignore"] = "end"
    """What to do when a signal stops one of the processes: end the command, kill that process, or nothing."""

    @property
    def saves_when_warned(self) -> bool:
        return self.signal is not None or self.stop_code is not None


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    code: int
    """Negative for a signal."""
    timed_out: bool = False
    stopped: bool = False
    """Whether the command ended because the job is about to, so that its work goes on in the next job."""
    rank: int | None = None
    node: str | None = None
    tail: str = ""
    """The last lines of the output."""
    remark: str = ""
    """Something that the user should know although the command succeeded."""
    hung: str = ""
    """How the command hung, if it was ended for that."""
    killed_for_memory: bool = False
    unexplained: bool = False
    """Whether the launcher, agent or worker failed, and no rank said why."""
    lost: tuple[str, ...] = ()
    """The command's nodes that have failed."""

    @property
    def ok(self) -> bool:
        return self.code == 0 and not self.timed_out and not self.stopped

    @property
    def was_killed(self) -> bool:
        """Whether a signal ended the command. A shell or launcher turns signal N into the code 128 + N."""
        return not self.timed_out and (self.code < 0 or 128 < self.code < 128 + signal.NSIG)

    @property
    def disk_full(self) -> bool:
        return any(sign in self.tail for sign in _DISK_FULL)

    @property
    def out_of_memory(self) -> bool:
        return self.killed_for_memory or bool(self.code and not self.hung and _MEMORY_ERROR.search(self.tail))

    @property
    def stalled(self) -> bool:
        """Whether the command was ended for its silence, which may be a false alarm, and not for a frozen process."""
        return self.hung not in ("", FROZEN)

    @property
    def met_damaged_copy(self) -> bool:
        """Whether a staged file was damaged. Reading a mapped file that was cut short is a bus error."""
        return self.code in (-signal.SIGBUS, 128 + signal.SIGBUS) or DAMAGED_COPY in self.tail

    @property
    def is_accident(self) -> bool:
        """Whether the same command may well succeed when it is started again."""
        died = (self.was_killed or self.unexplained) and not (self.out_of_memory or self.disk_full or self.timed_out)
        return bool(self.lost or self.hung or died or self.met_damaged_copy)

    @property
    def is_from_outside(self) -> bool:
        """Whether this is an accident that cannot be the command's own bug, as a segmentation fault can be."""
        by_someone = self.was_killed and abs(self.code) % 128 in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
        return self.is_accident and bool(
            by_someone or self.lost or self.hung or self.met_damaged_copy or self.unexplained
        )

    def describe(self, subject: str) -> str:
        """A sentence on how `subject` ended, followed by its last lines of output."""
        if self.lost:
            return f"{subject} lost {', '.join(self.lost[:10])}"
        if self.rank is not None:
            subject = f"rank {self.rank} of {subject}, on {self.node},"
        if self.timed_out:
            how = "ran past its timeout"
        elif self.hung:
            how = self.hung
        elif DAMAGED_COPY in self.tail:
            how = "met a damaged staged file"
        elif self.out_of_memory:
            how = "ran out of memory"
        elif self.code < 0:
            how = f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        else:
            how = f"exited with code {self.code}"
        return "\n".join([f"{subject} {how}", *(f"  | {line}" for line in self.tail.splitlines())])


def even_parts(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def last_lines(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    return "\n".join(line[:1000] for line in lines[-_TAIL_LINES:])


def log_tail(log: str | os.PathLike[str], start: int = 0) -> str:
    """The last lines of a log after byte `start`. Empty if there is no such file."""
    try:
        with open(log, "rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return last_lines(file.read())
    except FileNotFoundError:
        return ""
