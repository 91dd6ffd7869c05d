"""A site file as a typed object: where a workflow runs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    StrictBool,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import Count, Duration, Model, Natural, Texts, as_list
from hpcdl.spec.software import ContainerRuntime, Software

LAUNCHERS = ("srun", "mpiexec", "jsrun", "mpirun")


def check_word(text: str) -> str:
    """Checks a value that goes into a scheduler's directive, where a space in it would start another option."""
    if not re.fullmatch(r"[^\s'\"`\\#$;&|]+", text) or not text.isprintable() or text.startswith("-"):
        raise ValueError(f"{text!r} must be one word, without spaces, quotes or shell characters")
    return text


def _check_directive(text: str) -> str:
    if not text.isprintable():
        raise ValueError("a directive is one line; list each one by itself")
    if not text.startswith(("-", "#DW ", "#BB ")):
        raise ValueError(f"write the option alone, such as --constraint=gpu, not {text!r}")
    return text


def _check_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _check_launcher(text: str) -> str:
    if text not in LAUNCHERS and not text.startswith("/"):
        raise ValueError(f"'{text}' is neither a launcher nor an absolute path to one{suggest(text, LAUNCHERS)}")
    return text


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _parse_size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGTP])(i?))?B", value.strip()) if isinstance(value, str) else None
    if not match or not float(match[1]):
        raise ValueError(f"{value!r} is not a size; write it like 800GB or 1.5TiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " KMGTP".index(match[2] or " "))


DirectiveWord = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(check_word)]
Arguments = Annotated[list[Annotated[str, BeforeValidator(_number_as_text)]], BeforeValidator(as_list)]
Directives = Annotated[list[Annotated[str, AfterValidator(_check_directive)]], BeforeValidator(as_list)]
Pattern = Annotated[str, AfterValidator(_check_pattern)]
Launcher = Annotated[str, AfterValidator(_check_launcher)]
Size = Annotated[
    int,
    BeforeValidator(_parse_size),
    PlainSerializer(lambda size: f"{size}B", return_type=str),
    WithJsonSchema({"type": "string", "examples": ["32GB", "1.5TiB"]}),
]
"""A number of bytes, written like `32GB`."""


class Queue(Model):
    """The limits of a queue for one range of job sizes. Several entries may share a name."""

    name: DirectiveWord
    """The queue's name. On Slurm it is the partition, unless `qos` is `true`."""
    nodes: tuple[Count, Count] | None = None
    """The sizes of job that this entry is for, as `[fewest, most]` nodes. A single number is the most. Default: any
    size."""
    walltime: Duration | None = None
    """The longest time that a job may ask for. Slurm and LSF round times up to whole minutes."""
    min_walltime: Duration | None = None
    """The shortest time that a job may ask for. A shorter request is raised to it."""
    jobs: Count | None = None
    """How many jobs one user may have in the queue."""
    qos: StrictBool | DirectiveWord = False
    """Slurm only: `true` if `name` is a QOS and not a partition; or the name of a QOS to use with the partition."""
    chain: bool = True
    """`false` if a running job may not queue the job that would take over from it. `jobs: 1` implies that."""

    @field_validator("nodes", mode="before")
    @classmethod
    def _one_number_is_the_most(cls, nodes: Any) -> Any:
        return (1, nodes) if isinstance(nodes, int) else nodes

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.nodes and self.nodes[0] > self.nodes[1]:
            raise ValueError("nodes is [fewest, most]")
        if self.walltime and self.min_walltime and self.min_walltime > self.walltime:
            raise ValueError("min_walltime is longer than walltime")
        return self

    def takes(self, nodes: int) -> bool:
        return self.nodes is None or self.nodes[0] <= nodes <= self.nodes[1]


class Node(Model):
    """What one node has."""

    cores: Count | None = None
    """The cores of one node. Default: found out inside the job."""
    gpus: Natural | None = None
    """The GPUs of one node. Default: found out inside the job."""
    memory: Size | None = None
    """The memory of one node, such as `480GB`. Default: found out inside the job."""
    gpu_order: list[Natural] | None = None
    """The GPU that is nearest to each equal block of cores, such as `[3, 2, 1, 0]`."""

    @field_validator("gpu_order")
    @classmethod
    def _check_order(cls, order: list[int] | None) -> list[int] | None:
        if order and sorted(order) != list(range(len(order))):
            raise ValueError(f"list each GPU from 0 to {len(order) - 1} once")
        return order


class Topology(Model):
    """Where to learn which switch each node is under."""

    source: Literal["none", "slurm", "hostname", "file", "command", "groups"] = "none"
    """Where the layout of the network comes from: `slurm`, `hostname`, `file`, `command`, `groups`, or `none` for a
    flat network. Default: follows from the other keys, or else `none`."""
    pattern: Pattern | None = None
    """For `hostname`: a regular expression for a node's name. Each of its groups names one level of switches, from the
    root down."""
    per_switch: Count | None = None
    """With `pattern`: its last group is the node's number, and this many nodes with consecutive numbers share a
    switch."""
    first: Natural = 0
    """With `per_switch`: the number of the first node under the first switch."""
    file: str | None = None
    """For `file`: Slurm's `topology.conf` or `topology.yaml`, or a file of lines like `n[1-18] spine rack1`. The path
    starts from the site file's folder."""
    command: str | None = None
    """For `command`: a bash command that reads the job's nodes, one to a line, and prints what `file` would hold."""
    groups: dict[DirectiveWord, Texts] | None = None
    """For `groups`: the nodes under each switch, as in `{a: [n1, n3], b: 'n[2,4]'}`."""

    @model_validator(mode="before")
    @classmethod
    def _infer_source(cls, data: Any) -> Any:
        if isinstance(data, dict) and "source" not in data:
            for source, key in _SOURCE_KEYS.items():
                if key in data:
                    return {"source": source, **data}
        return data

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        for source, key in _SOURCE_KEYS.items():
            if source == self.source and not getattr(self, key):
                raise ValueError(f"source: {source} needs the key '{key}'")
            if source != self.source and getattr(self, key):
                raise ValueError(f"'{key}' belongs to source: {source}")
        if self.pattern and not re.compile(self.pattern).groups:
            raise ValueError("put parentheses around the part of the pattern that names the switch")
        return self


_SOURCE_KEYS = {"hostname": "pattern", "file": "file", "command": "command", "groups": "groups"}


class Tier(Model):
    """A kind of storage that data can be staged to."""

    scope: Literal["node", "shared"] = "node"
    """`node` if each node has its own storage, such as a local disk. `shared` if one copy serves all nodes. Default:
    `node`; `shared` for DataWarp."""
    path: str | None = None
    """The folder to copy data into. The job expands `$NAME` in it. Required, except for DataWarp and on `local`."""
    capacity: Size | None = None
    """The most that hpcdl may put into the storage, such as `1.4TB` or `800GiB`. With `scope: node`, it is for each
    node."""
    directives: Directives = Field(default_factory=list)
    """Scheduler options for the jobs that use this storage, such as `-alloc_flags NVME`."""
    kind: Literal["folder", "datawarp"] = "folder"
    """`folder`, or `datawarp` for a Cray DataWarp burst buffer under Slurm."""
    pool: DirectiveWord | None = None
    """DataWarp only: the pool to take space from."""
    persistent: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    """DataWarp only: the name of a persistent reservation to mount. With `capacity`, the job also asks to create it."""
    stage_out: str | None = None
    """DataWarp only: a folder. After the job, what it left in `$HPCDL_STAGE_OUT` is copied to a folder under this
    one."""

    @model_validator(mode="before")
    @classmethod
    def _datawarp_is_shared(cls, data: Any) -> Any:
        return {"scope": "shared", **data} if isinstance(data, dict) and data.get("kind") == "datawarp" else data

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.kind == "datawarp" and self.scope != "shared":
            raise ValueError("kind: datawarp has scope: shared")
        if self.kind != "datawarp" and (self.pool or self.persistent or self.stage_out):
            raise ValueError("pool, persistent and stage_out belong to kind: datawarp")
        return self


class Detect(Model):
    """How to recognize a machine. It is enough that one of the keys matches."""

    env: dict[str, DirectiveWord] = Field(default_factory=dict)
    """Environment variables, with the values that all of them have on this machine."""
    hostname: Pattern | None = None
    """A regular expression that is found in this machine's host name."""


class Pool(Model):
    """One kind of node, as the keys in which it differs from the site."""

    account: DirectiveWord | None = None
    """Replaces the site's `account`."""
    queue: DirectiveWord | None = None
    """Replaces the site's `queue`."""
    queues: list[Queue] | None = None
    """Replaces the site's `queues`. The site's `queue` then no longer applies."""
    directives: Directives | None = None
    """Replaces the site's `directives`."""
    exclusive: bool | None = None
    """Replaces the site's `exclusive`."""
    whole_nodes: bool | None = None
    """Replaces the site's `whole_nodes`."""
    select: DirectiveWord | None = None
    """Replaces the site's `select`."""
    setup: Texts | None = None
    """Replaces the site's `setup`."""
    software: Software | None = None
    """Replaces the site's `software`."""
    stage_software: bool | None = None
    """Replaces the site's `stage_software`."""
    container_args: Arguments | None = None
    """Replaces the site's `container_args`."""
    launcher_args: Arguments | None = None
    """Replaces the site's `launcher_args`."""
    gpu_aware_mpi: bool | None = None
    """Replaces the site's `gpu_aware_mpi`."""
    node: Node | None = None
    """Is merged into the site's `node`: only the keys given here change."""
    topology: Topology | None = None
    """Replaces the site's `topology`."""
    storage: dict[str, Tier | None] | None = None
    """Is merged into the site's `storage`. A tier with an empty value is removed."""


class Site(Model):
    extends: str | None = None  # always None here: load_site has merged that site in
    """The site to [start from](sites.md#extending-a-site): its name, or the path of its file from this file's
    folder."""
    name: str = "local"
    """The site's name in messages. Default: the file's name."""
    description: str = ""
    """One line about the site, which `hpcdl sites` shows."""
    detect: Detect | None = None
    """How to [recognize the machine](sites.md#choosing-a-site), so that `--site` can be left out. It is not inherited
    through `extends`."""

    scheduler: Literal["local", "slurm", "pbs", "lsf"] = "local"
    """The batch scheduler: `slurm`, `pbs`, `lsf`, or `local` to run on this machine."""
    parsl: dict[str, Any] | None = None
    """Submits jobs through a [Parsl provider](sites.md#other-schedulers-through-parsl): `provider` names it, and the
    other keys are its arguments."""
    account: DirectiveWord | None = None
    """The project that jobs are charged to."""
    queue: DirectiveWord | None = None
    """The queue (on Slurm, the partition) for steps that name none."""
    queues: list[Queue] = Field(default_factory=list)
    """The [queues and their limits](sites.md#queues). Each job goes to the first entry that fits its nodes and
    walltime."""
    default_walltime: Duration = 3600.0
    """The time limit for steps that give none. The queue's limit is used if that is less."""
    directives: Directives = Field(default_factory=list)
    """[Scheduler options](sites.md#scheduler-options-and-the-jobs-environment) for every job, such as
    `--constraint=gpu`, without `#SBATCH`, `#PBS` or `#BSUB`."""
    exclusive: bool = True
    """`true` gives whole nodes to steps that ask for neither `gpus` nor `cores`. With `false`, such a step asks for
    `node.cores` on each node, or else one core for each process, and for `node.gpus` if it can use GPUs. Default:
    `true`; `false` in the sites `lsf` and `gpu-cluster`."""
    whole_nodes: bool = False
    """`true` if the scheduler gives every job whole nodes, whatever the job asks for."""
    select: DirectiveWord | None = None
    """PBS only: what the `select` statement asks of each node, such as `ncpus=32:ngpus=4`."""
    submit_from_jobs: bool = True
    """`false` if a job cannot submit another job. `hpcdl run` must then stay alive, or be called again, to move the run
    on."""
    login_shell: bool = False
    """`true` starts the job script with `bash -l`, which some machines need for `module`."""
    setup: Texts = Field(default_factory=list)
    """Bash, or a list of lines, that runs at the start of each job, such as `module load cuda`. An error in it stops
    the job."""
    software: Software | None = None
    """The [virtual environment, conda environment or container](software.md) for steps that name none. Default: hpcdl's
    own environment."""
    stage_software: bool = False
    """`true` [copies a step's environment or image](software.md#staging-software-to-the-nodes) to the nodes' own disks,
    in jobs with more than one rank or node."""
    container_runtime: ContainerRuntime = "apptainer"
    """The program that runs containers: `apptainer`, `singularity`, `shifter` or `podman-hpc`."""
    container_args: Arguments = Field(default_factory=list)
    """Further options for the container runtime, such as folders to mount."""

    launcher: Launcher = "mpiexec"
    """The program that [starts ranks](sites.md#launchers): `srun`, `mpiexec`, `mpirun`, `jsrun`, or an absolute path to
    one. Default: `mpiexec`; `srun` in the site `slurm`."""
    launcher_args: Arguments = Field(default_factory=list)
    """Further arguments for the site's launcher. Leave out options for binding, since hpcdl binds ranks itself."""
    max_launches: Count | None = None
    """How many calls of the launcher a job may have running at once. Items with `ranks` then wait their turn. A search
    that would run more trials of several ranks at once is refused. Default: no limit."""
    warm_restarts: bool = True
    """`true` lets a long training keep a second set of processes [ready to take over](recovery.md#warm-restarts) after
    a failure, if the nodes have the memory."""
    mpi: Literal["bundled", "system"] = "bundled"
    """Which MPI library the ranks use: the one that is `bundled` with hpcdl, or the [machine's
    own](sites.md#the-sites-mpi) (`system`)."""
    gpu_aware_mpi: bool = False
    """`true` if MPI can send from GPU memory. It sets `MPICH_GPU_SUPPORT_ENABLED=1`, and `--smpiargs=-gpu` for `jsrun`.
    With `false`, hpcdl's own ranks get `0` in that variable even where a module set `1`."""
    address_interface: DirectiveWord | None = None
    """The network interface, such as `hsn0`, over which a job's nodes reach its supervisor and parameter servers.
    Default: the address of the host name."""

    node: Node = Field(default_factory=Node)
    """[What one node has](sites.md#kinds-of-node). Jobs ask for that, and a step that asks for more is refused."""
    topology: Topology = Field(default_factory=Topology)
    """[Which switch each node is under](sites.md#topology), so that groups of ranks can be placed close together.
    Default: a flat network."""
    storage: dict[str, Tier] = Field(default_factory=dict)
    """The [storage tiers](sites.md#storage-and-burst-buffers) that data can be staged to, by name, the fastest
    first."""
    run_root: str | None = None
    """The folder in which run directories are made when `--dir` is not given. Default: `runs/` in the current
    folder."""
    pools: dict[str, Pool] = Field(default_factory=dict)
    """The machine's [kinds of node](sites.md#kinds-of-node), by name, each with the keys that differ for it. A step
    picks one with `resources.pool`."""

    file_grace: Duration = 60.0
    """How long a file that was written on one node may take to appear on another."""
    command_timeout: Duration = 60.0
    """How long a command of the scheduler, such as `sbatch`, may take."""
    poll_interval: Duration = 2.0
    """The first pause between two queries of the scheduler. Later pauses grow, up to a minute."""
    start_timeout: Duration = 1800.0
    """How long ranks may take to start, and a model to compile. During that time it replaces the step's
    `hang_timeout`."""
    heartbeat_timeout: Duration = 600.0
    """How long a job's supervisor may give no sign of life before the job is ended. Keep it above the longest stall of
    the file system."""
    node_mtbf: Duration = 5 * 365 * 86400.0
    """The mean time between failures of one node, which `checkpoint_every: auto` works from. Default: five years."""

    @field_validator("parsl")
    @classmethod
    def _check_parsl(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        if arguments is not None and not isinstance(arguments.get("provider"), str):
            raise ValueError("name a Parsl provider, such as provider: GridEngineProvider")
        return arguments

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        names = dict.fromkeys(queue.name for queue in self.queues)
        if self.queue and names and self.queue not in names:
            raise ValueError(f"queue: '{self.queue}' is not in queues{suggest(self.queue, names)}")
        for name, tier in self.storage.items():
            if tier.kind == "datawarp" and self.scheduler != "slurm":
                raise ValueError(f"storage.{name}: DataWarp needs scheduler: slurm")
            if tier.kind == "folder" and not tier.path and not self.is_local:
                raise ValueError(f"storage.{name} needs a path")
        if self.stage_software and not self.software_tier:
            raise ValueError("stage_software needs a storage with scope: node")
        for name in self.pools:
            try:
                self.for_pool(name)
            except ValidationError as error:
                raise ValueError(f"pools.{name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        return self

    @property
    def is_local(self) -> bool:
        """Whether jobs are processes on this machine, with virtual nodes."""
        return self.scheduler == "local" and self.parsl is None

    @property
    def software_tier(self) -> str | None:
        """The storage that software is staged to."""
        return next((name for name, tier in self.storage.items() if self.stage_software and tier.scope == "node"), None)

    @property
    def gives_whole_nodes(self) -> bool:
        """Whether every job gets whole nodes, as it always does under LSF with `jsrun`."""
        return self.whole_nodes or self.launcher.rpartition("/")[2] == "jsrun"

    def for_pool(self, name: str | None) -> "Site":
        """The site as it is for one kind of node. That has no pools, and a site without pools is returned as it is."""
        if name is None or not self.pools:
            return self
        if name not in self.pools:
            raise HpcdlError(f"site {self.name} has no pool '{name}'{suggest(name, self.pools)}")
        changes = self.pools[name].dump()
        if "queues" in changes:
            changes.setdefault("queue", None)
        return Site.model_validate(overlay(self.dump(), changes | {"pools": None}))


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the changes: mappings are merged, new keys first; other values replace; None removes a key."""
    merged = {}
    for key, value in changes.items():
        if (
            isinstance(value, dict)
            and isinstance(base.get(key), dict)
            and key not in ("topology", "detect", "software")
        ):
            merged[key] = overlay(base[key], value)
        elif value is not None:
            merged[key] = value
    return merged | {key: value for key, value in base.items() if key not in changes}
