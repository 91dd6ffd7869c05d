"""The files through which a search's supervisor and its workers talk. The supervisor imports this.

All workers write to one folder, so the supervisor hears any number of them with one listing.
"""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record

_PATIENCE = 3600.0


@dataclass(frozen=True)
class Assignment:
    trial: int
    task: str
    log: str
    metric: str
    rungs: list[int]
    """The epochs after which the trial must still ask whether it may go on."""


@dataclass(frozen=True)
class TrialEvent:
    worker: int
    event: Literal["rung", "complete", "stopped", "nan", "no metric"]
    curve: list[float | None] = field(default_factory=list)
    """The metric, up to the rung."""
    message: str = ""
    replace_worker: bool = False
    """The worker should be replaced."""


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder, self._inbox = folder, folder / "inbox"

    def open(self, worker: int) -> "Mailbox":
        self._inbox.mkdir(parents=True, exist_ok=True)
        (self.folder / str(worker)).mkdir()
        return Mailbox(self.folder / str(worker))

    def notes(self) -> list[TrialEvent]:
        """The new ones, oldest first."""
        notes = []
        for name in sorted(os.listdir(self._inbox)) if self._inbox.exists() else ():
            if not name.startswith(".") and (record := read_record(self._inbox / name)):
                (self._inbox / name).unlink()
                notes.append(TrialEvent(**record))
        return notes


class Mailbox:
    """One worker's orders and verdicts. Each end has its own, and counts for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.worker = folder, int(folder.name)
        self.orders = 0

    def give(self, order: Assignment | None) -> None:
        """None dismisses the worker."""
        self.orders += 1
        write_record(self.folder / f"order-{self.orders}.json", asdict(order) if order else {}, durable=False)

    def next_order(self, give_up: Callable[[], bool]) -> Assignment | None:
        self.orders += 1
        record = self._wait_for(f"order-{self.orders}.json", give_up)
        return Assignment(**record) if record else None

    def decide(self, rung: int, goes_on: bool) -> None:
        write_record(self.folder / f"verdict-{self.orders}-{rung}.json", {"goes_on": goes_on}, durable=False)

    def verdict(self, rung: int, give_up: Callable[[], bool]) -> bool:
        return bool(self._wait_for(f"verdict-{self.orders}-{rung}.json", give_up).get("goes_on"))

    def send(self, note: TrialEvent) -> None:
        write_record(self.folder.parent / "inbox" / f"{time.time_ns()}-{self.worker}.json", asdict(note), durable=False)

    def _wait_for(self, name: str, give_up: Callable[[], bool]) -> dict[str, Any]:
        started = time.monotonic()
        # Listing makes a network file system drop what it has cached.
        while name not in os.listdir(self.folder) or (record := read_record(self.folder / name)) is None:
            if give_up():
                return {}
            if (waited := time.monotonic() - started) > _PATIENCE:
                raise HpcdlError(f"the job's supervisor did not write {self.folder / name} within {_PATIENCE:.0f} s")
            time.sleep(min(0.005 + waited / 20, 1))
        return record
