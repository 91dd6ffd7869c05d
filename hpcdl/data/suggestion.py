"""The `fields` block that `hpcdl inspect` offers for a file. It must convert as it stands."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from hpcdl.data import series_hints
from hpcdl.data.convert.blocks import handle_missing, rows_with
from hpcdl.data.convert.columns import Column
from hpcdl.data.readers.base import TEXT, Ragged, Reader, Variable, as_text
from hpcdl.data.readers.coordinates import role_of
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec
from hpcdl.spec.source import parse_source

_MOST_FIELDS = 12
_VALUES_PER_READ, _VALUES_CHECKED = 1 << 22, 1 << 25
_SPACE = re.compile(
    r"(?i)(.*_)?([nrxy]|grid)?(lat(itude)?|lon(gitude)?)s?(_.*|\d*|[a-z])|n?[xyzij][\dchtuvq]?(_.*)?|(grid|projection)_[xy].*"
    r"|[a-z]?lev.*|depth.*|height.*|south_north.*|west_east.*|bottom_top.*|(eta|xi|s)_(rho|[uvw])|(north|east)ing|values"
)
_SAMPLE_NUMBER = re.compile(
    r"(?i)(event|evt|frame|graph|jet|mol|molecule|sample|shot|structure|track)[_ ]?(id|idx|index|no|nr|num|number)?"
)


@dataclass(frozen=True)
class _MissingValues:
    """What a look at the values of a variable found."""

    incomplete: np.ndarray
    """For each sample that was looked at, whether it has a missing value."""
    is_whole: bool


def fields_block(reader: Reader, variables: Mapping[str, Variable]) -> str:
    """The `fields` block for the file's largest variables that agree on what a sample is."""
    columns = {
        name: Column(each, _sample_axis(reader, name, each))
        for name, each in variables.items()
        if _is_usable(reader, name, each)
    }
    # Coordinates and a library's private tables are rarely what a model learns from.
    coordinates = {dim for each in variables.values() for dim in each.dims}
    coordinates |= {coordinate.name for each in variables.values() for coordinate in each.coordinates}
    data = [name for name in columns if name.split("/")[-1] not in coordinates and "/_" not in f"/{name}"]
    timed = [name for name in data if len(columns[name].variable.dims) > 2 and _time_axis(variables[name]) is not None]
    weights = Counter[int | None]()
    for name in (names := timed or data or list(columns)):
        weights[columns[name].rows] += math.prod(variables[name].shape)
    if not weights:
        return ""
    rows = weights.most_common(1)[0][0]
    chosen = [name for name in names if columns[name].rows == rows]
    chosen = [name for name in chosen if rows or len(variables[name].shape) > 1] or chosen
    group = _group_column(reader, columns)
    if ragged := [name for name, each in columns.items() if set(each.variable.dims) & set(reader.ragged_dims)]:
        chosen, rows = ragged, max(columns[name].rows or 0 for name in ragged)
    elif group:
        ragged = [name for name in chosen if not _is_constant(columns[name], columns[group])]
    chosen.sort(key=lambda name: name.count("/"))
    lines, taken, dropped = [], set[str](), np.zeros(min(rows or 1, _VALUES_CHECKED), bool)
    offered = []
    for name in chosen[:_MOST_FIELDS]:
        try:
            content = _find_missing(columns[name])
        except HpcdlError as error:
            lines.append(f"  # {name} is left out: {error}")
            continue
        offered.append(columns[name])
        keys = [f"source: {_quoted(name)}", *_axis_keys(columns[name])]
        keys += ["ragged: true"] * (name in ragged or variables[name].jagged is not None)
        if indexed := reader.indexed_by(name):
            keys.append(f"indexes: {indexed}")
        keys += _missing_keys(columns[name], content, dropped, may_drop=not (group and name in ragged))
        remark = "  # only its start was checked for missing values" * (not content.is_whole)
        lines.append(f"  {_quoted(_field_name(name, taken))}: {{{', '.join(keys)}}}{remark}")
    if len(chosen) > _MOST_FIELDS:
        lines.append(f"  # and {len(chosen) - _MOST_FIELDS} more" + (f" with {rows:,} samples" if rows else ""))
    if (reader.parts_expected or 0) > 1:
        lines.append(f"  # this is one of {reader.parts_expected} parts: 'files' must match all, under one 'key'")
    if not offered:
        return ""
    if ragged:
        return "\n".join(
            ["fields:", *lines, *[f"group_by: {_quoted(group)}  # its rows make one sample"] * bool(group)]
        )
    others = {name: variables[name] for name in data if name not in chosen}
    return "\n".join(["fields:", *lines, *_proposals(reader, offered, others, taken)])


def _group_column(reader: Reader, columns: Mapping[str, Column]) -> str:
    """The column of a long table that says which event, frame or the like a row belongs to. Empty if there is none."""
    if reader.is_table and all(each.variable.jagged is None for each in columns.values()):
        for name, column in columns.items():
            if _SAMPLE_NUMBER.fullmatch(name) and not column.shape and column.variable.dtype.kind in "iuU":
                keys = column.variable.read((slice(0, min(column.rows or 0, _VALUES_PER_READ)),))
                # A column with two values, such as whether an event occurred, is a label.
                if 2 < len(np.unique(keys)) <= len(keys) / 2 and not _incomplete(keys, column.variable.dtype).any():
                    return name
    return ""


def _is_constant(column: Column, group: Column) -> bool:
    """Whether a column has one value in each group. A column that is too long to read counts as varying."""
    if column is group or column.shape or (column.rows or 0) > _VALUES_PER_READ:
        return column is group
    keys, values = (each.variable.read((slice(0, column.rows),)) for each in (group, column))
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return not _incomplete(values, column.variable.dtype).any() and np.array_equal(values, values[firsts[numbers]])


def _proposals(reader: Reader, offered: list[Column], others: Mapping[str, Variable], taken: set[str]) -> list[str]:
    """Further fields and a split that may help a model of a series, as comments that convert once uncommented."""
    first, times = offered[0], series_hints.dates_of(offered)
    if not times:
        is_map = first.axis is None and not reader.parts_expected
        return [f"  # to use this beside a series in other files, add 'files: {_quoted(str(reader.path))}'"] * is_map
    fields = {}
    for name in series_hints.static_maps(first, others)[:_MOST_FIELDS] if first.axis is not None else ():
        with suppress(HpcdlError):
            column = Column(others[name], None)
            keys = [
                f"source: {_quoted(name)}",
                "per: file",
                *_missing_keys(column, _find_missing(column), np.zeros(1, bool)),
            ]
            fields[_field_name(name, taken)] = ", ".join(keys)
    if names := series_hints.place_coordinates(first):
        fields[_field_name("place", taken)] = f"source: [{', '.join(map(_quoted, names))}]"
    if cycles := series_hints.clock_cycles(times):
        fields[_field_name("clock", taken)] = f"clock: [{', '.join(cycles)}]"
    split = series_hints.split_by_date(times)
    return [*(f"  # {_quoted(name)}: {{{keys}}}" for name, keys in fields.items()), *[f"# {split}"] * bool(split)]


def _is_usable(reader: Reader, name: str, variable: Variable) -> bool:
    try:
        parse_source(name)
    except ValueError:
        return False
    if reader.reverses_axes:
        attributes = reader.attributes(name) or {}
        if name.startswith("#") or "MATLAB_empty" in attributes or as_text(attributes.get("MATLAB_class")) == "char":
            return False
    is_ragged_text = variable.jagged is not None and variable.dtype == TEXT
    return bool(variable.shape) and all(variable.shape) and not is_ragged_text and "$(" not in name


def _time_axis(variable: Variable) -> int | None:
    timed = [each.axes[0] for each in variable.coordinates if each.role == "time" and each.is_dimension]
    timed += [axis for axis, dim in enumerate(variable.dims) if "time" in dim.lower() or role_of(dim) == "time"]
    return min(timed, default=None)


def _sample_axis(reader: Reader, name: str, variable: Variable) -> int | None:
    """The likely axis of a variable's samples. None for a map without time, which is one sample as a whole."""
    if variable.jagged is not None or not variable.shape:
        return 0
    if variable.dims and variable.dims[0] in reader.ragged_dims:
        return None
    if reader.reverses_axes:
        is_row = len(variable.shape) == 2 and variable.shape[1] == 1
        return 0 if is_row else len(variable.shape) - 1
    on_first = [each for each in variable.coordinates if 0 in each.axes and (each.is_dimension or len(each.axes) > 1)]
    is_placed = any(
        each.role in ("latitude", "longitude", "level") or each.units.startswith("degree") for each in on_first
    )
    if (
        (time := _time_axis(variable)) == 0
        or not variable.dims
        or not (is_placed or _SPACE.fullmatch(variable.dims[0]))
    ):
        return 0
    return time


def _axis_keys(column: Column) -> list[str]:
    if column.axis is None:
        return ["per: file"]
    dims = column.variable.dims
    if column.axis < len(dims) and dims[column.axis] and dims.index(dims[column.axis]) == column.axis:
        return [f"axis: {_quoted(dims[column.axis])}"]
    return [f"axis: {column.axis}"] * bool(column.axis)


def _find_missing(column: Column) -> _MissingValues:
    """Looks for missing values in a column. Of a very large one it reads only the start."""
    rows, size = column.rows or 1, math.prod(16 if each < 0 else each for each in column.shape)
    if size > _VALUES_CHECKED:
        corner = column.read(range(1), tuple(slice(0, 1) for _ in column.shape[:-1]))
        return _MissingValues(_incomplete(corner, column.variable.dtype), False)
    step, stop = max(1, _VALUES_PER_READ // size), min(rows, _VALUES_CHECKED // size)
    blocks = (column.read(range(start, min(stop, start + step))) for start in range(0, stop, step))
    return _MissingValues(np.concatenate([_incomplete(block, column.variable.dtype) for block in blocks]), stop == rows)


def _incomplete(block: np.ndarray | Ragged, dtype: np.dtype) -> np.ndarray:
    values, count = (block.values, len(block.counts)) if isinstance(block, Ragged) else (block, len(block))
    mask = handle_missing(np.asanyarray(values), FieldSpec(source="any"), dtype)[1]
    mask = rows_with(mask, block.counts) if isinstance(block, Ragged) else mask
    return np.zeros(count, bool) if mask is None else np.asarray(mask.reshape(count, -1).any(axis=1))


def _missing_keys(column: Column, content: _MissingValues, dropped: np.ndarray, *, may_drop: bool = True) -> list[str]:
    """The key `missing` for a column, if it needs one.

    Samples are dropped for a missing single value, as long as half of them stay. `dropped` is kept up to date.
    """
    dtype, seen = column.variable.dtype, len(content.incomplete)
    if not content.incomplete.any() and content.is_whole:
        return []
    also = dropped[:seen] | content.incomplete
    # NaN would turn a large array of integers into floats, for a missing value that it probably does not have.
    is_precaution = dtype.kind in "biu" and not content.incomplete.any()
    if is_precaution or (may_drop and column.rows and not column.shape and 2 * also.sum() <= seen):
        dropped[:seen] = also
        return ["missing: drop"]
    is_array = column.shape and column.variable.jagged is None
    return [f"missing: {-1 if dtype == TEXT else 'mask' if is_array else 'nan'}"]


def _field_name(source: str, taken: set[str]) -> str:
    name = stem = re.sub(r"\W+", "_", source.rpartition("/")[2]).strip("_") or "x"
    for number in range(2, len(taken) + 2):
        name = f"{stem}_{number}" if name in taken else name
    taken.add(name)
    return name


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][\w/.-]*", text) and text.lower() not in ("true", "false", "null")
    return text if plain else json.dumps(text, ensure_ascii=False)
