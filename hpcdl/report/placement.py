"""Which nodes and switches the groups of a training had, and where its model was cut."""

from collections import Counter, defaultdict
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.markup import colour, figure, legend, note, stacked_bar, table, tag
from hpcdl.report.wording import count, number, shortened, with_prefix

_MOST_SWITCHES, _MOST_CELLS, _NAMED_NODES, _NAMED_GROUPS = 600, 2000, 64, 8


def groups_on_switches(layout: dict[str, Any]) -> Element | None:
    groups, paths = layout.get("groups"), layout.get("switches") or {}
    if not groups:
        return None
    under: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for group, nodes in enumerate(groups):
        for node in nodes:
            under[" / ".join(paths.get(node) or ())][group].append(node)
    is_small = sum(map(len, groups)) <= _NAMED_NODES
    helpers = {role: set(layout.get(f"{role}s") or ()) for role in ("server", "relay")}
    boxes, room = [], _MOST_CELLS
    for switch, members in sorted(under.items())[:_MOST_SWITCHES]:
        if room > 0:
            boxes.append(_with_nodes(switch, members, helpers) if is_small else _as_bar(switch, members))
            room -= len(members)
    return figure(
        "Groups on the switches",
        tag("p", _summary(layout, under)),
        tag("div.switches" if is_small else "div.switches.many", boxes),
        legend((colour(group), f"group {group}") for group in range(len(groups)))
        if len(groups) <= _NAMED_GROUPS
        else note("Colours repeat. Point at a part to see its switch and group."),
        note(f"The first {count(len(boxes), 'switch', 'switches')} are drawn.") if len(boxes) < len(under) else None,
        wide=True,
    )


def pipeline_stages(layout: dict[str, Any]) -> Element | None:
    if not layout.get("stages"):
        return None
    rows = (
        [str(place), number(stage["layers"]), with_prefix(stage["weight_bytes"], "B"), first]
        for place, (first, stage) in enumerate(
            zip(["the inputs", *layout["partitions"]], layout["stages"], strict=True)
        )
    )
    return figure("Pipeline stages", table(["stage", "layers", "weights", "begins at"], rows), wide=True)


def _summary(layout: dict[str, Any], under: dict[str, dict[int, list[str]]]) -> str:
    groups = layout["groups"]
    nodes = len({node for group in groups for node in group})
    helpers = [count(len(layout[f"{role}s"]), role) for role in ("server", "relay") if layout.get(f"{role}s")]
    text = f"{count(len(groups), 'group')} on {count(nodes, 'node')}{', with ' * bool(helpers)}{' and '.join(helpers)}"
    if "" in under:
        return f"{text}. The site does not say which switch {'each node' if len(under) > 1 else 'a node'} is under."
    spanning = sum(switches > 1 for switches in Counter(group for on in under.values() for group in on).values())
    verdict = count(spanning, "group spans", "groups span") if spanning else "No group spans"
    return f"{text}, under {count(len(under), 'switch', 'switches')}. {verdict} several switches."


def _with_nodes(switch: str, members: dict[int, list[str]], helpers: dict[str, set[str]]) -> Element:
    cells = (
        tag(
            f"span.node.{colour(group)}",
            node,
            (tag("small", role) for role, hosts in helpers.items() if node in hosts),
            title=f"group {group}",
        )
        for group, nodes in members.items()
        for node in nodes
    )
    return tag("div.switch", tag("b", switch) if switch else None, cells)


def _as_bar(switch: str, members: dict[int, list[str]]) -> Element:
    where = f" under {shortened(switch, 60)}" * bool(switch)
    drawn = list(members.items())[:_MOST_CELLS]
    return stacked_bar(
        [(colour(group), f"group {group}: {count(len(on), 'node')}{where}", len(on)) for group, on in drawn]
    )
