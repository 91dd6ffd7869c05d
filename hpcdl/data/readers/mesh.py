"""Meshes, through meshio: `points`, `point_data/NAME`, `cells/TYPE`, `cell_data/NAME`, `field_data/NAME` and `edges`.

A mesh is one sample, and is read whole. A series in XDMF is read step by step.
"""

import io
import mmap
import os
import re
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from hpcdl.data.readers.base import Options, Reader, Region, Unsupported, Variable, in_memory, needs_extra, plain
from hpcdl.data.readers.gmsh_tags import pair_by_tags
from hpcdl.data.readers.mesh_edges import edges_of
from hpcdl.data.readers.truncation import check_last_number, tail_of
from hpcdl.errors import HpcdlError

with needs_extra("a mesh", "mesh"):
    import meshio

_DIMS = {"points": "point", "point_data": "point", "cells": "cell", "cell_data": "cell", "edges": "edge"}


class MeshFile(Reader):
    """A single mesh, which meshio has read whole."""

    ragged_dims = ("point", "cell", "edge")

    def __init__(self, path: Path, options: Options, kind: str, mesh: Any) -> None:
        super().__init__(path, options)
        self.kind = f"mesh in {kind}"
        self._refused = pair_by_tags(path, mesh) if kind == "Gmsh" else {}
        # Polygons of one size make one type.
        self._types = [
            block.type + (str(block.data.shape[1]) if block.type == "polygon" else "") for block in mesh.cells
        ]
        self._cells = self._by_type([block.data for block in mesh.cells])
        self._arrays = {"points": mesh.points, **self._data(mesh.point_data, mesh.cell_data)}
        self._arrays |= {f"field_data/{name}": values for name, values in mesh.field_data.items()}
        for kind, cells in self._cells.items():
            if (wrong := np.flatnonzero(((cells < 0) | (cells >= len(mesh.points))).any(axis=1))).size:
                raise HpcdlError(
                    f"it is damaged: {kind} {wrong[0]:,} has a point beyond its {len(mesh.points):,} points"
                )
            self._arrays[f"cells/{kind}"] = cells

    def _by_type(self, blocks: list[Any]) -> dict[str, np.ndarray]:
        gathered: dict[str, list[Any]] = {kind: [] for kind in self._types if not kind.startswith("polyhedron")}
        for kind, block in zip(self._types, blocks, strict=True):
            gathered.get(kind, []).append(block)
        return {kind: np.concatenate(some) for kind, some in gathered.items()}

    def _data(self, of_points: dict[str, Any], of_cells: dict[str, list[Any]]) -> dict[str, np.ndarray]:
        """The data of points and cells by name.

        With several types of cells, `cell_data/NAME/TYPE` is that of one type.
        """
        arrays = {f"point_data/{name}": values for name, values in of_points.items()}
        for name, blocks in of_cells.items():
            arrays[f"cell_data/{name}"] = np.concatenate(blocks)
            if len(self._cells) > 1:
                arrays |= {f"cell_data/{name}/{kind}": values for kind, values in self._by_type(blocks).items()}
        return arrays

    @cached_property
    def _edges(self) -> np.ndarray:
        if len(self._cells) < len(set(self._types)):
            raise Unsupported("the edges of polyhedra are not known")
        return edges_of(self._cells, len(self._arrays["points"]))

    def names(self) -> Iterable[str]:
        return ["points", *["edges"] * bool(self._types), *list(self._arrays)[1:], *self._refused]

    def indexed_by(self, name: str) -> str:
        return "points" if name == "edges" or name.startswith("cells/") else ""

    def variable(self, name: str) -> Variable | None:
        if name in self._refused:
            raise Unsupported(self._refused[name])
        if (values := self._edges if name == "edges" else self._arrays.get(name)) is None:
            return None
        variable = in_memory(values)
        return replace(variable, dims=(_DIMS.get(name.partition("/")[0], ""), *[""] * (len(variable.shape) - 1)))


class MeshSeries(MeshFile):
    """A series in XDMF: one mesh, whose data of points and cells has a first axis of time."""

    def __init__(self, path: Path, options: Options) -> None:
        self._series = series = meshio.xdmf.TimeSeriesReader(path)
        super().__init__(path, options, "XDMF, with a series", meshio.Mesh(*series.read_points_cells()))
        self._times = np.array([float(grid.find("Time").get("Value")) for grid in series.collection])
        self._step = lru_cache(1)(lambda step: self._data(*series.read_data(step)[1:]))

    def close(self) -> None:
        self._series.__exit__()

    def names(self) -> Iterable[str]:
        return [*super().names(), "time", *self._step(0)]

    def variable(self, name: str) -> Variable | None:
        if name == "time":
            return replace(in_memory(self._times), dims=("time",))
        if (first := self._step(0).get(name)) is None:
            return super().variable(name)

        def one(step: int) -> np.ndarray:
            if (values := self._step(step).get(name)) is None or values.shape != first.shape:
                raise HpcdlError(f"step {step} lacks it, or has it in another shape than the first")
            return plain(values)

        def read(region: Region) -> np.ndarray:
            return np.stack([one(step)[region[1:]] for step in range(len(self._times))[region[0]]])

        dims = ("time", _DIMS[name.partition("/")[0]], *[""] * (first.ndim - 1))
        return Variable((len(self._times), *first.shape), plain(first).dtype, read, dims)


def _read(path: Path, options: Options, kind: str, read: Callable[[str], Any]) -> MeshFile:
    """Reads a mesh with meshio. It raises where meshio only prints that it leaves cells or arrays out."""
    try:
        with redirect_stderr(io.StringIO()) as printed, np.errstate(over="ignore"):
            mesh = read(str(path))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        cause = f": {' '.join(str(error).split())}" * bool(str(error))
        raise HpcdlError(f"it is truncated or damaged, or {kind} of a kind that meshio does not read{cause}") from None
    if re.search("cannot handle|Skipping|not closed", warning := " ".join(printed.getvalue().split())):
        raise HpcdlError(f"it is truncated or damaged, or meshio reads only a part of it: {warning}")
    if not len(mesh.points):
        raise HpcdlError(f"it is {kind}, and meshio finds no points in it")
    return MeshFile(path, options, kind, mesh)


def _search(path: Path, pattern: bytes) -> list[Any]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return re.findall(pattern, content)


def open_vtk(path: Path, options: Options) -> Reader:
    if _search(path, rb"(?i)\A.*\n.*\n\s*ASCII"):
        check_last_number(path)
    return _read(path, options, "legacy VTK", meshio.vtk.read)


def open_vtu(path: Path, options: Options) -> Reader:
    if len(_search(path, rb"<Piece\s")) > 1:
        raise HpcdlError("it has several pieces, and meshio would give the cells of only one; merge them first")
    if not tail_of(path).rstrip().endswith(b"</VTKFile>"):
        raise HpcdlError("it is truncated: it does not end with </VTKFile>")
    return _read(path, options, "VTK XML", meshio.vtu.read)


def open_gmsh(path: Path, options: Options) -> Reader:
    if not re.search(rb"\$End\w+\s*\Z", tail_of(path, 256)):
        raise HpcdlError("it is truncated: its last section has no end")
    return _read(path, options, "Gmsh", meshio.gmsh.read)


def open_ply(path: Path, options: Options) -> Reader:
    if not (headers := _search(path, rb"(?s)\A.*?\nend_header\s")):  # meshio would never stop looking for it
        raise HpcdlError("it is truncated inside its header")
    if b"format ascii" in headers[0]:
        check_last_number(path)

    def read(name: str) -> Any:
        mesh = meshio.ply.read(name)
        for element, found in ((b"vertex", len(mesh.points)), (b"face", sum(map(len, mesh.cells)))):
            if (count := re.search(rb"element %b (\d+)" % element, headers[0])) and int(count[1]) != found:
                raise ValueError(f"it has {found:,} of its {int(count[1]):,} '{element.decode()}' elements")
        return mesh

    return _read(path, options, "PLY", read)


def open_stl(path: Path, options: Options) -> Reader:
    if b"endsolid" not in tail_of(path, 1024):
        raise HpcdlError("it is truncated: it does not end with 'endsolid'")
    return open_binary_stl(path, options)


def open_binary_stl(path: Path, options: Options) -> Reader:
    return _read(path, options, "STL", meshio.stl.read)


def open_xdmf(path: Path, options: Options) -> Reader:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise HpcdlError(f"it is truncated or damaged: {error}") from None
    items = [(item.get("Format"), (item.text or "").strip()) for item in root.iter("DataItem")]
    if any(form == "Binary" for form, _ in items):
        raise HpcdlError("its data is in raw binary files, which meshio looks for in the wrong folder; use HDF5 or XML")
    linked = {path.resolve().parent / text.partition(":")[0] for form, text in items if form == "HDF"}
    if absent := sorted(each for each in linked if not each.is_file()):
        raise HpcdlError(f"its data is in {absent[0].name}, which is absent")
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    if root.find(".//Grid[@CollectionType='Temporal']") is None:
        reader = _read(path, options, "XDMF", meshio.xdmf.read)
    elif any(
        len({"".join(each.itertext()).strip() for each in root.iter(tag)}) > 1 for tag in ("Geometry", "Topology")
    ):
        raise HpcdlError("its steps have meshes of their own, and meshio would give the first for all")
    else:
        reader = MeshSeries(path, options)
    reader.linked |= linked
    return reader
