"""Measures where a rank's time in training goes: to data, computing, communication, or waiting for others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from hpcdl.train.group import Group

Kind = Literal["data", "compute", "communication", "waiting"]
_MOST_STEPS_UNCOMPARED = 4096


class StepClock:
    """A rank's seconds of training by kind.

    The rank that comes last to a step's collectives does not wait, so its time in them is the communication. What the
    others spend beyond that is waiting. The ranks compare their times now and then, so no step needs a barrier.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._seconds = dict.fromkeys(get_args(Kind), 0.0)
        self._collective_seconds: list[float] = []

    def add(self, kind: Kind, seconds: float) -> None:
        self._seconds[kind] += seconds

    @contextmanager
    def during(self, kind: Kind) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(kind, time.perf_counter() - started)

    def add_step(self, seconds: float, in_collectives: float) -> None:
        self.add("compute", seconds - in_collectives)
        self._collective_seconds.append(in_collectives)
        if len(self._collective_seconds) >= _MOST_STEPS_UNCOMPARED:
            self._compare_ranks()

    def take(self, earlier: dict[str, float]) -> dict[str, float]:
        """Returns `earlier` plus the seconds since the last call, by kind. All ranks of the group call it together."""
        self._compare_ranks()
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return {kind: earlier.get(kind, 0.0) + spent for kind, spent in seconds.items()}

    def _compare_ranks(self) -> None:
        seconds, self._collective_seconds = self._collective_seconds, []
        least = float(self._group.all_reduce_min(seconds).sum()) if seconds else 0.0
        self.add("communication", least)
        self.add("waiting", max(0.0, sum(seconds) - least))
