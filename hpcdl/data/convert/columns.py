"""Finds a field's sources in an input, and presents each with its samples on the first axis."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.convert.alignment import Aligner, FieldSource, joined_coordinates
from hpcdl.data.convert.description import ArrayStore
from hpcdl.data.convert.inputs import Input
from hpcdl.data.convert.rechunk import Rechunked
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.row_groups import RowGroups
from hpcdl.data.convert.views import Adjustment, adjusted, concatenated, full_index, sliced, with_time_axis
from hpcdl.data.readers import errors_at, misnamed, open_file
from hpcdl.data.readers.base import Options, Ragged, Reader, Region, Variable, in_memory
from hpcdl.data.readers.coordinates import with_coordinates
from hpcdl.data.readers.gadget import no_particles
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.field import FieldSpec
from hpcdl.spec.source import Source, parse_source

_latest_groups: dict[str, RowGroups] = {}
"""The `group_by` groups of the latest input, by its identity, so that a long table's keys are read only once."""


class SourceNotFound(HpcdlError):
    """The input has no such variable, attribute or value."""


@dataclass(frozen=True)
class Column:
    """One source of a field, with the axis that counts its samples."""

    variable: Variable
    axis: int | None
    """The axis of the samples, or None if the whole variable is one sample."""

    @property
    def rows(self) -> int | None:
        return None if self.axis is None else self.variable.shape[self.axis]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample. It starts with -1 if samples differ in length."""
        if self.variable.jagged is not None:
            return (-1, *self.variable.jagged)
        return tuple(size for axis, size in enumerate(self.variable.shape) if axis != self.axis)

    def read(self, rows: range, within: Region = ()) -> np.ndarray | Ragged:
        """Reads some samples. `within` narrows the leading axes of each."""
        region = [*within, *(slice(0, size) for size in self.shape[len(within) :])]
        if self.variable.jagged is not None:
            return self.variable.read((slice(rows.start, rows.stop),))
        if not math.prod(self.shape):
            return np.empty((1 if self.axis is None else len(rows), *self.shape), self.variable.dtype)
        if self.axis is None:
            return np.asanyarray(self.variable.read(tuple(region)))[np.newaxis]
        region.insert(self.axis, slice(rows.start, rows.stop))
        return np.moveaxis(self.variable.read(tuple(region)), self.axis, 0)


@dataclass(frozen=True)
class Constant:
    """A source whose values are known without the input. It has no axis of samples."""

    values: np.ndarray
    shape: tuple[int, ...]
    """The shape of a sample. The values are repeated along the axes where they have a length of 1."""

    @cached_property
    def identity(self) -> list[str]:
        return [ArrayStore().keep(part(self.values)) for part in (np.ma.getdata, np.ma.getmaskarray)]

    def column(self) -> Column:
        is_whole = self.values.shape == self.shape
        return Column(in_memory(self.values if is_whole else np.broadcast_to(self.values, self.shape)), None)


class OpenInput(ExitStack):
    """Opens the files of an input as they are needed. `notes` holds each file's, in the order of `Input.paths`.

    A survey gives an `Aligner`, which works the adjustments out as sources are found. Workers get the adjustments.
    """

    def __init__(
        self,
        given: Input,
        recipe: Recipe,
        notes: list[dict[str, Any]],
        alignment: Aligner | dict[str, Adjustment],
        substitutes: Mapping[str, Rechunked | Constant] | None = None,
        identity: str = "",
    ) -> None:
        """The sources with a key in `substitutes` are read from there. `identity` is that of a surveyed input."""
        super().__init__()
        self._stand_ins, self._identity = substitutes or {}, identity
        self._aligner = alignment if isinstance(alignment, Aligner) else None
        self._adjustments = alignment.adjustments if isinstance(alignment, Aligner) else alignment
        self.input, self._recipe = given, recipe
        self._notes = dict(zip(given.paths, notes, strict=True))
        self.absent: set[str] = set()
        self.readers: dict[Path, Reader] = {}
        self._columns: dict[str, list[Column] | None] = {}

    def columns(self, name: str) -> list[Column] | None:
        """A field's sources. None if the input lacks its companion or value, and `missing` allows that."""
        if name not in self._columns:
            spec = self._recipe.fields[name]
            absent = [
                each for each in spec.sources if each.is_value and self.input.values.get(each.attribute or "") is None
            ]
            unlabelled = self.input.companions.get(name) == [] or (absent and spec.missing != "error")
            self._columns[name] = None if unlabelled else [self.column(name, source) for source in spec.sources]
        return self._columns[name]

    def column(self, name: str, source: Source) -> Column:
        spec = self._recipe.fields[name]
        texts = [each.text for each in spec.sources]
        is_weights = spec.grid and spec.grid.weights == source.text
        position = texts.index(source.text) if source.text in texts else "weights" if is_weights else "box"
        if substitute := self._stand_ins.get(f"{name}/{position}"):
            return substitute.column() if isinstance(substitute, Constant) else Column(substitute.variable(), 0)
        paths = self.input.companions.get(name) or self.input.parts
        place = f"{paths[0]}{' and its other parts' * (len(paths) > 1)}: '{source.text}'"
        found = [self._value(source)] if source.is_value else self._in_parts([*map(self._reader, paths)], source)
        with errors_at(place):
            source = replace(source, attribute=None, index=()) if found[0][1] else source
            parts = [variable for variable, _ in found]
            if parts[0].is_absent:
                self.absent.add(source.path.strip("/"))
                is_known = len(source.index) <= len(parts[0].shape)
                return Column(sliced(parts[0], source.index if is_known else ()), None if spec.per or spec.grid else 0)
            subject = FieldSource(f"{name}/{position}", name, spec, source)
            if aligner := self._aligner:
                aligner.find_time_axis(subject, parts[0])
            if time_axis := self._adjustments.get(f"{subject.key}/0", {}).get("time_axis"):
                parts = [with_time_axis(part, time_axis) for part in parts]
            if aligner:
                aligner.orient(subject, parts[0])
            whole = adjusted(parts[0], first := self._adjustments.get(f"{subject.key}/0", {}))
            spec = spec.model_copy(update={"axis": first["axis"]}) if "axis" in first else spec
            kept = [axis for axis, part in enumerate(full_index(source.index, whole)) if isinstance(part, slice)]
            axis = _sample_axis(spec, source, whole, kept)
            if source.attribute or not whole.shape:
                _check_equal(parts)
            elif len(parts) > 1:
                if axis is None and sum(self._reader(path).parts_expected == 1 for path in paths) > 1:
                    raise HpcdlError(
                        "each of these files is a whole snapshot, so they cannot be parts of one; "
                        "make 'key' tell them apart, or leave it out"
                    )
                whole = self._joined(subject, [whole, *parts[1:]], 0 if axis is None else kept[axis])
            if aligner and all(whole.shape):
                sliced(whole, source.index)  # refuses an index that is out of range
                aligner.align(subject, whole, None if axis is None else kept[axis])
            column = Column(adjusted(whole, self._adjustments.get(subject.key, {}), source.index), axis)
        if not self._recipe.group_by or axis is None:
            return column
        groups = self._groups
        with errors_at(place):
            return Column(groups.variable(column, place, keeps_rows=spec.takes_any_length or bool(spec.map)), 0)

    @cached_property
    def _groups(self) -> RowGroups:
        if not self._identity:
            return self._find_groups()
        if self._identity not in _latest_groups:
            _latest_groups.clear()
            _latest_groups[self._identity] = self._find_groups()
        return _latest_groups[self._identity]

    def _find_groups(self) -> RowGroups:
        source = parse_source(self._recipe.group_by or "")
        try:
            found = self._in_parts([*map(self._reader, self.input.parts)], source)
        except SourceNotFound as error:
            raise HpcdlError(f"group_by: {error}") from None
        with errors_at(f"{self.input.name}: group_by '{source.text}'"):
            parts = [variable for variable, _ in found]
            whole = parts[0] if len(parts) == 1 else concatenated(parts, 0)
            return RowGroups.find(source.text, sliced(whole, () if found[0][1] else source.index))

    def _joined(self, subject: FieldSource, parts: list[Variable], axis: int) -> Variable:
        for number, part in enumerate(parts[1:], 1):
            if self._aligner:
                self._aligner.align_part(subject, number, part, parts[0], axis)
            parts[number] = adjusted(part, self._adjustments.get(f"{subject.key}/{number}", {}))
        whole = concatenated(parts, axis)
        return replace(whole, coordinates=joined_coordinates(parts, axis))

    def _reader(self, path: Path) -> Reader:
        if path not in self.readers:
            recipe = self._recipe
            options = Options(recipe.as_table, recipe.reader, recipe.sparse, self._notes[path], recipe.scratch)
            self.readers[path] = self.enter_context(closing(open_file(path, options)))
        return self.readers[path]

    def _value(self, source: Source) -> tuple[Variable, bool]:
        key, values = source.attribute or "", self.input.values
        if values.get(key) is None:
            hint = suggest(key, values)
            if key.startswith("item.") and not any(known.startswith("item.") for known in values):
                hint = ": it was not written by one item of a foreach step"
            raise SourceNotFound(f"{self.input.name} has no value '{key}'{hint}")
        with errors_at(f"{self.input.name}: '{source.text}'"):
            return in_memory(values[key]), False

    def _in_parts(self, readers: list[Reader], source: Source) -> list[tuple[Variable, bool]]:
        """Finds a source in the parts of a snapshot. Either one part holds it, or every part holds a piece of it."""
        found = [(reader, _look_up(reader, source, bool(self._aligner))) for reader in readers]
        holders = [(reader, each) for reader, each in found if each]
        if not holders and not source.attribute and all(each.has_none_of(source.path.strip("/")) for each in readers):
            holders = [(readers[0], (no_particles(source.path.strip("/")), False))]
        if not holders:
            raise SourceNotFound(f"{readers[0].path} has no {_describe_lack(readers, source)}")
        first, (_, literal) = holders[0]
        in_pieces = literal or not source.attribute
        lacking = [reader for reader, each in found if not each and not reader.has_none_of(source.path.strip("/"))]
        if lacking and in_pieces and (len(holders) > 1 or first.parts_expected is not None):
            raise HpcdlError(f"{lacking[0].path} has no variable '{source.path}', though its part {first.path} has")
        count = sum(reader.parts_expected is not None for reader in readers)
        if (first.parts_expected or 0) > 1 and count != first.parts_expected and in_pieces:
            raise HpcdlError(
                f"{first.path} is one of {first.parts_expected} parts of a snapshot, but it was given with "
                f"{count - 1} others; 'files' must match all parts, and 'key' must be the same for them alone"
            )
        return [each for _, each in holders]


def _look_up(reader: Reader, source: Source, described: bool) -> tuple[Variable, bool] | None:
    """Finds a source in one file.

    Returns the variable, and whether the whole text was its name, as for a column called 'x[0]' or 'T@2m'.
    """
    place = f"{reader.path}: '{source.text}'"
    path = source.path.strip("/")
    with errors_at(place):
        literal = source.text != source.path and reader.variable(source.text)
        if literal:
            variable: Variable | None = literal
        elif source.attribute:
            attributes = reader.attributes(path) or {}
            variable = in_memory(attributes[source.attribute]) if source.attribute in attributes else None
        else:
            variable = reader.variable(path) or (reader.variable(source.path) if path != source.path else None)
        if variable and described and (literal or not source.attribute):
            variable = with_coordinates(reader, source.text if literal else path, variable)
    if not variable:
        return None
    read = variable.read

    def read_naming_place(region: Region) -> Any:
        with errors_at(place):
            return read(region)

    return replace(variable, read=read_naming_place), bool(literal)


def _describe_lack(readers: list[Reader], source: Source) -> str:
    path = source.path.strip("/")
    with errors_at(str(readers[0].path)):
        if source.attribute and (attributes := readers[0].attributes(path)) is not None:
            return f"attribute '{source.attribute}' on '{source.path}'{suggest(source.attribute, attributes)}"
        names = list(dict.fromkeys(name for reader in readers for name in reader.names()))
        if source.attribute:
            return f"group or variable '{path}'{suggest(path, [*readers[0].groups(), *names])}"
    if hint := misnamed(readers[0].path) if readers[0].kind.startswith("text") else "":
        return f"variable '{path}'{hint}"
    deeper = [name for name in names if name.endswith(f"/{path}")] or [n for n in names if n.startswith(f"{path}/")]
    return f"variable '{path}'" + (f"; did you mean '{deeper[0]}'?" if deeper else suggest(path, names))


def _sample_axis(spec: FieldSpec, source: Source, variable: Variable, kept: list[int]) -> int | None:
    """The axis that counts samples, numbered among those that the slice keeps. None for a single sample."""
    if spec.per or spec.grid or (spec.axis is None and (source.attribute or not kept)):
        if variable.jagged is not None:
            raise HpcdlError("its rows differ in length, so it cannot be one sample")
        return None
    if isinstance(spec.axis, str):
        dims = [variable.dims[axis] for axis in kept if axis < len(variable.dims)]
        if spec.axis not in dims:
            raise HpcdlError(f"it has no dimension '{spec.axis}'{suggest(spec.axis, filter(None, dims))}")
        return dims.index(spec.axis)
    if not -len(kept) <= (spec.axis or 0) < len(kept):
        raise HpcdlError(f"it has {len(kept)} axes, so there is no axis {spec.axis}")
    return (spec.axis or 0) % len(kept)


def _check_equal(parts: list[Variable]) -> None:
    if len(parts) > 1:
        values = (part.read(tuple(slice(0, size) for size in part.shape)) for part in parts)
        first = next(values)
        for other in values:
            if not np.array_equal(first, other, equal_nan=first.dtype.kind == other.dtype.kind == "f"):
                raise HpcdlError(f"it is {first} in one part and {other} in another, though they have one key")
