"""The messages between a search's supervisor and its workers. The supervisor imports this."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError

_TIMEOUT = 3600.0
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Assignment:
    """The order to run one trial."""

    trial: int
    task: str
    log: str
    metric: str
    """The metric by which trials are compared, or "" for a training that is compared with no other."""
    rungs: list[int]
    """The epochs after which the trial must still ask whether it may go on."""


@dataclass(frozen=True)
class TrialEvent:
    """What a worker reports of its trial: that it has reached a rung, or how it has ended."""

    event: Literal["rung", "complete", "stopped", "nan", "no metric"]
    curve: list[float | None] = field(default_factory=list)
    """The metric after each epoch up to the rung."""
    message: str = ""
    replace_worker: bool = False
    """Whether the worker should be replaced by new processes."""


class Mailbox:
    """One worker's orders, its notes about them, and the verdicts at the rungs.

    The supervisor and the worker each have one, and each counts the orders by itself.
    """

    def __init__(self, key: Key) -> None:
        self.key = key
        self.orders = 0
        self._notes: list[dict[str, Any]] = []
        """The notes about the present order that this end has sent or read."""

    def give(self, order: Assignment | None) -> None:
        """Gives the worker its next order. None tells it to exit."""
        self.orders, self._notes = self.orders + 1, []
        (self.key / self.orders).put(asdict(order) if order else {})

    def next_order(self, give_up: Callable[[], bool]) -> Assignment | None:
        self.orders, self._notes = self.orders + 1, []
        record = _wait_for(self.key / self.orders, give_up)
        return Assignment(**record) if record else None

    def decide(self, rung: int, goes_on: bool) -> None:
        (self.key / self.orders / rung).put({"goes_on": goes_on})

    def verdict(self, rung: int, give_up: Callable[[], bool]) -> bool:
        return bool(_wait_for(self.key / self.orders / rung, give_up).get("goes_on"))

    def send(self, note: TrialEvent) -> None:
        self._notes.append(asdict(note))
        (self.key / self.orders / "notes").put(self._notes)

    def next_note(self) -> TrialEvent | None:
        notes = (self.key / self.orders / "notes").get() or []
        if len(notes) <= len(self._notes):
            return None
        self._notes.append(notes[len(self._notes)])
        return TrialEvent(**self._notes[-1])


def _wait_for(key: Key, give_up: Callable[[], bool]) -> dict[str, Any]:
    for _ in range(int(_TIMEOUT / _POLL_SECONDS)):
        if (record := key.get(_POLL_SECONDS)) is not None or give_up():
            return record or {}
    raise HpcdlError(f"the job's supervisor did not answer this trial within {_TIMEOUT:.0f} s")
