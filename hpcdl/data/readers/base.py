"""What every reader provides: variables that are read by the block, and attributes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.ragged import Ragged as Ragged
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import Table

TEXT = np.dtype(str)
Region = tuple[slice, ...]
"""A block of a variable: one slice for each axis, in range, not empty and with a positive step."""


@dataclass(frozen=True)
class Coordinate:
    """What the points along some axes of a variable are: latitudes, times, or the names of columns."""

    name: str
    axes: tuple[int, ...]
    values: np.ndarray
    units: str = ""
    calendar: str = ""
    role: str = ""
    """'time', 'latitude', 'longitude', 'level' or 'column', whatever the file calls it. Any other has its name here."""
    is_dimension: bool = False
    """Whether it is the dimension's own coordinate, and not a further one."""
    path: str = ""
    """The path of the variable that holds it, if one does."""


@dataclass(frozen=True)
class Variable:
    """An array in a file, which is read by the region. A missing value is NaN, empty text, or a masked integer."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Region], Any]
    dims: tuple[str, ...] = ()
    units: str = ""
    jagged: tuple[int, ...] | None = None
    """For a list of rows that differ in length, and are read as `Ragged`: the shape of one item of a row."""
    scales: tuple[str, ...] = ()
    """For each axis, the path of the HDF5 dimension scale that is attached to it, if any."""
    coordinates: tuple[Coordinate, ...] = ()
    """The coordinates. Like `calendar` and `is_difference`, they are only set by `with_coordinates`."""
    calendar: str = ""
    is_difference: bool = False
    """Whether the values are differences, which convert without an offset: a difference of 1 K is one of 1 degC."""
    column_units: tuple[str, ...] = ()
    """The units along the last axis, where they differ as between the columns of a table."""
    chunks: tuple[int, ...] = ()
    """The shape of the blocks that can only be read whole, if it is stored so."""
    is_absent: bool = False
    """Whether the file leaves it out because it has no rows of it. Its type and further axes are then not known."""


@dataclass(frozen=True)
class Options:
    """What a reader is told beside the path."""

    table: Table | None = None
    function: str | None = None
    sparse: bool = False
    """Whether chunks that are absent hold the fill value."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What a reader learnt by scanning this file, as JSON. It is handed back, so that no file is scanned twice."""
    scratch: Path | None = None
    """A folder that all workers see, for the unpacked copies of compressed files."""


class Reader(ABC):
    """An open file of one format."""

    kind: str
    parts_expected: int | None = None
    """Into how many files the header says that the data was cut, or 0 if it leaves that open."""

    reverses_axes = False
    """Whether the program that wrote the file shows the axes in the opposite order."""

    is_table = False
    """Whether all variables are columns of one table, so that several rows may belong to one sample."""

    ragged_dims: tuple[str, ...] = ()
    """The dimensions whose length differs from file to file, and which lie within a sample."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        """The path by which the user knows the file."""
        self.content_path = path
        """The path that is read. For a compressed file, it is that of the unpacked copy."""
        self.linked: set[Path] = set()
        """Other files that hold data of the variables asked for so far."""
        self.coordinate_values: dict[str, np.ndarray] = {}
        """The coordinates that have been read, by their paths, since many variables share them."""

    @abstractmethod
    def names(self) -> Iterable[str]: ...

    @abstractmethod
    def variable(self, name: str) -> Variable | None: ...

    def coordinate(self, name: str) -> Variable | None:
        """A variable that is read to describe the axes of another."""
        return self.variable(name)

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        """The attributes of a variable or group, or of the file itself if `name` is empty."""
        return None

    def groups(self) -> Iterable[str]:
        return []

    def indexed_by(self, name: str) -> str:
        """The name of the variable whose row numbers this one's values are, or ""."""
        return ""

    def has_none_of(self, name: str) -> bool:
        """Whether this file, or part of one, leaves the variable out because it has no rows of it."""
        return False

    def close(self) -> None:
        return None


class Unsupported(HpcdlError):
    """A variable that is neither numbers nor text."""


@contextmanager
def needs_extra(kind: str, extra: str) -> Iterator[None]:
    """A block that imports a format's library. If that is missing, the error names the extra to install."""
    try:
        yield
    except (ImportError, RuntimeError) as error:  # RuntimeError: a wrapper lacks its compiled library
        raise HpcdlError(
            f"it is {kind}, which needs the extra '{extra}' ({error}): pip install 'hpcdl[{extra}]'"
        ) from None


def plain_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "SUT":
        return TEXT
    if dtype.kind in "Mm":
        return np.dtype(np.int64)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise Unsupported(f"its type, {dtype}, is neither real numbers nor text")
    return np.dtype(dtype.name)


def time_unit(dtype: np.dtype) -> str:
    """The units of a NumPy date or duration, or "" for any other type."""
    return dtype.name if dtype.kind in "Mm" else ""


def plain(array: np.ndarray) -> np.ndarray:
    """An array with text as unicode, times as counts of their unit, and numbers in this machine's byte order."""
    if array.dtype.kind in "SOT":
        texts = [as_text(item) for item in np.ma.filled(array, "").ravel().tolist()]
        return np.array(texts, TEXT).reshape(array.shape)
    if array.dtype.kind in "Mm":
        return np.ma.array(array.astype(np.int64), mask=np.isnat(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode().rstrip("\0 ")
        except UnicodeDecodeError:
            return value.decode("latin-1").rstrip("\0 ")
    return "" if value is None else str(value)


def in_memory(value: Any) -> Variable:
    """A variable for values that are at hand: numbers, text, or a list of rows of different lengths."""
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        rows = [np.asanyarray(row) for row in value] if np.iterable(value) else []
        if rows and all(row.ndim for row in rows) and (isinstance(value, np.ndarray) or len(set(map(len, rows))) > 1):
            ragged = Ragged.of(rows)
            dtype, item = plain_dtype(ragged.values.dtype), ragged.values.shape[1:]
            return Variable((len(rows),), dtype, lambda region: ragged[region[0]], jagged=item)
        # A plain array made of masked ones would show what lies under the masks.
        value = np.ma.stack(rows) if any(map(np.ma.is_masked, rows)) else value
    array = np.asanyarray(value)
    if array.dtype.kind == "O":
        items = array.ravel().tolist()
        if any(isinstance(item, str | bytes) for item in items):
            array = np.array(["" if item != item else as_text(item) for item in items]).reshape(array.shape)
        elif all(item is None or np.isscalar(item) for item in items):
            array = np.array([np.nan if item is None else item for item in items]).reshape(array.shape)
    dtype, units = plain_dtype(array.dtype), time_unit(array.dtype)
    return Variable(array.shape, dtype, lambda region: plain(array[(*region, ...)]), units=units)


def members(dtype: np.dtype) -> list[str]:
    """The leaves of a compound type, each with a leading slash; one empty name for any other type."""
    if not dtype.base.names:
        return [""]
    return [f"/{name}{rest}" for name in dtype.base.names for rest in members(dtype.base[name])]


def member_of(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[Region], Any], path: str) -> Variable | None:
    """The variable for a leaf of a compound type. The axes of a member that is an array follow those of the table."""
    if path not in members(dtype):
        return None
    steps, inner, dtype = path.split("/")[1:], dtype.shape, dtype.base
    for step in steps:
        inner, dtype = inner + dtype[step].shape, dtype[step].base

    def read_member(region: Region) -> np.ndarray:
        array: Any = np.asanyarray(read(region[: len(shape)]))
        for step in steps:
            array = array[step]
        return plain(array[(..., *region[len(shape) :])])

    return Variable(
        shape + inner, TEXT if _holds_text(dtype) else plain_dtype(dtype), read_member, units=time_unit(dtype)
    )


def _holds_text(dtype: np.dtype) -> bool:
    return dtype.kind == "O" and dtype.metadata is not None and dtype.metadata.get("vlen") in (str, bytes)


def overlap(region: Region, corner: Sequence[int], shape: Sequence[int]) -> tuple[Region, Region]:
    """What a region without steps and a chunk have in common: as a part of the chunk, and as one of the region."""
    inside, outside = [], []
    for part, at, size in zip(region, corner, shape, strict=True):
        low, high = max(part.start, at), min(part.stop, at + size)
        inside.append(slice(low - at, high - at))
        outside.append(slice(low - part.start, high - part.start))
    return tuple(inside), tuple(outside)


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(len(range(part.start, part.stop, part.step or 1)) for part in region)
