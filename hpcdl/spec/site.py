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
    """Schedulers split a directive at spaces, so a value with one could add an option."""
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


Word = Annotated[str, BeforeValidator(_number_as_text), AfterValidator(check_word)]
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
"""Bytes."""


class Queue(Model):
    """One range of job sizes. Several entries may share a name."""

    name: Word
    nodes: tuple[Count, Count] | None = None
    walltime: Duration | None = None
    min_walltime: Duration | None = None
    jobs: Count | None = None
    """How many jobs a user may have in it."""
    qos: StrictBool | Word = False
    """On Slurm: true if the name is a QOS and not a partition, or a QOS to use with the partition."""
    chain: bool = True
    """Whether a job may queue its successor."""

    @field_validator("nodes", mode="before")
    @classmethod
    def _most_alone(cls, nodes: Any) -> Any:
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
    """None means: find out on the node."""

    cores: Count | None = None
    gpus: Natural | None = None
    memory: Size | None = None
    gpu_order: list[Natural] | None = None
    """The GPU beside each equal block of cores."""

    @field_validator("gpu_order")
    @classmethod
    def _check_order(cls, order: list[int] | None) -> list[int] | None:
        if order and sorted(order) != list(range(len(order))):
            raise ValueError(f"list each GPU from 0 to {len(order) - 1} once")
        return order


class Topology(Model):
    source: Literal["none", "slurm", "hostname", "file", "command", "groups"] = "none"
    pattern: Pattern | None = None
    """Each of its groups is one level of switches, from the root down."""
    per_switch: Count | None = None
    """The pattern's last group is then a number, and this many in a row, counted from `first`, share a switch."""
    first: Natural = 0
    file: str | None = None
    command: str | None = None
    groups: dict[Word, Texts] | None = None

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
    scope: Literal["node", "shared"] = "node"
    path: str | None = None
    """The job expands `$NAME` in it. None for DataWarp, and on `local`."""
    capacity: Size | None = None
    directives: Directives = Field(default_factory=list)
    """For the jobs that use this tier."""
    kind: Literal["folder", "datawarp"] = "folder"
    pool: Word | None = None
    persistent: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    stage_out: str | None = None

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
    """Either one is enough."""

    env: dict[str, Word] = Field(default_factory=dict)
    hostname: Pattern | None = None


class Pool(Model):
    """What differs for one kind of node. None keeps the site's value."""

    account: Word | None = None
    queue: Word | None = None
    queues: list[Queue] | None = None
    directives: Directives | None = None
    exclusive: bool | None = None
    whole_nodes: bool | None = None
    select: Word | None = None
    setup: Texts | None = None
    software: Software | None = None
    stage_software: bool | None = None
    container_args: Arguments | None = None
    launcher_args: Arguments | None = None
    gpu_aware_mpi: bool | None = None
    node: Node | None = None
    topology: Topology | None = None
    storage: dict[str, Tier | None] | None = None


class Site(Model):
    name: str = "local"
    description: str = ""
    detect: Detect | None = None

    scheduler: Literal["local", "slurm", "pbs", "lsf"] = "local"
    parsl: dict[str, Any] | None = None
    """`provider` and its arguments. Jobs are then submitted through it."""
    account: Word | None = None
    queue: Word | None = None
    queues: list[Queue] = Field(default_factory=list)
    default_walltime: Duration = 3600.0
    directives: Directives = Field(default_factory=list)
    exclusive: bool = True
    """Whether a job has its nodes to itself, unless its step asks for `gpus` or `cores`."""
    whole_nodes: bool = False
    """Whether the scheduler gives every job whole nodes, whatever it asks for."""
    select: Word | None = None
    """On PBS, what each node of the `select` statement asks for."""
    submit_from_jobs: bool = True
    login_shell: bool = False
    setup: Texts = Field(default_factory=list)
    software: Software | None = None
    """For steps that name none."""
    stage_software: bool = False
    """Whether a job of several ranks or nodes copies its software to the first storage with `scope: node`."""
    container_runtime: ContainerRuntime = "apptainer"
    container_args: Arguments = Field(default_factory=list)

    launcher: Launcher = "mpiexec"
    launcher_args: Arguments = Field(default_factory=list)
    max_launches: Count | None = None
    """How many launches a job may have at a time, where each is a load on the scheduler."""
    warm_restarts: bool = True
    """Whether a long training keeps its next launch ready, where the nodes have the memory for it."""
    mpi: Literal["bundled", "system"] = "bundled"
    gpu_aware_mpi: bool = False
    address_interface: Word | None = None
    """The network interface on which a job's processes reach each other."""

    node: Node = Field(default_factory=Node)
    topology: Topology = Field(default_factory=Topology)
    storage: dict[str, Tier] = Field(default_factory=dict)
    """Fastest first."""
    run_root: str | None = None
    pools: dict[str, Pool] = Field(default_factory=dict)

    file_grace: Duration = 60.0
    """How late a file written on another node may show up."""
    command_timeout: Duration = 60.0
    poll_interval: Duration = 2.0
    start_timeout: Duration = 1800.0
    """For ranks to start, and for a model to compile."""
    heartbeat_timeout: Duration = 600.0
    """A job whose supervisor has given no sign of life for this long is ended."""
    node_mtbf: Duration = 5 * 365 * 86400.0
    """The mean time between the failures of one node, which spaces checkpoints."""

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
        """LSF with `jsrun` knows no other way."""
        return self.whole_nodes or self.launcher.rpartition("/")[2] == "jsrun"

    def for_pool(self, name: str | None) -> "Site":
        """A site without pools, as the result is, ignores the name."""
        if name is None or not self.pools:
            return self
        if name not in self.pools:
            raise HpcdlError(f"site {self.name} has no pool '{name}'{suggest(name, self.pools)}")
        changes = self.pools[name].dump()
        if "queues" in changes:
            changes.setdefault("queue", None)
        return Site.model_validate(overlay(self.dump(), changes | {"pools": None}))


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings are merged, with the new keys first; anything else is replaced; an empty value removes a key."""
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
