"""Dispatches batches when the data is shared out over the nodes, so that no group can take another's."""

import math
from collections.abc import Iterable, Sequence

from hpcdl.train.param_server.batch_dispatcher import Dispatcher, SyncInterval, Turn


class OwnDataDispatcher(Dispatcher):
    """Hands each group rounds of its own batches.

    A turn's `batches` are numbered among the group's own. One beyond the last makes a round without samples.

    A lost group's batches wait for its return. Until then the sync interval can be paused, but not completed.
    """

    def __init__(self, groups: Iterable[int], sync_interval: SyncInterval, finished: Sequence[int]) -> None:
        self.finished, self._each = list(finished), sync_interval.own_batches
        """How many of its batches each group has finished, the absent ones too."""
        self._left = sum(self._each - count for count in finished)
        self._was_paused = False
        super().__init__(groups, sync_interval)
        if sync_interval.pause_at >= sync_interval.end:
            self._pause_at = math.inf  # the groups' last batches are small, so together they have more than `end`

    @property
    def awaits_absent(self) -> bool:
        return self._all_wait

    def begin_again(self, groups: Iterable[int]) -> None:
        super().begin_again(groups)
        for group in self._members:
            self._uncount_if_done(group)

    def finish(self, group: int) -> None:
        count = self._real(self._working.get(group, range(0)))
        self.finished[group] += count
        self._left -= count
        super().finish(group)
        self._uncount_if_done(group)

    def pause(self) -> None:
        if self.sync_interval.end > 1:  # or no step lies between its start and its end
            self._was_paused = True
            super().pause()

    def lose(self, group: int) -> None:
        self._dispatched -= self._real(self._working.pop(group, range(0)))
        super().lose(group)

    def empty_rounds(self, groups: Iterable[int]) -> dict[int, Turn]:
        idle = [group for group in groups if group in self._waiting and self.finished[group] == self._each]
        return self._give({group: self._turn(group) for group in idle})

    def _in_lockstep(self) -> dict[int, Turn]:
        """The turns of one round for all groups. Those that are done take part too, since the servers wait for all."""
        if self._dispatched >= self._pause_at or not self._rounds.of:
            return {}
        together = max(self._members) + 1
        return {group: self._turn(group, together=together, peers=len(self._members)) for group in self._members}

    def _asynchronously(self, asking: int | None) -> dict[int, Turn]:
        self._release()
        turns = {}
        while self._ready and self._dispatched < self._pause_at:
            group, _ = self._ready.popitem(last=False)
            if self.finished[group] < self._each:
                turns[group] = self._turn(group, lead=self._lead(group), waited=group != asking)
        return turns

    def _reached(self) -> int | None:
        if not self._left:
            return self.sync_interval.end
        return self._step() if self._was_paused or self._dispatched >= self._pause_at else None

    def _turn(self, group: int, *, lead: int = 0, together: int = 0, peers: int = 0, waited: bool = False) -> Turn:
        first, step = self.finished[group], self._step()
        batches = range(first, max(first + 1, min(first + self.sync_interval.period, self._each)))
        self._dispatched += self._real(batches)
        return Turn(batches, batches.stop, lead, together, peers, waited, step)

    def _step(self) -> int:
        return min(self._dispatched, self.sync_interval.end - 1)

    def _real(self, batches: range) -> int:
        return len(batches) if batches.start < self._each else 0

    def _uncount_if_done(self, group: int) -> None:
        """Takes a group that is done out of the count of rounds, so that no other is held back for it."""
        if self.finished[group] == self._each:
            self._rounds.remove(group)
