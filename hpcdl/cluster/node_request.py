"""What a job asks for on each of its nodes: the step's cores, GPUs and memory, or else the site's."""

import re
from dataclasses import dataclass

from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Node, Site

GPUS_PER_NODE = re.compile(
    r"(--gres[= ](?:\S*,)?gpu:(?:[^\s:,]+:)?|--gpus-per-node[= ](?:[^\s:,]+:)?|\bngpus=|^-gpu\b.*?\bnum=)(\d+)(?!\w)"
)
"""Finds, in an option of Slurm, PBS or LSF, the number of GPUs of each node (group 2) and what leads up to it."""


@dataclass(frozen=True)
class NodeRequest:
    """What a job asks for on each node. None leaves an amount to the scheduler."""

    exclusive: bool
    cores: int | None
    gpus: int | None
    memory: int | None
    """Bytes."""
    asked: Node
    """What the step itself asked for. That wins over the site's directives, and the rest yields to them."""


def stated_gpus(site: Site) -> int | None:
    """The GPUs that a job gets on each node, if the site file says so in its directives or in `node`."""
    return site.node.gpus if site.node.gpus is not None else _gpus_of_directives(site)


def _gpus_of_directives(site: Site) -> int | None:
    counts = [int(found[2]) for text in (site.select or "", *site.directives) for found in GPUS_PER_NODE.finditer(text)]
    return counts[-1] if counts else None


def node_request(site: Site, asked: Node | None = None, cores: int = 1, gpus: int | None = None) -> NodeRequest:
    """The request for a node. `cores` and `gpus` are the least that the step needs there, and None is all GPUs."""
    asked, node = asked or Node(), site.node
    _check(site, asked)
    directed = _gpus_of_directives(site)
    if site.gives_whole_nodes:
        return NodeRequest(True, node.cores, stated_gpus(site), None if node.memory else asked.memory, Node())
    if not (asked.gpus or asked.cores):
        wanted = stated_gpus(site) if gpus is None or site.exclusive or directed else gpus
        held = 0 if asked.gpus == 0 else wanted
        own_cores = node.cores if site.exclusive else node.cores or cores
        memory = asked.memory or (node.memory if site.exclusive or node.cores else None)
        return NodeRequest(site.exclusive, own_cores, held, memory, asked)
    # What the step leaves open is its share of the node, so that the rest stays usable for others.
    held = asked.gpus if asked.gpus is not None else directed or gpus or 0
    if asked.gpus and node.gpus:
        share = asked.gpus / node.gpus
    else:
        share = asked.cores / node.cores if asked.cores and node.cores else 0
    own_cores = asked.cores or max(cores, int((node.cores or 0) * share))
    return NodeRequest(False, own_cores, held, asked.memory or int((node.memory or 0) * share) or None, asked)


def _check(site: Site, asked: Node) -> None:
    for key in ("gpus", "cores", "memory"):
        wanted, limit = getattr(asked, key), getattr(site.node, key)
        if wanted and limit is not None and wanted > limit:
            wanted, limit = (f"{n / 1e9:g}GB" if key == "memory" else n for n in (wanted, limit))
            raise HpcdlError(f"{key} is {wanted} for each node, and a node of {site.name} has {limit}")
