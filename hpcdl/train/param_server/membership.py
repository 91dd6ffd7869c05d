"""Which groups take part, which of them is the chief's, and which have been silent for too long."""

import time
from collections.abc import Iterable

from hpcdl.train.param_server.cluster_spec import ClusterSpec, MembershipStatus

_SHORTEST_LIMIT = 600.0
_LIMIT_IN_LONGEST_SILENCES = 10
_LONGEST_TICK = 5.0


class Membership:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster, groups = cluster, range(cluster.groups)
        self._seconds, self._looked = 0.0, time.monotonic()
        self.incarnations = [0] * cluster.groups
        self.members = set(groups)
        self.newcomers: set[int] = set()
        """Members that have yet to be given the state of the training."""
        self.chief: int | None = 0
        self.overdue: dict[int, int] = {}
        """With the seconds of their silence."""
        self._silent_since = dict.fromkeys(groups, self._now())
        """Of the groups that are not waiting for the coordinator."""
        self._starting = set(groups)
        """Those that may be loading or compiling."""
        self._has_done: dict[int, set[bool]] = {group: set() for group in groups}
        self._longest = 0.0
        self._last_working_incarnation = [-1] * cluster.groups

    @property
    def absent(self) -> list[int]:
        return [group for group in range(len(self.incarnations)) if group not in self.members]

    @property
    def is_deserted(self) -> bool:
        return not self.members - self.newcomers

    def status(self) -> MembershipStatus:
        overdue = [[group, self.incarnations[group], seconds] for group, seconds in self.overdue.items()]
        idle = {
            str(group): self.incarnations[group] - 1 - self._last_working_incarnation[group] for group in self.absent
        }
        since = self._now() - _LONGEST_TICK
        starting = (self._starting & self.members) - self.overdue.keys()
        someone_starts = any(self._silent_since.get(group, since) < since for group in starting)
        return MembershipStatus(sorted(self.members), self.chief, overdue, self.is_deserted, idle, someone_starts)

    def lose(self, group: int, incarnation: int) -> None:
        """`incarnation` is that of its next launch."""
        self.incarnations[group] = incarnation
        self.members.discard(group)
        self.newcomers.discard(group)
        self._has_done[group].clear()
        if group in self.overdue:
            # What was taken for a hang may have been slow, so each one doubles the patience.
            self._longest = max(self._longest, 2 * self.overdue.pop(group) / _LIMIT_IN_LONGEST_SILENCES)
        if group == self.chief:
            self.chief = None
        self._starting.add(group)
        self.excuse([group, *self.members & self._silent_since.keys()])  # they may have been waiting for it

    def admit(self, groups: Iterable[int]) -> None:
        """Also fills the chief's place, if it is empty."""
        self.newcomers.update(groups)
        self.members |= self.newcomers
        if self.chief is None:
            self.chief = min(self.members - self.newcomers)

    def put_to_work(self, group: int, *, training: bool) -> None:
        if training not in self._has_done[group]:
            self._has_done[group].add(training)
            self._starting.add(group)

    def hear(self, group: int, *, ends_a_round: bool = False) -> None:
        self.overdue.pop(group, None)
        if ends_a_round:
            self._last_working_incarnation[group] = self.incarnations[group]
        silence = self._now() - self._silent_since.pop(group)
        if group not in self._starting:
            self._longest = max(self._longest, silence)
        elif ends_a_round:
            self._starting.remove(group)

    def excuse(self, groups: Iterable[int]) -> None:
        """Their silence counts from now."""
        self._silent_since |= dict.fromkeys(groups, self._now())

    def too_silent(self) -> dict[int, int]:
        """Those that are not yet known to be overdue, with their seconds."""
        usual = self._cluster.hang_timeout or max(_SHORTEST_LIMIT, _LIMIT_IN_LONGEST_SILENCES * self._longest)
        starting, now = max(usual, self._cluster.start_timeout), self._now()
        return {
            group: round(now - since)
            for group, since in self._silent_since.items()
            if now - since > (starting if group in self._starting else usual) and group not in self.overdue
        }

    def _now(self) -> float:
        """Leaves out time in which the coordinator stood still too, as when the job is suspended."""
        before, self._looked = self._looked, time.monotonic()
        self._seconds += min(self._looked - before, _LONGEST_TICK)
        return self._seconds
