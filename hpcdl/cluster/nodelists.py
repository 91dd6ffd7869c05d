"""Node lists as schedulers write them: `n[1-4,7]`."""

import re


def expand(nodelist: str) -> list[str]:
    """The nodes of a list, each once, in the order written. Raises ValueError."""
    if "[" not in nodelist:
        return list(dict.fromkeys(filter(None, map(str.strip, nodelist.split(",")))))
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    parts = re.findall(r"(?:\[[^\]]*\]|[^,])+", nodelist.strip())
    try:
        return list(dict.fromkeys(node for part in parts for node in NodeSet(part, resolver=RESOLVER_NOGROUP)))
    except NodeSetException as error:
        raise ValueError(f"'{nodelist}' is not a list of nodes: {error}") from None
