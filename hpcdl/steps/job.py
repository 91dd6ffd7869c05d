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
    """Ends an attempt with an outcome. If it is `final`, the step is not tried again, whatever its `retries`."""

    def __init__(self, message: str, outcome: Outcome = "error", *, final: bool = False) -> None:
        super().__init__(message)
        self.outcome, self.final = outcome, final
        self.cause: Cause = outcome
        self.rank: int | None = None
        self.node: str | None = None
        self.damaged: dict[str, list[str]] = {}

    @staticmethod
    def of(exit: Exit, subject: str, *, ours: bool = True) -> "StepFailed":
        """The failure that an exit amounts to. Exit codes have a meaning only if the command is `ours`."""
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
    """The places in the run directory that an attempt works with."""

    step: StepDir
    attempt: AttemptDir
    number: int
    """The attempt's number."""
    first_number: int
    """The number of the first attempt since the user last typed `run`."""
    version: VersionDir
    others: Sequence[VersionDir]
    """The step's other versions, where work may be reused from."""
    previous: VersionDir | None = None
    """In a repeat, the version that the same step made in the round before."""
    is_forced: bool = False
    """Whether the step was named in `--force`, so that no work is reused."""

    @property
    def siblings(self) -> list[VersionDir]:
        """The other versions of the same lineage, which differ only in how much was asked for."""
        return [other for other in self.others if other.lineage == self.version.lineage]

    def new_out(self) -> Path:
        out = self.version.attempt_out(self.number)
        out.mkdir(parents=True)
        return out


class CommandPool(Protocol):
    """Runs commands of one shape side by side."""

    @property
    def size(self) -> int:
        """How many commands may run at a time. It shrinks when nodes are lost."""

    def submit(self, command: Command) -> Future[Exit]: ...

    def abandon(self, submitted: Future[Exit]) -> None:
        """Ends a command, without waiting for it to exit."""


class RunningCommand(Protocol):
    def exit(self) -> Exit | None:
        """How the command ended, or None while it runs."""

    def abandon(self, hung: str = "") -> None:
        """Ends the command, without waiting for it to exit. If `hung` says how it hangs, its stacks are logged."""


class Launches(Protocol):
    """Runs commands side by side on chosen ranks of the job. Each can end without the others."""

    node_of_rank: list[str]
    """The node of each of the job's ranks."""

    def start(self, command: Command, ranks: range) -> RunningCommand:
        """Starts a command as an MPI world of its own, on the cores and GPUs of these ranks of the job."""

    def start_helper(self, command: Command, node: str) -> RunningCommand:
        """Starts one process without MPI and without cores of its own, such as a parameter server."""

    def move(self, spares: Mapping[str, str]) -> None:
        """Has the ranks of these lost nodes start on their spares from now on."""


class Job(Protocol):
    """The supervisor, as a step sees it."""

    site: Site
    folders: Folders
    ranks: int
    """The number of ranks that `ranks: all` means. It shrinks if the job goes on without a lost node."""
    saved: int
    """Counts the checkpoints and items saved so far. A step that saves none is not retried for ever."""
    switches: Mapping[str, Sequence[str]]
    """The switches above each node, from the root down. Set by `place`."""
    hang_timeout: float | None
    """The step's `hang_timeout`. With None, the watchdog judges from the pace so far."""
    watchdog: Watchdog
    retries: RetryBudget

    @property
    def control(self) -> Key:
        """The root of the values that the job's processes share. Its `stop` is set when the job is about to end."""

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
        """Raises if a command failed only because the job is ending, so that the command is not blamed."""

    def recover(self, exit: Exit, subject: str, *, ours: bool = True) -> dict[str, str | None]:
        """Prepares the job for starting a failed command again, or raises StepFailed if that would not help.

        Returns the nodes that were lost, each with the spare that has taken its place, or with None if the job has
        shrunk. The data has then been staged again.
        """

    def keep_standbys(self) -> None:
        """Starts a standby for each running command that `takes_standby`, to shorten a restart."""

    def enter_phase(self, phase: Phase) -> None:
        """Notes the start of a phase in the attempt's timeline."""

    def report(self, text: str, done: int = 0, total: int = 0) -> None:
        """Sets the progress that `hpcdl status` shows."""

    def place(self, groups: int | None) -> list[list[str]]:
        """Cuts the nodes into so many groups of close ones, or with None into one per switch.

        From then on, ranks are numbered in that order.
        """

    def machine_load(self) -> tuple[int, int]:
        """The number of ranks that share one machine when all are running, and the number of its cores."""

    def stage(self, source: Path, *, whole: bool) -> None:
        """Copies a folder to the nodes, where commands find it in HPCDL_DATA. Unless `whole`, a node may get a part."""

    def run(self, command: Command, shape: Shape, tick: Callable[[], str | None]) -> Exit:
        """Runs one command to its end, and calls `tick` a few times a second.

        If `tick` returns text that says how the command hangs, the command is ended.
        """

    def launches(self) -> AbstractContextManager[Launches]: ...

    def pool(self, shape: Shape, count: int) -> AbstractContextManager[CommandPool]:
        """A pool for `count` commands of this shape."""

    def executor(self, env: Mapping[str, str]) -> AbstractContextManager[tuple[Executor, int]]:
        """An executor for Python functions on all cores of all nodes, and its number of workers."""


def chain_replacements(first: dict[str, str | None], then: dict[str, str | None]) -> dict[str, str | None]:
    """Combines two results of `Job.recover`. A spare that took a node's place may have been lost in turn."""
    return {old: then.get(new, new) if new else None for old, new in first.items()} | then
