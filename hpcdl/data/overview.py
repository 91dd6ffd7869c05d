"""What `hpcdl inspect` shows: the content of a source file, and a dataset's health."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpcdl.data.convert.blocks import handle_missing
from hpcdl.data.convert.units import calendar_name, format_time, is_date
from hpcdl.data.manifest import STAGED, Manifest, find_damage, stored_files
from hpcdl.data.readers import errors_at, open_file
from hpcdl.data.readers.base import TEXT, Options, Ragged, Reader, Variable, as_text
from hpcdl.data.readers.coordinates import with_coordinates
from hpcdl.data.suggestion import fields_block
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec
from hpcdl.store.atomic import read_record

_VALUES_LOOKED_AT = 1 << 18
_MOST_NAMES, _MOST_ATTRIBUTES = 6, 32
_HIDDEN = re.compile(r"_NCProperties|_Netcdf4.*|_nc3_strict|CLASS|VERSION|TITLE|PYTABLES_.*|FILTERS")


@dataclass(frozen=True)
class Listed:
    """One variable's line in the overview of a file."""

    name: str
    shape: tuple[int, ...] = ()
    dims: tuple[str, ...] = ()
    type: str = "?"
    units: str = ""
    longest: int | None = None
    """For a jagged variable, the length of the longest row that was looked at."""
    has_missing: bool = False
    problem: str = ""

    @property
    def shape_text(self) -> str:
        dims = self.dims + ("",) * len(self.shape)
        sizes = [f"{dim}: {size}" if dim else str(size) for size, dim in zip(self.shape, dims, strict=False)]
        return f"({', '.join(sizes + ['jagged'] * (self.longest is not None))})"

    @property
    def remark(self) -> str:
        return self.problem or "has missing values" * self.has_missing


@dataclass(frozen=True)
class Overview:
    """A source file's format, variables, coordinates and attributes, and the `fields` block that is proposed for it."""

    kind: str
    variables: list[Listed]
    coordinates: list[tuple[str, str, str]]
    """The name, the dimensions and the values of each."""
    attributes: dict[str, str]
    fields: str


def overview(path: Path, function: str | None) -> Overview:
    with closing(open_file(path, Options(function=function))) as reader, errors_at(str(path)):
        listed, variables, coordinates = [], dict[str, Variable](), dict[tuple[str, str, str], None]()
        for name in reader.names():
            try:
                with errors_at(""):
                    if not (found := reader.variable(name)):
                        raise HpcdlError("cannot be read")
                    variable = with_coordinates(reader, name, found)
                    listed.append(_listed(name, variable))
            except HpcdlError as error:
                listed.append(Listed(name, problem=str(error).removeprefix(": ")))
                continue
            variables[name] = variable
            for each in variable.coordinates:
                along = ", ".join(variable.dims[axis] for axis in each.axes)
                coordinates[each.name, f"({along})", describe_points(each.values, each.units, each.calendar)] = None
        return Overview(reader.kind, listed, list(coordinates), _attributes(reader), fields_block(reader, variables))


def _attributes(reader: Reader) -> dict[str, str]:
    shown = {}
    for group in ("", *reader.groups()):
        attributes = reader.attributes(group) or {}
        keys = [key for key in attributes if not _HIDDEN.fullmatch(key) and "/_" not in f"/{group}"]
        for key in keys[:_MOST_ATTRIBUTES]:
            try:
                values = np.ravel(attributes[key])[:16].tolist()
            except (OSError, TypeError, ValueError):
                values = ["?"]
            text = " ".join(" ".join(f"{x:.8g}" if isinstance(x, float) else as_text(x) for x in values).split())
            shown[f"{group or '/'}@{key}"] = text if len(text) <= 72 else f"{text[:71]}…"
        if len(keys) > _MOST_ATTRIBUTES:
            shown[f"{group or '/'}@…"] = f"and {len(keys) - _MOST_ATTRIBUTES} more"
    return shown


def _listed(name: str, variable: Variable) -> Listed:
    longest, has_missing = _peek(variable)
    kind = "text" if variable.dtype == TEXT else variable.dtype.name
    return Listed(name, variable.shape, variable.dims, kind, variable.units, longest, has_missing)


def _peek(variable: Variable) -> tuple[int | None, bool]:
    """Reads the start of a variable. Returns its longest row if it is jagged, and whether a value is missing."""
    if not math.prod(variable.shape):
        return None, False
    region, room = list[slice](), _VALUES_LOOKED_AT
    for size in reversed(variable.shape):
        region.insert(0, slice(0, min(size, room)))
        room = max(1, room // size)
    block = variable.read(tuple(region))
    longest, values = (int(block.counts.max()), block.values) if isinstance(block, Ragged) else (None, block)
    mask = handle_missing(np.asanyarray(values), FieldSpec(source="any"), variable.dtype)[1]
    return longest, mask is not None and bool(mask.any())


def describe_points(values: np.ndarray, units: str, calendar: str = "") -> str:
    """A coordinate in a few words: its first and last value, or its extremes if it lies on several axes."""
    if values.dtype.kind == "U":
        return ", ".join(values.ravel()[:_MOST_NAMES].tolist()) + ", …" * (values.size > _MOST_NAMES)
    if not (known := values[np.isfinite(values)]).size:
        return ""
    ends = dict.fromkeys((known.min(), known.max()) if values.ndim > 1 else (known[0], known[-1]))
    if is_date(units):
        dates = " to ".join(format_time(float(end), units, calendar) for end in ends)
        return f"{dates} ({calendar_name(calendar)} calendar)"
    return f"{' to '.join(f'{end:.6g}' for end in ends)} {units}".strip()


def check_dataset(folder: Path, manifest: Manifest, *, thorough: bool) -> tuple[int, list[str]]:
    """Checks a dataset's files. Returns their number and the problems. A staged part checks only its own shards."""
    staged = read_record(folder / STAGED)
    files = [file for file in stored_files(manifest) if not staged or file["path"] in staged["files"]]
    with ThreadPoolExecutor(4) as threads:
        problems = threads.map(lambda file: find_damage(folder, file, thorough=thorough), files)
        return len(files), [problem for problem in problems if problem]
