"""A command, the cores and GPUs that it takes, and how it ended. Every node agent imports this, so it needs little."""

import math
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hpcdl.errors import DAMAGED_COPY

GiveUp = Callable[[], bool | str | None]
"""Asked now and then whether to end a command. Words say that it hangs, and how, so that its stacks are logged."""

FROZEN = "was frozen: a signal had stopped it"
_TAIL_LINES, _TAIL_BYTES = 20, 16384
_DISK_FULL = ("No space left on device", "Disk quota exceeded")
_MEMORY_ERROR = re.compile(r"^(\[\d+\] )?[\w.]*(MemoryError|ResourceExhaustedError)\b|std::bad_alloc", re.MULTILINE)


@dataclass(frozen=True)
class Shape:
    """`cores` and `gpus` are for the whole command. None means: whatever the job has for it."""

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
    argv: Sequence[str]
    log: str
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """Variables that yield to the user's."""
    timeout: float | None = None
    signal: int | None = None
    """Sent when the job is about to end."""
    stop_code: int | None = None
    """The command learns by itself that the job is about to end, and exits with this code once it has saved."""
    first_rank: int | None = None
    """If it is one of several launches of a step: the number that its rank 0 has in logs and messages."""
    gpu_binding: str = "own"
    """With `local_rank`, a rank sees the GPUs of all the launch's ranks on its node, in their order."""
    software: Sequence[str] = ()
    """The words that go before `argv` to run it in the step's software."""
    own_log: bool = False
    """No other command writes to `log`, so its node does that itself, and not through the supervisor."""
    alone_without_mpi: bool = False
    """As a single rank it starts no MPI, and so needs no launcher."""
    takes_standby: bool = False
    """It can be started ahead of time, as `train.standby` describes."""
    if_frozen: Literal["end", "kill", "ignore"] = "end"
    """When a signal stops one of its processes: the command is ended, or only that process is killed, or nothing."""

    @property
    def saves_when_warned(self) -> bool:
        return self.signal is not None or self.stop_code is not None


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal."""
    timed_out: bool = False
    stopped: bool = False
    """It ended after a warning, so its work goes on in the next job."""
    rank: int | None = None
    node: str | None = None
    tail: str = ""
    remark: str = ""
    """What the user should know although it ended well."""
    hung: str = ""
    """How it hung, if it was ended for that."""
    killed_for_memory: bool = False
    unexplained: bool = False
    """The launcher or the worker that held it failed, and no rank said why."""
    lost: tuple[str, ...] = ()
    """Those of its nodes that are gone."""

    @property
    def ok(self) -> bool:
        return self.code == 0 and not self.timed_out and not self.stopped

    @property
    def was_killed(self) -> bool:
        """A shell or launcher turns signal N into the code 128 + N."""
        return not self.timed_out and (self.code < 0 or 128 < self.code < 128 + signal.NSIG)

    @property
    def disk_full(self) -> bool:
        return any(sign in self.tail for sign in _DISK_FULL)

    @property
    def out_of_memory(self) -> bool:
        return self.killed_for_memory or bool(self.code and not self.hung and _MEMORY_ERROR.search(self.tail))

    @property
    def stalled(self) -> bool:
        """It was only taken for hung, where a frozen process is known to be."""
        return self.hung not in ("", FROZEN)

    @property
    def met_damaged_copy(self) -> bool:
        """Reading a mapped file that was cut short is a bus error."""
        return self.code in (-signal.SIGBUS, 128 + signal.SIGBUS) or DAMAGED_COPY in self.tail

    @property
    def is_accident(self) -> bool:
        """Whether the same command may well succeed when it is started again."""
        died = (self.was_killed or self.unexplained) and not (self.out_of_memory or self.disk_full or self.timed_out)
        return bool(self.lost or self.hung or died or self.met_damaged_copy)

    @property
    def is_from_outside(self) -> bool:
        """An accident that cannot be the command's own bug, as a segmentation fault can."""
        by_someone = self.was_killed and abs(self.code) % 128 in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
        return self.is_accident and bool(
            by_someone or self.lost or self.hung or self.met_damaged_copy or self.unexplained
        )

    def describe(self, subject: str) -> str:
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
    """The last lines after byte `start`. Empty if there is no such file."""
    try:
        with open(log, "rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return last_lines(file.read())
    except FileNotFoundError:
        return ""
