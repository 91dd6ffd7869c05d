"""Dispatches the batches of a sync interval of training to the groups, and holds back a group that is too far ahead."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from hpcdl.train.param_server.rpc import RequestFields

Index = Annotated[int, Field(ge=0, lt=2**62)]


class SyncInterval(RequestFields):
    """The batches between two meetings of all groups. They always run from `start` on without a gap."""

    number: Index
    """Its number among all sync intervals, of training and of validation."""
    start: Index
    pause_at: Index
    """The batch from which on no round begins."""
    end: Index
    period: Annotated[Index, Field(ge=1)]
    """The number of batches in one group's round."""
    max_lead: Index | None
    own_batches: Index = 0
    """If the data is shared out over the nodes, how many batches each group has that no other can take."""


@dataclass(frozen=True)
class Turn:
    """The coordinator's answer to a group that asks for work: the batches of its next round."""

    batches: range
    """The round's batches. It is empty when the sync interval is over, and then its `start` is how far that got."""
    likely_next: int | None = None
    """The batch that the group will probably get next, and may read ahead."""
    lead: int = 0
    """How many more rounds the group has finished than the slowest."""
    together: int = 0
    """In lockstep, the groups with numbers below this take part in the round, if they are present. Otherwise 0."""
    peers: int = 0
    """In lockstep, how many groups take part in the round."""
    waited: bool = False
    """Whether the group was held back, so that its weights are stale."""
    step: int | None = None
    """If `batches` are the group's own, the number of the first among the batches of all groups."""


class _Rounds:
    """How many rounds each group has finished, and the least of those counts."""

    def __init__(self, groups: Iterable[int]) -> None:
        self.of, self.least = dict.fromkeys(groups, 0), 0
        self._groups_at = Counter(self.of.values())

    def add(self, group: int) -> None:
        if group in self.of:
            self.of[group] += 1
            self._groups_at[self.of[group]] += 1
            self._leave(self.of[group] - 1)

    def remove(self, group: int) -> None:
        if group in self.of:
            self._leave(self.of.pop(group))

    def _leave(self, count: int) -> None:
        self._groups_at[count] -= 1
        while self.of and not self._groups_at[self.least]:
            del self._groups_at[self.least]
            self.least += 1


class Dispatcher:
    """Hands out the rounds of one sync interval.

    The time of a call grows with the turns that it gives, and not with the number of groups.
    """

    def __init__(self, groups: Iterable[int], sync_interval: SyncInterval) -> None:
        self.sync_interval = sync_interval
        self._dispatched = sync_interval.start
        self._pause_at: float = min(sync_interval.pause_at, sync_interval.end)
        self._working: dict[int, range] = {}
        self._promised: dict[int, range] = {}
        """Each group's next round, which it reads ahead. A quicker group takes it when nothing else is left."""
        self._returned: list[range] = []
        """The rounds that lost groups held."""
        self.begin_again(groups)

    @property
    def awaits_absent(self) -> bool:
        """Whether, after `dispatch`, all groups wait for batches that only a lost group can do."""
        return False

    def begin_again(self, groups: Iterable[int]) -> None:
        """Goes on with these groups, none of which is in a round or waits for one."""
        self._members = dict.fromkeys(sorted(groups))
        self._rounds = _Rounds(self._members)
        self._waiting: set[int] = set()
        self._ready: OrderedDict[int, None] = OrderedDict()
        """The waiting groups that may begin a round, in the order in which they came."""
        self._held: dict[int, None] = {}
        """The groups that are one round too far ahead. They wait until the slowest have more than `_held_at` rounds."""
        self._held_at = 0

    def ask(self, group: int) -> dict[int, Turn]:
        """Ends a group's round, if it had one, and returns the turns of all groups that may go on now."""
        self.finish(group)
        self._waiting.add(group)
        self._release()
        bound = self.sync_interval.max_lead
        (self._held if bound and self._lead(group) > bound else self._ready)[group] = None
        return self.dispatch(group)

    def finish(self, group: int) -> None:
        if self._working.pop(group, None):
            self._rounds.add(group)

    def pause(self) -> None:
        """Ends the sync interval as soon as it can be, but not before its first round."""
        self._pause_at = min(self._pause_at, max(self._dispatched, self.sync_interval.start + 1))

    def lose(self, group: int) -> None:
        self._returned += filter(None, (self._working.pop(group, None), self._promised.pop(group, None)))
        self._waiting.discard(group)
        self._ready.pop(group, None)
        self._held.pop(group, None)
        self._members.pop(group, None)
        self._rounds.remove(group)

    def dispatch(self, asking: int | None = None) -> dict[int, Turn]:
        if not self._waiting or (self.sync_interval.max_lead == 0 and not self._all_wait):
            return {}
        turns = self._in_lockstep() if self.sync_interval.max_lead == 0 else self._asynchronously(asking)
        # Only when all wait, since a group that is still in a round may yet be lost.
        if self._all_wait and not turns and (reached := self._reached()) is not None:
            turns = dict.fromkeys(self._waiting, Turn(range(reached, reached)))
        return self._give(turns)

    def empty_rounds(self, groups: Iterable[int]) -> dict[int, Turn]:
        """Rounds without samples for those of these groups that are idle.

        They wait while the others work through their own data, which may take hours.
        """
        return {}

    @property
    def _all_wait(self) -> bool:
        return len(self._waiting) == len(self._members)

    def _reached(self) -> int | None:
        """How far the sync interval has got, when no group can do more. None if it cannot end so."""
        return self._dispatched

    def _give(self, turns: dict[int, Turn]) -> dict[int, Turn]:
        for group, turn in turns.items():
            self._working[group] = turn.batches
            self._waiting.remove(group)
            self._ready.pop(group, None)
            self._held.pop(group, None)
        return turns

    def _lead(self, group: int) -> int:
        return self._rounds.of.get(group, 0) - self._rounds.least

    def _release(self) -> None:
        if self._rounds.least > self._held_at:
            self._ready.update(self._held)
            self._held, self._held_at = {}, self._rounds.least

    def _in_lockstep(self) -> dict[int, Turn]:
        groups, first, end = len(self._members), self._dispatched, self.sync_interval.end
        if self._returned:
            rounds, self._returned = self._returned[:groups], self._returned[groups:]
        elif first < self._pause_at:
            self._dispatched = last = min(first + groups * self.sync_interval.period, end)
            rounds = [range(start, last, groups) for start in range(first, min(first + groups, last))]
        else:
            return {}
        dispatched = dict(zip(self._members, rounds, strict=False))
        together = max(dispatched) + 1
        return {
            group: Turn(batches, following if following < end else None, 0, together, len(dispatched))
            for following, (group, batches) in enumerate(dispatched.items(), self._dispatched)
        }

    def _asynchronously(self, asking: int | None) -> dict[int, Turn]:
        self._release()
        turns = {}
        for group in self._ready:
            if not (batches := self._next_round(group)):
                break  # nor is there one for the rest
            if ahead := self._fresh_round():
                self._promised[group] = ahead
            turns[group] = Turn(batches, ahead.start if ahead else None, self._lead(group), waited=group != asking)
        return turns

    def _next_round(self, group: int) -> range:
        batches = self._promised.pop(group, None) or self._fresh_round()
        return batches if batches or not self._promised else self._promised.popitem()[1]

    def _fresh_round(self) -> range:
        if self._returned:
            return self._returned.pop()
        first = self._dispatched
        if first < self._pause_at:
            # In a short sync interval, whole rounds would leave some groups with nothing.
            fair = -(-(self.sync_interval.end - self.sync_interval.start) // len(self._members))
            self._dispatched = min(first + min(self.sync_interval.period, fair), self.sync_interval.end)
        return range(first, self._dispatched)
