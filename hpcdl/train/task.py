"""What a launch of `python -m hpcdl.train TASK.json` is to do. The supervisor imports this, so it stays light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record

EXIT_DISK_FULL = 74
EXIT_STOPPED = 75
"""The ranks were asked to stop, and another launch goes on from what they saved."""
EXIT_NOT_FINITE = 76
EXIT_RELAUNCH = 77
"""Before any training, the ranks ask to be started again with `Task.wanted_environment`. Nothing has failed."""
EXIT_LOST_PEER = 128 + 13
"""A collective failed under the rank, as it does when another one dies. It counts as a kill, like a broken pipe."""


class NeedsNewProcesses(Exception):
    """Asks for a launch with this `environment`, because the framework was loaded with other settings.

    All ranks of a group raise it, and only if the task `can_relaunch`.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        super().__init__(environment)
        self.environment = environment


@dataclass(frozen=True)
class Task:
    """The work of one launch, which the supervisor writes to a file and every rank reads."""

    kind: Literal["train", "predict"]
    spec: dict[str, Any]
    """The dump of a TrainSpec or PredictSpec, with absolute paths."""
    out: Path
    """An empty folder for this launch alone."""
    work: Path
    """The folder for checkpoints, which all launches of this training with this number of epochs share."""
    earlier: tuple[Path, ...] = ()
    """The `work` of the same training with other numbers of epochs. Only read."""
    progress: Key | None = None
    """Where the chief reports its progress to the supervisor."""
    stop: Key | None = None
    """When this is set, the ranks save a checkpoint and exit with EXIT_STOPPED."""
    gpu_aware_mpi: bool = False
    cluster: Path | None = None
    """The folder of the `ClusterSpec`, if this launch is one group of it."""
    failure_interval: float = 86400.0
    """The seconds that the job can expect between two failures."""
    can_relaunch: bool = False
    """Whether the ranks will be started again if they exit with EXIT_RELAUNCH."""
    kept_at: Path | None = None
    """Where the files of `out` end up, if that is not a folder beside it. Relative paths in them start there."""
    measure: dict[str, Any] | None = None
    """For a `scale` step: the dump of a `MeasurementRequest`. The ranks then time a few steps, and make no model."""

    def ask_for_environment(self, environment: dict[str, str]) -> None:
        """Notes the variables that the next launch needs, before the ranks exit with EXIT_RELAUNCH."""
        write_record(self.out / _WANTED, {"environment": environment}, durable=False)

    def wanted_environment(self, code: int) -> dict[str, str] | None:
        """The variables to add for the next launch, if ranks that exited with `code` have asked for one."""
        record = read_record(self.out / _WANTED) if code == EXIT_RELAUNCH else None
        return record["environment"] if record else None

    def write(self, path: Path) -> None:
        folders = {name: getattr(self, name) for name in _PATHS}
        record = {name: None if folder is None else str(folder) for name, folder in folders.items()}
        earlier = [str(folder) for folder in self.earlier]
        write_record(path, {**vars(self), **record, "earlier": earlier})

    @classmethod
    def read(cls, path: Path) -> "Task":
        record = read_record(path)
        if record is None:
            raise HpcdlError(f"{path}: no such task")
        record |= {name: Path(record[name]) for name in _PATHS if record.get(name) is not None}
        record |= {name: Key(*record[name]) for name in ("progress", "stop") if record.get(name)}
        record["earlier"] = tuple(map(Path, record["earlier"]))
        return cls(**record)


_WANTED = "relaunch.json"
_PATHS = ("out", "work", "cluster", "kept_at")


def rank_environment(ranks_on_machine: int, cores: int) -> dict[str, str]:
    """Defaults for variables that a rank reads only as it starts. `cores` are those that a machine's ranks share."""
    environment = {
        # glibc keeps freed memory, or else every step would page its large tensors in again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
        "MALLOC_ARENA_MAX": "1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    if ranks_on_machine > cores:
        # A rank that waits in MPI spins, on a core that a working rank needs.
        environment |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    return environment
