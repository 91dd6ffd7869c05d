"""What the executor asks of a search or an ensemble. Both number their trainings, which are called trials here."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import StepFailed


@dataclass(frozen=True)
class TrialTraining:
    """One try of a trial."""

    number: int
    subject: str
    """The trial's name in messages."""
    train: TrainSpec
    """The training, with absolute paths and frozen code."""
    env: Mapping[str, str]
    out: Path
    """An empty folder for the outputs."""
    kept_at: Path
    """The folder that the outputs are moved to at the end."""
    work: Path
    earlier: tuple[Path, ...]
    metric: str = ""
    rungs: Sequence[int] = ()
    """The epochs after which `metric` decides whether the trial goes on."""


class TrialSource(Protocol):
    waiting: deque[int]

    def begin(self, number: int, scratch: Path, slot: int, nodes: list[str]) -> TrialTraining | None:
        """Prepares a try in the empty folder `scratch`. Returns None if the trial cannot start, and so has ended."""

    def passes(self, training: TrialTraining, curve: list[float | None]) -> bool:
        """Whether the trial goes on from the rung at which `curve` ends. If not, it has ended."""

    def end(self, training: TrialTraining, failure: StepFailed | None) -> None:
        """Records the end of a try. A trial that has failed may be left open, to be tried again."""

    def has_ended(self, number: int) -> bool: ...

    def discard(self, training: TrialTraining) -> None:
        """Removes what is no longer needed of a trial that has ended, once its processes have stopped writing."""

    def report(self, running: Sequence[str]) -> None:
        """Reports the step's progress to the job, given the progress text of each running trial."""
