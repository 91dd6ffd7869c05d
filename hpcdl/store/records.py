"""What the run directory holds. Each record is one JSON file with one writer."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import create_record, read_record, write_record

State = Literal["waiting", "queued", "running", "done", "failed", "cancelled", "skipped"]
Outcome = Literal["ok", "walltime", "preempted", "node_failure", "killed", "hang", "oom", "error", "cancelled"]

Cause = Literal[Outcome, "crash", "disk_full", "nan", "exception", "damaged_input"]
"""The outcome, or what kind of `error` it was."""

SETTLED = ("done", "skipped")
"""The states of a step that nothing has to wait for. A step is skipped when `until` ends its repeat early."""

HEARTBEAT = 5.0
"""The most seconds between two writes of a supervisor's progress record."""
LONG_SILENCE = 12 * HEARTBEAT
"""The seconds without a heartbeat after which `status` and the report take a job for lost."""

_DIGEST = "hidden:"


class Record(BaseModel):
    """The base class of records, each of which is one versioned JSON file."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        data = read_record(path)
        try:
            return None if data is None else cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise HpcdlError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    @classmethod
    def require(cls, path: Path) -> Self:
        record = cls.read(path)
        if record is None:
            raise HpcdlError(f"{path} is missing")
        return record

    def write(self, path: Path, *, durable: bool = True) -> None:
        write_record(path, self.model_dump(), durable=durable)

    def create(self, path: Path) -> bool:
        return create_record(path, self.model_dump())


class FrozenFunction(Record):
    reference: str
    """`file.py:function`, relative to the run's code folder."""
    files: dict[str, str]
    """The file and the local modules that it imports, with their hashes."""


class PlannedRepeat(Record):
    steps: dict[str, str]
    """Their names in the workflow file, in the order in which they run, with their kinds."""
    rounds: int
    has_until: bool


class Plan(Record):
    """All that `run` was given. Jobs and later turns of the engine read this, never the user's files."""

    id: str
    name: str
    file: str
    file_from_run: str
    text: str
    overrides: dict[str, Any]
    environ: dict[str, str]
    """The variables that the workflow refers to, without the hidden ones."""
    hidden: list[str] | None = None
    """The variables whose values are in the run's secrets. None in a plan from before they were hidden."""
    site: dict[str, Any]
    site_source: str
    """The name or path that finds the site again."""
    needs: dict[str, list[str]]
    """Every step, in order, with the steps that it follows."""
    repeats: dict[str, PlannedRepeat] = Field(default_factory=dict)
    targets: list[str]
    force: list[str] = Field(default_factory=list)
    keep: list[str] = Field(default_factory=list)
    here: bool = False
    functions: dict[str, FrozenFunction] = Field(default_factory=dict)
    scripts: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each step, the scripts that its command names, with their hashes."""


class Identity(Record):
    """What a step's work depends on, as named parts, so that a rerun can say which one changed."""

    lineage: dict[str, str]
    """The parts whose change makes the checkpoints and finished items useless."""
    extent: dict[str, str]
    """The parts that say how much is asked for, such as epochs and items."""
    unhidden: dict[str, str] = Field(default_factory=dict, exclude=True, repr=False)
    """The values of the parts that `lineage` holds only as digests. Never stored."""

    def hiding(self, keys: Sequence[str]) -> "Identity":
        """The identity with digests in place of these parts of the lineage."""
        unhidden = {key: self.lineage[key] for key in keys}
        digests = {
            key: _DIGEST + hashlib.sha256(ascii(text).encode()).hexdigest()[:16] for key, text in unhidden.items()
        }
        return Identity(lineage=self.lineage | digests, extent=self.extent, unhidden=unhidden)

    def hides(self, key: str) -> bool:
        return self.lineage.get(key, "").startswith(_DIGEST)


class JobRecord(Record):
    """A job, as written down before it is submitted. Its name holds the token, which finds it after a crash."""

    number: int
    token: str
    shape: str = ""
    """A hash of the site and the resources that were asked for."""
    pool: str | None = None
    queue: str | None = None
    job: str | None = None
    submitted: float = 0
    submissions: int = 0


class Attempt(JobRecord):
    """One job's try at a step."""

    version: str | None = None
    """None until the job has hashed large inputs."""
    cores: int | None = None
    gpus: bool = False
    outcome: Outcome | None = None
    nodes: list[str] = Field(default_factory=list)
    cause: Cause | None = None
    rank: int | None = None
    """The first rank that failed."""
    node: str | None = None
    lost: list[str] = Field(default_factory=list)
    """The nodes that failed during the attempt."""
    restarts: int = 0
    started: float | None = None
    ended: float | None = None
    message: str = ""
    progressed: bool = False
    """Whether the attempt saved any work."""
    missing_since: float | None = None
    """Since when the scheduler has not shown the job as alive."""
    heartbeat: float | None = None
    silent_since: float | None = None
    """Since when `heartbeat` has not changed, while the scheduler showed the job as running."""

    def end(self, result: "Result") -> None:
        self.outcome, self.ended, self.message = result.outcome, result.time, result.message
        self.cause, self.rank, self.node = result.cause or result.outcome, result.rank, result.node
        self.lost = result.lost


class Commit(Record):
    """Says that a version's output is complete."""

    id: str
    """Differs between any two executions, except for a repair that gives the same content."""
    version: str
    out: str
    """The name of the output's folder, within the version's."""
    entries: int = 0
    """The number of files and folders directly in the output."""
    totals: tuple[int, int] | None = None
    """The number of the output's files and their bytes, in case their list is lost. None until they are listed."""
    doubt: str = ""
    """What changed while the job ran, so that the output may not be that of this version."""
    linked: dict[str, str] = Field(default_factory=dict)
    """Files that the inputs turned out to point to, with their hashes."""


class Repair(Record):
    """What a damaged output held when it was whole."""

    commit: Commit
    files: dict[str, tuple[int, int, str]]


class StepState(Record):
    plan: str = ""
    """The plan under which `state` was decided."""
    state: State = "waiting"
    version: str | None = None
    reason: str = ""
    message: str = ""
    commit: Commit | None = None
    worked: str | None = None
    """The version that holds the latest work, which is what `--keep` keeps."""
    attempts: list[Attempt] = Field(default_factory=list)
    tries_from: int = 0
    """The number of attempts that ended before this plan, and so do not count against its retries."""
    successor: JobRecord | None = None
    """The job that waits in the queue to take over from the live one."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Maps a lineage or version to the one that `--keep` or `--force` put in its place."""
    damaged: list[str] = Field(default_factory=list)
    """Some files of the output that were last found missing or cut short."""

    @property
    def failed_nodes(self) -> list[str]:
        """The nodes that have failed under this plan. A new `run` gives them another chance."""
        return sorted({node for attempt in self.attempts[self.tries_from :] for node in attempt.lost})

    @property
    def live(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].outcome is None else None


class Claim(Record):
    """Marks an attempt as taken by the job that creates it. The engine creates one to keep a late job out."""

    token: str
    job: str | None = None
    nodes: list[str] = Field(default_factory=list)
    gpus: int = 0
    """All the GPUs that the job holds, and so is charged for."""
    time: float


class ProgressRecord(Record):
    """An attempt's progress. It is also the supervisor's heartbeat, and is rewritten every HEARTBEAT seconds."""

    time: float
    text: str = ""
    done: int = 0
    total: int = 0
    saved: int = 0
    """The number of checkpoints and items that this attempt has saved."""
    saved_at: float | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None also for an unreadable file. The record is written without fsync, so a crash may leave it empty."""
        try:
            return super().read(path)
        except (HpcdlError, OSError):
            return None


def last_beat(progress: Path) -> float | None:
    """The time of the last heartbeat. It is the file's time, which a supervisor can renew even on a full disk."""
    try:
        with progress.open("rb") as file:  # opening makes NFS fetch the time afresh
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


class Result(Record):
    """How an attempt ended. The job creates it, or else the engine once the job is gone."""

    outcome: Outcome
    time: float
    message: str = ""
    commit: Commit | None = None
    """None if the outcome is not ok, or if the version turned out to have a commit already."""
    files: list[str] = Field(default_factory=list)
    """Some names in the output, which the engine waits for on file systems where files show up late."""
    cause: Cause | None = None
    rank: int | None = None
    node: str | None = None
    lost: list[str] = Field(default_factory=list)
    final: bool = False
    """Whether another attempt would fail in the same way, so that `retries` does not apply."""
    damaged: dict[str, list[str]] = Field(default_factory=dict)
    """The steps whose outputs the job needed and found damaged, each with some of the files."""

    @classmethod
    def of_lost_host(cls, host: str) -> Self:
        message = f"the job lost {host}, where its supervisor ran"
        return cls(outcome="node_failure", time=time.time(), message=message, node=host, lost=[host])

    @classmethod
    def of_requeue(cls, job: str | None) -> Self:
        return cls(outcome="preempted", time=time.time(), message=f"job {job} was put back in the queue")

    @classmethod
    def of_silence(cls, duration: str) -> Self:
        message = f"the supervisor gave no sign of life for {duration} (heartbeat_timeout of the site)"
        return cls(outcome="hang", time=time.time(), message=message)


class Resolved(Record):
    """A step with all that it takes from the plan and from the steps before it."""

    name: str
    kind: str
    spec: dict[str, Any]
    values: dict[str, Any]
    items: list[dict[str, Any]] | None = None
    file_keys: list[str] = Field(default_factory=list)
    """The keys of the items that come from a glob."""
    folder: str
    outs: dict[str, str] = Field(default_factory=dict)
    rounds: dict[str, str] = Field(default_factory=dict)
    """The folders of `$(rounds.STEP.out)`, each under the step's name in the latest round that it holds."""
    commits: dict[str, str] = Field(default_factory=dict)
    functions: dict[str, FrozenFunction] = Field(default_factory=dict)
    hidden: list[str] = Field(default_factory=list)
    """The names of the `values` that are stored in the run's secrets, and not in this record."""

    @field_serializer("values")
    def _without_hidden(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: None if name in self.hidden else value for name, value in values.items()}


class TaskRecord(Record):
    """What a job is to do."""

    step: Resolved
    identity: Identity
    site: dict[str, Any]
    here: bool
    nodes: int
    ranks_per_node: int
    walltime: float | None
    cores: int | None
    tier: str | None
    avoid: list[str] = Field(default_factory=list)
    """Nodes that failed in the step's earlier jobs."""
    spare_nodes: int = 0
    software_tier: str | None = None

    def choose_nodes(self, allocated: Sequence[str]) -> list[str]:
        """The nodes to use, with the spares at the end. Nodes that have failed before come last of all."""
        return sorted(allocated, key=self.avoid.__contains__)[: self.nodes + self.spare_nodes]
