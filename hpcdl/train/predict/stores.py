"""HDF5 and NetCDF files and Zarr stores, as far as writing named arrays goes.

One rank creates a file with all its metadata and coordinates, and closes it. The predictions go into arrays that
were only reserved. Writing them changes no metadata, so several ranks can do it at once, and a kill harms nothing.
"""

import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from hpcdl.store.atomic import sync

_CHUNK_BYTES, _CHUNK_ROWS = 1 << 20, 4096


class PredictionStore(Protocol):
    """A file or a folder of named arrays."""

    path: Path
    across_nodes: bool
    """Whether ranks on several nodes may write. On NFS, they would overwrite each other within a page of one file."""

    def put(self, name: str, dims: Mapping[str, int], values: np.ndarray, attributes: dict[str, Any]) -> None: ...

    def reserve(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> int:
        """Creates an array for `write`, and returns how many of its rows must be written together.

        A `_FillValue` attribute marks missing values.
        """

    def close(self, attributes: dict[str, str]) -> None: ...

    def write(self, name: str, start: int, lead: int | None, values: np.ndarray) -> list[Path]:
        """Writes rows of a reserved array from `start` on, and returns the new files, all synced.

        Any rank may call it after `close`. With a `lead`, the second axis of `values` has the leads from that one on;
        if there are several rows, it must have all leads.
        """


class Hdf5Store:
    """An HDF5 file whose reserved arrays are contiguous, and are written by their byte offsets."""

    across_nodes = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: Any = None
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype]] = {}

    @property
    def _file(self) -> Any:
        if self._opened is None:
            self._opened = self._create()
        return self._opened

    def _create(self) -> Any:
        return h5py.File(self.path, "w", locking=False)

    def put(self, name: str, dims: Mapping[str, int], values: np.ndarray, attributes: dict[str, Any]) -> None:
        self._file[name] = values.astype(object).astype(h5py.string_dtype()) if values.dtype.kind == "U" else values

    def reserve(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> int:
        _allocate(self._file.create_dataset(name, tuple(dims.values()), dtype), dtype)
        return 1

    def close(self, attributes: dict[str, str]) -> None:
        self._file.close()

    def write(self, name: str, start: int, lead: int | None, values: np.ndarray) -> list[Path]:
        if name not in self._places:
            with h5py.File(self.path, locking=False) as file:
                self._places[name] = file[name].id.get_offset(), file[name].shape, file[name].dtype
        offset, shape, dtype = self._places[name]
        before = start * math.prod(shape[1:]) + (lead or 0) * math.prod(shape[2:])
        with self.path.open("r+b") as file:
            file.seek(offset + before * dtype.itemsize)
            file.write(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        return []


class NetcdfStore(Hdf5Store):
    """A NetCDF-4 file, which is an HDF5 file with a dataset for each variable."""

    def __init__(self, path: Path) -> None:
        import netCDF4  # so that software without it fails before anything is predicted

        super().__init__(path)
        self._netcdf = netCDF4

    def _create(self) -> Any:
        return self._netcdf.Dataset(self.path, "w", auto_complex=True)

    def put(self, name: str, dims: Mapping[str, int], values: np.ndarray, attributes: dict[str, Any]) -> None:
        _fill(self._variable(name, dims, values.dtype, attributes), values)

    def reserve(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> int:
        _allocate(self._variable(name, dims, dtype, attributes), dtype)
        return 1

    def close(self, attributes: dict[str, str]) -> None:
        self._file.setncatts(attributes)
        self._file.close()

    def _variable(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> Any:
        for dim in (dim for dim in dims if dim not in self._file.dimensions):
            self._file.createDimension(dim, dims[dim])
        kind: Any = {"U": str, "b": "i1"}.get(dtype.kind, dtype.newbyteorder("="))
        # Strings of any length need filling. For numbers it would write the whole array in one step.
        (self._file.set_fill_on if kind is str else self._file.set_fill_off)()
        options = {"fill_value": attributes.get("_FillValue"), "contiguous": bool(dims) and all(dims.values())}
        variable = self._file.createVariable(name, kind, tuple(dims), **options)
        variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
        return variable


class ZarrStore:
    """A Zarr store in version 2 of the format and with consolidated metadata, which the most programs read."""

    across_nodes = True

    def __init__(self, path: Path) -> None:
        import zarr

        self.path, self._zarr = path, zarr
        self._arrays: dict[str, Any] = {}

    def put(self, name: str, dims: Mapping[str, int], values: np.ndarray, attributes: dict[str, Any]) -> None:
        _fill(self._create(name, dims, values.dtype, attributes, tuple(dims.values())[1:]), values)

    def reserve(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> int:
        rest = tuple(1 if dim == "lead" else length for dim, length in dims.items())[1:]
        return int(self._create(name, dims, dtype, attributes, rest).chunks[0])

    def close(self, attributes: dict[str, str]) -> None:
        group = self._zarr.open_group(self.path, mode="a", zarr_format=2)
        group.update_attributes(dict(attributes))
        self._zarr.consolidate_metadata(group.store)

    def write(self, name: str, start: int, lead: int | None, values: np.ndarray) -> list[Path]:
        if name not in self._arrays:
            with self._zarr.config.set({"array.write_empty_chunks": True}):
                self._arrays[name] = self._zarr.open_array(self.path / name, mode="r+", zarr_format=2)
        array = self._arrays[name]
        region = [slice(first, first + count) for first, count in zip((start, lead), values.shape) if first is not None]  # noqa: B905
        numbers = [range(at.start // size, -(-at.stop // size)) for at, size in zip(region, array.chunks, strict=False)]
        keys = itertools.product(*numbers, *[[0]] * (array.ndim - len(region)))
        chunks = [self.path / name / ".".join(map(str, key)) for key in keys]
        for chunk in chunks:
            chunk.unlink(missing_ok=True)  # Zarr would read one that a kill has cut short
        array[tuple(region)] = values.reshape(*values.shape[: len(region)], *array.shape[len(region) :])
        for chunk in chunks:
            sync(chunk)
        return chunks

    def _create(
        self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any], rest: tuple[int, ...]
    ) -> Any:
        """Creates an array. `rest` is the shape of a chunk after its first axis."""
        shape, own = tuple(dims.values()), {key: value for key, value in attributes.items() if key != "_FillValue"}
        rows = min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, dtype.itemsize * math.prod(rest)), *shape[:1])
        return self._zarr.open_group(self.path, mode="a", zarr_format=2).create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind == "U" else dtype,
            chunks=tuple(max(1, length) for length in (rows, *rest)) if shape else (),
            fill_value=attributes.get("_FillValue"),
            attributes=own | {"_ARRAY_DIMENSIONS": list(dims)},
            config={"write_empty_chunks": True},
        )


def store_in(folder: Path, kind: str) -> PredictionStore:
    """The store for a `format` of `predict`."""
    if kind == "zarr":
        return ZarrStore(folder / "predictions.zarr")
    return NetcdfStore(folder / "predictions.nc") if kind == "netcdf" else Hdf5Store(folder / "predictions.h5")


def _allocate(array: Any, dtype: np.dtype) -> None:
    """Writes a contiguous dataset's last value, since HDF5 only gives it a place in the file with the first write."""
    if all(array.shape):
        array[tuple(length - 1 for length in array.shape)] = np.zeros((), dtype)


def _fill(array: Any, values: np.ndarray) -> None:
    if values.ndim:
        array[:] = values.astype(object) if values.dtype.kind == "U" else values
    else:
        array[...] = values.item()
