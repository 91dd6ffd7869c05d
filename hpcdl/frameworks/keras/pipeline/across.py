"""The loop for one of several groups, when the model is cut.

Each stage has its own servers, and the ranks that hold it in a group talk to those. What no server holds goes through
the groups' leaders, a few variables at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.train.param_server.coordinator_client import Handover
from hpcdl.train.param_server.loop import GroupTraining
from hpcdl.train.strategies.base import Setting

_ITEMS_AT_ONCE = 2**24


class CutGroupTraining(GroupTraining):
    def take_up(self, handover: Handover) -> None:
        self._follow_chief()
        super().take_up(handover)

    def _start_strategy(self, setting: Setting) -> None:
        self._follow_chief()
        super()._start_strategy(setting)

    def _follow_chief(self) -> None:
        peers = self._state.group
        peers.chief = self._coordinator.has_chief and peers.leads

    def _unserved(self, numbers: Sequence[int]) -> list[int]:
        served = self._group.sum([self.strategy.serves(self._state.shared[number]) for number in numbers])
        return [number for number, count in zip(numbers, served, strict=True) if not count]

    def _views(self) -> dict[int, np.ndarray]:
        shared = enumerate(self._state.shared if self._state.group.chief else ())
        return {number: backend.view(backend.snapshot(v)) for number, v in shared if self._state.holds(v)}

    def _note_overwritten(self, before: dict[int, np.ndarray]) -> list[int]:
        gathered = {number: value for own in self._group.gather(before) for number, value in own.items()}
        return list(self._group.broadcast(super()._note_overwritten(gathered)))

    def _values(self, numbers: list[int]) -> list[np.ndarray]:
        with self._state.whole():
            return super()._values(numbers)

    def _assign(self, numbers: list[int], arrays: Sequence[np.ndarray]) -> None:
        with self._state.whole():
            super()._assign(numbers, arrays)

    def _publish(self, changed: list[int]) -> None:
        shared = self._state.shared
        served = self._state.group.chief and self.strategy.put([shared[number] for number in changed])
        news: list[Any] = [
            self._unserved(changed),
            any(self._group.all_gather(served)),
            bool(self._model.stop_training),
        ]
        changed, served, self._model.stop_training = self._broadcast(news)
        self._distribute(changed, wanted=True)
        if served:
            self.strategy.restart()
        self.strategy.adopt()

    def _send_to(self, newcomers: list[int]) -> None:
        self._distribute(self._unserved(range(len(self._state.shared))), wanted=self._coordinator.number in newcomers)
        self._coordinator.welcome(())

    def _distribute(self, numbers: list[int], *, wanted: bool) -> None:
        for some in self._portions(numbers):
            told = self._coordinator.broadcast(None, self._values(some))[1]
            self._assign(some, told if wanted else ())
        if wanted:
            self._state.broadcast([self._state.shared[number] for number in numbers])

    def _portions(self, numbers: list[int]) -> Iterator[list[int]]:
        some: list[int] = []
        items = 0
        for number in numbers:
            some.append(number)
            items += math.prod(self._state.shared[number].shape)
            if items >= _ITEMS_AT_ONCE or number == numbers[-1]:
                yield some
                some, items = [], 0
