"""What the executor asks of a search or an ensemble. It knows their trainings by number, and calls each a trial."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import StepFailed


@dataclass(frozen=True)
class TrialTraining:
    """One go at a trial."""

    number: int
    subject: str
    """Names it in messages."""
    train: TrainSpec
    """With absolute paths and frozen code."""
    env: Mapping[str, str]
    out: Path
    """An empty folder."""
    kept_at: Path
    """Where its files end up."""
    work: Path
    earlier: tuple[Path, ...]
    metric: str = ""
    rungs: Sequence[int] = ()
    """The epochs after which `metric` decides whether it goes on."""


class TrialSource(Protocol):
    waiting: deque[int]

    def begin(self, number: int, scratch: Path, slot: int, nodes: list[str]) -> TrialTraining | None:
        """None if the trial cannot start, and so has ended. `scratch` is an empty folder for this go."""

    def passes(self, training: TrialTraining, curve: list[float | None]) -> bool:
        """Whether it goes on from the rung at which `curve` ends. If not, it has ended."""

    def end(self, training: TrialTraining, failure: StepFailed | None) -> None:
        """A trial that has failed may be left open, to be tried again."""

    def has_ended(self, number: int) -> bool: ...

    def discard(self, training: TrialTraining) -> None:
        """The trial has ended, and its processes no longer write."""

    def report(self, running: Sequence[str]) -> None:
        """Tells the job how far it is, given what each running trial last said."""
