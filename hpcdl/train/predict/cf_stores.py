"""NetCDF files and Zarr stores, as far as writing named arrays with dimensions and attributes goes."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hpcdl.store.atomic import sync
from hpcdl.train.predict.prediction_file import write_rows

_CHUNK_BYTES, _CHUNK_ROWS = 1 << 20, 4096


class CfStore(Protocol):
    def create(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> Any:
        """An array that takes slices. A `_FillValue` among the attributes marks missing values."""

    def write(self, array: Any, rows: np.ndarray, lead: tuple[int, ...], values: np.ndarray) -> None: ...

    def close(self, attributes: dict[str, str]) -> None: ...


class NetcdfStore:
    def __init__(self, path: Path) -> None:
        import netCDF4

        self._path, self._file = path, netCDF4.Dataset(path, "w", auto_complex=True)
        self._file.set_fill_off()

    def create(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> Any:
        for dim in (dim for dim in dims if dim not in self._file.dimensions):
            self._file.createDimension(dim, dims[dim])
        kind: Any = {"U": str, "b": "i1"}.get(dtype.kind, dtype.newbyteorder("="))
        if kind is str:
            self._file.set_fill_on()  # which strings of any length need
        variable = self._file.createVariable(name, kind, tuple(dims), fill_value=attributes.get("_FillValue"))
        self._file.set_fill_off()
        variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
        return variable

    def write(self, array: Any, rows: np.ndarray, lead: tuple[int, ...], values: np.ndarray) -> None:
        write_rows(array, rows, lead, values)

    def close(self, attributes: dict[str, str]) -> None:
        self._file.setncatts(attributes)
        self._file.close()
        sync(self._path)


class ZarrStore:
    """In version 2 of the format and with consolidated metadata, which the most programs read."""

    def __init__(self, path: Path) -> None:
        import zarr

        self._path, self._group = path, zarr.open_group(path, mode="w", zarr_format=2)

    def create(self, name: str, dims: Mapping[str, int], dtype: np.dtype, attributes: dict[str, Any]) -> Any:
        shape = tuple(dims.values())
        rest = [1 if dim == "lead" and "_FillValue" in attributes else dims[dim] for dim in list(dims)[1:]]
        rows = min(_CHUNK_ROWS, max(1, _CHUNK_BYTES // (dtype.itemsize * math.prod(rest))))
        own = {key: value for key, value in attributes.items() if key != "_FillValue"}
        return self._group.create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind == "U" else dtype,
            chunks=(min(rows, shape[0]), *rest) if shape else (),
            fill_value=attributes.get("_FillValue"),
            attributes=own | {"_ARRAY_DIMENSIONS": list(dims)},
            config={"write_empty_chunks": True},
        )

    def write(self, array: Any, rows: np.ndarray, lead: tuple[int, ...], values: np.ndarray) -> None:
        array.oindex[(rows, *lead)] = values

    def close(self, attributes: dict[str, str]) -> None:
        import zarr

        self._group.update_attributes(dict(attributes))
        zarr.consolidate_metadata(self._group.store)
        for path in (*self._path.rglob("*"), self._path):
            sync(path)
