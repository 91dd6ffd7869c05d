"""Cuts a job's nodes into groups that cross as few switches as possible.

The best cut is as hard to find as the best packing of bins. Small jobs are searched in full; large ones are packed
from the leaves up, and never come out worse than in the scheduler's order.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from hpcdl.errors import HpcdlError

Paths = Mapping[str, tuple[str, ...]]
"""For each node, its switches from the root down."""

_SEARCH_NODES = 12
_SEARCH_STATES = 300
_SEARCH_GROUPS = 64


def place(nodes: Sequence[str], paths: Paths, groups: int) -> list[list[str]]:
    """Cuts the nodes into groups whose sizes differ by at most one. In a group, nodes under one switch are adjacent."""
    if not 1 <= groups <= len(nodes):
        raise HpcdlError(f"{len(nodes)} nodes cannot be cut into {groups} groups")
    paths = {node: paths.get(node, ()) for node in nodes}
    by_switch = _sort_by_switch(nodes, paths)
    leaves = [list(under) for _, under in itertools.groupby(by_switch, paths.__getitem__)]
    small, large = divmod(len(nodes), groups)
    sizes = [small + 1] * large + [small] * (groups - large)

    cuts = [_cut(by_switch, sizes), _cut(nodes, sizes), _cut(nodes, sizes[::-1])]
    if len(leaves) > 1 and 1 < groups < len(nodes):
        few_states = math.prod(len(leaf) + 1 for leaf in leaves) <= _SEARCH_STATES and groups <= _SEARCH_GROUPS
        search = len(nodes) <= _SEARCH_NODES or few_states
        cuts.append(_search(leaves, paths, sizes) if search else _pack(by_switch, paths, sizes))
    best = min(cuts, key=lambda cut: switches_crossed(cut, paths))
    position = {node: index for index, node in enumerate(by_switch)}
    return sorted((sorted(group, key=position.__getitem__) for group in best), key=lambda group: position[group[0]])


def one_group_per_switch(nodes: Sequence[str], paths: Paths) -> list[list[str]]:
    by_switch: dict[tuple[str, ...], list[str]] = {}
    for node in nodes:
        by_switch.setdefault(paths.get(node, ()), []).append(node)
    return [by_switch[path] for path in sorted(by_switch)]


def switches_crossed(groups: Iterable[Iterable[str]], paths: Paths) -> int:
    """The switches above each group's nodes, summed over the groups."""
    return sum(len(_switches({paths[node] for node in group})) for group in groups)


def _switches(leaves: Iterable[tuple[str, ...]]) -> set[tuple[str, ...]]:
    return {path[:depth] for path in leaves for depth in range(1, len(path) + 1)}


def _sort_by_switch(nodes: Sequence[str], paths: Paths) -> list[str]:
    """Switches come in the order of their first nodes."""
    order: dict[tuple[str, ...], int] = {}
    keys = {
        path: [order.setdefault(path[: depth + 1], len(order)) for depth in range(len(path))]
        for path in dict.fromkeys(paths.values())
    }
    return sorted(nodes, key=lambda node: keys[paths[node]])


def _cut(nodes: Sequence[str], sizes: Sequence[int]) -> list[list[str]]:
    return [list(nodes[end - size : end]) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _pack(by_switch: list[str], paths: Paths, sizes: Sequence[int]) -> list[list[str]]:
    """Each switch makes as many whole groups as it can, and hands the rest of its nodes to the switch above."""
    small = min(sizes)
    unmade = {size: sizes.count(size) for size in (small, small + 1)}
    groups = []

    def left_over(nodes: list[str], depth: int) -> list[str]:
        pieces = []
        for name, under in itertools.groupby(nodes, lambda node: paths[node][depth : depth + 1]):
            piece = list(under)
            pieces.append(left_over(piece, depth + 1) if name else piece)
        pieces = sorted(filter(None, pieces), key=len)
        count = sum(map(len, pieces))
        while True:
            # A larger group can take in a node that would be left over.
            size = small + 1 if unmade[small + 1] and (count % small or not unmade[small]) else small
            if count < size or not unmade[size]:
                return [node for piece in pieces for node in piece]
            groups.append(_take(pieces, size))
            unmade[size] -= 1
            count -= size

    left_over(by_switch, 0)
    return groups


def _take(pieces: list[list[str]], size: int) -> list[str]:
    """Takes the largest pieces that fit, and breaks one only when none does. `pieces` stays sorted by length."""
    group: list[str] = []
    while missing := size - len(group):
        fitting = bisect.bisect_right(pieces, missing, key=len)
        piece = pieces.pop(fitting - 1)
        group += piece[-missing:]
        del piece[-missing:]
        if piece:
            bisect.insort(pieces, piece, key=len)
    return group


def _search(leaves: list[list[str]], paths: Paths, sizes: Sequence[int]) -> list[list[str]]:
    """The best cut, by exhaustive search. Nodes under one leaf switch are alike, so a group is a count for each."""

    @cache
    def cost(group: tuple[int, ...]) -> int:
        return len(_switches(paths[leaf[0]] for leaf, count in zip(leaves, group, strict=True) if count))

    @cache
    def best(free: tuple[int, ...], groups: int) -> tuple[int, tuple[tuple[int, ...], ...]]:
        if groups == 1:
            return cost(free), (free,)
        first = next(index for index, count in enumerate(free) if count)
        options = []
        for size in {sum(free) // groups, math.ceil(sum(free) / groups)}:
            for group in _ways_to_take(free, size):
                if group[first]:
                    rest_cost, rest = best(tuple(a - b for a, b in zip(free, group, strict=True)), groups - 1)
                    options.append((cost(group) + rest_cost, (group, *rest)))
        return min(options)

    unplaced = [iter(leaf) for leaf in leaves]
    return [
        [node for leaf, count in zip(unplaced, group, strict=True) for node in itertools.islice(leaf, count)]
        for group in best(tuple(map(len, leaves)), len(sizes))[1]
    ]


def _ways_to_take(free: tuple[int, ...], size: int) -> Iterator[tuple[int, ...]]:
    if not size:
        yield (0,) * len(free)
        return
    for count in range(max(0, size - sum(free[1:])), min(free[0], size) + 1):
        for rest in _ways_to_take(free[1:], size - count):
            yield (count, *rest)
