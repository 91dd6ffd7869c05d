"""An attempt's timeline: one line whenever its phase changes or something fails. Only its supervisor writes it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from hpcdl.store.atomic import FORMAT
from hpcdl.store.records import Cause, Outcome, Record

Phase = Literal["setup", "staging", "starting", "working"]


class Event(Record):
    """The start of a phase, which lasts until the next event, or a failure.

    A failure that no phase follows did not restart the whole step, but only an item, a trial or a group.
    """

    time: float
    event: Phase | Literal["failure"]
    outcome: Outcome | None = None
    cause: Cause | None = None
    message: str = ""
    rank: int | None = None
    node: str | None = None
    lost: tuple[str, ...] = ()
    """Nodes that the job goes on without."""
    saved_at: float | None = None
    """The time at which work was last saved before a failure."""


def append_event(path: Path, event: Event) -> None:
    # A full disk is for the step to meet.
    with suppress(OSError), open(path, "a") as file:
        file.write(json.dumps({"format": FORMAT, **event.model_dump(exclude_defaults=True)}) + "\n")


def read_events(path: Path) -> list[Event]:
    """The events in a file, without a line that a kill has cut short."""
    events = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):
                events.append(Event.model_validate_json(line))
    return events


def read_failures(path: Path) -> list[Event]:
    """The failures that the job recovered from by itself."""
    return [event for event in read_events(path) if event.event == "failure"]
