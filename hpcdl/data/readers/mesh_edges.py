"""The edges of a mesh's cells, as a graph network takes them."""

from collections.abc import Mapping

import numpy as np

from hpcdl.data.readers.base import Unsupported

# Pairs of corners, in the order in which VTK and meshio number the points in the middle of the edges.
_EDGES = {
    "vertex": "",
    "line": "01",
    "triangle": "01 12 20",
    "quad": "01 12 23 30",
    "pixel": "01 13 32 20",
    "tetra": "01 12 20 03 13 23",
    "pyramid": "01 12 23 30 04 14 24 34",
    "wedge": "01 12 20 34 45 53 03 14 25",
    "hexahedron": "01 12 23 30 45 56 67 74 04 15 26 37",
}
_QUADRATIC = {"line3", "triangle6", "quad8", "quad9", "tetra10", "pyramid13", "wedge15", "hexahedron20", "hexahedron27"}


def edges_of(cells: Mapping[str, np.ndarray], points: int) -> np.ndarray:
    """Sorted pairs of point numbers. Each edge is there once in each direction."""
    codes = [np.empty(0, np.int64)]
    for kind, rows in cells.items():
        for one, other in _pairs(kind, rows.shape[1]):
            first, second = rows[:, one].astype(np.int64), rows[:, other].astype(np.int64)
            codes.append((np.minimum(first, second) * points + np.maximum(first, second))[first != second])
    low, high = np.divmod(np.unique(np.concatenate(codes)), points)
    return np.stack(np.divmod(np.sort(np.concatenate([low * points + high, high * points + low])), points), axis=1)


def _pairs(kind: str, size: int) -> list[tuple[int, int]]:
    if kind.startswith("polygon"):
        return [(corner, (corner + 1) % size) for corner in range(size)]
    if kind not in _EDGES and kind not in _QUADRATIC:
        raise Unsupported(f"the edges of cells of the type {kind} are not known")
    pairs = [(int(pair[0]), int(pair[1])) for pair in _EDGES[kind.rstrip("0123456789")].split()]
    if kind in _EDGES:
        return pairs
    corners = 1 + max(map(max, pairs))
    return [(corner, middle) for middle, pair in enumerate(pairs, corners) for corner in pair]
