"""Divides a training's ranks into groups, and places and starts its parameter servers and relays."""

import dataclasses
import itertools
import logging
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.async_groups import AsyncGroups
from hpcdl.steps.commands import Command, Exit, even_parts
from hpcdl.steps.job import Job, Launches, RunningCommand
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_MOST_DEFAULT_SERVERS = 32
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}


def check_fit(spec: TrainSpec, ranks: int) -> None:
    """Raises HpcdlError if so many ranks cannot form the training's stages, groups and relays."""
    has = f"the job has {ranks} rank{'s' * (ranks != 1)}"
    if ranks % spec.stages:
        raise HpcdlError(
            f"train.partitions makes {spec.stages} stages, which need a multiple of {spec.stages} ranks, but {has}; "
            "ask for that in resources, with nodes or ranks_per_node"
        )
    if spec.strategy == "sync":
        return  # its groups only order the nodes, so fewer of them change no result
    for key, count in (("groups", spec.groups), ("relays", spec.relays)):
        if (count or 0) * spec.stages > ranks:
            raise HpcdlError(
                f"train.{key} is {count}, but {has}{f' for {spec.stages} stages each' * (spec.stages > 1)}; "
                "ask for more in resources, with nodes or ranks_per_node"
            )


def planned_groups(spec: TrainSpec, nodes: int, ranks_per_node: int) -> list[str]:
    """How a dry run describes the training's groups and stages. The list is empty for plain `sync`."""
    if spec.stages > 1:
        replicas = nodes * ranks_per_node // spec.stages
        words = [f"{replicas:,} replica{'s' * (replicas != 1)} of {spec.stages} stages"]
        return words + [f"{spec.groups or 0:,} groups"] * bool(spec.groups)
    if not spec.groups:
        return {"sync": [], "hybrid": ["one group per switch"]}.get(spec.strategy, ["one group per rank"])
    if spec.groups <= nodes or spec.strategy == "sync":
        sizes, unit = even_parts(nodes, min(spec.groups, nodes)), "nodes"
    else:
        counts = even_parts(spec.groups, nodes)
        sizes, unit = [size for count in counts for size in even_parts(ranks_per_node, count)], "ranks"
    return [f"{len(sizes):,} groups of {' or '.join(f'{size:,}' for size in sorted(set(sizes)))} {unit}"]


def place_groups(job: Job, spec: TrainSpec) -> list[list[str]]:
    """For each group, the node of each of its ranks. Where groups outnumber the nodes, none spans two."""
    placed = job.place(spec.groups)
    nodes = sum(map(len, placed))
    if spec.stages > 1:
        return _of_whole_replicas(placed, job.ranks, spec)
    per_node = job.ranks // nodes
    groups = spec.groups or (len(placed) if spec.strategy == "hybrid" else job.ranks)
    groups = min(groups, job.ranks)  # the job may have shrunk
    if groups == len(placed):
        return [[node for node in group for _ in range(per_node)] for group in placed]
    in_order = [node for group in placed for node in group]
    counts = even_parts(groups, nodes)
    return [[node] * size for node, count in zip(in_order, counts, strict=True) for size in even_parts(per_node, count)]


def _of_whole_replicas(placed: Sequence[Sequence[str]], ranks: int, spec: TrainSpec) -> list[list[str]]:
    """A pipeline's groups: as `placed` if that splits no replica, or else about equally many replicas in each."""
    per_node, replicas = -(-ranks // sum(map(len, placed))), ranks // spec.stages
    groups = min(spec.groups or (len(placed) if spec.strategy == "hybrid" else replicas), replicas)
    sizes = [len(group) * per_node for group in placed]
    if len(sizes) != groups or sum(sizes) != ranks or any(size % spec.stages for size in sizes):
        sizes = [size * spec.stages for size in even_parts(replicas, groups)]
    node_of_rank = (node for group in placed for node in group for _ in range(per_node))
    return [list(itertools.islice(node_of_rank, size)) for size in sizes]


def form_cluster(job: Job, spec: TrainSpec, groups: Sequence[Sequence[str]], folder: Path | None = None) -> ClusterSpec:
    """Decides how many servers and relays these `groups` get, and writes the `ClusterSpec` that all processes read."""
    nodes = len({node for group in groups for node in group})
    relays = min(spec.relays or 0, len(groups))
    if relays < (spec.relays or 0):
        log.warning("train.relays is %d, but the job's nodes make only %d groups", spec.relays, relays)
    if len(groups) == 1 and len(groups[0]) > 1 and not spec.groups:
        log.warning("all ranks are under one switch, or the site has no topology, so they are one group; see `groups`")
    one_machine = job.site.is_local or nodes == 1
    servers = spec.servers or (1 if one_machine else min(relays or len(groups), nodes, _MOST_DEFAULT_SERVERS))
    sizes = [len(group) for group in groups]
    folder = folder or job.folders.attempt.scratch / f"cluster-{secrets.token_hex(4)}"
    cluster = ClusterSpec(folder, sizes, servers * spec.stages, relays, one_machine, job.site.address_interface)
    shared = job.control / secrets.token_hex(8)
    cluster = dataclasses.replace(
        cluster, hang_timeout=job.hang_timeout, start_timeout=job.site.start_timeout, shared=shared
    )
    cluster.create()
    return cluster


def helper_nodes(cluster: ClusterSpec, node_of_rank: Sequence[str]) -> dict[str, list[str]]:
    """The node of each server and relay. They avoid the groups' leaders, whose links carry the groups' traffic."""
    nodes = list(dict.fromkeys(node_of_rank))
    return {
        "server": [nodes[((number + 1) * len(nodes) - 1) // cluster.servers] for number in range(cluster.servers)],
        "relay": [node_of_rank[cluster.ranks_of(cluster.groups_of(number)[0])[-1]] for number in range(cluster.relays)],
    }


def describe(cluster: ClusterSpec, groups: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The content of layout.json: the nodes and ranks of each group, and the nodes of the servers and relays."""
    helpers = helper_nodes(cluster, [node for group in groups for node in group])
    nodes = [list(dict.fromkeys(group)) for group in groups]
    return {"groups": nodes, "ranks": cluster.group_sizes, "servers": helpers["server"], "relays": helpers["relay"]}


def run_groups(
    job: Job, cluster: ClusterSpec, command: Command, task: Path, tick: Callable[[], str | None]
) -> tuple[Exit, str]:
    """Runs the groups and their servers until the training ends, or a failure takes all back to a checkpoint.

    Returns the exit, and the name of what exited.
    """
    job.raise_if_ending()
    with job.launches() as launches:
        helpers = start_helpers(launches, cluster, command, task, launches.node_of_rank)
        nodes = {node for nodes in helper_nodes(cluster, launches.node_of_rank).values() for node in nodes}
        async_groups = AsyncGroups(job, cluster, launches, command, Task.read(task).out / "layout.json")
        exit, subject = async_groups.run(helpers, nodes, tick)
    if not exit.ok:
        job.raise_if_ended_with_job(exit)
    return exit, subject


def start_helpers(
    launches: Launches, cluster: ClusterSpec, command: Command, task: Path, node_of_rank: Sequence[str]
) -> dict[str, RunningCommand]:
    """Starts the servers and relays, without GPUs. Each is returned under the name that error messages give it."""
    helpers = {}
    for role, nodes in helper_nodes(cluster, node_of_rank).items():
        for number, node in enumerate(nodes):
            argv = [sys.executable, "-P", "-m", "hpcdl.train.param_server", str(task), role, str(number)]
            own = dataclasses.replace(command, argv=argv, env={**command.env, **_NO_GPUS})
            helpers[f"{role} {number} of the training, on {node},"] = launches.start_helper(own, node)
    return helpers
