"""Who takes part in a training across groups, and how they find each other. The supervisor imports this."""

import itertools
import os
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record

GROUP_VARIABLE = "HPCDL_GROUP"
INCARNATION_VARIABLE = "HPCDL_GROUP_INCARNATION"
"""The variable that says how often the group has been lost before this launch of it."""
COORDINATOR = "coordinator"
WAIT_TIMEOUT = 3600.0
"""The seconds to wait for another process. One that dies is noticed by the supervisor long before."""


@dataclass(frozen=True)
class MembershipStatus:
    """What the coordinator tells the supervisor."""

    members: list[int]
    """The groups that take part. Any other is lost, or on its way back."""
    chief: int | None = 0
    overdue: list[list[int]] = field(default_factory=list)
    """The group and incarnation of each launch that has been silent for too long, and for how many seconds."""
    deserted: bool = False
    """Whether no group is left that knows the state of the training."""
    idle_incarnations: dict[str, int] = field(default_factory=dict)
    """For each absent group, how many of its launches in a row were lost before they had finished a round."""
    someone_starts: bool = False
    """Whether a member is loading or compiling, and has not used up its time for that."""


@dataclass(frozen=True)
class ClusterSpec:
    """The groups, servers and relays of one launch across groups."""

    folder: Path
    """A folder that belongs to this launch alone, and that all nodes see."""
    group_sizes: list[int]
    servers: int = 1
    relays: int = 0
    loopback: bool = True
    interface: str | None = None
    hang_timeout: float | None = None
    start_timeout: float = WAIT_TIMEOUT
    shared: Key = field(default_factory=lambda: Key(""))
    """The key below which the supervisor keeps the addresses, the lost groups and the coordinator's status."""
    _losses: list[dict[int, int]] = field(default_factory=list, init=False, compare=False)
    """The announcements of lost groups that this process has made or read."""

    @property
    def groups(self) -> int:
        return len(self.group_sizes)

    @property
    def helpers(self) -> list[str]:
        """The names of the relays and the servers. Relays come first, since they need their servers to the end."""
        return [f"relay {n}" for n in range(self.relays)] + [f"server {n}" for n in range(self.servers)]

    @property
    def patience(self) -> float:
        """The seconds to wait for an answer, which are enough for the supervisor to have found any hang."""
        return 2 * max(WAIT_TIMEOUT, self.start_timeout, self.hang_timeout or 0)

    def ranks_of(self, group: int) -> range:
        return range(self._first_ranks[group], self._first_ranks[group + 1])

    @cached_property
    def _first_ranks(self) -> list[int]:
        return list(itertools.accumulate(self.group_sizes, initial=0))

    def relay_of(self, group: int) -> int:
        return group * self.relays // self.groups

    def groups_of(self, relay: int) -> list[int]:
        """The groups that use a relay. Groups are numbered along the switches, so these are close to each other."""
        return list(range(-(-relay * self.groups // self.relays), -(-(relay + 1) * self.groups // self.relays)))

    def create(self) -> None:
        self.folder.mkdir(mode=0o700)
        with open(os.open(self.folder / "secret", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(32))
        record = {key: value for key, value in vars(self).items() if key != "folder" and not key.startswith("_")}
        write_record(self.folder / "cluster.json", record)

    @classmethod
    def read(cls, folder: Path) -> "ClusterSpec":
        record = read_record(folder / "cluster.json")
        if record is None:
            raise HpcdlError(f"{folder}: this node cannot see the training's cluster.json")
        record["shared"] = Key(*record["shared"])
        return cls(folder, **record)

    def secret(self) -> bytes:
        return (self.folder / "secret").read_bytes()

    def announce(self, name: str, address: str) -> None:
        (self.shared / name).put(address)

    def address(self, name: str) -> str:
        if not (address := (self.shared / name).get(WAIT_TIMEOUT)):
            raise HpcdlError(f"{name} did not start within {WAIT_TIMEOUT:.0f} s")
        return str(address)

    def announce_losses(self, incarnations: dict[int, int]) -> None:
        """Tells the coordinator which groups the supervisor has given up, each with its next incarnation."""
        (self.shared / "lost" / len(self._losses)).put(list(incarnations.items()))
        self._losses.append(incarnations)

    def lost_groups(self) -> dict[int, int]:
        """The groups that were announced as lost since the last call, each with its next incarnation."""
        lost: dict[int, int] = {}
        while (pairs := (self.shared / "lost" / len(self._losses)).get()) is not None:
            self._losses.append(dict(pairs))
            lost |= self._losses[-1]
        return lost

    def write_status(self, status: MembershipStatus) -> None:
        (self.shared / "status").put(vars(status))

    def status(self) -> MembershipStatus | None:
        return MembershipStatus(**record) if (record := (self.shared / "status").get()) else None
