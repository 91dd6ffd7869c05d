"""What a launcher is asked for, and what it answers."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    """Ranks to start on given nodes. Each starts with its whole node in view, and its agent then binds it."""

    hosts: tuple[str, ...]
    """One node name per rank, in rank order. The ranks of a node are consecutive."""
    command: Sequence[str]
    folder: Path
    """An existing folder that belongs to this launch alone."""
    launcher: str | None = None
    """The step's own launcher, as a name or a path."""
    path: str | None = None
    """Where launchers are looked up. None is this process's PATH."""
    mpi: bool = True
    """False for helpers that don't depend on each other: where it can, the launcher then lets them fail alone."""
    gpus: int = 0
    """The GPUs that the scheduler has granted to the job on each node."""
    cores: int = 1
    """The most cores that the launch's processes use on one node."""

    def ranks_by_host(self) -> list[tuple[str, int]]:
        return [(host, len(list(ranks))) for host, ranks in itertools.groupby(self.hosts)]

    def write(self, name: str, lines: Iterable[str]) -> str:
        file = (self.folder / name).absolute()
        file.write_text("".join(f"{line}\n" for line in lines))
        return str(file)


@dataclass(frozen=True)
class LaunchCommand:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """The variables to add to the environment."""
    unset: Sequence[str] = ()

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environ.items() if name not in self.unset} | self.env


@dataclass(frozen=True)
class LauncherOptions:
    """One launcher's part of a LaunchCommand."""

    arguments: list[str]
    rank_variable: str
    """The variable in which the launcher tells a process its rank."""
    env: dict[str, str] = field(default_factory=dict)
    wrapper: Sequence[str] = ()
    """The words that go before the command."""
