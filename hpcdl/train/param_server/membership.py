"""Which groups take part, which of them is the chief's, and which have been silent for too long."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Literal, get_args

from hpcdl.train.param_server.cluster_spec import ClusterSpec, MembershipStatus
from hpcdl.train.watchdog import LONGEST_TICK, Clock, Watchdog

_State = Literal["working", "starting", "absent"]


class Membership:
    """The coordinator's record of the groups. Only `status` takes longer with more of them."""

    def __init__(self, cluster: ClusterSpec) -> None:
        groups = range(cluster.groups)
        self._clock, self._watchdog = Clock(), Watchdog(cluster.hang_timeout, cluster.start_timeout)
        self.incarnations = [0] * cluster.groups
        self.members = set(groups)
        self.absent: set[int] = set()
        self.newcomers: set[int] = set()
        """The members that have yet to be given the state of the training."""
        self.chief: int | None = 0
        self.needs_absent = False
        """Whether the data is shared out. The training then waits for lost groups, and their start is no hang."""
        self._overdue: dict[int, int] = {}
        """The groups that have been silent for too long, with the seconds."""
        self._silent_since: dict[_State, OrderedDict[int, float]] = {name: OrderedDict() for name in get_args(_State)}
        """When each group fell silent, earliest first, except those that are overdue or wait for the coordinator."""
        self._last_loss = 0.0
        """When a group was last lost. No member's silence counts from before, since it may have waited for that one."""
        self._starting = set(groups)
        """The groups that may be loading or compiling."""
        self._has_done: dict[int, set[bool]] = {group: set() for group in groups}
        self._last_working_incarnation = [-1] * cluster.groups
        self._has_changed = self._someone_started = False
        self.excuse(groups)

    @property
    def is_deserted(self) -> bool:
        return len(self.members) == len(self.newcomers)

    def status(self) -> MembershipStatus:
        overdue = [[group, self.incarnations[group], seconds] for group, seconds in self._overdue.items()]
        idle = {
            str(group): self.incarnations[group] - 1 - self._last_working_incarnation[group] for group in self.absent
        }
        return MembershipStatus(
            sorted(self.members), self.chief, overdue, self.is_deserted, idle, self._someone_starts()
        )

    def new_status(self) -> MembershipStatus | None:
        """The status, if it has changed since the last call."""
        if not self._has_changed and self._someone_starts() == self._someone_started:
            return None
        status = self.status()
        self._has_changed, self._someone_started = False, status.someone_starts
        return status

    def lose(self, group: int, incarnation: int) -> None:
        """Removes a group. `incarnation` is that of its next launch."""
        self._end_silence(group)
        self.incarnations[group] = incarnation
        self.members.discard(group)
        self.newcomers.discard(group)
        self.absent.add(group)
        self._has_done[group].clear()
        if group in self._overdue:
            self._watchdog.note_hang(self._overdue.pop(group))
        if group == self.chief:
            self.chief = None
        self._starting.add(group)
        self._last_loss, self._has_changed = self._clock.now(), True
        self.excuse([group])

    def admit(self, groups: set[int]) -> None:
        """Makes these waiting groups members, and chooses a chief if there is none."""
        self.newcomers |= groups
        self.members |= groups
        self.absent -= groups
        if self.chief is None:
            self.chief = min(self.members - self.newcomers)
        self._has_changed = True

    def note_round(self, group: int, *, training: bool) -> None:
        """Notes that a group was given a round. Its first of training, and of validation, may need compiling."""
        if training not in self._has_done[group]:
            self._has_done[group].add(training)
            self._starting.add(group)

    def hear(self, group: int, *, ends_a_round: bool = False) -> None:
        """Notes a request from a group, which ends its silence."""
        since = self._end_silence(group)
        seconds = self._overdue.pop(group, None)
        self._has_changed |= seconds is not None
        if ends_a_round:
            self._last_working_incarnation[group] = self.incarnations[group]
        if group not in self._starting:
            self._watchdog.note_step(seconds or 0 if since is None else self._clock.now() - max(since, self._last_loss))
        elif ends_a_round:
            self._starting.remove(group)

    def excuse(self, groups: Iterable[int]) -> None:
        """Lets the silence of these groups count from now."""
        now = self._clock.now()
        for group in groups:
            if group not in self._overdue:
                self._end_silence(group)
                self._silent_since[self._state(group)][group] = now

    def too_silent(self) -> dict[int, int]:
        """The groups that have newly passed their time limit, with the seconds of their silence."""
        usual = self._watchdog.limit("working")[0]
        starting = max(usual, self._watchdog.limit("starting")[0])
        return {
            group: round(seconds)
            for state in self._silent_since
            for group, seconds in self._silent_for_over(usual if state == "working" else starting, state)
        }

    def mark_overdue(self, silences: Mapping[int, int]) -> None:
        for group, seconds in silences.items():
            self._end_silence(group)
            self._overdue[group], self._has_changed = seconds, True

    def _state(self, group: int) -> _State:
        return "absent" if group in self.absent else "starting" if group in self._starting else "working"

    def _end_silence(self, group: int) -> float | None:
        """Stops timing a group's silence, and returns when that began."""
        return self._silent_since[self._state(group)].pop(group, None)

    def _silent_for_over(self, limit: float, state: _State) -> Iterator[tuple[int, float]]:
        now, earliest = self._clock.now(), 0.0 if state == "absent" else self._last_loss
        silences = ((group, now - max(since, earliest)) for group, since in self._silent_since[state].items())
        return takewhile(lambda silence: silence[1] > limit, silences)

    def _someone_starts(self) -> bool:
        returning = self.needs_absent and any(self._silent_for_over(LONGEST_TICK, "absent"))
        return returning or any(self._silent_for_over(LONGEST_TICK, "starting"))
