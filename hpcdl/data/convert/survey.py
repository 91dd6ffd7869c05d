"""A first look at each input: how many rows it has, the shapes and types of its sources, and how they are aligned."""

import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import xxhash

from hpcdl.data.convert.alignment import Aligner, Finding
from hpcdl.data.convert.columns import Column, Constant, OpenInput, SourceNotFound
from hpcdl.data.convert.description import ArrayStore, Description
from hpcdl.data.convert.grid import Particles
from hpcdl.data.convert.inputs import Input, lasting_name
from hpcdl.data.convert.recipe import Recipe, digest
from hpcdl.data.convert.times import (
    CompanionTime,
    Times,
    check_clock,
    compare_companions,
    coordinate_of_rows,
    time_of_rows,
)
from hpcdl.data.convert.views import Adjustment
from hpcdl.data.ragged import values_of
from hpcdl.data.readers import errors_at
from hpcdl.data.readers.base import TEXT
from hpcdl.data.sources import walk
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec
from hpcdl.spec.source import Source, parse_source

_SPOT_CHECKS = 8
_SAMPLES_MEASURED = 5


class SampleForm(TypedDict):
    """The shape and the type of a field's samples in one input."""

    shape: list[int]
    """The shape of one sample, with -1 for a length that varies."""
    dtype: str
    one_mesh: NotRequired[bool]
    """Set where a list of sources gives the coordinates of one mesh, and so adds no axis."""
    per_file: NotRequired[bool]
    """Set where no source has an axis of samples."""
    absent: NotRequired[bool]
    """Set where the file has no rows of a source and so leaves it out. Its shape and type are then a guess."""


class ChunkedSource(TypedDict):
    """A source whose chunks span several samples. The shapes have the samples' axis first."""

    shape: list[int]
    chunks: list[int]
    dtype: str
    content: str
    """A key that is equal for the fields of an input that read the same values."""


class Survey(TypedDict):
    """What the headers of one input say. It is plain JSON, since the work folder caches it."""

    rows: int
    forms: dict[str, SampleForm]
    lacking: dict[str, str]
    """Why an optional field is not among the forms."""
    notes: list[dict[str, Any]]
    """What the reader of each of the input's files has learned by scanning it."""
    linked: dict[str, str]
    """The files that the input points to, with their fingerprints."""
    adjustments: dict[str, Adjustment]
    findings: list[Finding]
    reference: dict[str, dict[str, Any]]
    """The descriptions of the sources that the reference lacked."""
    points: dict[str, list[dict[str, Any]]]
    """The coordinates of the sources whose points are not the reference's."""
    arrays: dict[str, str]
    """The encoded arrays that `reference` and `points` refer to."""
    times: dict[str, Any] | None
    coordinate: dict[str, Any] | None
    """The coordinate that a split by period goes by, if there are no `times`."""
    coordinate_of: dict[str, tuple[str, list[int]]]
    """For each field of coordinates: the key of the source that they describe, and the shape of its samples."""
    companions: dict[str, CompanionTime]
    chunked: dict[str, ChunkedSource]
    absent: list[str]
    """The sources that the input leaves out because it has no rows of them."""
    ragged_bytes: NotRequired[int]
    """The bytes that the sources of ragged fields take in one sample, roughly."""


@dataclass(frozen=True)
class SurveyedInput:
    """An input, or a run of its rows, with what workers need from its survey."""

    input: Input
    identity: str
    rows: int
    notes: list[dict[str, Any]]
    adjustments: dict[str, Adjustment]
    number: int
    """The input's place in the dataset's `files`."""
    skipped: int = 0
    """The rows of the input before those that are used here."""
    breaks: tuple[int, ...] = ()
    """The rows that follow a gap in time."""
    times: Times | None = None
    """The times of all rows of the file, if a clock or the splits need them."""
    constants: dict[str, Constant] = field(default_factory=dict)
    """The sources that are not read from the input, by their keys."""
    ragged_bytes: int = 0


def identify(inputs: list[Input], recipe: Recipe, recipe_identity: str, aliases: Mapping[str, str]) -> list[str]:
    """A key for each input. It changes when the data may have, and stays when files are renamed or linked elsewhere."""
    used = sorted({source.attribute or "" for spec in recipe.fields.values() for source in _values_of(spec)})
    identities = []
    for each in inputs:
        prints = {path: _fingerprint(path) for path in each.paths}
        files = {name: [prints[path] for path in paths] for name, paths in {"": each.parts, **each.companions}.items()}
        # A user's reader may take a label from the path.
        names = [lasting_name(path, aliases) for path in each.paths] if recipe.reader else []
        identities.append(digest(recipe_identity, files, names, [each.values.get(key) for key in used]))
    return identities


def _values_of(spec: FieldSpec) -> list[Source]:
    extra = [text for text in (spec.grid.box, spec.grid.weights) if isinstance(text, str)] if spec.grid else []
    return [source for source in [*spec.sources, *map(parse_source, extra)] if source.is_value]


def _fingerprint(path: Path) -> str:
    with errors_at(str(path)):
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            files = [(name, each) for name, each in walk(path) if stat.S_ISREG(each.st_mode)]
            return digest([(name, each.st_size, each.st_mtime_ns, each.st_ino) for name, each in files])
        if not stat.S_ISREG(status.st_mode):
            raise HpcdlError("it is not a regular file")
        # An unpacked archive can repeat the size, time and inode of the file that it replaces.
        spots = xxhash.xxh3_64()
        with open(path, "rb", buffering=0) as file:
            for spot in range(_SPOT_CHECKS + 1):
                spots.update(os.pread(file.fileno(), 4096, max(0, status.st_size - 4096) * spot // _SPOT_CHECKS))
        return digest(status.st_size, status.st_mtime_ns, status.st_ino, spots.hexdigest())


def survey(inputs: list[Input], recipe: Recipe, reference: dict[str, Description]) -> list[Survey]:
    coordinates = set(_coordinate_fields(recipe, reference))
    return [_survey(each, recipe, Aligner(reference), coordinates) for each in inputs]


def _coordinate_fields(recipe: Recipe, described: Mapping[str, Description]) -> dict[str, str]:
    """The fields whose sources are coordinates within the samples of another, each with that source's key."""
    owners = {
        key: each
        for key, each in sorted(described.items(), key=lambda item: (len(item[1].kept), item[0]))
        if (spec := recipe.fields.get(key.partition("/")[0])) and not (spec.files or spec.grid)
        if each.axis is not None or spec.shift or spec.window
    }
    found = {}
    for name, spec in recipe.fields.items():
        if spec.source and not (spec.per or spec.files or spec.grid) and spec.axis is None:
            paths = [source.path if source.text == source.path else "" for source in spec.sources]
            if keys := [key for key, each in owners.items() if all(map(each.coordinate, paths))]:
                found[name] = keys[0]
    return found


def _survey(given: Input, recipe: Recipe, aligner: Aligner, coordinates: set[str]) -> Survey:
    """Surveys one input. `coordinates` are the fields that take their values from the description of another."""
    forms: dict[str, SampleForm] = {}
    lacking, rows, notes = dict[str, str](), dict[int, str](), [dict[str, Any]() for _ in given.paths]
    with OpenInput(given, recipe, notes, aligner) as opened:
        for name, spec in sorted(recipe.fields.items(), key=lambda item: bool(item[1].files)):
            try:
                if not spec.source or name in coordinates | recipe.carried or not (columns := opened.columns(name)):
                    continue
                if spec.grid:
                    found = Particles(opened, name, spec, spec.grid)
                    forms[name] = {"shape": [*found.shape], "dtype": "float64", "one_mesh": not found.stacked}
                    forms[name]["per_file"] = True
                    continue
            except SourceNotFound as error:
                if name not in recipe.optional:
                    raise HpcdlError(f"field '{name}': {error}") from None
                lacking[name] = str(error)
                continue
            with errors_at(f"{given.name}: field '{name}'"):
                forms[name] = _form(spec, columns)
            for source, column in zip(spec.sources, columns, strict=True):
                if column.rows is not None:
                    rows.setdefault(column.rows, source.text)
        described = {key: each for key, (_, each) in aligner.described.items()}
        owners = _coordinate_fields(recipe, {key: aligner.reference.get(key, each) for key, each in described.items()})
        if owners.keys() - coordinates:
            return _survey(given, recipe, Aligner(aligner.reference), coordinates | owners.keys())
        for name in sorted(coordinates - owners.keys()):
            lacking[name] = f"{given.name} has no field that {recipe.fields[name].source} is a coordinate of"
        coordinate_of = {}
        for name, key in owners.items():
            owner, _, position = key.partition("/")
            coordinate_of[name] = key, [*(opened.columns(owner) or [])[int(position)].shape]
        chunked = dict(_chunked(opened, recipe, forms, aligner))
        ragged = [each for name in forms if recipe.fields[name].ragged for each in opened.columns(name) or []]
        ragged_bytes = sum(map(_usual_bytes, ragged))
        linked = {path for reader in opened.readers.values() for path in reader.linked}
    if len(rows) > 1:
        counts = " and ".join(f"'{source}' has {count:,}" for count, source in list(rows.items())[:2])
        raise HpcdlError(
            f"{given.name}: fields differ in their number of samples: {counts}; "
            "check 'axis', or give 'per: file' to a field that describes the whole file"
        )
    arrays = ArrayStore()
    # What serves all files holds for all times, whatever its own date.
    dated = [(subject, each) for subject, each in aligner.described.values() if subject.name not in given.shared]
    count = next(iter(rows), 1)
    times = None if recipe.group_by else time_of_rows([each for _, each in dated], count)
    for name, spec in recipe.fields.items():
        # Files that have no field of `like` at all get the error for that.
        if spec.clock and count and (forms or not lacking):
            check_clock(name, given.name, times)
    coordinate = coordinate_of_rows(described.values()) if recipe.by_period and not (times or recipe.group_by) else None
    return {
        "rows": count,
        "forms": forms,
        "lacking": lacking,
        "notes": notes,
        "linked": {str(path): _fingerprint(path) for path in sorted(linked)},
        "adjustments": aligner.adjustments,
        "findings": aligner.findings,
        "reference": {key: each.dump(arrays) for key, each in described.items() if key not in aligner.reference},
        "points": {key: described[key].dump(arrays)["chosen"] for key in sorted(aligner.elsewhere)},
        "arrays": arrays.dump(),
        "times": times.dump() if times else None,
        "coordinate": coordinate.dump() if coordinate else None,
        "coordinate_of": coordinate_of,
        "companions": compare_companions(dated),
        "chunked": chunked,
        "absent": sorted(opened.absent),
        "ragged_bytes": ragged_bytes,
    }


def _usual_bytes(column: Column) -> int:
    """The bytes of a typical sample. Where lengths differ, a few samples from all over the file are read."""
    shape, itemsize = column.shape, column.variable.dtype.itemsize or 32
    if column.variable.jagged is None or not column.rows:
        return math.prod(shape) * itemsize if column.rows != 0 else 0
    places = np.unique(np.linspace(0, column.rows - 1, _SAMPLES_MEASURED).astype(int)).tolist()
    return sum(values_of(column.read(range(at, at + 1))).size for at in places) * itemsize // len(places)


def _chunked(
    opened: OpenInput, recipe: Recipe, names: Iterable[str], aligner: Aligner
) -> Iterator[tuple[str, ChunkedSource]]:
    for name in names:
        spec = recipe.fields[name]
        for position, (source, column) in enumerate(zip(spec.sources, opened.columns(name) or [], strict=True)):
            variable, axis, key = column.variable, column.axis, f"{name}/{position}"
            if axis is None or not variable.chunks or variable.chunks[axis] < 2 or not column.shape:
                continue
            if variable.dtype != TEXT and variable.jagged is None and all(variable.shape):
                order = [axis, *(at for at in range(len(variable.shape)) if at != axis)]
                changes = [
                    (at.split("/")[2:], each)
                    for at, each in aligner.adjustments.items()
                    if f"{at}/".startswith(f"{key}/")
                ]
                yield (
                    key,
                    {
                        "shape": [variable.shape[at] for at in order],
                        "chunks": [int(variable.chunks[at]) for at in order],
                        "dtype": variable.dtype.str,
                        "content": digest(source.text, spec.files, axis, changes),
                    },
                )


def _form(spec: FieldSpec, columns: list[Column]) -> SampleForm:
    varies = spec.takes_any_length and not spec.map
    shapes = [(-1, *column.shape[1:]) if varies and column.shape else column.shape for column in columns]
    for source, shape in zip(spec.sources, shapes, strict=True):
        if shape != shapes[0]:
            raise HpcdlError(
                f"samples of '{spec.sources[0].text}' have the shape {shapes[0]} and those of '{source.text}' "
                f"{shape}, so they cannot be stacked"
            )
    dtypes = [column.variable.dtype for column in columns]
    if len({dtype == TEXT for dtype in dtypes}) > 1:
        raise HpcdlError("text and numbers cannot be stacked; give the text a field of its own")
    return {
        "shape": [*shapes[0], *[len(columns)] * spec.stacked],
        "dtype": np.result_type(*dtypes).str,
        "per_file": all(column.axis is None for column in columns),
        "absent": all(column.variable.is_absent for column in columns),
    }
