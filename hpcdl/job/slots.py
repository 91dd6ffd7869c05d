"""Cuts a job's nodes into slots, each of which runs one command at a time."""

import collections
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster.binding import visible_gpus
from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.table import provider_for
from hpcdl.job.binding import Binding, usable_cores
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Shape, even_parts


@dataclass(frozen=True)
class JobResources:
    nodes: Sequence[str]
    cores: int
    """The cores of one machine. On `local`, all nodes share one."""
    gpus: int
    ranks_per_node: int | None = None
    """The limit that the user gave, if any."""
    one_machine: bool = False
    gpu_order: Sequence[int] | None = None
    step_gpus: int | None = None
    """The GPUs of one machine that the step asked for, if it asked for a number."""
    granted_gpus: int = 0
    """The GPUs that the scheduler has granted on each node. A launch may have to ask for them again."""

    def binding(self, index: int, count: int, shape: Shape) -> Binding:
        """The binding of one of `count` processes on a machine."""
        threads = shape.cores_each or max(1, self.cores // count)
        return Binding(index, count, threads, _gpus_each(self, shape), self.gpu_order, self.step_gpus)


def find_resources(site: Site, allocation: Allocation) -> JobResources:
    """The cores and GPUs of a node: as the site says, else as the scheduler has granted, else as found here."""
    granted = provider_for(site, Path()).granted()
    gpus = next(n for n in (site.node.gpus, granted.gpus, len(visible_gpus(os.environ))) if n is not None)
    cores = site.node.cores or len(usable_cores())
    if not (site.exclusive or site.whole_nodes or site.node.cores):
        cores = min(cores, granted.cores or cores)
    return JobResources(
        allocation.nodes, cores, gpus, None, site.is_local, site.node.gpu_order, granted_gpus=granted.gpus or 0
    )


@dataclass(frozen=True)
class Slot:
    number: int
    bindings: Sequence[tuple[str, int, Binding | None]]
    """For each node: its name, its number of processes, and the first one's binding, or None for the whole node."""


def processes_per_machine(resources: JobResources, shape: Shape) -> int:
    most = resources.cores // (shape.cores_each or 1)
    if gpus := _gpus_each(resources, shape):
        most = min(most, resources.gpus // gpus)
    if shape.ranks and resources.ranks_per_node and not resources.one_machine:
        most = resources.ranks_per_node
    return max(most, 1)


def cut_slots(resources: JobResources, shape: Shape, count: int) -> list[Slot]:
    """Slots for commands of this shape: at most `count`, and at least one, even if that oversubscribes the nodes."""
    spreads = [_spread(shape.processes, nodes) for nodes in _node_sets(resources, shape, count)]
    machine = {node: "" if resources.one_machine else node for node in resources.nodes}
    totals: collections.Counter[str] = collections.Counter()
    for spread in spreads:
        for node, processes in spread:
            totals[machine[node]] += processes
    taken: collections.Counter[str] = collections.Counter()
    slots = []
    for number, spread in enumerate(spreads):
        bindings = []
        for node, processes in spread:
            binding = resources.binding(taken[machine[node]], totals[machine[node]], shape)
            bindings.append((node, processes, binding))
            taken[machine[node]] += processes
        slots.append(Slot(number, bindings))
    return slots


def _gpus_each(resources: JobResources, shape: Shape) -> int | None:
    return min(resources.gpus, 1) or None if shape.ranks and shape.gpus is None else shape.gpus_each


def _node_sets(resources: JobResources, shape: Shape, count: int) -> list[Sequence[str]]:
    nodes, per_machine = resources.nodes, processes_per_machine(resources, shape)
    if count == 1:
        return [nodes]
    if resources.one_machine:
        span = min(len(nodes), math.ceil(shape.processes / (resources.ranks_per_node or 1)))
        slots = range(min(count, max(1, per_machine // shape.processes)))
        return [[nodes[(slot * span + index) % len(nodes)] for index in range(span)] for slot in slots]
    if shape.processes <= per_machine:
        return [[nodes[slot % len(nodes)]] for slot in range(min(count, per_machine // shape.processes * len(nodes)))]
    span = min(len(nodes), math.ceil(shape.processes / per_machine))
    return [nodes[start : start + span] for start in range(0, len(nodes) - span + 1, span)][:count]


def _spread(processes: int, nodes: Sequence[str]) -> list[tuple[str, int]]:
    return list(zip(nodes[:processes], even_parts(processes, len(nodes)), strict=False))
