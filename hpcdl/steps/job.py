"""What a step may ask of the job that it runs in."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.retry import RetryBudget
from hpcdl.store.events import Phase
from hpcdl.store.records import Cause, Outcome
from hpcdl.store.run_dir import AttemptDir, StepDir, VersionDir
from hpcdl.train.task import EXIT_DISK_FULL, EXIT_NOT_FINITE
from hpcdl.train.watchdog import Watchdog


class StepFailed(HpcdlError):
    def __init__(self, message: str, outcome: Outcome = "error", *, final: bool = False) -> None:
        super().__init__(message)
        self.outcome, self.final = outcome, final
        self.cause: Cause = outcome
        self.rank: int | None = None
        self.node: str | None = None
        self.damaged: dict[str, list[str]] = {}

    @staticmethod
    def of(exit: Exit, subject: str, *, ours: bool = True) -> "StepFailed":
        """The diagnosis. Exit codes have a meaning only if the command is `ours`."""
        signs: list[tuple[object, Outcome, Cause]] = [
            (exit.lost, "node_failure", "node_failure"),
            (exit.hung, "hang", "hang"),
            (exit.disk_full or (ours and exit.code == EXIT_DISK_FULL), "error", "disk_full"),
            (exit.out_of_memory, "oom", "oom"),
            (ours and exit.code == EXIT_NOT_FINITE, "error", "nan"),
            (exit.was_killed or exit.unexplained, "error", "crash"),
            ("Traceback (most recent call last)" in exit.tail or exit.tail.count('File "'), "error", "exception"),
            (True, "error", "error"),
        ]
        outcome, cause = next((outcome, cause) for sign, outcome, cause in signs if sign)
        failure = StepFailed(exit.describe(subject), outcome, final=cause == "disk_full")
        failure.cause = cause
        failure.rank, failure.node = (None, exit.lost[0]) if exit.lost else (exit.rank, exit.node)
        return failure

    def with_message(self, message: str) -> "StepFailed":
        self.args = (message,)
        return self


class OutOfTime(StepFailed):
    def __init__(self) -> None:
        super().__init__("stopped before the time limit", "walltime")


@dataclass(frozen=True)
class Folders:
    step: StepDir
    attempt: AttemptDir
    number: int
    first_number: int
    """Of the first attempt since the user last typed `run`."""
    version: VersionDir
    others: Sequence[VersionDir]
    """The step's other versions, where work may be reused from."""
    previous: VersionDir | None = None
    """In a repeat: what the same step made in the round before."""
    is_forced: bool = False
    """Then no work is reused."""

    @property
    def siblings(self) -> list[VersionDir]:
        return [other for other in self.others if other.lineage == self.version.lineage]

    def new_out(self) -> Path:
        out = self.version.attempt_out(self.number)
        out.mkdir(parents=True)
        return out


class CommandPool(Protocol):
    @property
    def size(self) -> int:
        """The most commands that may be in it at a time. It shrinks with lost nodes."""

    def submit(self, command: Command) -> Future[Exit]: ...

    def abandon(self, submitted: Future[Exit]) -> None:
        """Has a command ended, without waiting for that."""


class RunningCommand(Protocol):
    def exit(self) -> Exit | None:
        """None while it runs."""

    def abandon(self, hung: str = "") -> None:
        """Has it ended, without waiting for that. `hung` says how it hangs; its stacks are then logged first."""


class Launches(Protocol):
    node_of_rank: list[str]
    """For all the job's ranks."""

    def start(self, command: Command, ranks: range) -> RunningCommand:
        """An MPI world of its own, on the cores and GPUs of these of the job's ranks."""

    def start_helper(self, command: Command, node: str) -> RunningCommand:
        """One process without MPI and without cores of its own, such as a server."""

    def move(self, spares: Mapping[str, str]) -> None:
        """From now on, the ranks of these lost nodes start on their spares."""


class Job(Protocol):
    site: Site
    folders: Folders
    ranks: int
    """What `ranks: all` means."""
    saved: int
    """Checkpoints and items made safe so far. A step that makes none is not retried for ever."""
    switches: Mapping[str, Sequence[str]]
    """After `place`: the switches above each node, from the root down."""
    hang_timeout: float | None
    """The step's. None leaves it to be judged from the pace so far."""
    watchdog: Watchdog
    retries: RetryBudget

    @property
    def control(self) -> Key:
        """Below it lie the values that the job's processes share. `stop` is set when the job is about to end."""

    @property
    def data_is_shared_out(self) -> bool:
        """Whether each node holds only its own part of the staged data."""

    @property
    def failure_interval(self) -> float:
        """The seconds to expect between two failures: the site's figure, or this job's own if that is worse."""

    @property
    def warned(self) -> bool:
        """Whether the job is about to end."""

    def raise_if_ending(self) -> None:
        """Raises if the job has been told to end now."""

    def raise_if_ended_with_job(self, exit: Exit) -> None:
        """Raises if a command failed because the job is ending."""

    def recover(self, exit: Exit, subject: str, *, ours: bool = True) -> dict[str, str | None]:
        """Readies the job for starting a failed command again, or raises the diagnosis if that makes no sense.

        Gives the nodes that were lost, each with the spare that has taken its place among the ranks, or with None if
        the job has shrunk. The data is then staged again.
        """

    def keep_standbys(self) -> None:
        """Has the next launch of each running command kept ready, if the command `takes_standby`."""

    def enter_phase(self, phase: Phase) -> None:
        """For the attempt's timeline."""

    def report(self, text: str, done: int = 0, total: int = 0) -> None: ...

    def place(self, groups: int | None) -> list[list[str]]:
        """Cuts the nodes into groups of close ones, or with None into one per switch. Ranks follow that order."""

    def machine_load(self) -> tuple[int, int]:
        """With all ranks running: how many share a machine, and its cores."""

    def stage(self, source: Path, *, whole: bool) -> None:
        """Later commands find their node's copy in HPCDL_DATA. Unless `whole`, a node may get only a part."""

    def run(self, command: Command, shape: Shape, tick: Callable[[], str | None]) -> Exit:
        """Calls `tick` a few times a second meanwhile. If that says how the command hangs, the command is ended."""

    def launches(self) -> AbstractContextManager[Launches]: ...

    def pool(self, shape: Shape, count: int) -> AbstractContextManager[CommandPool]: ...

    def executor(self, env: Mapping[str, str]) -> AbstractContextManager[tuple[Executor, int]]:
        """For Python functions, on all cores of all nodes. Also gives the number of workers."""


def chain_replacements(first: dict[str, str | None], then: dict[str, str | None]) -> dict[str, str | None]:
    """Two answers of `Job.recover` as one. A spare that took a node's place may have been lost in turn."""
    return {old: then.get(new, new) if new else None for old, new in first.items()} | then
