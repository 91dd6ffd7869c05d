"""NetCDF's classic formats: CDF-1, CDF-2 and CDF-5."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import netCDF4
import numpy as np

from hpcdl.data.readers import cf
from hpcdl.data.readers.base import Options, Reader, Variable, plain, plain_dtype
from hpcdl.data.readers.truncation import check_size
from hpcdl.errors import HpcdlError

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


class Netcdf3(Reader):
    """The reader of a classic NetCDF file."""

    kind = "NetCDF-3"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        # The library reads zeros past the end of a truncated file.
        with open(path, "rb") as file:
            check_size(path, _Header(file).end_of_data())
        self._file = netCDF4.Dataset(path, "r")
        self._file.set_auto_maskandscale(False)
        self._file.set_auto_chartostring(False)

    def close(self) -> None:
        self._file.close()

    def names(self) -> Iterable[str]:
        return list(self._file.variables)

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        item = self._file.variables.get(name) if name else self._file
        return None if item is None else {key: item.getncattr(key) for key in item.ncattrs()}

    def variable(self, name: str) -> Variable | None:
        if (stored := self._file.variables.get(name)) is None:
            return None
        if stored.dtype == "S1" and stored.ndim:
            return cf.joined_characters(stored.shape, stored, stored.dimensions)
        attributes, dtype = self.attributes(name) or {}, plain_dtype(stored.dtype)
        variable = Variable(
            stored.shape,
            dtype,
            lambda region: plain(np.asarray(stored[region or ...])),
            stored.dimensions,
            str(attributes.get("units", "")),
        )
        return cf.decoded(variable, attributes, cf.DEFAULT_FILLS.get(dtype.name))


class _Header:
    """Parses the header of a classic file, only to learn how long the file must be."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = file.read(4)[3]
        self._count_size, self._offset_size = (8 if version == 5 else 4), (4 if version == 1 else 8)

    def end_of_data(self) -> int:
        records = self._number()
        lengths = [self._number() for _ in self._named_items()]
        self._skip_attributes()
        end, in_records = 0, []
        for _ in self._named_items():
            shape = [lengths[self._number()] for _ in range(self._number())]
            self._skip_attributes()
            size = _TYPE_SIZES[self._number(4)] * math.prod(length or 1 for length in shape)
            self._number()
            begin = self._number(self._offset_size)
            if shape and shape[0] == 0:
                in_records.append((begin, size))
            else:
                end = max(end, begin + size)
        streaming = records == 256**self._count_size - 1
        if not in_records or not records or streaming:
            return end
        stride = in_records[0][1] if len(in_records) == 1 else sum(size + -size % 4 for _, size in in_records)
        return max(end, *(begin + (records - 1) * stride + size for begin, size in in_records))

    def _number(self, size: int = 0) -> int:
        size = size or self._count_size
        if len(data := self._file.read(size)) < size:
            raise HpcdlError("it is truncated inside its header")
        return int.from_bytes(data, "big")

    def _skip(self, size: int) -> None:
        self._file.seek(size + -size % 4, 1)

    def _named_items(self) -> Iterable[None]:
        self._number(4)
        for _ in range(self._number()):
            self._skip(self._number())
            yield None

    def _skip_attributes(self) -> None:
        for _ in self._named_items():
            self._skip(_TYPE_SIZES[self._number(4)] * self._number())
