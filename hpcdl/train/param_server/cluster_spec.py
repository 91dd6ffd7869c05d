"""Who takes part in a training across groups, and how they find each other. The supervisor imports this."""

import os
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record

GROUP_VARIABLE = "HPCDL_GROUP"
INCARNATION_VARIABLE = "HPCDL_GROUP_INCARNATION"
"""How often the group has been lost before this launch of it."""
COORDINATOR = "coordinator"
PATIENCE = 3600.0
"""Seconds to wait for another process. One that dies is noticed by the supervisor long before."""


@dataclass(frozen=True)
class MembershipStatus:
    """What the coordinator tells the supervisor."""

    members: list[int]
    """The groups that take part. Any other is lost, or on its way back."""
    chief: int | None = 0
    overdue: list[list[int]] = field(default_factory=list)
    """The group and incarnation of each launch that has been silent for too long, and for how many seconds."""
    deserted: bool = False
    """No group that knows the state of the training is left."""
    idle_incarnations: dict[str, int] = field(default_factory=dict)
    """By group: how many of its launches in a row were lost before they had finished a round."""
    someone_starts: bool = False
    """A member is loading or compiling, and has not used up its time for that."""


@dataclass(frozen=True)
class ClusterSpec:
    folder: Path
    """Belongs to this launch alone, and all nodes see it."""
    group_sizes: list[int]
    servers: int = 1
    relays: int = 0
    loopback: bool = True
    interface: str | None = None
    hang_timeout: float | None = None
    start_timeout: float = PATIENCE

    @property
    def groups(self) -> int:
        return len(self.group_sizes)

    @property
    def helpers(self) -> list[str]:
        """Relays come first, since they need their servers."""
        return [f"relay {n}" for n in range(self.relays)] + [f"server {n}" for n in range(self.servers)]

    @property
    def patience(self) -> float:
        """Seconds to wait for an answer: long enough for the supervisor to have found any hang."""
        return 2 * max(PATIENCE, self.start_timeout, self.hang_timeout or 0)

    def ranks_of(self, group: int) -> range:
        first = sum(self.group_sizes[:group])
        return range(first, first + self.group_sizes[group])

    def relay_of(self, group: int) -> int:
        return group * self.relays // self.groups

    def groups_of(self, relay: int) -> list[int]:
        """Groups are numbered along the switches, so these are close to each other."""
        return [group for group in range(self.groups) if self.relay_of(group) == relay]

    def create(self) -> None:
        self.folder.mkdir(mode=0o700)
        with open(os.open(self.folder / "secret", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(32))
        write_record(self.folder / "cluster.json", {key: value for key, value in vars(self).items() if key != "folder"})

    @classmethod
    def read(cls, folder: Path) -> "ClusterSpec":
        record = read_record(folder / "cluster.json")
        if record is None:
            raise HpcdlError(f"{folder}: this node cannot see the training's cluster.json")
        return cls(folder, **record)

    def secret(self) -> bytes:
        return (self.folder / "secret").read_bytes()

    def announce(self, name: str, address: str) -> None:
        write_record(self._file(name), {"address": address}, durable=False)

    def address(self, name: str) -> str:
        started = time.monotonic()
        while not (record := self._fresh(name)):
            if (waited := time.monotonic() - started) > PATIENCE:
                raise HpcdlError(f"{name} did not start within {PATIENCE:.0f} s")
            time.sleep(min(0.02 + waited / 20, 2))
        return str(record["address"])

    def write_incarnations(self, incarnations: list[int]) -> None:
        """By the supervisor: how often each group has been lost."""
        write_record(self._file("incarnations"), {"incarnations": incarnations}, durable=False)

    def lost_groups(self) -> dict[int, int]:
        """Groups that the supervisor has given up, each with the incarnation of its next launch. It may repeat them."""
        record = self._fresh("incarnations") or {"incarnations": []}
        return {group: incarnation for group, incarnation in enumerate(record["incarnations"]) if incarnation}

    def write_status(self, status: MembershipStatus) -> None:
        write_record(self._file("status"), vars(status), durable=False)

    def status(self) -> MembershipStatus | None:
        return MembershipStatus(**record) if (record := self._fresh("status")) else None

    def _fresh(self, name: str) -> dict[str, Any] | None:
        """None also for a file that was replaced under the reader, or whose writer's node died. All look again."""
        file = self._file(name)
        try:
            # Listing makes a network file system drop what it has cached.
            return read_record(file) if file.name in os.listdir(self.folder) else None
        except (OSError, HpcdlError):
            return None

    def _file(self, name: str) -> Path:
        return self.folder / f"{name.replace(' ', '-')}.json"
