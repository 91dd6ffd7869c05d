"""Which switches lie above each node."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcdl.cluster.commands import Invocation, run
from hpcdl.cluster.nodelists import expand
from hpcdl.errors import HpcdlError
from hpcdl.spec.document import read_document
from hpcdl.spec.site import Site

_log = logging.getLogger(__name__)

_Paths = dict[str, tuple[str, ...]]


def switch_paths(site: Site, nodes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The switches above each node, from the root down. They are empty where unknown, or if the source fails."""
    source = site.topology.source
    if source == "none" or len(nodes) < 2:
        return dict.fromkeys(nodes, ())
    try:
        known = _SOURCES[source](site, nodes)
    except (HpcdlError, OSError, ValueError) as error:
        _log.warning("site %s: topology from %s failed, so the network counts as flat: %s", site.name, source, error)
        return dict.fromkeys(nodes, ())
    paths = {node: known.get(node) or known.get(node.partition(".")[0], ()) for node in nodes}
    unplaced = [node for node, path in paths.items() if not path]
    # Slurm without a topology plugin lists nothing, and that is no fault.
    if unplaced and (known or source != "slurm"):
        _log.warning("site %s: the topology lacks %d nodes, such as %s", site.name, len(unplaced), unplaced[0])
    return paths


def parse_topology(text: str) -> _Paths:
    """Parses Slurm's `SwitchName=…` lines, or lines of a node list followed by its switches from the root down."""
    paths: _Paths = {}
    parents: dict[str, str] = {}
    leaves: dict[str, str] = {}
    for number, line in enumerate(text.replace("\\\n", " ").splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        if "=" not in words[0]:
            if len(words) < 2:
                raise ValueError(f"line {number}: expected nodes and then their switches, not '{line}'")
            paths |= dict.fromkeys(expand(words[0]), tuple(words[1:]))
            continue
        fields = {key.lower(): value for key, _, value in (word.partition("=") for word in words) if value != "(null)"}
        switch = fields.get("switchname") or fields.get("blockname") or fields.get("ringname")
        if switch and "switches" in fields:
            for child in expand(fields["switches"]):
                parents.setdefault(child, switch)
        elif switch:
            for node in expand(fields.get("nodes", "")):
                leaves.setdefault(node, switch)
    above = {leaf: _path_to(leaf, parents) for leaf in set(leaves.values())}
    return paths | {node: above[leaf] for node, leaf in leaves.items()}


def _path_to(leaf: str, parents: dict[str, str]) -> tuple[str, ...]:
    path = [leaf]
    while parent := parents.get(path[0]):
        if parent in path:
            raise ValueError(f"the switch {parent} lies under itself")
        path.insert(0, parent)
    return tuple(path)


def _from_output(site: Site, command: Invocation) -> _Paths:
    answer = run(command, site.command_timeout)
    if answer.code:
        raise answer.failure()
    return parse_topology(answer.out)


def _from_slurm(site: Site, nodes: Sequence[str]) -> _Paths:
    return _from_output(site, Invocation(["scontrol", "show", "topology"]))


def _from_command(site: Site, nodes: Sequence[str]) -> _Paths:
    return _from_output(site, Invocation(["bash", "-c", site.topology.command or ""], stdin="\n".join(nodes) + "\n"))


def _from_file(site: Site, nodes: Sequence[str]) -> _Paths:
    file = Path(site.topology.file or "")
    return parse_topology(_yaml_as_lines(file) if file.suffix in (".yaml", ".yml") else file.read_text())


def _yaml_as_lines(file: Path) -> str:
    """The default topology of Slurm's topology.yaml, in the form of topology.conf."""
    try:
        topologies = read_document(file).data
        chosen = next((one for one in topologies if one.get("cluster_default")), topologies[0])
        units = [
            (unit[kind], unit)
            for plugin, key, kind in (
                ("tree", "switches", "switch"),
                ("block", "blocks", "block"),
                ("ring", "rings", "ring"),
            )
            for unit in chosen.get(plugin, {}).get(key, ())
        ]
        return "\n".join(
            f"SwitchName={name} "
            + (f"Switches={unit['children']}" if "children" in unit else f"Nodes={unit.get('nodes', '(null)')}")
            for name, unit in units
        )
    except (AttributeError, LookupError, TypeError):
        raise ValueError(f"{file} is not a list of topologies, as Slurm's topology.yaml is") from None


def _from_groups(site: Site, nodes: Sequence[str]) -> _Paths:
    groups = site.topology.groups or {}
    return {node: (switch,) for switch, lists in groups.items() for node in expand(",".join(lists))}


def _from_host_names(site: Site, nodes: Sequence[str]) -> _Paths:
    topology, paths = site.topology, {}
    for node in nodes:
        if match := re.search(topology.pattern or "", node):
            *upper, last = match.groups(default="")
            if topology.per_switch:
                last = str((int(last) - topology.first) // topology.per_switch)
            paths[node] = (*upper, last)
    return paths


_SOURCES: dict[str, Callable[[Site, Sequence[str]], _Paths]] = {
    "slurm": _from_slurm,
    "hostname": _from_host_names,
    "file": _from_file,
    "command": _from_command,
    "groups": _from_groups,
}
