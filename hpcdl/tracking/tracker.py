"""What a tracker is given, and what it must do with it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from hpcdl.spec.track import TrackSpec

TrackedState = Literal["running", "done", "pruned", "failed", "cancelled", "replaced"]


@dataclass(frozen=True)
class MetricsRow:
    """The numbers of one line of metrics.jsonl."""

    axis: str
    """The name of what `step` counts."""
    step: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class TrackedRun:
    """One run in a tracker: a step, a trial, a member or an item."""

    key: str
    """The run's id. It is the same in every process and after a restart, so the tracker can be asked what it has."""
    name: str
    step: str
    state: TrackedState
    started: float
    params: dict[str, Any]
    rows: list[MetricsRow]
    """Rows are only ever appended, apart from a restart. No name has two values at one step."""
    results: dict[str, float]
    """Empty until the run has ended."""


@dataclass(frozen=True)
class TrackerSetup:
    spec: TrackSpec
    workflow: str
    run_dir: Path
    folder: Path
    """A folder in the run directory, for a tracker that keeps files there."""
    progressed: Callable[[], None]
    """To be called as the sending gets on. It restarts the `timeout`."""


class Tracker(Protocol):
    def send(self, run: TrackedRun) -> int:
        """Adds what the tracker lacks of a run, however an earlier call ended. Returns the number of new points."""

    def end(self, key: str, state: TrackedState) -> None:
        """Sets the final state of a run that was sent as running, and whose files are gone."""
