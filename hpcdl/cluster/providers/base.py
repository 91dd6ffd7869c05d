"""What the engine asks of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from hpcdl.cluster.node_request import NodeRequest
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Node, Site

Reason = Literal["walltime", "preempted", "node_failure", "killed", "hang", "oom", "error", "cancelled"]


class Refused(HpcdlError):
    """The site or the scheduler said no, and no job was made."""


class QueueFull(Refused):
    """The user has as many jobs as the scheduler allows. The same request may pass later."""


class Unanswered(HpcdlError):
    """The scheduler failed or hung. After `submit`, the job may exist all the same."""


@dataclass(frozen=True)
class Staging:
    """The folder that a job wants on a storage tier."""

    tier: str
    source: Path
    size: int | None
    """The folder's bytes, or None in a dry run where the data does not exist yet."""


@dataclass(frozen=True)
class JobRequest:
    name: str
    """Letters, digits, `-` and `_`, starting with a letter. It holds the token that finds the job after a crash."""
    command: Sequence[str]
    """The supervisor's command. The script runs the site's `setup` and then `exec`s this."""
    folder: Path
    """A folder that exists at `submit`, for `job.sh` and for the script's output, `job.log`."""
    nodes: int
    ranks_per_node: int
    walltime: float | None
    """Seconds. None on a site without limits."""
    queue: str | None = None
    """The name of one of the site's queues, or any name on a site that lists none."""
    staging: Staging | None = None
    after: str | None = None
    """The id of a job. This one starts when that one has ended in any way."""
    avoid: Sequence[str] = ()
    """Nodes to keep out of the job, where the scheduler can."""
    epilogue: Sequence[str] = ()
    """On `local`, a command to run after a job that did not end well."""
    node: NodeRequest | None = None
    """None stands for what the site gives a step that asks for nothing."""
    software_tier: str | None = None
    """The storage to which the job stages its software."""


@dataclass(frozen=True)
class JobStatus:
    state: Literal["queued", "running", "ended", "unknown"]
    """`unknown` means that the scheduler answered, and has no such job (any more, or yet)."""
    reason: Reason | None = None
    """Why the job ended, if the scheduler knows of anything wrong."""
    detail: str = ""
    """The scheduler's own words, such as why the job still waits."""
    suspended: bool = False
    host_lost: str | None = None
    """The node where the job's script ran, if the job lives on without it."""


@dataclass(frozen=True)
class Allocation:
    """The job that this process runs in."""

    job: str
    nodes: tuple[str, ...]
    """Compute nodes, each once, in the scheduler's order."""
    ends: float | None
    """Seconds since the epoch, if the scheduler tells."""
    outdated: bool = field(default=False, compare=False)
    """Whether the scheduler did not answer, so that `nodes` are those that the job began with."""


class Provider(ABC):
    """Submits, follows and cancels jobs. Creating one calls no scheduler command, so a dry run works anywhere."""

    chains: ClassVar[bool] = True
    """Whether `JobRequest.after` works."""
    attaches: ClassVar[bool] = True
    """Whether another process can follow and cancel a job from its id."""

    def __init__(self, site: Site, records: Path) -> None:
        """`site` has the job's pool applied. `records` is a folder in the run that is the provider's to make."""
        self.site = site
        self.records = records

    @abstractmethod
    def script(self, request: JobRequest) -> str:
        """The job script. Nothing is written or submitted."""

    @abstractmethod
    def submit(self, request: JobRequest) -> str:
        """Submits a job, and returns its id. Raises Refused or Unanswered."""

    @abstractmethod
    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """The status of each job, from one query. Raises Unanswered."""

    @abstractmethod
    def find(self, name: str) -> list[str]:
        """The ids of the jobs with this name that the scheduler still knows. Raises Unanswered."""

    @abstractmethod
    def cancel(self, jobs: Sequence[str]) -> None:
        """Cancels jobs. One that has ended or is unknown is no error. Raises Unanswered."""

    def avoid(self, job: str, request: JobRequest) -> None:  # noqa: B027
        """Applies `request.avoid` to a job that waits already, if the scheduler can."""

    @abstractmethod
    def allocation(self) -> Allocation | None:
        """The job that this process runs in, or None outside a job."""

    def granted(self) -> Node:
        """The cores and GPUs that this job has on every one of its nodes, as far as the scheduler tells."""
        return Node()
