"""One group's rounds in a sync interval: it asks for batches, reads ahead, and reports what each round has added."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.frameworks.keras.state import State, flatten, unflatten
from hpcdl.train.clock import Clock
from hpcdl.train.group import Group
from hpcdl.train.param_server.batch_dispatcher import SyncInterval, Turn
from hpcdl.train.param_server.coordinator import Next
from hpcdl.train.param_server.coordinator_client import CoordinatorClient


class Rounds:
    def __init__(self, coordinator: CoordinatorClient, group: Group, state: State, clock: Clock) -> None:
        self._coordinator, self._group, self._state, self._clock = coordinator, group, state, clock
        self._reader = ThreadPoolExecutor(1, "hpcdl-feed")
        self._ahead: dict[int, Future[Share]] = {}
        self.scalar_overrides: dict[str, float] = {}
        """Variables that the chief's callbacks have set between batches of this sync interval, by their numbers."""
        self.wants_pause = False
        self.tally: dict[str, int] = {}
        """Of the round under way."""
        self.reached = 0
        self.tallies: list[dict[str, int]] = []
        self.seconds = 0.0
        """These three are of the last sync interval that ended. Only the chief's group has all groups' `tallies`."""

    def of(
        self, sync_interval: SyncInterval, read: Callable[[int], Share]
    ) -> Iterator[tuple[Turn, Iterator[tuple[int, Share]]]]:
        """Afterwards, the chief's metrics hold the sums of all groups, and all other ranks' hold nothing."""
        self.wants_pause, self.scalar_overrides, self._ahead = False, {}, {}
        at_start = reported = self.metric_sums()
        added: list[np.ndarray] = []
        self.tally = {}
        while True:
            scalar_overrides = self.scalar_overrides if self._group.chief else {}
            request = Next(
                sync_interval=sync_interval, pause=self.wants_pause, scalar_overrides=scalar_overrides, tally=self.tally
            )
            with self._clock.during("waiting"):
                turn, answer = self._coordinator.next_turn(request, added)
            self._follow(answer.fields["scalar_overrides"])
            if not turn.batches:
                break
            yield turn, self._shares(turn, read)
            sums = self.metric_sums()
            added, reported = [sums - reported], sums
        self.reached = turn.batches.start
        self.tallies, self.seconds = answer.fields.get("tallies", []), answer.fields.get("seconds", 0.0)
        self.hold_metrics(sum(answer.arrays, at_start))

    def metric_sums(self) -> np.ndarray:
        return self._group.sum(flatten(self._state.metrics))

    def hold_metrics(self, sums: np.ndarray) -> None:
        unflatten(self._state.metrics, sums if self._group.chief else np.zeros_like(sums))

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _shares(self, turn: Turn, read: Callable[[int], Share]) -> Iterator[tuple[int, Share]]:
        for step, following in zip(turn.batches, [*turn.batches[1:], turn.likely_next], strict=True):
            wanted = self._ahead.get(step) or self._reader.submit(read, step)
            self._ahead = {} if following is None else {following: self._reader.submit(read, following)}
            with self._clock.during("data"):
                share = wanted.result()
            yield step, share

    def _follow(self, scalar_overrides: dict[str, float]) -> None:
        for number, value in () if self._coordinator.has_chief else scalar_overrides.items():
            unflatten([self._state.shared[int(number)]], np.array([value]))
