"""HDF5, and the two layouts on top of it: NetCDF-4 and Gadget snapshots."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcdl.data import buffers
from hpcdl.data.hdf5_filters import load_filters
from hpcdl.data.readers import cf, gadget
from hpcdl.data.readers.base import (
    Options,
    Ragged,
    Reader,
    Region,
    Unsupported,
    Variable,
    as_text,
    member_of,
    members,
    plain_dtype,
    region_shape,
)
from hpcdl.data.readers.hdf5_chunks import as_chunked
from hpcdl.errors import HpcdlError

_NETCDF_MARKS = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_RENAMED = "_nc4_non_coord_"
_FIRST_PLUGIN = 256
_VALUES_WORTH_RECYCLING = 1 << 18


def _open(path: Path) -> h5py.File:
    # Also reaches the files behind virtual datasets and external links.
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    return h5py.File(path, "r", locking=False, rdcc_nbytes=32 << 20, rdcc_nslots=4001)


class Hdf5(Reader):
    """The reader of an HDF5 file, which tells NetCDF-4, Gadget and MATLAB by their marks."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._file, self._sparse = _open(path.resolve()), options.sparse
        if self._file.userblock_size:
            with open(path, "rb") as file:
                self.reverses_axes = file.read(6) == b"MATLAB"
        header = self._file.get("Header")
        self._header = header.attrs if header is not None and "NumPart_ThisFile" in header.attrs else None
        if self._header is not None:
            self.parts_expected = int(np.ravel(self._header.get("NumFilesPerSnapshot", 0))[0])

    @property
    def kind(self) -> str:  # type: ignore[override]
        if self.reverses_axes:
            return "MATLAB 7.3, which stores arrays with their axes reversed"
        return "Gadget HDF5" if self._header is not None else "NetCDF-4" if self._is_netcdf else "HDF5"

    @cached_property
    def _is_netcdf(self) -> bool:
        items = itertools.chain([self._file], (self._file.get(name) for name in itertools.islice(self._file, 32)))
        return any(item is not None and not _NETCDF_MARKS.isdisjoint(item.attrs) for item in items)

    def close(self) -> None:
        self._file.close()

    def _walk(self, group: h5py.Group, prefix: str, above: tuple[h5py.Group, ...]) -> Iterable[tuple[str, Any]]:
        for name in group:
            if (item := group.get(name)) is not None and item not in above:
                yield prefix + name.removeprefix(_RENAMED), item
                if isinstance(item, h5py.Group):
                    yield from self._walk(item, f"{prefix}{name}/", (*above, group, item))

    def names(self) -> Iterable[str]:
        for name, item in self._walk(self._file, "", ()):
            if isinstance(item, h5py.Dataset) and not _is_bare_dimension(item):
                yield from (name + member for member in members(item.dtype))
            elif isinstance(item, h5py.Group) and "Masses" not in item and self._masses(f"{name}/Masses"):
                yield f"{name}/Masses"

    def groups(self) -> Iterable[str]:
        return [name for name, item in self._walk(self._file, "", ()) if isinstance(item, h5py.Group)]

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        item = self._file.get(name or "/")
        if item is not None and self._is_netcdf:
            # NetCDF stores a single number as a list of one.
            own = {key: item.attrs[key] for key in item.attrs if not key.endswith("_LIST")}
            return {key: value[0] if getattr(value, "shape", None) == (1,) else value for key, value in own.items()}
        return None if item is None else item.attrs

    def has_none_of(self, name: str) -> bool:
        kind = gadget.particle_type(name)
        counts = [] if self._header is None else self._header["NumPart_ThisFile"]
        return kind is not None and kind < len(counts) and counts[kind] == 0

    def variable(self, name: str) -> Variable | None:
        item, steps = self._file, name.split("/")
        while steps and isinstance(item, h5py.Group):
            step = steps.pop(0)
            step = _RENAMED + step if _RENAMED + step in item else step
            link, item = (item.get(step, getlink=True), item.get(step)) if step else (None, None)
            if item is None and isinstance(link, h5py.ExternalLink):
                raise HpcdlError(f"it is a link to {link.path} in {link.filename}, which cannot be opened")
        if not isinstance(item, h5py.Dataset) or _is_bare_dimension(item):
            return self._masses(name)
        if item.shape is None:
            raise Unsupported("it holds no data")
        self._check_storage(item)
        dims = tuple(_dimension_name(item, axis) for axis in range(item.ndim)) if _has_dimensions(item) else ()
        if item.dtype == "S1" and item.ndim and self._is_netcdf:
            return cf.joined_characters(item.shape, item, dims)
        has_gaps = _has_gaps(item)
        if (variable := _stored(item, "".join(f"/{step}" for step in steps), has_gaps)) is None:
            return None
        if item.chunks and variable.shape == item.shape:
            variable = as_chunked(variable, item, has_gaps)
        if has_gaps and variable.dtype.kind in "biuf" and variable.jagged is None:
            variable = self._mask_unwritten(item, variable)
        units = item.attrs.get("units", item.attrs.get("unit", ""))
        variable = replace(variable, dims=dims, units=as_text(units[0] if np.ndim(units) and len(units) else units))
        variable = replace(variable, scales=tuple(_scale_path(item, axis) for axis in range(len(dims))))
        if self._is_netcdf:
            return cf.decoded(variable, item.attrs, cf.DEFAULT_FILLS.get(variable.dtype.name))
        # Early NetCDF-4 files carry no mark of their own, but their variables have dimensions.
        if "DIMENSION_LIST" in item.attrs or "CF-" in str(self._file.attrs.get("Conventions", "")):
            return cf.decoded(variable, item.attrs)
        # Elsewhere `scale_factor` may mean anything, such as the expansion of the universe.
        return cf.decoded(variable, {key: item.attrs[key] for key in cf.FILL_ATTRIBUTES if key in item.attrs})

    def _masses(self, name: str) -> Variable | None:
        kind = gadget.particle_type(name)
        if self._header is None or kind is None or name != f"PartType{kind}/Masses":
            return None
        positions, table = self._file.get(f"PartType{kind}/Coordinates"), self._header.get("MassTable", [])
        if positions is None or kind >= len(table) or not table[kind]:
            return None
        return gadget.equal_masses(table[kind], len(positions))

    def _check_storage(self, dataset: h5py.Dataset, depth: int = 0) -> None:
        """Raises if a file behind a dataset is absent or short. HDF5 would read zeros there without an error."""
        home = Path(dataset.file.filename)
        if dataset.file != self._file:
            self.linked.add(home)
        layout = dataset.id.get_create_plist()
        if any(layout.get_filter(number)[0] >= _FIRST_PLUGIN for number in range(layout.get_nfilters())):
            load_filters()
        left = dataset.nbytes
        for name, offset, size in dataset.external or []:
            if not os.path.isfile(name) or os.path.getsize(name) < offset + min(size, left):
                raise HpcdlError(f"its data is in {name}, which is absent or truncated")
            self.linked.add(Path(name).absolute())
            left -= min(size, left)
        if dataset.is_virtual and depth < 8:
            for source in dataset.virtual_sources():
                self._check_virtual_source(home, source, depth)

    def _check_virtual_source(self, home: Path, source: Any, depth: int) -> None:
        given = Path(source.file_name)
        places = [home] if source.file_name == "." else [home.parent / given, home.parent / given.name]
        if not (found := next((place for place in places if place.is_file()), None)):
            raise HpcdlError(f"it is a virtual dataset, and its source {source.file_name} is absent")
        with _open(found) as file:
            part, where = file.get(source.dset_name), f"its source '{source.dset_name}' in {found}"
            if not isinstance(part, h5py.Dataset):
                raise HpcdlError(f"it is a virtual dataset, and there is no {where.removeprefix('its ')}")
            if source.src_space.get_select_type() == h5py.h5s.SEL_ALL:
                short = part.size < source.vspace.get_select_npoints()
            else:
                short = any(np.greater_equal(source.src_space.get_select_bounds()[1], part.shape))
            if short or (_has_gaps(part) and not (self._sparse or _fills_gaps(part))):
                raise HpcdlError(f"it is a virtual dataset, and {where} was not written to the end")
            self._check_storage(part, depth + 1)

    def _mask_unwritten(self, dataset: h5py.Dataset, variable: Variable) -> Variable:
        """Makes what a crashed writer never wrote missing, and not zero or a marker, unless the file asks for zeros."""
        if self._sparse or (_fills_gaps(dataset) and not self._is_netcdf):
            return variable
        sources = dataset.virtual_sources() if dataset.is_virtual else []

        def read(region: Region) -> np.ndarray:
            values, outer = variable.read(region), region[: dataset.ndim]
            places = [np.arange(part.start, part.stop, part.step) for part in outer]
            written = np.zeros(region_shape(outer), bool)
            if dataset.chunks:
                corners = [place // size * size for place, size in zip(places, dataset.chunks, strict=True)]
                for corner in itertools.product(*(np.unique(axis).tolist() for axis in corners)):
                    if dataset.id.get_chunk_info_by_coord(corner).byte_offset is not None:
                        written[np.ix_(*(axis == at for axis, at in zip(corners, corner, strict=True)))] = True
            for source in sources:
                written[np.ix_(*_selected(source.vspace, places))] = True
            written = written.reshape(written.shape + (1,) * (values.ndim - written.ndim))
            return np.ma.array(values, mask=np.broadcast_to(~written, values.shape))

        return replace(variable, read=read)


def _stored(dataset: h5py.Dataset, member: str, has_gaps: bool) -> Variable | None:
    def read(region: Region) -> np.ndarray:
        shape = region_shape(region)
        if dataset.dtype.kind not in "iuf" or math.prod(shape) < _VALUES_WORTH_RECYCLING or has_gaps:
            return dataset[region]
        dataset.read_direct(block := buffers.empty(shape, dataset.dtype), region)
        return block

    item = h5py.check_vlen_dtype(dataset.dtype)
    if item is None or item in (str, bytes):
        return member_of(dataset.shape, dataset.dtype, read, member)
    if dataset.ndim != 1:
        raise Unsupported("rows of different lengths are only read from a one-dimensional dataset")
    dtype = plain_dtype(np.dtype(item))
    return Variable(dataset.shape, dtype, lambda region: Ragged.of(list(dataset[region])), jagged=())


def _has_gaps(dataset: h5py.Dataset) -> bool:
    if dataset.is_virtual:
        return bool(sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources()) < dataset.size)
    if dataset.chunks:
        chunks = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        return bool(dataset.id.get_num_chunks() < chunks)
    return bool(dataset.size and not dataset.external and not dataset.id.get_storage_size())


def _fills_gaps(dataset: h5py.Dataset) -> bool:
    """Whether gaps may be read as they are: the writer asked for 0 or NaN there. A number like -999 is a marker."""
    if dataset.id.get_create_plist().fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return False
    return dataset.dtype.kind not in "iuf" or bool(dataset.fillvalue == 0 or np.isnan(dataset.fillvalue))


def _selected(space: Any, places: list[np.ndarray]) -> list[np.ndarray]:
    """For each axis, which of the places a selection covers."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return [np.ones(len(place), bool) for place in places]
    if not space.is_regular_hyperslab():
        raise Unsupported("it is a virtual dataset with gaps and an irregular layout")
    return [
        (at >= start) & (at < start + (count - 1) * stride + block) & ((at - start) % max(stride, block) < block)
        for at, start, stride, count, block in zip(places, *space.get_regular_hyperslab(), strict=True)
    ]


def _is_bare_dimension(dataset: h5py.Dataset) -> bool:
    return as_text(dataset.attrs.get("NAME")).startswith("This is a netCDF dimension but not a netCDF variable")


def _has_dimensions(dataset: h5py.Dataset) -> bool:
    return any(key in dataset.attrs for key in ("DIMENSION_LIST", "DIMENSION_LABELS")) or dataset.is_scale


def _scale_path(dataset: h5py.Dataset, axis: int) -> str:
    return "" if dataset.is_scale or not len(dataset.dims[axis]) else str(dataset.dims[axis][0].name)


def _dimension_name(dataset: h5py.Dataset, axis: int) -> str:
    if dataset.is_scale:
        return "" if axis else str(dataset.name.rpartition("/")[2])
    dimension = dataset.dims[axis]
    return str(dimension.label or (dimension[0].name.rpartition("/")[2] if len(dimension) else ""))
