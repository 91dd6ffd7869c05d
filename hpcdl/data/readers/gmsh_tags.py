"""Gmsh pairs values with nodes and elements by their tags. meshio ignores those, and takes the values as they come."""

import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError


def pair_by_tags(path: Path, mesh: Any) -> dict[str, str]:
    """Reorders the mesh's data. It removes the variables that cannot be paired, and returns the reason for each."""
    content, refused = path.read_bytes(), {}
    version, binary, size = next(_sections(content, b"MeshFormat")).split()[:3]
    is_text, cuts = binary == b"0", np.cumsum([len(block) for block in mesh.cells])[:-1]
    for kind, group in ((b"Node", "point_data"), (b"Element", "cell_data")):
        arrays, found = getattr(mesh, group), dict[str, list[Iterator[bytes]]]()
        for section in _sections(content, kind + b"Data"):
            lines = iter(section.splitlines())
            names, _, _ = ([*islice(lines, int(next(lines)))] for _ in range(3))
            found.setdefault(names[0].decode().strip().replace('"', ""), []).append(lines)
        if not found:
            continue
        listed = next(_sections(content, kind + b"s"))
        if is_text:
            tags = _text_tags(listed, version, has_own_lines=kind == b"Node" and version != b"4.0")
        elif version in (b"4", b"4.1"):
            tags = _binary_tags(listed, int(size), None if kind == b"Node" else mesh.cells)
        else:
            tags = None
        for name, (lines, *others) in found.items():
            if others:
                del arrays[name]
                refused[f"{group}/{name}"] = f"it has {1 + len(others)} steps or parts, and meshio reads only the last"
            elif tags is not None:
                # In a binary file, meshio accepts only values whose tags count from 1.
                own = np.array(_firsts(lines)) if is_text else np.arange(1, len(tags) + 1)
                if not np.array_equal(np.sort(own), np.sort(tags)):
                    raise HpcdlError(f"it is damaged: the tags of '{name}' are not those of its {kind.decode()}s")
                order = np.argsort(own)[np.argsort(np.argsort(tags))]
                values = arrays[name]
                arrays[name] = values[order] if kind == b"Node" else np.split(np.concatenate(values)[order], cuts)
    return refused


def _sections(content: bytes, name: bytes) -> Iterator[bytes]:
    return (found[1] for found in re.finditer(rb"(?s)\$%b[ \r]*\n(.*?)\$End%b" % (name, name), content))


def _firsts(lines: Iterator[bytes]) -> list[int]:
    return [int(line.split(None, 1)[0]) for line in lines if line.strip()]


def _text_tags(section: bytes, version: bytes, *, has_own_lines: bool) -> np.ndarray:
    """The tags in a section of text. With `has_own_lines`, a block has a line for each tag, then for each position."""
    lines = filter(bytes.strip, section.splitlines()[1:])
    if version.startswith(b"2"):
        return np.array(_firsts(lines))
    tags = []
    for header in lines:
        count = int(header.split()[3])
        tags += _firsts(iter([*islice(lines, count * (1 + has_own_lines))][:count]))
    return np.array(tags)


def _binary_tags(section: bytes, size: int, cells: list[Any] | None) -> np.ndarray:
    """The tags in a binary section of version 4.1: of its nodes, or else of these blocks of elements."""
    code = "Q" if size == 8 else "I"
    tags, at = [], 4 * size
    for block in range(struct.unpack_from(code, section)[0]):
        count, at = struct.unpack_from(code, section, at + 12)[0], at + 12 + size
        width = 1 if cells is None else 1 + cells[block].data.shape[1]
        tags.append(np.frombuffer(section, code, count * width, at)[::width])
        at += count * (width * size + (24 if cells is None else 0))
    return np.concatenate(tags).astype(np.int64)
