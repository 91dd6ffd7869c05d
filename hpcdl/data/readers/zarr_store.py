"""Zarr 2 and 3, in a folder or a zip archive. A store that is a single array calls it `data`."""

import base64
import math
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from hpcdl.data.readers import cf
from hpcdl.data.readers.base import Options, Reader, Variable, member_of, members
from hpcdl.errors import HpcdlError

_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")


class Zarr(Reader):
    """The reader of a Zarr store."""

    kind = "Zarr"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._options = options
        self._store = LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")
        self._root = zarr.open(self._store, mode="r")

    def close(self) -> None:
        self._store.close()

    def _nodes(self) -> list[tuple[str, Any]]:
        if isinstance(self._root, zarr.Array):
            return [("data", self._root)]
        return sorted(self._root.members(max_depth=None), key=lambda member: member[0])

    def _node(self, name: str) -> Any:
        if isinstance(self._root, zarr.Array):
            return self._root if name in ("", "data") else None
        return self._root.get(name) if name else self._root

    def names(self) -> Iterable[str]:
        arrays = [(name, node) for name, node in self._nodes() if isinstance(node, zarr.Array)]
        return [name + member for name, array in arrays for member in members(array.dtype)]

    def groups(self) -> Iterable[str]:
        return [name for name, node in self._nodes() if isinstance(node, zarr.Group)]

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        return None if (node := self._node(name)) is None else dict(node.attrs)

    def variable(self, name: str) -> Variable | None:
        return self._variable(name, is_coordinate=False)

    def coordinate(self, name: str) -> Variable | None:
        """A variable in which the fill value is not missing, since a coordinate of 0 is a point like any other."""
        return self._variable(name, is_coordinate=True)

    def _variable(self, name: str, *, is_coordinate: bool) -> Variable | None:
        path = name
        while path and (array := self._node(path)) is None:
            path = path.rpartition("/")[0]
        if not path or not isinstance(array, zarr.Array):
            return None
        if not (variable := member_of(array.shape, array.dtype, array.__getitem__, name.removeprefix(path))):
            return None
        attributes: dict[str, Any] = dict(array.attrs)
        dims = attributes.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None) or ()
        units = variable.units or str(attributes.get("units", ""))
        variable = replace(variable, dims=tuple(dim or "" for dim in dims), units=units)
        variable = replace(variable, chunks=array.chunks if variable.shape == array.shape else ())
        fill = _missing_marker(array, attributes) if dims and not is_coordinate else None
        absent_is_missing = array.fill_value != array.fill_value or (fill is not None and fill == array.fill_value)
        if not (self._options.sparse or absent_is_missing or is_coordinate):
            self._check_chunks(path, array)
        # Named dimensions mark a store that follows NetCDF's conventions.
        return cf.decoded(variable, attributes | ({} if fill is None else {"_FillValue": fill})) if dims else variable

    def _check_chunks(self, name: str, array: Any) -> None:
        """Raises if chunks are absent. Zarr would read one that a cut copy has lost like one that only held zeros."""
        if name in self._options.notes:
            return
        if self.path.is_dir():
            files = [file for _, _, files in os.walk(self.path / array.path, followlinks=True) for file in files]
        else:
            with zipfile.ZipFile(self.content_path) as archive:
                inside = {entry for entry in archive.namelist() if entry.startswith(f"{array.path}/".lstrip("/"))}
            files = [entry.rpartition("/")[2] for entry in inside]
        present = sum(bool(_CHUNK_NAME.fullmatch(file)) for file in files)
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        if present < (expected := math.prod(-(-size // chunk) for size, chunk in sizes)):
            raise HpcdlError(
                f"{expected - present:,} of its {expected:,} chunks are absent; if they were left out for holding "
                f"only {array.fill_value}, and not lost, say 'sparse: true'"
            )
        self._options.notes[name] = "complete"


def _missing_marker(array: Any, attributes: Mapping[str, Any]) -> Any:
    """The value that marks missing ones.

    xarray keeps it as the array's fill value in Zarr 2, and as an attribute, with floats in base64, in Zarr 3.
    """
    fill = attributes.get("_FillValue", array.fill_value if "_ARRAY_DIMENSIONS" in attributes else None)
    if isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):
        return np.float64(struct.unpack("<d", base64.b64decode(fill))[0])
    return fill
